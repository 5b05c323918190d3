//! Making buffers of memory that other code allocated.

use bytemuck::Pod;

use super::Gpu;
use crate::{DeviceBuffer, HostBuffer, Refused, Result};

impl Gpu {
    /// Makes a [`DeviceBuffer`] of device memory that something else owns, without copying it.
    ///
    /// Use it for a PyTorch tensor, a DLPack capsule or an IPC mapping. The buffer has `len`
    /// elements, starting at `address`. To give other code one of this crate's buffers instead, see
    /// [`DeviceBuffer::address`].
    ///
    /// `owner` is whatever keeps the memory alive. It is dropped once the buffer is gone and all
    /// work that uses the buffer is done, on a background thread that has the context current.
    ///
    /// # Safety
    ///
    /// The memory must be usable in this context, and must stay valid until `owner` is dropped.
    ///
    /// The crate cannot see other code's uses of the memory, so you must order them. Wait for them
    /// with [`when`](Self::when) or [`Submission::join`](crate::Submission::join), and make them
    /// wait for a [`Fence`](crate::Fence).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `address` is not aligned for
    /// `T`, or if the range does not begin and end in device memory. Fails with
    /// [`Shutdown`](crate::ErrorKind::Shutdown) or [`Faulted`](crate::ErrorKind::Faulted) if the
    /// `Gpu` no longer takes work. Every error gives `owner` back, in a [`Refused`].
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

    /// Makes a [`HostBuffer`] of pinned memory that something else owns, without copying it.
    ///
    /// Use it for an inference engine's staging area or a pinned PyTorch tensor. The buffer has the
    /// `len` elements at `start`, with their current contents. It works like any other host buffer,
    /// but does not count against the [pinned limit](crate::GpuBuilder::pinned_limit).
    ///
    /// `owner` is whatever keeps the memory alive. It is dropped once the buffer is gone and all
    /// work that uses the buffer is done, on a background thread that has the context current.
    /// Unpinning memory stalls the driver. If dropping the owner would unpin memory while you
    /// serve, pass an `Arc` of it, and drop the last clone in [`exclusive`](Self::exclusive).
    ///
    /// # Safety
    ///
    /// The memory must be initialised, and stay pinned and writable until `owner` is dropped. Until
    /// then, other code may use it only as a borrow from [`read`](HostBuffer::read) or
    /// [`write`](HostBuffer::write) would allow.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `start` is not aligned for
    /// `T`, or if the elements do not lie in one allocation of pinned memory. Fails with
    /// [`Shutdown`](crate::ErrorKind::Shutdown) or [`Faulted`](crate::ErrorKind::Faulted) if the
    /// `Gpu` no longer takes work. Every error gives `owner` back, in a [`Refused`].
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
