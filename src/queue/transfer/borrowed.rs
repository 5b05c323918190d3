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

/// A download up to this size stays in the cache, as its caller will likely read it next.
const CACHED_DOWNLOAD: usize = 4 << 20;

/// An upload or a download of up to this size is one closure, and needs no share of the staging.
const ONE_CLOSURE: usize = 256 << 10;

impl Queue {
    /// Copies a slice into a new buffer on the device.
    ///
    /// It goes through pinned staging, and lets other tasks run after each MiB. A
    /// [`HostBuffer`](crate::HostBuffer) spares that copy, and [`upload_owned`](Self::upload_owned)
    /// makes it on other threads.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future frees the new buffer.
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

    /// Copies a slice into a buffer or view of the same length.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the first part of `to` may still be written.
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

    /// Copies a buffer or view into a new `Vec`.
    ///
    /// It goes through pinned staging, and lets other tasks run after each MiB.
    /// [`Submission::download`](crate::Submission::download) spares that copy, and
    /// [`download_owned_into`](Self::download_owned_into) makes it on other threads.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect on `from`.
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

    /// Copies a buffer or view into a slice of the same length.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the first part of `to` may have been written. It is not written
    /// after that.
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

    async fn download_bytes(&self, from: Operand<'_>, to: &mut [MaybeUninit<u8>]) -> Result<()> {
        let transfer = Transfer::begin(self, "download")?;
        let side = transfer.device_side(from, Access::Read).await?;
        let mut arrivals = Arrivals::new(&transfer, side.operand());
        let copy_all = async {
            while let Some((range, piece)) = arrivals.next().await? {
                let bytes = piece.bytes()?;
                let to = &mut to[range.clone()];
                match from.bytes <= CACHED_DOWNLOAD {
                    true => write_through_cache(to, bytes),
                    false => write_past_cache(to, bytes),
                }
                drop(piece);
                self.engine().pace(range.len()).await;
            }
            side.require_no_replay()
        };
        transfer.liveness.watch(copy_all).await
    }
}

impl Transfer<'_> {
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
