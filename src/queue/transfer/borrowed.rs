//! Transfers of borrowed slices, which the calling task copies to and from staging.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::slice;

use bytemuck::Pod;

use super::pieces::{Arrivals, Transfer, WINDOW, piece_at};
use crate::encode::{Operand, require_same_len};
use crate::memory::{IfShort, write_past_cache, write_through_cache};
use crate::timeline::Access;
use crate::track::byte_size;
use crate::{DeviceBuffer, Error, ErrorKind, GpuFuture, Queue, Result, Source, Target};

/// A download of up to this many bytes is written through the CPU's cache, as the caller will
/// likely read it next. A larger one bypasses the cache.
const CACHED_DOWNLOAD: usize = 4 << 20;

/// An `upload` or `download` of up to this many bytes is a single submission. It uses the inline
/// pool, and so does not wait for staging.
const ONE_CLOSURE: usize = 256 << 10;

impl Queue {
    /// Copies a slice of any size into a new [`DeviceBuffer`].
    ///
    /// The calling task copies the data into pinned staging memory, and lets other tasks run after
    /// each MiB. Data in a [`HostBuffer`](crate::HostBuffer) needs no such copy, and
    /// [`upload_owned`](Self::upload_owned) makes it on several other threads.
    ///
    /// # Errors
    ///
    /// Fails with [`OutOfMemory`](ErrorKind::OutOfMemory) if the device or the queue's
    /// [grant](Self::charged_to) has too little left. The [errors of any transfer](Self#transfers)
    /// also apply.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future frees the new buffer.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let weights = queue.upload(&[0.5_f32; 1000]).await?;
    /// assert_eq!(weights.len(), 1000);
    /// # Ok(()) }
    /// ```
    pub async fn upload<T: Pod>(&self, from: &[T]) -> Result<DeviceBuffer<T>> {
        let len = from.len();
        let transfer = Transfer::begin(self, "upload")?;
        let bytes = byte_size::<T>(from.len())?;
        if bytes <= ONE_CLOSURE {
            let from: &[u8] = bytemuck::cast_slice(from);
            let attempt = || async {
                transfer
                    .admit()
                    .await?
                    .run(|s| s.upload_slice(from, IfShort::Wait))
            };
            let submitted = self
                .0
                .pools
                .device
                .until_it_fits(bytes, self.account(), attempt);
            return Ok(DeviceBuffer::new(submitted.await?.await?.region, len));
        }
        let buffer = transfer.allocate(bytes).await?;
        transfer
            .upload_slice(bytemuck::cast_slice(from), buffer.operand())
            .await?;
        Ok(DeviceBuffer::new(buffer.region, len))
    }

    /// Copies a slice into an existing buffer or view of the same length.
    ///
    /// The data moves as in [`upload`](Self::upload).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if the lengths differ, or if `to`
    /// belongs to another `Gpu`. The [errors of any transfer](Self#transfers) also apply.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the pieces that it has submitted are still copied, so the first
    /// part of `to` may be overwritten.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut x = queue.alloc_zeroed::<u32>(4).await?;
    /// queue.upload_into(&[8, 9], &mut x.slice_mut(2..)?).await?;
    /// assert_eq!(queue.download(&x).await?, [0, 0, 8, 9]);
    /// # Ok(()) }
    /// ```
    pub async fn upload_into<T: Pod>(
        &self,
        from: &[T],
        to: &mut impl Target<Element = T>,
    ) -> Result<()> {
        let to = to.operand();
        require_same_len(from.len(), to.len)?;
        let transfer = Transfer::begin(self, "upload")?;
        transfer.upload_slice(bytemuck::cast_slice(from), to).await
    }

