//! Futures of work in flight, and the payloads that they deliver.
//!
//! A [`GpuFuture`] pairs the end of one submission with a *payload*, the value that the closure
//! returned. The future does not keep anything alive for the device: the submission does, until its
//! event has happened. That is why a future can be dropped or forgotten at any time.
//!
//! | File | Job |
//! |---|---|
//! | `gpu_future` | The future, which waits for the work and then delivers the payload. |
//! | `fence` | The end of some work with no payload, which can be cloned and waited for on the device. |
//! | `deliver` | The [`Deliver`] trait of payloads, and its impls for buffers, numbers and containers. |
//! | `download`, `owned`, `raw`, `timing` | The other kinds of payload. |
//! | `stop` | The host's side of stop tokens. |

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
