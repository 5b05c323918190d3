//! The driver's calls for what the device is, and how a thread gets to use its context.

use std::sync::LazyLock;

use crate::Result;
use crate::driver::{Capabilities, CaptureMode, Context};

/// How many hardware queues the driver spreads its streams over, unless
/// `CUDA_DEVICE_MAX_CONNECTIONS` is set.
pub(crate) const DEFAULT_HARDWARE_QUEUES: usize = 8;

/// Describes the device, and prepares threads to make calls in its context.
pub(crate) trait ContextCalls {
    /// Returns the device's name, for messages.
    fn name(&self) -> &str;

    /// Returns the device's number, or `None` on the simulator.
    #[cfg(feature = "metrics")]
    fn ordinal(&self) -> Option<usize>;

    /// Returns the device's size and features.
    fn capabilities(&self) -> Capabilities;

    /// Returns the handle of this driver's context.
    fn context(&self) -> Context;

    /// Returns a number that two drivers share if they can wait for each other's events.
    ///
    /// All real contexts are of family 0. Each simulated device is a family of its own.
    fn family(&self) -> usize;

    /// Returns how many streams can have a command waiting behind a running one before the commands
    /// of all other streams have to wait too.
    fn hardware_queues(&self) -> usize {
        DEFAULT_HARDWARE_QUEUES
    }

    /// Returns whether each launch waits for its kernel, as under `CUDA_LAUNCH_BLOCKING=1`.
    fn launches_block(&self) -> bool {
        static BLOCK: LazyLock<bool> = LazyLock::new(|| {
            let setting = std::env::var("CUDA_LAUNCH_BLOCKING").unwrap_or_default();
            setting.trim().parse().is_ok_and(|number: i64| number != 0)
        });
        *BLOCK
    }

    /// Makes `context` current on this thread, and returns the context that was current before.
    fn swap_context(&self, context: Context) -> Result<Context>;

    /// Sets this thread's stream capture mode, and returns the previous mode.
    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode;

    /// Runs `calls`, which may block, on the current thread. The thread must be one of the crate's
    /// own.
    ///
    /// On CUDA this parks the thread for good if the process is exiting, as the driver may already
    /// be tearing itself down.
    fn background(&self, calls: &mut dyn FnMut());

    /// Announces that one of the crate's threads has been given a job. The simulator keeps a paused
    /// Tokio clock still until the job is done.
    fn handed_off(&self) {}

    /// Keeps the context alive after this driver is dropped, because work may still be running in
    /// it.
    fn abandon(&self) {}

    /// Fails if the context has faulted. It does not wait for any work.
    fn probe(&self) -> Result<()>;

    /// Runs `drop_value`, and discards any error that cudarc's destructors store meanwhile.
    ///
    /// cudarc would otherwise return that error from the program's next, unrelated call.
    fn without_stored_errors(&self, drop_value: &mut dyn FnMut()) {
        drop_value();
    }
}