    /// Copies a buffer or view of any size into a new `Vec`.
    ///
    /// The copy waits for earlier work that writes `from`, on any queue. The calling task copies
    /// the data out of pinned staging memory, and lets other tasks run after each MiB.
    /// [`Submission::download`](crate::Submission::download) needs no such copy, and
    /// [`download_owned_into`](Self::download_owned_into) makes it on several other threads.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if `from` belongs to another `Gpu`, and
    /// with [`OutOfMemory`](ErrorKind::OutOfMemory) if the host has no memory for the `Vec`. The
    /// [errors of any transfer](Self#transfers) also apply.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect on `from`.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let x = queue.upload(&[1, 2, 3]).await?;
    /// assert_eq!(queue.download(&x).await?, [1, 2, 3]);
    /// assert_eq!(queue.download(&x.slice(1..)?).await?, [2, 3]);
    /// # Ok(()) }
    /// ```
    pub async fn download<T: Pod>(&self, from: &impl Source<Element = T>) -> Result<Vec<T>> {
        let from = from.operand();
        if from.bytes <= ONE_CLOSURE {
            let transfer = Transfer::begin(self, "download")?;
            let submitted = transfer.admit().await?.run(|s| s.download_operand(from))?;
            return submitted.await;
        }
        let mut to = Vec::<T>::new();
        to.try_reserve_exact(from.len).map_err(|_| {
            let message = format!("the host has no memory for {} elements", from.len);
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        // SAFETY: the vector has room for that many bytes.
        let bytes = unsafe { slice::from_raw_parts_mut(to.as_mut_ptr().cast(), from.bytes) };
        self.download_bytes(from, bytes).await?;
        // SAFETY: all have been written, and any bytes are a `T`.
        unsafe { to.set_len(from.len) };
        Ok(to)
    }

    /// Copies a buffer or view into an existing slice of the same length.
    ///
    /// The data moves as in [`download`](Self::download).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if the lengths differ, or if `from`
    /// belongs to another `Gpu`. The [errors of any transfer](Self#transfers) also apply.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the first part of `to` may already have been written. Nothing
    /// writes to it after the drop.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let x = queue.upload(&[1, 2, 3]).await?;
    /// let mut values = [0; 3];
    /// queue.download_into(&x, &mut values).await?;
    /// assert_eq!(values, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    pub async fn download_into<T: Pod>(
        &self,
        from: &impl Source<Element = T>,
        to: &mut [T],
    ) -> Result<()> {
        let from = from.operand();
        require_same_len(from.len, to.len())?;
        // SAFETY: these are the slice's bytes, and only initialized ones are written to them.
        let bytes = unsafe { slice::from_raw_parts_mut(to.as_mut_ptr().cast(), from.bytes) };
        self.download_bytes(from, bytes).await
    }

    /// Downloads `from` piece by piece. On success, all of `to` is initialised.
    async fn download_bytes(&self, from: Operand<'_>, to: &mut [MaybeUninit<u8>]) -> Result<()> {
        let transfer = Transfer::begin(self, "download")?;
        let side = transfer.device_side(from, Access::Read).await?;
        let mut arrivals = Arrivals::new(&transfer, side.operand());
        let copy_all = async {
            while let Some((range, piece)) = arrivals.next().await? {
                let bytes = piece.bytes()?;
                let to = &mut to[range.clone()];
                if from.bytes <= CACHED_DOWNLOAD {
                    write_through_cache(to, bytes);
                } else {
                    write_past_cache(to, bytes);
                }
                // Give the staging back before yielding to other tasks.
                drop(piece);
                self.engine().pace(range.len()).await;
            }
            side.require_no_replay()
        };
        transfer.liveness.watch(copy_all).await
    }
}

impl Transfer<'_> {
    /// Uploads `from` piece by piece, with at most `WINDOW` pieces in flight.
    async fn upload_slice(&self, from: &[u8], to: Operand<'_>) -> Result<()> {
        let side = self.device_side(to, Access::Write).await?;
        let mut submitted = 0;
        let mut in_flight = VecDeque::<GpuFuture<()>>::new();
        while let Some(range) = piece_at(submitted, from.len()) {
            if in_flight.len() == WINDOW {
                in_flight.pop_front().expect("there are some").await?;
            }
            submitted = range.end;
            let bytes = &from[range.clone()];
            let to = side.operand().slice::<u8>(range)?;
            in_flight.push_back(self.upload_piece(bytes, to).await?);
            self.queue.engine().pace(bytes.len()).await;
        }
        for piece in in_flight {
            piece.await?;
        }
        self.finish_upload(side).await
    }
}
