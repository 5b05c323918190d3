//! Awaiting work that other code launched.

use super::Gpu;
use crate::future::Visit;
use crate::{Deliver, GpuFuture, Signal};

impl Gpu {
    /// Returns a future for work that other code launched, given a stream or an event.
    ///
    /// Use it in place of a blocking `synchronize`. For a stream, the future covers all that is on
    /// the stream at the time of this call. For an event, it covers the work that the event was
    /// last recorded after. Awaiting it delivers `payload`, which may be any [payload](Deliver):
    /// pass what the work uses as an [`Owned`](crate::Owned) to keep it alive, or `()` for nothing.
    ///
    /// The per-thread stream means the calling thread's, and a task can change threads at an
    /// `.await`. So put no `.await` between the launch and this call.
    ///
    /// Any number of waits may be pending. Waits for streams, for events that have already
    /// happened, and for events of this context that are given by value never delay each other. Any
    /// other event, such as a borrowed or shared one, may be destroyed or recorded again as soon as
    /// this call returns. Its wait therefore uses one of a fixed set of helper streams. With more
    /// than 28 such waits pending, a new one may also have to wait for an earlier one.
    ///
    /// This method calls the driver directly. Like a launch through cudarc, it blocks while other
    /// code loads a module, or while one of this crate's loads waits for other code's work.
    ///
    /// # Errors
    ///
    /// This call does not fail: the future carries any error.
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the stream or event is being captured
    ///   into a graph, or if the stream belongs to another context. The end of such work cannot be
    ///   seen, so the payload is leaked, and counted in [`Stats`](crate::Stats).
    /// - [`Faulted`](crate::ErrorKind::Faulted) or [`Shutdown`](crate::ErrorKind::Shutdown) if the
    ///   `Gpu` no longer takes work, or gives this wait up.
    ///
    /// # Cancel safety
    ///
    /// See [`GpuFuture`].
    ///
    /// # Examples
    ///
    /// With the simulator's stand-in for a foreign stream:
    ///
    /// ```
    /// use cuda_await::Owned;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let stream = simulator.stream(&gpu)?;
    /// stream.launch(|| println!("this stands in for a kernel"))?;
    /// assert_eq!(gpu.when(&stream, Owned::new("done")).await?, "done");
    /// # Ok(()) }
    /// ```
    ///
    /// With cudarc:
    ///
    /// ```no_run
    /// use cuda_await::{Gpu, Owned};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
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
            // If new work is refused, dropping the encoder still puts the wait in flight, so the
            // payload is kept until the foreign work ends.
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
