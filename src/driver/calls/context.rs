//! The driver's calls for what the device is, and how a thread gets to use its context.

use std::sync::LazyLock;

use crate::Result;
use crate::driver::{Capabilities, CaptureMode, Context};

/// The driver has this many, unless `CUDA_DEVICE_MAX_CONNECTIONS` is set.
pub(crate) const DEFAULT_HARDWARE_QUEUES: usize = 8;

pub(crate) trait ContextCalls {
    fn name(&self) -> &str;

    /// The device's number, if it is a real one.
    #[cfg(feature = "metrics")]
    fn ordinal(&self) -> Option<usize>;

    fn capabilities(&self) -> Capabilities;

    fn context(&self) -> Context;

    /// Drivers of one family can wait for each other's events.
    fn family(&self) -> usize;

    /// How many streams can have a backlog before all others wait behind them.
    fn hardware_queues(&self) -> usize {
        DEFAULT_HARDWARE_QUEUES
    }

    /// Whether each launch waits for its kernel, as it does for debugging.
    fn launches_block(&self) -> bool {
        static BLOCK: LazyLock<bool> = LazyLock::new(|| {
            let setting = std::env::var("CUDA_LAUNCH_BLOCKING").unwrap_or_default();
            setting.trim().parse().is_ok_and(|number: i64| number != 0)
        });
        *BLOCK
    }

    /// Makes `context` current on this thread, and returns the one that was.
    fn swap_context(&self, context: Context) -> Result<Context>;

    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode;

    /// Runs `calls` for one of our own threads. Never returns once the process is exiting.
    fn background(&self, calls: &mut dyn FnMut());

    /// Announces that one of our threads has been given something to do. The simulator keeps a
    /// paused clock still until it is done.
    fn handed_off(&self) {}

    /// Keeps the context for good, because work may still be running in it.
    fn abandon(&self) {}

    /// Fails if the context is dead.
    fn probe(&self) -> Result<()>;

    /// Runs `drop_value`, and clears any error that cudarc's destructors store meanwhile for the
    /// program's next call.
    fn without_stored_errors(&self, drop_value: &mut dyn FnMut()) {
        drop_value();
    }
}
