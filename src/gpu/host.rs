//! Taking buffers from the pool of pinned host memory.

use bytemuck::Pod;

use super::Gpu;
use crate::{HostBuffer, Lengths, Priority, Result};

impl Gpu {
    /// Takes a [`HostBuffer`] of `len` zeroed elements from the pool of pinned memory.
    ///
    /// If the pool is at its [limit](crate::GpuBuilder::pinned_limit), this waits until other
    /// buffers are dropped. A task that needs several buffers should take them together with
    /// [`host_buffers`](Self::host_buffers), or it can deadlock with another such task.
    ///
    /// Growing the pool takes about half a millisecond for each MiB, which
    /// [`pinned_reserve`](crate::GpuBuilder::pinned_reserve) can spend at start-up. The request has
    /// normal priority, so urgent work should use [`Queue::host_buffer`](crate::Queue::host_buffer)
    /// instead.
    ///
    /// # Errors
    ///
    /// Fails at once with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the buffer alone is
    /// larger than the limit, and with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the system
    /// cannot pin more memory. Fails with [`Shutdown`](crate::ErrorKind::Shutdown) or
    /// [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, it takes no memory, and the next waiter moves up.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let mut host = gpu.host_buffer::<u32>(3).await?;
    /// host.write().await?[0] = 7;
    /// assert_eq!(host.read().await?, [7, 0, 0]);
    /// # Ok(()) }
    /// ```
    pub async fn host_buffer<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        self.0.pools.host(Priority::Normal).buffer(len).await
    }

    /// Takes two to four [`HostBuffer`]s in one step, given a tuple of their lengths.
    ///
    /// Tasks that take their buffers one by one can deadlock at the pool's
    /// [limit](crate::GpuBuilder::pinned_limit), each holding one buffer and waiting for another.
    /// This call holds none of the buffers until it can have them all.
    ///
    /// # Errors
    ///
    /// Fails at once with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the buffers together
    /// are larger than the limit, and otherwise as [`host_buffer`](Self::host_buffer) does.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, it takes no memory, and the next waiter moves up.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::HostBuffer;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let (pixels, scores): (HostBuffer<u8>, HostBuffer<f32>) =
    ///     gpu.host_buffers((4096, 10)).await?;
    /// assert_eq!((pixels.len(), scores.len()), (4096, 10));
    /// # Ok(()) }
    /// ```
    pub async fn host_buffers<B>(&self, lengths: impl Lengths<B>) -> Result<B> {
        self.0.pools.host(Priority::Normal).buffers(lengths).await
    }
}
