//! Awaiting work that other code launched.

use super::Gpu;
use crate::future::Visit;
use crate::{Deliver, GpuFuture, Signal};

impl Gpu {
    /// Returns a future for all the work that an event or a stream stands for right now.
    ///
    /// It takes the place of `synchronize`. A per-thread stream means this thread's, so put no `.await`
    /// between the launch and this call. Any [payload](Deliver) may be given.
    ///
    /// Any number of waits may be pending. Those for streams, for events that have happened, and for
    /// this context's events that are given by value never delay each other.
    ///
    /// A borrowed or shared event may be destroyed or recorded again as soon as this returns, so its
    /// wait takes a snapshot. Past 28 pending snapshots, one may also wait for an earlier one.
    ///
    /// This is a plain call into the driver, so like a launch through cudarc it waits while other
    /// code loads a module, or while a load of ours waits for other code's work.
    ///
    /// # Errors
    ///
    /// The future carries any error. It is refused if the source is being captured into a graph,
    /// or if a stream is of another context. Such work cannot be tracked, so the payload is then
    /// leaked and [counted](crate::Stats).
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
    /// gpu.when(stream.record_event(None)?, ()).await?;
    /// # Ok(()) }
    /// ```
    pub fn when<D: Deliver>(&self, signal: impl Signal, mut payload: D) -> GpuFuture<D> {
        let engine = self.engine();
        let followed = self.0.foreign.follow(signal, "when", |encoder| {
            Visit::attach(&mut payload, &encoder);
            engine.health.admitting().and_then(|()| encoder.commit())
        });
        match followed {
            Ok(Ok(completion)) => GpuFuture::new(completion, payload),
            Ok(Err(refusal)) => GpuFuture::refused(refusal, engine),
            Err(untracked) => {
                Visit::leak(payload, engine, &untracked);
                GpuFuture::refused(untracked, engine)
            }
        }
    }
}
