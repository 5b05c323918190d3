//! [`ContextCalls`] on the simulated device.

use crate::Result;
use crate::driver::sim::context::Simulated;
use crate::driver::sim::partitions::MULTIPROCESSORS;
use crate::driver::sim::rules::{BACKGROUND, CONTEXT, MODE};
use crate::driver::{Capabilities, CaptureMode, Context, ContextCalls};

impl ContextCalls for Simulated {
    fn name(&self) -> &str {
        "simulator"
    }

    #[cfg(feature = "metrics")]
    fn ordinal(&self) -> Option<usize> {
        None
    }

    fn capabilities(&self) -> Capabilities {
        let state = self.device.0.lock();
        Capabilities {
            version: state.code.capability.unwrap_or(90),
            multiprocessors: MULTIPROCESSORS,
            cooperative: true,
            memory: state.memory.capacity,
            shares_memory: false,
        }
    }

    fn context(&self) -> Context {
        Context(self.id())
    }

    fn family(&self) -> usize {
        self.device.family()
    }

    fn swap_context(&self, context: Context) -> Result<Context> {
        // Unbinding the thread is the last thing that a submission does, after it has given the
        // poller work. So this is the moment to keep a paused clock still.
        if context != self.context() && !BACKGROUND.get() {
            self.handed_off();
        }
        Ok(Context(CONTEXT.replace(context.0)))
    }

    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        MODE.replace(mode)
    }

    fn background(&self, calls: &mut dyn FnMut()) {
        let before = BACKGROUND.replace(true);
        calls();
        BACKGROUND.set(before);
    }

    fn handed_off(&self) {
        let mut state = self.device.0.lock();
        state.clock.notice_runtime();
        self.device.0.pause_time(&mut state);
    }

    fn probe(&self) -> Result<()> {
        self.device.0.lock().enter("cuEventQuery", None)
    }
}
