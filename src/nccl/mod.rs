//! NCCL's collectives, as futures that fail when a peer does.
//!
//! A *rank* is one participant in a job, with a `Gpu` of its own. One rank makes an [`Id`], and
//! passes its bytes to the others by any means. Each rank then [joins](Communicator::join) with that
//! id to get its [`Communicator`], and all ranks call the same collectives in the same order. Each
//! call returns a [`Collective`], a future that resolves when the result is there.
//!
//! The module needs the feature `nccl`. NCCL 2.23 or later is loaded at run time.
//!
//! # Examples
//!
//! Two ranks add up their values. Here both run in one process, on the simulator.
//!
//! ```
//! use cuda_await::nccl::{Communicator, Id, Reduce};
//! use cuda_await::{Gpu, Result, sim::Simulator};
//!
//! async fn sum(gpu: &Gpu, id: Id, rank: usize) -> Result<Vec<u32>> {
//!     let queue = gpu.queue().await?;
//!     let world = Communicator::join(&queue, id, rank, 2).await?;
//!     let mut values = queue.upload(&[1, rank as u32]).await?;
//!     world.all_reduce(&mut values, Reduce::Sum).await?;
//!     world.close().await?;
//!     queue.download(&values).await
//! }
//!
//! # #[tokio::main] async fn main() -> Result<()> {
//! let simulator = Simulator::new();
//! let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
//! let id = Id::new(&gpus[0]).await?;
//! let (first, second) = futures::try_join!(sum(&gpus[0], id, 0), sum(&gpus[1], id, 1))?;
//! assert_eq!([first, second], [[2, 1]; 2]);
//! # Ok(()) }
//! ```

// How the parts work together:
//
// - `communicator`, `group`, `future` and `id` are the public types. A call is checked in `group`,
//   becomes a `call::Call`, and is sent to the communicator's own thread.
// - `serve` is that thread. Its header explains which thread does what, so start there.
// - `shared` is the state that the threads share, and decides whether each call passed or failed.
// - `receipts` detects a peer that aborted or is out of step, which NCCL itself does not report.
// - `lifecycle` and `abort` make the NCCL calls that need an idle device.

mod abort;
mod call;
mod communicator;
mod future;
mod group;
mod id;
mod lifecycle;
mod receipts;
mod serve;
mod shared;

pub use communicator::Communicator;
pub use future::Collective;
pub use group::Group;
pub use id::Id;

pub use crate::driver::nccl::{Number, Reduce};
