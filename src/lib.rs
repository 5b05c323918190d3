//! Await CUDA work from async Rust.

mod driver;
mod error;
mod poller;
mod sync;

pub use driver::{Dim, LaunchConfig};
pub use error::{Error, ErrorKind, Refused, Result};
pub use poller::WaitPolicy;
