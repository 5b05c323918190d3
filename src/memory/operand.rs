use std::sync::Arc;

use bytemuck::Pod;

use crate::encode::Operand;

/// Memory that the device can read.
///
/// This trait is sealed. It covers [`DeviceBuffer`](crate::DeviceBuffer),
/// [`HostBuffer`](crate::HostBuffer), [`View`](crate::View), [`ViewMut`](crate::ViewMut),
/// [`Slot`](crate::Slot), references and `Arc`s of these, and cudarc's `Arc<CudaSlice<T>>`.
///
/// # Examples
///
/// ```
/// use cuda_await::{Queue, Result, Source};
///
/// async fn sum(queue: &Queue, values: &impl Source<Element = u32>) -> Result<u32> {
///     Ok(queue.download(values).await?.iter().sum())
/// }
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// let numbers = queue.upload(&[1, 2, 3]).await?;
/// assert_eq!(sum(&queue, &numbers).await?, 6);
/// assert_eq!(sum(&queue, &numbers.slice(1..)?).await?, 5);
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    message = "the device cannot safely read `{Self}`",
    note = "give a plain slice to `upload` first, as in `s.copy(&s.upload(values)?, ..)`; \
            put a `CudaSlice` in an `Arc`, \
            or convert it with `Gpu::adopt_slice`"
)]
pub trait Source {
    /// The type of its elements.
    type Element: Pod;

    #[doc(hidden)]
    fn operand(&self) -> Operand<'_>;
}

/// Memory that the device can write.
///
/// This trait is sealed. It covers [`DeviceBuffer`](crate::DeviceBuffer),
/// [`HostBuffer`](crate::HostBuffer), [`ViewMut`](crate::ViewMut), [`Slot`](crate::Slot), and
/// mutable references to these.
///
/// # Examples
///
/// ```
/// use cuda_await::{Queue, Result, Target};
///
/// async fn clear(queue: &Queue, values: &mut impl Target<Element = u32>) -> Result<()> {
///     queue.run(|s| s.fill(values, 0)).await
/// }
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// let mut numbers = queue.upload(&[1, 2, 3]).await?;
/// clear(&queue, &mut numbers.slice_mut(..2)?).await?;
/// assert_eq!(queue.download(&numbers).await?, [0, 0, 3]);
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    message = "the device cannot safely write `{Self}`",
    note = "fill a plain slice with `Queue::download_into`; \
            convert a `CudaSlice` with `Gpu::adopt_slice`"
)]
pub trait Target: Source {}

impl<S: Source> Source for &S {
    type Element = S::Element;

    fn operand(&self) -> Operand<'_> {
        S::operand(self)
    }
}

impl<S: Source> Source for &mut S {
    type Element = S::Element;

    fn operand(&self) -> Operand<'_> {
        S::operand(self)
    }
}

impl<S: Source> Source for Arc<S> {
    type Element = S::Element;

    fn operand(&self) -> Operand<'_> {
        S::operand(self)
    }
}

impl<S: Target> Target for &mut S {}
