//! Taking buffers from the pool of pinned host memory.

use bytemuck::Pod;

use super::Gpu;
use crate::{HostBuffer, Lengths, Priority, Result};

impl Gpu {
    /// Takes `len` zeroed elements from the pinned pool, waiting while it is at its
    /// [limit](GpuBuilder::pinned_limit).
    ///
    /// A task that needs several should take them [at once](Self::host_buffers). Growing the pool
    /// takes about half a millisecond a MiB, which [`GpuBuilder::pinned_reserve`] spends at
    /// start-up. Urgent work should use [`Queue::host_buffer`], which has its queue's priority.
    ///
    /// # Errors
    ///
    /// A request above the limit fails at once.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, its place in line passes on.
    pub async fn host_buffer<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        self.0.pools.host(Priority::Normal).buffer(len).await
    }

    /// Takes two to four buffers at once, so that tasks cannot each hold one and wait for another.
    ///
    /// # Cancel safety
    ///
    /// As for [`host_buffer`](Self::host_buffer).
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::HostBuffer;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let (pixels, scores): (HostBuffer<u8>, HostBuffer<f32>) = gpu.host_buffers((4096, 10)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn host_buffers<B>(&self, lengths: impl Lengths<B>) -> Result<B> {
        self.0.pools.host(Priority::Normal).buffers(lengths).await
    }
}
