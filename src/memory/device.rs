//! Buffers in device memory.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::view::writable;
use super::{DevicePool, Source, Target};
use crate::Result;
use crate::encode::{Encoder, Operand};
use crate::track::{Region, byte_size};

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
    pub(crate) region: Arc<Region>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// The region holds `len` elements, which are written before a user sees them.
    pub(crate) fn new(region: Arc<Region>, len: usize) -> Self {
        let element = PhantomData;
        Self {
            region,
            len,
            element,
        }
    }

    pub(crate) fn uninit(pool: &Arc<DevicePool>, encoder: &Encoder, len: usize) -> Result<Self> {
        Ok(Self::new(
            pool.allocate(encoder, byte_size::<T>(len)?)?,
            len,
        ))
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
