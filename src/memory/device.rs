//! Buffers in device memory.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::view::writable;
use super::{Source, Target, ViewMut};
use crate::encode::Operand;
use crate::track::{BufferRegion, Tracked};

/// An array in device memory.
///
/// It comes from [`Queue::upload`](crate::Queue::upload),
/// [`Queue::alloc_zeroed`](crate::Queue::alloc_zeroed),
/// [`Submission::alloc_zeroed`](crate::Submission::alloc_zeroed) or
/// [`Gpu::adopt_slice`](crate::Gpu::adopt_slice).
///
/// A buffer orders its own use: work that conflicts with work on another queue waits for it on the
/// device. Dropping it never blocks, and its memory is freed once all work has finished with it.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let queue = gpu.queue().await?;
/// let mut numbers = queue.upload(&[1, 2, 3, 4]).await?;
/// queue.run(|s| s.fill(&mut numbers.slice_mut(2..)?, 9)).await?;
/// assert_eq!(queue.download(&numbers).await?, [1, 2, 9, 9]);
/// # Ok(()) }
/// ```
pub struct DeviceBuffer<T> {
    pub(crate) region: BufferRegion,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// The region holds `len` elements, which are written before a user sees them.
    pub(crate) fn new(region: impl Into<BufferRegion>, len: usize) -> Self {
        let region = region.into();
        let element = PhantomData;
        Self {
            region,
            len,
            element,
        }
    }

    /// Returns a view that keeps the memory alive, but orders nothing.
    ///
    /// It is for a cache that kernels reach through a block table. Work that uses the view waits
    /// for no other work on this buffer, and no other work waits for it.
    ///
    /// # Safety
    ///
    /// The work that made the buffer must have been awaited. No two commands may use the same
    /// element, one of them to write it, unless something else orders them: one queue, a fence, or
    /// an `.await` in between. That goes for commands that use the buffer in other ways too.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let first = gpu.queue().await?;
    /// let second = gpu.queue().await?;
    /// let cache = first.alloc_zeroed::<u8>(4).await?;
    /// // SAFETY: the two queues write different elements.
    /// let (mut a, mut b) = unsafe { (cache.unordered(), cache.unordered()) };
    /// futures::try_join!(
    ///     first.run(|s| s.fill(&mut a.slice_mut(..2)?, 1)),
    ///     second.run(|s| s.fill(&mut b.slice_mut(2..)?, 2)),
    /// )?;
    /// assert_eq!(first.download(&cache).await?, [1, 1, 2, 2]);
    /// # Ok(()) }
    /// ```
    pub unsafe fn unordered(&self) -> ViewMut<'_, T> {
        self.region.marks().set_escaped();
        let mut all = self.operand();
        all.unordered = true;
        ViewMut(all, PhantomData)
    }
}

writable!(DeviceBuffer<T>);

impl<T: Pod> Source for DeviceBuffer<T> {
    type Element = T;

    fn operand(&self) -> Operand<'_> {
        Operand::whole(&self.region, self.len)
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer")
            .field("len", &self.len)
            .finish()
    }
}
