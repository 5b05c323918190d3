//! Awaiting work that other code launched.

use super::Gpu;
use crate::future::Visit;
use crate::{Deliver, GpuFuture, Signal};

impl Gpu {
    /// Returns a future for all the work that an event or a stream stands for right now.
    ///
    /// It takes the place of `synchronize`. The event may be destroyed or recorded again as soon as
    /// this returns. A per-thread stream means this thread's, so put no `.await` between the launch
    /// and this call. Any [payload](Deliver) may be given.
    ///
    /// Waits for different streams never delay each other, nor do those for up to 28 pending
    /// events. Past that, a wait for an event may also wait for one that was given earlier.
    ///
    /// This is a plain call into the driver, so like a launch through cudarc it waits while a
    /// module loads.
    ///
    /// # Errors
    ///
    /// The future carries any error. It is refused if the source is being captured into a graph,
    /// if a stream is of another context, or if 1,024 waits are pending. The payload of a refused
    /// wait is never freed early: it is freed after the work if that can be tracked, as it can for
    /// 256 waits past the limit, and is otherwise leaked and [counted](crate::Stats).
    ///
    /// # Cancel safety
    ///
    /// See [`GpuFuture`].
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use cuda_await::{Gpu, Owned};
    ///
    /// # async fn example() -> cuda_await::Result<()> {
    /// let context = cuda_await::cudarc::driver::CudaContext::new(0)?;
    /// let stream = context.default_stream();
    /// let gpu = Gpu::adopt(context).await?;
    ///
    /// let zeros = stream.alloc_zeros::<f32>(1 << 20)?;
    /// let zeros = gpu.when(&stream, Owned::new(zeros)).await?;
    /// # Ok(()) }
    /// ```
    pub fn when<D: Deliver>(&self, signal: &impl Signal, mut payload: D) -> GpuFuture<D> {
        let engine = self.engine();
        let followed = self.0.foreign.follow(signal, "when", |encoder, refusal| {
            Visit::attach(&mut payload, &encoder);
            refusal.map_or_else(|| encoder.commit(), Err)
        });
        match followed {
            Ok(Ok(point)) => GpuFuture::new(point, payload),
            Ok(Err(refusal)) => GpuFuture::refused(refusal, engine),
            Err(untracked) => {
                Visit::leak(payload, engine, &untracked);
                GpuFuture::refused(untracked, engine)
            }
        }
    }
}
