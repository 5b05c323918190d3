//! Copying plain slices through pinned staging, a piece at a time.
//!
//! The device never sees the caller's slice, so cancelling cannot leave it in use.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytemuck::Pod;
use tokio::task::yield_now;

use super::{Queue, Submission};
use crate::memory::{self, Allocation, Operand, PIECE_BYTES, Piece, require_same_len};
use crate::poller::{Origin, Place, Turn};
use crate::{DeviceBuffer, Error, ErrorKind, GpuFuture, Result, Source, Target};

/// The pieces that one transfer keeps in flight.
const WINDOW: usize = 4;

fn pieces(bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let piece = move |start: usize| start..bytes.min(start + PIECE_BYTES);
    (0..bytes).step_by(PIECE_BYTES).map(piece)
}

impl Queue {
    /// Copies a slice into a new buffer on the device.
    ///
    /// It goes through pinned staging, and lets other tasks run after each MiB. A
    /// [`HostBuffer`](crate::HostBuffer) spares that copy.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future frees the new buffer.
    pub async fn upload<T: Pod>(&self, from: &[T]) -> Result<DeviceBuffer<T>> {
        let allocate =
            |s: &Submission| DeviceBuffer::uninit(&self.0.pools.device, &s.work, from.len());
        let mut buffer = self.submit(allocate).label("upload").await?.into_payload();
        self.upload_into(from, &mut buffer).await?;
        Ok(buffer)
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
        let from: &[u8] = bytemuck::cast_slice(from);
        let mut in_flight = VecDeque::<GpuFuture<()>>::new();
        for range in pieces(from.len()) {
            if let Some(oldest) = in_flight.pop_front_if(|_| range.start >= WINDOW * PIECE_BYTES) {
                oldest.await?;
            }
            let (bytes, to) = (&from[range.clone()], to.as_bytes().slice::<u8>(range)?);
            let copy = |s: &Submission, mut staged| {
                memory::copy(&s.work, Piece::stage(&mut staged, bytes), to)
            };
            in_flight.push_back(self.submit_piece("upload", bytes.len(), copy).await?.1);
            if bytes.len() == PIECE_BYTES {
                yield_now().await;
            }
        }
        for piece in in_flight {
            piece.await?;
        }
        Ok(())
    }

    /// Copies a buffer or view into a new `Vec`.
    ///
    /// It goes through pinned staging, and lets other tasks run after each MiB.
    /// [`Submission::download`] spares that copy.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect on `from`.
    pub async fn download<T: Pod>(&self, from: &impl Source<Element = T>) -> Result<Vec<T>> {
        let len = from.operand().len;
        let mut to = bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
            let message = format!("the host has no memory for {len} elements");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        self.download_into(from, &mut to).await?;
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
        let to: &mut [u8] = bytemuck::cast_slice_mut(to);
        let (mut to_submit, mut in_flight) = (pieces(to.len()), VecDeque::new());
        for target in to.chunks_mut(PIECE_BYTES) {
            for range in to_submit.by_ref().take(WINDOW - in_flight.len()) {
                let from = from.as_bytes().slice::<u8>(range)?;
                let copy = |s: &Submission, staged| {
                    memory::copy(&s.work, from, Operand::whole(&staged, from.len))?;
                    Ok(self.0.pools.staging.expect(staged))
                };
                in_flight.push_back(self.submit_piece("download", from.len, copy).await?);
            }
            let (piece, copied) = in_flight.pop_front().expect("each chunk has its piece");
            copied.await?;
            piece.copy_to(target)?;
            drop(piece);
            if target.len() == PIECE_BYTES {
                yield_now().await;
            }
        }
        Ok(())
    }

    /// Runs `copy` once it has both the turn and staging. It holds neither while it waits for the
    /// other, as this future may never be polled again.
    async fn submit_piece<T>(
        &self,
        label: &'static str,
        bytes: usize,
        copy: impl FnOnce(&Submission, Arc<Allocation>) -> Result<T>,
    ) -> Result<(T, GpuFuture<()>)> {
        let (lane, staging) = (self.lane(), &self.0.pools.staging);
        let origin = Origin::new(lane, label);
        let (mut for_room, mut for_staging) = (Place::new(lane.room()), staging.place());
        let both = poll_fn(|cx| {
            let turn = ready!(Turn::poll_take(lane, &mut for_room.waiter, cx))?;
            let staged = ready!(staging.poll_take(&mut for_staging, bytes, cx))?;
            Poll::Ready(Ok::<_, Error>((turn, staged)))
        });
        let (turn, staged) = both.await?;
        origin.admitted(lane);
        let mut value = None;
        let copy = |s: &Submission| copy(s, staged).map(|made| value = Some(made));
        let copied = Submission::run(self.clone(), turn, origin, false, copy)?;
        Ok((value.expect("the closure succeeded"), copied))
    }
}
