//! The time that the simulated device goes by: that of Tokio, which a test may have paused.
//!
//! Tokio moves a paused clock as soon as its tasks are idle, unless a blocking task is running. So
//! one runs for as long as the device or the poller has anything to do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

/// Blocks until a `Gpu`'s threads have acted on all that has happened, and on this much more time.
type CatchUp = Arc<dyn Fn(Duration) + Send + Sync>;

#[derive(Default)]
pub(super) struct Clock {
    /// The runtime that last called, if its clock was paused.
    pub(super) paused: Option<Handle>,
    /// The blocking task is running, or about to.
    pub(super) standing_still: bool,
    /// Counts all that might lead to a wake-up.
    pub(super) stirs: u64,
    pub(super) catch_ups: Vec<CatchUp>,
}

/// This thread's runtime, if its clock is paused. Tokio has no call that tells.
pub(crate) fn paused_runtime() -> Option<Handle> {
    let handle = Handle::try_current().ok()?;
    let virtual_start = tokio::time::Instant::now();
    let start = Instant::now();
    while Instant::now() == start {}
    (tokio::time::Instant::now() == virtual_start).then_some(handle)
}

impl Clock {
    pub(super) fn notice_runtime(&mut self) {
        if Handle::try_current().is_ok() {
            self.paused = paused_runtime();
        }
    }

    pub(super) fn now(&self) -> tokio::time::Instant {
        let _runtime = self.paused.as_ref().map(Handle::enter);
        tokio::time::Instant::now()
    }
}
