//! Futures of work in flight, and the payloads that they deliver.

mod deliver;
mod download;
mod fence;
mod gpu_future;
mod owned;
mod raw;
mod stop;
mod timing;

pub use deliver::Deliver;
pub(crate) use deliver::{Done, Visit};
pub use download::Download;
pub use fence::Fence;
pub use gpu_future::GpuFuture;
pub use owned::Owned;
pub use raw::{RawBox, RawMut, RawRef};
pub use stop::StopHandle;
pub(crate) use stop::{EarlyStop, StopFlag, Stops};
pub(crate) use timing::Stopwatch;
pub use timing::Timing;
