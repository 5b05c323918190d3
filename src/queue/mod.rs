//! Queues, and the ways to put work on one.
//!
//! A [`Queue`] is one CUDA stream. All work reaches it in the same three steps:
//!
//! 1. An `Admission` waits until the queue has room and its *turn* is free. The turn is the right
//!    to enqueue, which one closure has at a time. The result is an `Admitted`.
//! 2. `Admitted::run` opens a [`Submission`], and calls a closure with it. Each command that the
//!    closure asks for goes to the submission's encoder, which holds and orders the memory that the
//!    command uses.
//! 3. When the closure returns, an event is recorded, the turn passes on, and the caller gets a
//!    `GpuFuture` for the event.
//!
//! The files differ in who takes those steps, and on which thread.
//!
//! | File | Job |
//! |---|---|
//! | `handle`, `builder`, `shared` | The queue, making one, and the queues behind `Gpu::run`. |
//! | `admission`, `promises` | Step 1, which also waits for earlier collectives. |
//! | `submission`, `copies`, `plain`, `stop` | The commands that a closure can enqueue. |
//! | `run` | Running the closure on the calling task. |
//! | `offload`, `exclusive` | Running the closure on the queue's own thread. |
//! | `graph` | Capturing a closure as a CUDA graph, and replaying it. |
//! | `transfer` | Large uploads and downloads, as a series of submissions. |

mod admission;
mod builder;
mod copies;
mod exclusive;
mod graph;
mod handle;
mod offload;
mod plain;
#[cfg(feature = "nccl")]
mod promises;
mod run;
mod shared;
mod stop;
mod submission;
mod transfer;

pub(crate) use builder::MOST_QUEUE_ROOM;
pub use builder::QueueBuilder;
pub use graph::Graph;
pub use handle::Queue;
pub use offload::Offload;
pub use plain::{DownloadVec, Upload};
pub use run::{Run, Submit};
pub(crate) use shared::SharedQueues;
pub use stop::StopToken;
pub use submission::Submission;
