//! Buffers in pinned host memory.

use std::marker::PhantomData;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::{fmt, slice};

use bytemuck::Pod;

use super::view::writable;
use super::{Pools, Source, Target};
use crate::encode::Operand;
use crate::sync::Mutex;
use crate::timeline::Point;
use crate::track::{Region, Use, byte_size};
use crate::{Priority, Result};

/// An array in pooled, pinned host memory, from [`Gpu::host_buffer`](crate::Gpu::host_buffer).
///
/// The device copies it at full speed, and kernels can use it directly. Every way to a slice first
/// checks that no work conflicts, so there is no `Deref`. One of 4 KiB or more starts on a page, as
/// `O_DIRECT` needs. Dropping it never blocks, and its memory
/// returns to the pool once all work has finished with it.
///
/// To use it in cudarc's copies, pass the buffer itself, as in `stream.memcpy_dtoh(&x, &mut host)`.
/// They take a plain slice for pageable memory, and so return before a copy of this one has ended.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let mut host = gpu.host_buffer::<u32>(3).await?;
/// host.write().await?.copy_from_slice(&[1, 2, 3]);
///
/// let work = gpu.submit(|s| s.fill(&mut host.slice_mut(..1)?, 7)).await?;
/// drop(work);
/// // The work still runs, and `read` waits for it.
/// assert_eq!(host.read().await?, [7, 2, 3]);
/// # Ok(()) }
/// ```
pub struct HostBuffer<T> {
    pub(crate) region: Arc<Region>,
    pub(crate) loans: Loans,
    len: usize,
    element: PhantomData<T>,
}

/// What cudarc's calls have borrowed from a buffer, each with its thread and the end of its copy.
pub(crate) struct Loans(Mutex<Vec<Loan>>);

type Loan = (Arc<dyn Send + Sync>, ThreadId, Point);

impl Loans {
    /// Also drops this thread's earlier loans whose copies have ended.
    pub(crate) fn keep(&self, loan: Arc<dyn Send + Sync>, copy: Point) {
        let this = thread::current().id();
        let mut loans = self.0.lock();
        let over = loans.extract_if(.., |(_, thread, copy)| *thread == this && copy.is_done());
        let over: Vec<_> = over.collect();
        loans.push((loan, this, copy));
        drop((loans, over));
    }
}

impl<T: Pod> HostBuffer<T> {
    pub(super) fn new(region: Arc<Region>, len: usize) -> Self {
        Self {
            region,
            loans: Loans(Mutex::new(Vec::new())),
            len,
            element: PhantomData,
        }
    }

    /// Waits until no work is writing the buffer, and returns its contents.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn read(&self) -> Result<&[T]> {
        self.region.free_for(Use::Read).await?;
        self.try_read()
    }

    /// Waits until no work is using the buffer, and returns its contents to change.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn write(&mut self) -> Result<&mut [T]> {
        self.region.free_for(Use::Write).await?;
        self.try_write()
    }

    /// Returns the contents, or [`Busy`](crate::ErrorKind::Busy) if work is writing them.
    pub fn try_read(&self) -> Result<&[T]> {
        let start = self.region.host_pointer(Use::Read)?;
        // SAFETY: the memory is initialised, no work writes it, and new work would need `&mut self`.
        Ok(unsafe { slice::from_raw_parts(start, self.len) })
    }

    /// Returns the contents to change, or [`Busy`](crate::ErrorKind::Busy) if work is using them.
    ///
    /// Like [`write`](Self::write), this counts as writing the buffer anew after failed work.
    pub fn try_write(&mut self) -> Result<&mut [T]> {
        let start = self.region.host_pointer(Use::Write)?;
        self.region.renew();
        // SAFETY: the memory is initialised, no work uses it, and new work would need to borrow `self`.
        Ok(unsafe { slice::from_raw_parts_mut(start, self.len) })
    }
}

#[cfg(feature = "bytes")]
impl<T: Pod> HostBuffer<T> {
    /// Turns this into `Bytes`, with no copy. The memory returns to the pool with the last clone,
    /// and counts against the [limit](crate::GpuBuilder::pinned_limit) until then.
    ///
    /// # Errors
    ///
    /// Gives the buffer back if work is writing it. Await [`read`](Self::read) first.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let mut host = gpu.host_buffer::<u8>(3).await?;
    /// gpu.run(|s| s.fill(&mut host, b'a')).await?;
    /// assert_eq!(host.into_bytes()?, "aaa");
    /// # Ok(()) }
    /// ```
    pub fn into_bytes(self) -> Result<bytes::Bytes, crate::Refused<Self>> {
        struct Readable(Arc<Region>, usize);
        impl AsRef<[u8]> for Readable {
            fn as_ref(&self) -> &[u8] {
                // SAFETY: no work was writing the memory, and its buffer is gone.
                unsafe { slice::from_raw_parts(self.1 as *const u8, self.0.bytes()) }
            }
        }
        match self.region.host_pointer::<u8>(Use::Read) {
            Ok(start) => Ok(bytes::Bytes::from_owner(Readable(
                self.region,
                start as usize,
            ))),
            Err(error) => Err(crate::Refused::new(error, self)),
        }
    }
}

writable!(HostBuffer<T>);

impl<T: Pod> Source for HostBuffer<T> {
    type Element = T;

    fn operand(&self) -> Operand<'_> {
        Operand::whole(&self.region, self.len)
    }
}

impl<T> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBuffer")
            .field("len", &self.len)
            .finish()
    }
}

/// A tuple of two to four lengths, for [`Gpu::host_buffers`](crate::Gpu::host_buffers).
///
/// This trait is sealed. `B` is a tuple of as many [`HostBuffer`]s.
pub trait Lengths<B>: Send {
    #[doc(hidden)]
    fn take(self, pool: Pool<'_>) -> impl Future<Output = Result<B>> + Send;
}

#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Pool<'a> {
    pools: &'a Pools,
    priority: Priority,
}

impl Pools {
    /// Where a request of this `priority` gets its host buffers.
    pub(crate) fn host(&self, priority: Priority) -> Pool<'_> {
        Pool {
            pools: self,
            priority,
        }
    }
}

impl Pool<'_> {
    async fn take_zeroed<const N: usize>(self, sizes: [usize; N]) -> Result<[Arc<Region>; N]> {
        let high_pool = self.pools.high_pool_for(self.priority);
        self.pools.pinned.take_zeroed(sizes, high_pool).await
    }

    pub(crate) async fn buffer<T: Pod>(self, len: usize) -> Result<HostBuffer<T>> {
        let [region] = self.take_zeroed([byte_size::<T>(len)?]).await?;
        Ok(HostBuffer::new(region, len))
    }

    pub(crate) async fn buffers<B>(self, lengths: impl Lengths<B>) -> Result<B> {
        lengths.take(self).await
    }
}

macro_rules! lengths {
    ($($index:tt $name:ident $element:ident $length:ty),*) => {
        impl<$($element: Pod),*> Lengths<($(HostBuffer<$element>),*)> for ($($length),*) {
            async fn take(self, pool: Pool<'_>) -> Result<($(HostBuffer<$element>),*)> {
                let sizes = [$(byte_size::<$element>(self.$index)?),*];
                let [$($name),*] = pool.take_zeroed(sizes).await?;
                Ok(($(HostBuffer::new($name, self.$index)),*))
            }
        }
    };
}
lengths!(0 a A usize, 1 b B usize);
lengths!(0 a A usize, 1 b B usize, 2 c C usize);
lengths!(0 a A usize, 1 b B usize, 2 c C usize, 3 d D usize);
