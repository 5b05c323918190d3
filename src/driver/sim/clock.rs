//! The time that the simulated device goes by: Tokio's, which a test may have paused.
//!
//! Tokio moves a paused clock as soon as all of its tasks are idle, and knows nothing of the
//! device's thread or the crate's. A timeout could then fire while those threads were about to
//! finish the work. But Tokio does not move the clock while a blocking task is running. So
//! `Shared::pause_time` keeps such a task running for as long as any of those threads has something
//! to do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

/// Moves a `Gpu`'s clock forward by the given time, and blocks until its threads have acted on all
/// that has happened.
type CatchUp = Arc<dyn Fn(Duration) + Send + Sync>;

#[derive(Default)]
pub(super) struct Clock {
    /// The runtime that most recently called the device, if its clock was paused.
    pub(super) paused: Option<Handle>,
    /// Whether the blocking task that holds the clock still is running, or about to.
    pub(super) standing_still: bool,
    /// Counts the changes that might wake a task or a thread. Settling ends when the count stops
    /// rising.
    pub(super) stirs: u64,
    pub(super) catch_ups: Vec<CatchUp>,
}

/// Returns this thread's runtime, if its clock is paused.
///
/// Tokio has no call that tells. So this waits for the real clock to tick, and sees whether Tokio's
/// has moved too.
pub(crate) fn paused_runtime() -> Option<Handle> {
    let handle = Handle::try_current().ok()?;
    let virtual_start = tokio::time::Instant::now();
    let start = Instant::now();
    while Instant::now() == start {}
    (tokio::time::Instant::now() == virtual_start).then_some(handle)
}

impl Clock {
    /// Updates `paused` from the calling thread's runtime. A thread with no runtime changes
    /// nothing.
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
