//! Queues, and the ways to put work on one.

mod admission;
mod graph;
mod guard;
mod handle;
mod offload;
mod pool;
mod run;
mod submission;
mod transfer;

pub use graph::Graph;
pub use guard::{DeviceMut, DeviceRef};
pub use handle::{Priority, Queue, QueueBuilder};
pub use offload::Offload;
pub(crate) use pool::QueuePool;
pub use run::{Run, Submit};
pub use submission::Submission;
