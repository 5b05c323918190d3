//! Making buffers of memory that other code allocated.

use bytemuck::Pod;

use super::Gpu;
use crate::{DeviceBuffer, HostBuffer, Refused, Result};

impl Gpu {
    /// Makes a buffer of `len` elements of device memory that something else owns, such as a
    /// PyTorch tensor, a DLPack capsule or an IPC mapping.
    ///
    /// `owner` is dropped once, off the workers and with the context bound, after the buffer and
    /// all work that uses it. [`DeviceBuffer::address`] goes the other way.
    ///
    /// # Safety
    ///
    /// The memory must be usable in this context, and stay valid until `owner` is dropped. Its
    /// other users are not ordered with ours: wait for them with [`when`](Self::when) or
    /// [`Submission::join`], and have them wait for a [`Fence`](crate::Fence).
    ///
    /// # Errors
    ///
    /// Gives the owner back if the address is misaligned, or does not begin and end in device
    /// memory.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let tensor = queue.upload(&[1.0_f32, 2.0]).await?;
    /// // SAFETY: the tensor owns two floats, and nothing else uses them.
    /// let buffer = unsafe { gpu.adopt_raw_memory::<f32, _>(tensor.address(), 2, tensor) }?;
    /// assert_eq!(queue.download(&buffer).await?, [1.0, 2.0]);
    /// # Ok(()) }
    /// ```
    pub unsafe fn adopt_raw_memory<T: Pod, O: Send + 'static>(
        &self,
        address: u64,
        len: usize,
        owner: O,
    ) -> Result<DeviceBuffer<T>, Refused<O>> {
        // SAFETY: the caller's promise.
        unsafe { DeviceBuffer::adopt(self.engine(), address, len, owner) }
    }

    /// Makes a host buffer of `len` elements of pinned memory that something else owns, such as an engine's
    /// staging area or a pinned PyTorch tensor.
    ///
    /// It is a source and a target like any other host buffer, keeps its contents, and does not count against
    /// the [limit](GpuBuilder::pinned_limit). `owner` is dropped once, off the workers and with the context
    /// bound, after the buffer and all work that uses it.
    ///
    /// Unpinning memory stalls the driver. If dropping the owner would do that while you serve, pass an `Arc` of
    /// it, and drop the last one in [`exclusive`](Self::exclusive).
    ///
    /// # Safety
    ///
    /// The memory must be initialised, and stay pinned and writable until `owner` is dropped. Until then, other
    /// code may use it only as a borrow from [`read`](HostBuffer::read) or [`write`](HostBuffer::write) would allow.
    ///
    /// # Errors
    ///
    /// Gives the owner back if the pointer is misaligned, or the elements are not in one allocation of pinned memory.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let mut staging = gpu.host_buffer::<u32>(4).await?;
    /// # let start = staging.try_write()?.as_mut_ptr();
    /// // SAFETY: `staging` owns four pinned elements at `start`, and nothing else uses them.
    /// let mut host = unsafe { gpu.adopt_raw_host_memory(start, 4, staging) }?;
    /// gpu.run(|s| s.fill(&mut host, 7)).await?;
    /// assert_eq!(host.read().await?, [7; 4]);
    /// # Ok(()) }
    /// ```
    pub unsafe fn adopt_raw_host_memory<T: Pod, O: Send + 'static>(
        &self,
        start: *mut T,
        len: usize,
        owner: O,
    ) -> Result<HostBuffer<T>, Refused<O>> {
        // SAFETY: the caller's promise.
        unsafe { HostBuffer::adopt(self.engine(), start, len, owner) }
    }
}
