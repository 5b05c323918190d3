//! Grows the stack that each thread on the device has, before a launch needs it.
//!
//! If a launch needs a larger stack, the driver grows it inside the launch call: it waits for an
//! idle device, and blocks every other thread's launches meanwhile. So the stack is grown
//! beforehand, on one of the crate's threads. Growing takes memory for all the threads that the
//! device can run, and never gives it back, so it is done only for kernels that are likely to be
//! used.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::Loader;
use crate::Result;
use crate::runtime::Role;

impl Loader {
    /// Grows the stack to at least `bytes`. Growing stalls the driver, so this must run on one of
    /// the crate's threads, in an exclusive section or a pause.
    pub(super) fn grow_stack(&self, bytes: usize) -> Result<()> {
        let driver = self.engine().driver();
        let size = driver.stack_size()?;
        if size < bytes {
            driver.set_stack_size(bytes)?;
        }
        self.stack_size.store(size.max(bytes), Release);
        Ok(())
    }

    /// Has the loader thread grow the stack to `bytes`, and returns at once. New submissions are
    /// held from now until that is done, because any of them may launch the kernel that needs the
    /// stack.
    pub(super) fn grow_stack_before_next_closure(self: &Arc<Self>, bytes: usize) {
        if bytes <= self.stack_size.load(Acquire) {
            return;
        }
        let pause = self.timelines.gate().pause();
        let loader = Arc::clone(self);
        self.engine().defer(Role::Loader, move |_| {
            let _pause = pause;
            // The error is ignored: if the stack cannot grow, the launch fails for the same reason,
            // and has a caller to report to.
            _ = loader.timelines.gate().paused(|| loader.grow_stack(bytes));
            Ok(())
        });
    }
}
