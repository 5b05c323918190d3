//! Running other code's blocking driver calls without blocking any worker.

use std::panic::resume_unwind;
use std::sync::Arc;

use super::Gpu;
use crate::Result;

impl Gpu {
    /// Runs `call` on a background thread, while the device is idle and no queue can submit.
    ///
    /// Some driver calls wait for an idle device, and block every thread that launches work
    /// meanwhile. Loading kernels, allocating, freeing and synchronizing can all do so. If other
    /// code makes such calls, as an engine with its own allocator does, run it here. Submitters
    /// then wait briefly as futures, and no executor thread is blocked. To create a library's
    /// handle, see [`Queue::library`](crate::Queue::library).
    ///
    /// The time in which `call` runs is an *exclusive section*. It is reached in two steps:
    ///
    /// 1. The work that is now in flight finishes, while all queues go on serving.
    /// 2. The queues are paused, each for about as long as its own work takes, until the device is
    ///    idle.
    ///
    /// `call` then runs with the context current, and is logged if it takes 100 ms or more. If a
    /// kernel never ends, the section never begins, so give this future a timeout.
    ///
    /// # Errors
    ///
    /// Fails with [`Shutdown`](crate::ErrorKind::Shutdown) or
    /// [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` no longer takes work.
    ///
    /// Inside `call`, anything that would wait for this `Gpu` fails with
    /// [`Busy`](crate::ErrorKind::Busy), as it could never finish. For the same reason, `call` must
    /// not wait for another thread that uses this `Gpu`.
    ///
    /// # Panics
    ///
    /// If `call` panics, the panic resumes in the task that awaits this future.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped while it waits, `call` never runs. Once `call` has begun, it runs
    /// to its end.
    ///
    /// # Examples
    ///
    /// ```
    /// # fn make_fft_plan(len: usize) -> usize { len }
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// // Making a cuFFT plan loads kernels, which would stall every launch.
    /// let plan = gpu.exclusive(|| make_fft_plan(4096)).await?;
    /// # assert_eq!(plan, 4096);
    /// # Ok(()) }
    /// ```
    pub async fn exclusive<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let engine = Arc::clone(self.engine());
        let guarded = move || {
            let outcome = engine.run_exclusively(call);
            // `call` may have changed the current context, and this thread goes on to make the
            // section's other calls, so restore it.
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

    /// The public test kit gives each `Gpu` its own context, so this test, which needs two in one
    /// context, uses the simulated driver directly.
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
