//! Copying plain slices through pinned staging, a piece at a time.
//!
//! The device never sees the caller's slice, so cancelling cannot leave it in use. A shutdown
//! lets a transfer that has begun submit the rest of its pieces.
//!
//! A graph uses buffers that it does not borrow, so it could be replayed between two pieces. A
//! transfer of such a buffer goes through a temporary one on the device, in one copy.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytemuck::Pod;

use super::admission::{Admission, Admitted, Destination};
use super::{Queue, Submission};
use crate::encode::{Operand, require_same_len};
use crate::forecast::tuning::{OFFLOADED_ALLOCATION, PIECE_BYTES, WINDOW};
use crate::memory::{Piece, StagingWaiter};
use crate::runtime::Phase;
use crate::timeline::Access;
use crate::track::{Region, Tracked, byte_size};
use crate::{DeviceBuffer, Error, ErrorKind, GpuFuture, Result, Source, Target};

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
        let _transfer = self.engine().health.begin_transfer()?;
        let buffer = self.allocate("upload", byte_size::<T>(from.len())?).await?;
        self.upload_pieces(bytemuck::cast_slice(from), buffer.operand())
            .await?;
        Ok(DeviceBuffer::new(buffer.region, from.len()))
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
        let (from, to) = (bytemuck::cast_slice(from), to.as_bytes());
        let _transfer = self.engine().health.begin_transfer()?;
        let replays = replays(to, Access::Write);
        let Some(temporary) = self.temporary("upload", to, replays).await? else {
            self.upload_pieces(from, to).await?;
            return require_no_replay(to, replays);
        };
        self.upload_pieces(from, temporary.operand()).await?;
        let admitted = self.admit("upload").await?;
        admitted
            .run(|s| s.encoder.copy(temporary.operand(), to))?
            .await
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
        let (from, to) = (from.as_bytes(), bytemuck::cast_slice_mut(to));
        let _transfer = self.engine().health.begin_transfer()?;
        let replays = replays(from, Access::Read);
        let Some(temporary) = self.temporary("download", from, replays).await? else {
            self.download_pieces(from, to).await?;
            return require_no_replay(from, replays);
        };
        let admitted = self.admit("download").await?;
        admitted
            .run(|s| s.encoder.copy(from, temporary.operand()))?
            .into_payload();
        self.download_pieces(temporary.operand(), to).await
    }

    async fn upload_pieces(&self, from: &[u8], to: Operand<'_>) -> Result<()> {
        let mut in_flight = VecDeque::<GpuFuture<()>>::new();
        for range in pieces(from.len()) {
            if let Some(oldest) = in_flight.pop_front_if(|_| range.start >= WINDOW * PIECE_BYTES) {
                oldest.await?;
            }
            let (bytes, to) = (&from[range.clone()], to.slice::<u8>(range)?);
            let staged = self.admit_piece("upload", bytes.len(), true).await?;
            let (admitted, mut staged) = staged.expect("it waited");
            staged.host_bytes()?.copy_from_slice(bytes);
            let staged = Arc::new(staged);
            let from = Operand::whole(&staged, bytes.len());
            in_flight.push_back(admitted.run(|s| s.encoder.copy(from, to))?);
            drop(staged);
            self.engine().pace(bytes.len()).await;
        }
        for piece in in_flight {
            piece.await?;
        }
        Ok(())
    }

    async fn download_pieces(&self, from: Operand<'_>, to: &mut [u8]) -> Result<()> {
        let mut to_submit = pieces(to.len()).peekable();
        let mut in_flight = VecDeque::<(Arc<Piece>, GpuFuture<()>)>::new();
        for target in to.chunks_mut(PIECE_BYTES) {
            // A download that holds staging never waits for more, or many could wait for each other.
            while let Some(range) = to_submit
                .peek()
                .filter(|_| in_flight.len() < WINDOW)
                .cloned()
                && let Some((admitted, staged)) = self
                    .admit_piece("download", range.len(), in_flight.is_empty())
                    .await?
            {
                let (from, staged) = (from.slice::<u8>(range)?, Arc::new(staged));
                let to = Operand::whole(&staged, from.len);
                let copied = admitted.run(|s| s.encoder.copy(from, to))?;
                in_flight.push_back((self.0.staging.piece(staged), copied));
                to_submit.next();
            }
            let (piece, copied) = in_flight.pop_front().expect("each chunk has its piece");
            copied.await?;
            piece.copy_to(target)?;
            drop(piece);
            self.engine().pace(target.len()).await;
        }
        Ok(())
    }

    fn transfer_admission(&self, label: &'static str) -> Admission {
        let mut admission = Admission::new(Destination::Queue(self.clone()), Phase::Closed);
        admission.label = label;
        admission
    }

    async fn admit(&self, label: &'static str) -> Result<Admitted> {
        let mut admission = self.transfer_admission(label);
        poll_fn(|cx| admission.poll(cx)).await
    }

    /// Takes the turn and staging together. It holds neither while it waits for the other, as this
    /// future may never be polled again. Gives nothing if there is no staging and it may not `wait`.
    async fn admit_piece(
        &self,
        label: &'static str,
        bytes: usize,
        wait: bool,
    ) -> Result<Option<(Admitted, Region)>> {
        let (mut admission, mut waiter) = (self.transfer_admission(label), StagingWaiter::new());
        poll_fn(|cx| {
            let admitted = ready!(admission.poll(cx))?;
            match self.0.staging.poll_take(&mut waiter, bytes, cx)? {
                Poll::Ready(staged) => Poll::Ready(Ok(Some((admitted, staged)))),
                Poll::Pending if !wait => Poll::Ready(Ok(None)),
                Poll::Pending => {
                    admission.retry(admitted);
                    Poll::Pending
                }
            }
        })
        .await
    }

    /// Allocates uninitialised memory, without waiting for the queue to reach the allocation.
    async fn allocate(&self, label: &'static str, bytes: usize) -> Result<DeviceBuffer<u8>> {
        let allocate =
            move |s: &Submission| DeviceBuffer::uninit(&s.queue.0.pools.device, &s.encoder, bytes);
        let admitted = self.admit(label).await?;
        let allocated = match bytes < OFFLOADED_ALLOCATION {
            true => admitted.run(allocate)?,
            false => admitted.offload(Box::new(allocate))?.await?,
        };
        Ok(allocated.into_payload())
    }

    /// A buffer to go through, if `replays` could come between the pieces of `operand` and the
    /// device has the memory.
    async fn temporary(
        &self,
        label: &'static str,
        operand: Operand<'_>,
        replays: Option<u64>,
    ) -> Result<Option<DeviceBuffer<u8>>> {
        if replays.is_none() {
            return Ok(None);
        }
        match self.allocate(label, operand.bytes).await {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            allocated => allocated.map(Some),
        }
    }
}

/// How often `operand` has been replayed, if it has several pieces and a replay would conflict.
fn replays(operand: Operand<'_>, access: Access) -> Option<u64> {
    let region = operand.region().filter(|_| operand.bytes > PIECE_BYTES)?;
    region
        .marks()
        .graph_conflicts(access)
        .then(|| region.marks().replayed())
}

fn require_no_replay(operand: Operand<'_>, before: Option<u64>) -> Result<()> {
    if before.is_none() || before == operand.region().map(|it| it.marks().replayed()) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Busy,
        "a graph that uses the buffer was replayed during the transfer, and the device had no \
         memory for a temporary copy; transfer it between replays, or in smaller parts",
    ))
}
