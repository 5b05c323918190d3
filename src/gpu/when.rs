//! Awaiting work that other code launched.

use bytemuck::Pod;
use cudarc::driver::CudaSlice;

use super::Gpu;
use crate::future::Visit;
use crate::{Deliver, DeviceBuffer, GpuFuture, Refused, Signal};

impl Gpu {
    /// Returns a future for all the work that an event or a stream stands for right now.
    ///
    /// It takes the place of `synchronize`. The event may be destroyed or recorded again as soon as
    /// this returns. A per-thread stream means this thread's, so put no `.await` between the launch
    /// and this call. Any [payload](Deliver) may be given.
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
        let watch = match self.0.lookouts.follow(signal) {
            Ok(watch) => watch,
            Err(error) => {
                Visit::leak(payload, engine, &error);
                return GpuFuture::refused(error, engine);
            }
        };
        Visit::attach(&mut payload, &watch.work);
        let admitted = watch.refusal.clone().map_or(Ok(()), Err);
        let point = watch.commit("when", admitted.is_ok());
        match admitted.and(point) {
            Ok(point) => GpuFuture::new(point, payload),
            Err(error) => GpuFuture::refused(error, engine),
        }
    }

    /// Turns a cudarc slice into a buffer, with no copy and no wait on the host.
    ///
    /// Work that uses the buffer waits on the device for all that the slice was used for.
    /// [`DeviceBuffer::into_cudarc`] converts back. A slice on the per-thread stream must be
    /// adopted on the thread that last used it.
    ///
    /// # Errors
    ///
    /// Gives the slice back if it is of another context, or its stream is being captured.
    pub fn adopt_slice<T: Pod>(
        &self,
        slice: CudaSlice<T>,
    ) -> Result<DeviceBuffer<T>, Refused<CudaSlice<T>>> {
        let pool = &self.0.pools.device;
        let watch = match self.0.lookouts.watch() {
            Ok(watch) => watch,
            Err(error) => return Err(Refused::new(error, slice)),
        };
        let adopted = DeviceBuffer::adopt(pool, &watch.work, slice);
        match adopted {
            // Its event is already recorded, so this cannot fail.
            Ok(_) => _ = watch.commit("adopt_slice", true),
            Err(_) => watch.discard(),
        }
        adopted
    }
}
