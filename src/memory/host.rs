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

/// An array of `T`s in pinned host memory, which both the host and the device can access.
///
/// Get one from the pool with [`Gpu::host_buffer`](crate::Gpu::host_buffer). The device copies to
/// and from it at full speed, and kernels can use it directly. A pooled buffer of 4 KiB or more
/// starts on a page boundary, as `O_DIRECT` needs.
///
/// The buffer does not implement `Deref`, because the device may be using the memory. Get a slice
/// from [`read`](Self::read) or [`write`](Self::write), which wait for conflicting work, or from
/// [`try_read`](Self::try_read) or [`try_write`](Self::try_write), which fail instead.
///
/// Dropping a buffer never blocks. Its memory returns to the pool once all work has finished with
/// it.
///
/// To use it in cudarc's copies, pass the buffer itself, as in `stream.memcpy_dtoh(&x, &mut host)`,
/// and not a slice of it. cudarc assumes that a plain slice is pageable memory, so it would return
/// before the copy has ended.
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
    pub(crate) cudarc_borrows: CudarcBorrows,
    len: usize,
    element: PhantomData<T>,
}

/// Values that cudarc's copy calls have borrowed through a buffer, kept alive until the borrow is
/// certain to be over.
pub(crate) struct CudarcBorrows(Mutex<Vec<Borrow>>);

/// The borrowed value, the thread that borrowed it, and the end of the copy that it was for.
type Borrow = (Arc<dyn Send + Sync>, ThreadId, Point);

impl CudarcBorrows {
    /// Keeps `borrow` alive for the calling thread's `copy`.
    ///
    /// This also drops the thread's earlier borrows whose copies have ended. Those of other threads
    /// stay, because those threads may still be inside cudarc's call.
    pub(crate) fn keep(&self, borrow: Arc<dyn Send + Sync>, copy: Point) {
        let this = thread::current().id();
        let mut cudarc_borrows = self.0.lock();
        let over =
            cudarc_borrows.extract_if(.., |(_, thread, copy)| *thread == this && copy.is_done());
        let over: Vec<_> = over.collect();
        cudarc_borrows.push((borrow, this, copy));
        // Unlocks first, so that no destructor runs under the lock.
        drop((cudarc_borrows, over));
    }
}

impl<T: Pod> HostBuffer<T> {
    pub(super) fn new(region: Arc<Region>, len: usize) -> Self {
        Self {
            region,
            cudarc_borrows: CudarcBorrows(Mutex::new(Vec::new())),
            len,
            element: PhantomData,
        }
    }

