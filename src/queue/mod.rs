//! Queues, and the ways to put work on one.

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
