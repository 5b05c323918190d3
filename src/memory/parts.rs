//! Splitting and casting whole buffers.

use std::sync::Arc;

use bytemuck::Pod;

use crate::track::{Region, cast_len};
use crate::{DeviceBuffer, Error, HostBuffer, Refused, Result};

fn chunk_count(len: usize, chunk: usize) -> Result<usize> {
    if chunk > 0 && len.is_multiple_of(chunk) {
        return Ok(len / chunk);
    }
    let message = format!("{len} elements cannot be cut into whole chunks of {chunk}");
    Err(Error::invalid(message))
}

macro_rules! parts {
    ($buffer:ident, $example:literal) => {
        impl<T: Pod> $buffer<T> {
            /// Splits the buffer in two: it keeps the elements before `at`, and returns the rest.
            ///
            /// Nothing is copied. Each part is an ordinary buffer, and orders only its own use, so
            /// work on one never waits for later work on the other. The memory is freed after the
            /// last part and its work.
            ///
            /// # Errors
            ///
            /// Leaves the buffer as it was if `at` is past its end, a [`Graph`](crate::Graph) holds
            /// it, or it is a module's variable.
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

            /// Splits the buffer into parts of `len` elements each, as
            /// [`split_off`](Self::split_off) does.
            ///
            /// # Errors
            ///
            /// Gives the buffer back if `len` is zero or does not divide its length, or
            /// `split_off` would refuse it.
            pub fn into_chunks(self, len: usize) -> Result<Vec<Self>, Refused<Self>> {
                let lens =
                    chunk_count(self.len(), len).map(|count| std::iter::repeat_n(len, count));
                match lens.and_then(|lens| split::<T>(&self.region, lens)) {
                    Ok(parts) => Ok(parts.into_iter().map(|part| Self::new(part, len)).collect()),
                    Err(error) => Err(Refused::new(error, self)),
                }
            }

            /// Turns this into a buffer of the same bytes, with elements of another type.
            ///
            /// # Errors
            ///
            /// Gives the buffer back if its bytes are not a whole number of `U`s, or it is a part
            /// that is not aligned for them.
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

fn split<T>(
    region: &Arc<Region>,
    lens: impl IntoIterator<Item = usize>,
) -> Result<Vec<Arc<Region>>> {
    region.split(lens.into_iter().map(|len| len * size_of::<T>()))
}
