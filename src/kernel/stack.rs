//! Growing the stack that each thread on the device has.
//!
//! A launch that needs more makes the driver wait for an idle device, while it stops every other
//! thread's launches. So the stack is grown beforehand. That takes memory for all threads that the
//! device can run, and never gives it back, so it is done only for kernels that will be used.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::Loader;
use crate::Result;
use crate::runtime::Role;

impl Loader {
    /// Stalls if the stack is smaller than `bytes`. It runs on one of our threads.
    pub(super) fn grow_stack(&self, bytes: usize) -> Result<()> {
        let driver = self.engine().driver();
        let size = driver.stack_size()?;
        if size < bytes {
            driver.set_stack_size(bytes)?;
        }
        self.stack_size.store(size.max(bytes), Release);
        Ok(())
    }

    /// Holds new submissions until the stack has `bytes`, as any of them may launch the kernel that
    /// needs it.
    pub(super) fn grow_stack_before_next_closure(self: &Arc<Self>, bytes: usize) {
        if bytes <= self.stack_size.load(Acquire) {
            return;
        }
        let pause = self.timelines.gate().pause();
        let loader = Arc::clone(self);
        self.engine().defer(Role::Loader, move |_| {
            let _pause = pause;
            // If the stack cannot grow, the launch fails for the same reason, and has a caller to tell.
            _ = loader.timelines.gate().paused(|| loader.grow_stack(bytes));
            Ok(())
        });
    }
}
