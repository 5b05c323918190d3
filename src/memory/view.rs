use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::{Source, Target};
use crate::encode::Operand;

/// A borrowed range of a buffer, which the device can read.
///
/// Get one from the `slice` method of a buffer or of another view, such as
/// [`DeviceBuffer::slice`](crate::DeviceBuffer::slice).
///
/// Ordering is tracked for whole buffers, so work that uses a view counts as using all of its
/// buffer. To use parts independently, split the buffer with
/// [`split_off`](crate::DeviceBuffer::split_off).
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// let numbers = queue.upload(&[1, 2, 3, 4]).await?;
/// let middle = numbers.slice(1..3)?;
/// assert_eq!(queue.download(&middle).await?, [2, 3]);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy)]
pub struct View<'a, T>(pub(super) Operand<'a>, pub(super) PhantomData<&'a [T]>);

/// A mutably borrowed range of a buffer, which the device can read and write.
///
/// Get one from the `slice_mut` or `split_at_mut` method of a buffer or of another `ViewMut`, such
/// as [`DeviceBuffer::slice_mut`](crate::DeviceBuffer::slice_mut).
///
/// Ordering is tracked for whole buffers, so work that uses a view counts as using all of its
/// buffer. To use parts independently, split the buffer with
/// [`split_off`](crate::DeviceBuffer::split_off).
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// let mut numbers = queue.upload(&[1, 2, 3, 4]).await?;
/// let mut tail = numbers.slice_mut(2..)?;
/// queue.upload_into(&[7, 8], &mut tail).await?;
/// assert_eq!(queue.download(&numbers).await?, [1, 2, 7, 8]);
/// # Ok(()) }
/// ```
pub struct ViewMut<'a, T>(pub(super) Operand<'a>, pub(super) PhantomData<&'a mut [T]>);

/// Adds the methods that all buffers and views have.
macro_rules! readable {
    ($type:ty) => {
        impl<T: bytemuck::Pod> $type {
            /// Returns the number of elements.
            pub fn len(&self) -> usize {
                self.operand().len
            }

            /// Returns whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Returns the address at which the device sees the first element, to pass to other
            /// code.
            ///
            /// The crate cannot see uses of the address, so it neither orders them nor keeps the
            /// memory alive for them. Inside a closure, prefer
            /// [`Submission::device_ref`](crate::Submission::device_ref), which does both.
            ///
            /// # Examples
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
            /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
            /// # let queue = gpu.queue().await?;
            /// let numbers = queue.alloc_zeroed::<u32>(4).await?;
            /// assert_eq!(numbers.slice(1..)?.address(), numbers.address() + 4);
            /// # Ok(()) }
            /// ```
            pub fn address(&self) -> u64 {
                // Uses of the address leave no marks, so the pool must not trust the marks to reuse
                // the memory early.
                let operand = self.operand();
                operand
                    .region()
                    .inspect(|region| $crate::track::Tracked::marks(&***region).set_escaped());
                operand.address()
            }

            /// Returns a read-only view of a range of the elements.
            ///
            /// # Errors
            ///
            /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range is out of
            /// bounds, or ends before it starts.
            ///
            /// # Examples
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
            /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
            /// # let queue = gpu.queue().await?;
            /// let numbers = queue.upload(&[1, 2, 3, 4]).await?;
            /// assert_eq!(queue.download(&numbers.slice(2..)?).await?, [3, 4]);
            /// assert!(numbers.slice(..5).is_err());
            /// # Ok(()) }
            /// ```
            pub fn slice(
                &self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::View<'_, T>> {
                let part = self.operand().slice::<T>(range)?;
                Ok($crate::memory::view::View(part, std::marker::PhantomData))
            }
        }
    };
}

/// Adds the methods of `readable!`, and those that only writable buffers and views have.
macro_rules! writable {
    ($type:ty) => {
        $crate::memory::view::readable!($type);

        impl<T: bytemuck::Pod> $type {
            /// Returns a writable view of a range of the elements.
            ///
            /// # Errors
            ///
            /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range is out of
            /// bounds, or ends before it starts.
            ///
            /// # Examples
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
            /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
            /// # let queue = gpu.queue().await?;
            /// let mut numbers = queue.upload(&[1, 2, 3, 4]).await?;
            /// queue.run(|s| s.fill(&mut numbers.slice_mut(..2)?, 0)).await?;
            /// assert_eq!(queue.download(&numbers).await?, [0, 0, 3, 4]);
            /// # Ok(()) }
            /// ```
            pub fn slice_mut(
                &mut self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::ViewMut<'_, T>> {
                let part = Self::operand(self).slice::<T>(range)?;
                Ok($crate::memory::view::ViewMut(
                    part,
                    std::marker::PhantomData,
                ))
            }

            /// Returns two writable views: one of the elements before `at`, and one of the rest.
            ///
            /// This lets a single command take two parts of the same buffer.
            ///
            /// # Errors
            ///
            /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `at` is past the end.
            ///
            /// # Examples
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
            /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
            /// # let queue = gpu.queue().await?;
            /// let mut numbers = queue.upload(&[1, 2, 0, 0]).await?;
            /// let (front, mut back) = numbers.split_at_mut(2)?;
            /// queue.run(|s| s.copy(&front, &mut back)).await?;
            /// assert_eq!(queue.download(&numbers).await?, [1, 2, 1, 2]);
            /// # Ok(()) }
            /// ```
            pub fn split_at_mut(
                &mut self,
                at: usize,
            ) -> $crate::Result<($crate::ViewMut<'_, T>, $crate::ViewMut<'_, T>)> {
                let view = |part| $crate::memory::view::ViewMut(part, std::marker::PhantomData);
                let all = Self::operand(self);
                Ok((view(all.slice::<T>(..at)?), view(all.slice::<T>(at..)?)))
            }
        }

        impl<T: bytemuck::Pod> Target for $type {}
    };
}
pub(super) use {readable, writable};

readable!(View<'_, T>);
writable!(ViewMut<'_, T>);

/// Adds what the two view types have and buffers do not share.
macro_rules! views {
    ($($view:ident),*) => {$(
        impl<'a, T: Pod> $view<'a, T> {
            /// Reinterprets the view's bytes as elements of type `U`.
            ///
            /// # Errors
            ///
            /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the view's size is
            /// not a whole number of `U`s, or if its start is not aligned for `U`.
            ///
            /// # Examples
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
            /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
            /// # let queue = gpu.queue().await?;
            /// let floats = queue.upload(&[0.0_f32, 1.0]).await?;
            /// let bits = floats.slice(1..)?.cast::<u32>()?;
            /// assert_eq!(queue.download(&bits).await?, [1.0_f32.to_bits()]);
            /// # Ok(()) }
            /// ```
            pub fn cast<U: Pod>(self) -> crate::Result<$view<'a, U>> {
                Ok($view(self.0.cast::<U>()?, PhantomData))
            }
        }

        impl<T: Pod> Source for $view<'_, T> {
            type Element = T;

            fn operand(&self) -> Operand<'_> {
                self.0
            }
        }

        impl<T> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($view)).field("len", &self.0.len).finish()
            }
        }
    )*};
}
views!(View, ViewMut);
