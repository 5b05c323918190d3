//! Running other code that stalls the driver, with no worker held.

use std::panic::resume_unwind;
use std::sync::Arc;

use super::Gpu;
use crate::Result;

impl Gpu {
    /// Runs `call` while the device is idle and no queue can submit.
    ///
    /// It is for other code that loads kernels, allocates, frees or synchronizes, as an engine with its own
    /// allocator does. For a library's handle, see [`Queue::library`](crate::Queue::library).
    ///
    /// The driver makes such calls wait for the device, and stops every
    /// thread that launches meanwhile. Here it is tasks that wait, as futures, and only briefly.
    ///
    /// First the work that is in flight ends, for which nobody is held. Then each queue is held for about as
    /// long as its own work takes. `call` runs on a thread of this crate's, with the context current. If it
    /// takes 100 ms, that is logged. If it panics, so does the task that awaits it.
    ///
    /// Beside a kernel that never ends it waits for ever, so give it a timeout.
    ///
    /// # Errors
    ///
    /// Fails if the `Gpu` takes no more work. Inside `call`, all that would wait for this `Gpu` fails with
    /// [`Busy`](crate::ErrorKind::Busy). Do not wait there for another thread that uses it.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped while it waits, `call` never runs. Once that has begun, it runs to its end.
    ///
    /// # Examples
    ///
    /// ```
    /// # fn make_a_plan(len: usize) -> usize { len }
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let plan = gpu.exclusive(|| make_a_plan(4096)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn exclusive<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let engine = Arc::clone(self.engine());
        let guarded = move || {
            let outcome = engine.run_exclusively(call);
            // Other calls of the same section follow, and the closure may have changed the context.
            let driver = engine.driver();
            driver.swap_context(driver.context()).map(|_| outcome)
        };
        Ok(self
            .0
            .loader
            .exclusive(guarded)
            .await?
            .unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use std::time::Duration;

    use super::*;
    use crate::driver::sim::{Device, Simulated};

    /// The test kit gives each `Gpu` a context of its own.
    #[tokio::test]
    async fn a_section_waits_for_every_gpu_of_its_context_and_holds_them_all() -> Result<()> {
        let device = Device::new();
        let driver = Simulated::open(&device)?;
        let first = Gpu::builder().start(Arc::clone(&driver) as _)?;
        let second = Gpu::builder().start(driver)?;
        let queue = first.queue().await?;
        let hold = device.hold(None, false);
        let work = queue.try_submit(|s| s.alloc_zeroed::<u8>(1))?;

        let fence = work.fence();
        let look = move || {
            (
                fence.is_done().ok(),
                queue.try_submit(|_| Ok(())).err().map(|it| it.kind()),
            )
        };
        let mut section = second.exclusive(look).boxed();
        assert!((&mut section).now_or_never().is_none());
        second.engine().catch_up(Duration::ZERO, || false);
        device.release(hold);
        assert_eq!(section.await?, (Some(true), Some(crate::ErrorKind::Busy)));
        Ok(())
    }
}