    /// Waits until no work is writing the buffer, and returns its contents.
    ///
    /// # Errors
    ///
    /// Fails if the contents came from work that failed: with
    /// [`Faulted`](crate::ErrorKind::Faulted) after a fault,
    /// [`Shutdown`](crate::ErrorKind::Shutdown) if a shutdown gave the work up, or
    /// [`Aborted`](crate::ErrorKind::Aborted) if they derive from a failed collective.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let numbers = queue.upload(&[1, 2, 3]).await?;
    /// let mut host = gpu.host_buffer::<i32>(3).await?;
    ///
    /// // Start a copy without awaiting its end.
    /// drop(queue.submit(|s| s.copy(&numbers, &mut host)).await?);
    /// assert_eq!(host.read().await?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    pub async fn read(&self) -> Result<&[T]> {
        self.region.free_for(Use::Read).await?;
        self.try_read()
    }

    /// Waits until no work is reading or writing the buffer, and returns its contents as a mutable
    /// slice.
    ///
    /// The call counts as overwriting the whole buffer: if the old contents derived from a failed
    /// collective, or from failed work on another `Gpu`, later reads no longer fail.
    ///
    /// # Errors
    ///
    /// Fails if work that was using the buffer cannot be shown to have ended: with
    /// [`Faulted`](crate::ErrorKind::Faulted) after a fault, or
    /// [`Shutdown`](crate::ErrorKind::Shutdown) if a shutdown gave the work up.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut host = gpu.host_buffer::<i32>(3).await?;
    /// host.write().await?.copy_from_slice(&[1, 2, 3]);
    ///
    /// let mut numbers = queue.alloc_zeroed::<i32>(3).await?;
    /// queue.run(|s| s.copy(&host, &mut numbers)).await?;
    /// assert_eq!(queue.download(&numbers).await?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    pub async fn write(&mut self) -> Result<&mut [T]> {
        self.region.free_for(Use::Write).await?;
        self.try_write()
    }

    /// Returns the contents without waiting, if no work is writing them.
    ///
    /// # Errors
    ///
    /// Fails with [`Busy`](crate::ErrorKind::Busy) if work is writing the buffer, or if its
    /// contents derive from a collective that may yet fail. Otherwise it fails as
    /// [`read`](Self::read) does.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::ErrorKind;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut host = gpu.host_buffer::<u8>(2).await?;
    /// let hold = simulator.hold(&queue);
    /// let filled = queue.submit(|s| s.fill(&mut host, 7)).await?;
    /// assert_eq!(host.try_read().unwrap_err().kind(), ErrorKind::Busy);
    ///
    /// hold.release();
    /// filled.await?;
    /// assert_eq!(host.try_read()?, [7, 7]);
    /// # Ok(()) }
    /// ```
    pub fn try_read(&self) -> Result<&[T]> {
        let start = self.region.host_pointer(Use::Read)?;
        // SAFETY: the memory is initialised, no work writes it, and new work would need `&mut self`.
        Ok(unsafe { slice::from_raw_parts(start, self.len) })
    }

    /// Returns the contents as a mutable slice without waiting, if no work is using them.
    ///
    /// Like [`write`](Self::write), this counts as overwriting the whole buffer after failed work.
    ///
    /// # Errors
    ///
    /// Fails with [`Busy`](crate::ErrorKind::Busy) if work is reading or writing the buffer.
    /// Otherwise it fails as `write` does.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// // No work has been given a new buffer, so there is nothing to wait for.
    /// let mut host = gpu.host_buffer::<u8>(3).await?;
    /// host.try_write()?[0] = 9;
    /// assert_eq!(host.try_read()?, [9, 0, 0]);
    /// # Ok(()) }
    /// ```
    pub fn try_write(&mut self) -> Result<&mut [T]> {
        let start = self.region.host_pointer(Use::Write)?;
        self.region.renew();
        // SAFETY: the memory is initialised, no work uses it, and new work would need to borrow `self`.
        Ok(unsafe { slice::from_raw_parts_mut(start, self.len) })
    }
}

#[cfg(feature = "bytes")]
impl<T: Pod> HostBuffer<T> {
    /// Converts the buffer into `bytes::Bytes` without copying it.
    ///
    /// The memory returns to the pool when the last clone of the `Bytes` is dropped, and counts
    /// against the [pinned limit](crate::GpuBuilder::pinned_limit) until then.
    ///
    /// # Errors
    ///
    /// Gives the buffer back whenever [`try_read`](Self::try_read) would fail, most often with
    /// [`Busy`](crate::ErrorKind::Busy) because work is writing it. To avoid that, await
    /// [`read`](Self::read) first.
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
        /// The owner behind the `Bytes`: the region, and its start as an integer so that it is
        /// `Send`.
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

/// A tuple of two to four buffer lengths, for [`Gpu::host_buffers`](crate::Gpu::host_buffers).
///
/// `B` is the tuple of [`HostBuffer`]s that the call returns, with one buffer for each length. This
/// trait is sealed.
///
/// # Examples
///
/// ```
/// use cuda_await::HostBuffer;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let (ids, scores): (HostBuffer<u32>, HostBuffer<f32>) = gpu.host_buffers((8, 64)).await?;
/// assert_eq!((ids.len(), scores.len()), (8, 64));
/// # Ok(()) }
/// ```
pub trait Lengths<B>: Send {
    #[doc(hidden)]
    fn take(self, pool: Pool<'_>) -> impl Future<Output = Result<B>> + Send;
}

/// The source of host buffers for requests of one priority. It is `pub` only because `Lengths`
/// mentions it, and as users cannot name it, it seals that trait.
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Pool<'a> {
    pools: &'a Pools,
    priority: Priority,
}

impl Pools {
    /// Returns the source of host buffers for requests of this `priority`.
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

/// Implements `Lengths` for one size of tuple.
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
