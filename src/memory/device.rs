//! Buffers in device memory.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::view::writable;
use super::{Source, Target, ViewMut};
use crate::encode::Operand;
use crate::track::{BufferRegion, Tracked};

/// An array of `T`s in device memory.
///
/// Create one with [`Queue::upload`](crate::Queue::upload),
/// [`Queue::alloc_zeroed`](crate::Queue::alloc_zeroed),
/// [`Submission::alloc_zeroed`](crate::Submission::alloc_zeroed) or
/// [`Gpu::adopt_slice`](crate::Gpu::adopt_slice).
///
/// A buffer can be used on any queue of its `Gpu` without manual synchronization. If two queues use
/// it and either of them writes, the later work waits for the earlier on the device.
///
/// Dropping a buffer never blocks, and is safe while work is using it: the memory is freed once all
/// such work has ended.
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
    /// The memory. Dropping this handle tells the pool that the block may soon be reused.
    pub(crate) region: BufferRegion,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// Wraps a region of `len` elements. The caller makes sure that they are written before a user
    /// can read them.
    pub(crate) fn new(region: impl Into<BufferRegion>, len: usize) -> Self {
        let region = region.into();
        let element = PhantomData;
        Self {
            region,
            len,
            element,
        }
    }

    /// Returns a view that keeps the memory alive, but opts out of automatic ordering.
    ///
    /// Work that uses the view waits for no other work on this buffer, and no other work waits for
    /// it. Use it when several queues work on different elements of one buffer at the same time, as
    /// with a paged cache that kernels reach through a block table.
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
        // Uses of the view leave no marks, so the pool must not trust the marks to reuse the memory
        // early.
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
