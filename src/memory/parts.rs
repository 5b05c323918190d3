//! Splitting and casting owned buffers, for both device and host buffers.
//!
//! Unlike a view, each part of a split buffer has a region and marks of its own, so work on one
//! part is not ordered with work on another.

use std::sync::Arc;

use bytemuck::Pod;

use crate::track::{Region, cast_len};
use crate::{DeviceBuffer, Error, HostBuffer, Refused, Result};

/// Returns how many chunks of `chunk` elements make up exactly `len`.
fn chunk_count(len: usize, chunk: usize) -> Result<usize> {
    if chunk > 0 && len.is_multiple_of(chunk) {
        return Ok(len / chunk);
    }
    let message = format!("{len} elements cannot be cut into whole chunks of {chunk}");
    Err(Error::invalid(message))
}

/// Adds the methods to `$buffer`. `$example` is the call that makes such a buffer in the examples.
macro_rules! parts {
    ($buffer:ident, $example:literal) => {
        impl<T: Pod> $buffer<T> {
            /// Splits the buffer in two at `at`. `self` keeps the elements before `at`, and the
            /// rest are returned.
            ///
            /// Nothing is copied. Each part is an ordinary buffer that is ordered on its own, so
            /// from now on work on one part does not wait for work on the other. The memory is
            /// freed once all parts have been dropped and their work has ended.
            ///
            /// # Errors
            ///
            /// The buffer is left as it was, and the error is:
            ///
            /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `at` is past the end, if a
            ///   [`Graph`](crate::Graph) holds the buffer, or if it is a module's variable.
            /// - [`Busy`](crate::ErrorKind::Busy) if a collective that uses the buffer has been
            ///   called but not yet issued.
            ///
            /// # Examples
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
            /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
            /// # let queue = gpu.queue().await?;
            #[doc = concat!("let mut front = ", $example, "::<u32>(8).await?;")]
            /// let mut back = front.split_off(6)?;
            /// queue.run(|s| s.fill(&mut back, 7)).await?;
            /// assert_eq!((front.len(), queue.download(&back).await?), (6, vec![7, 7]));
            /// # Ok(()) }
            /// ```
            pub fn split_off(&mut self, at: usize) -> Result<Self> {
                let back = self.slice(at..)?.len();
                let [front_region, back_region] = split::<T>(&self.region, [at, back])?
                    .try_into()
                    .unwrap_or_else(|_| unreachable!("there are two lengths"));
                *self = Self::new(front_region, at);
                Ok(Self::new(back_region, back))
            }

            /// Splits the buffer into independent buffers of `len` elements each, without copying.
            ///
            /// The parts behave like those of [`split_off`](Self::split_off).
            ///
            /// # Errors
            ///
            /// Gives the buffer back with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `len`
            /// is zero or does not divide the buffer's length, and with `split_off`'s error if the
            /// buffer cannot be split.
            ///
            /// # Examples
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
            /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
            /// # let queue = gpu.queue().await?;
            #[doc = concat!("let batch = ", $example, "::<f32>(12).await?;")]
            /// let rows = batch.into_chunks(4)?;
            /// assert_eq!((rows.len(), rows[0].len()), (3, 4));
            /// # Ok(()) }
            /// ```
            pub fn into_chunks(self, len: usize) -> Result<Vec<Self>, Refused<Self>> {
                let lens =
                    chunk_count(self.len(), len).map(|count| std::iter::repeat_n(len, count));
                match lens.and_then(|lens| split::<T>(&self.region, lens)) {
                    Ok(parts) => Ok(parts.into_iter().map(|part| Self::new(part, len)).collect()),
                    Err(error) => Err(Refused::new(error, self)),
                }
            }

            /// Reinterprets the buffer's bytes as elements of type `U`, without copying.
            ///
            /// # Errors
            ///
            /// Gives the buffer back with [`InvalidInput`](crate::ErrorKind::InvalidInput) if its
            /// size is not a whole number of `U`s, or if it is not aligned for `U`, as can happen
            /// to a part of a split buffer.
            ///
            /// # Examples
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
            /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
            /// # let queue = gpu.queue().await?;
            #[doc = concat!("let bytes = ", $example, "::<u8>(8).await?;")]
            /// let words = bytes.cast::<u32>()?;
            /// assert_eq!(words.len(), 2);
            /// # Ok(()) }
            /// ```
            pub fn cast<U: Pod>(self) -> Result<$buffer<U>, Refused<Self>> {
                match cast_len::<U>(self.region.address(), self.region.bytes()) {
                    Ok(len) => Ok($buffer::new(self.region, len)),
                    Err(error) => Err(Refused::new(error, self)),
                }
            }
        }
    };
}
parts!(DeviceBuffer, "queue.alloc_zeroed");
parts!(HostBuffer, "gpu.host_buffer");

/// Cuts `region` into parts with these numbers of `T`s.
fn split<T>(
    region: &Arc<Region>,
    lens: impl IntoIterator<Item = usize>,
) -> Result<Vec<Arc<Region>>> {
    region.split(lens.into_iter().map(|len| len * size_of::<T>()))
}
