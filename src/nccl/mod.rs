//! NCCL's collectives, as futures that fail when a peer does.
//!
//! One rank makes an [`Id`], and passes its bytes to the others. Each then
//! [joins](Communicator::join), and all call the same collectives in the same order.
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
