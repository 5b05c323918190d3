//! What all transfers share: beginning and ending, and submitting their pieces.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, ready};

use crate::encode::Operand;
use crate::memory::{
    IfShort, Liveness, Piece, STAGING_BYTES, Staged, StagingWaiter, copy_past_cache,
};
use crate::queue::admission::{Admission, Admitted, Destination};
use crate::runtime::{Begun, Engine, PIECE_BYTES, Phase};
use crate::timeline::{Access, Point};
use crate::track::{Region, Tracked};
use crate::{DeviceBuffer, Error, ErrorKind, GpuFuture, Queue, Result, Source, Submission};

/// An allocation of at least this many bytes is made on the queue's own thread, as growing device
/// memory takes a millisecond for each GiB.
const OFFLOADED_ALLOCATION: usize = 256 << 20;
/// How many pieces one transfer keeps in flight. This is enough that the bus never waits for the
/// task.
pub(super) const WINDOW: usize = 4;

/// One upload or download that has begun.
pub(super) struct Transfer<'a> {
    pub(super) queue: &'a Queue,
    label: &'static str,
    /// The most staging, in bytes, that all queues together may hold after this transfer takes a
    /// piece. A queue that holds none may always take one.
    pub(super) staging_limit: usize,
    /// How many pieces a download keeps in flight.
    pub(super) window: usize,
    /// Tells the staging pool whether this transfer's future is still being polled.
    pub(super) liveness: Arc<Liveness>,
    /// Makes a shutdown wait for the rest of this transfer's pieces.
    _begun: Begun<&'a Engine>,
}

/// The device memory that a transfer's pieces are copied to or from, as bytes.
///
/// Borrowing a buffer normally keeps other work from using it between two pieces. But a graph uses
/// its buffers without borrowing them, and a kernel does the same with its module's variables.
/// Either could see a half-written buffer, or change a half-read one. So the pieces of such a
/// buffer go to or from a temporary buffer, and a single copy on the device connects the two.
pub(super) struct DeviceSide<'a> {
    buffer: Operand<'a>,
    temporary: Option<DeviceBuffer<u8>>,
    /// Set if a temporary was needed but did not fit: the number of graph replays that had used the
    /// buffer when the transfer began.
    replays: Option<u64>,
}

impl DeviceSide<'_> {
    pub(super) fn operand(&self) -> Operand<'_> {
        self.temporary.as_ref().map_or(self.buffer, Source::operand)
    }

    fn replayed(&self) -> Option<u64> {
        self.buffer.region().map(|region| region.marks().replayed())
    }

    /// Fails if a graph used the buffer during a transfer that had to do without its temporary.
    pub(super) fn require_no_replay(&self) -> Result<()> {
        if self.replays.is_none() || self.replays == self.replayed() {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Busy,
            "a graph that uses the buffer was replayed during the transfer, and the device had no \
             memory for a temporary copy; transfer it between replays, or in smaller parts",
        ))
    }
}

/// Returns the range of the piece that begins at `start`, in a transfer of `bytes` in all, or
/// `None` at the end.
pub(super) fn piece_at(start: usize, bytes: usize) -> Option<Range<usize>> {
    (start < bytes).then(|| start..bytes.min(start + PIECE_BYTES))
}

impl<'a> Transfer<'a> {
    pub(super) fn begin(queue: &'a Queue, label: &'static str) -> Result<Self> {
        Ok(Self {
            queue,
            label,
            staging_limit: STAGING_BYTES,
            window: WINDOW,
            liveness: Liveness::new(),
            _begun: Begun::new(&**queue.engine())?,
        })
    }

    fn admission(&self) -> Admission {
        let mut admission = Admission::new(Destination::Queue(self.queue.clone()), Phase::Closed);
        admission.label = self.label.into();
        admission
    }

    pub(super) async fn admit(&self) -> Result<Admitted> {
        let mut admission = self.admission();
        poll_fn(|cx| admission.poll(cx)).await
    }

    pub(super) async fn copy(&self, from: Operand<'_>, to: Operand<'_>) -> Result<GpuFuture<()>> {
        self.admit().await?.run(|s| s.copy_operand(from, to))
    }

    /// Allocates uninitialised memory, without waiting for the queue to reach the allocation.
    pub(super) async fn allocate(&self, bytes: usize) -> Result<DeviceBuffer<u8>> {
        let allocate = move |s: &Submission| s.allocate(bytes, IfShort::Wait);
        let attempt = || async move {
            let admitted = self.admit().await?;
            if bytes < OFFLOADED_ALLOCATION {
                admitted.run(allocate)
            } else {
                admitted.offload(Box::new(allocate))?.await
            }
        };
        let pool = &self.queue.0.pools.device;
        Ok(pool
            .until_it_fits(bytes, self.queue.account(), attempt)
            .await?
            .into_payload())
    }

    /// Prepares `buffer` to be read or written in pieces, with a temporary if it needs one. An
    /// upload must end with `finish_upload`.
    pub(super) async fn device_side<'b>(
        &self,
        buffer: Operand<'b>,
        access: Access,
    ) -> Result<DeviceSide<'b>> {
        let buffer = buffer.as_bytes();
        let temporary = None;
        let replays = None;
        let mut side = DeviceSide {
            buffer,
            temporary,
            replays,
        };
        let is_unborrowed = |region: &Arc<Region>| {
            region.marks().graph_conflicts(access) || region.storage().module().is_some()
        };
        let may_tear = !buffer.unordered && buffer.region().is_some_and(is_unborrowed);
        if may_tear && buffer.bytes > PIECE_BYTES {
            match self.allocate(buffer.bytes).await {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    side.replays = side.replayed()
                }
                temporary => side.temporary = Some(temporary?),
            }
        }
        if let (Some(temporary), Access::Read) = (&side.temporary, access) {
            self.copy(buffer, temporary.operand()).await?.into_payload();
        }
        Ok(side)
    }

    /// Copies the temporary into the real buffer, if there is one. A buffer that was overwritten
    /// whole no longer carries the failure of earlier work.
    pub(super) async fn finish_upload(&self, side: DeviceSide<'_>) -> Result<()> {
        match &side.temporary {
            Some(temporary) => self.copy(temporary.operand(), side.buffer).await?.await,
            None => {
                side.require_no_replay()?;
                side.buffer.as_whole().inspect(|region| region.renew());
                Ok(())
            }
        }
    }

    pub(super) fn poll_staging(
        &self,
        waiter: &mut StagingWaiter,
        bytes: usize,
        cx: &mut std::task::Context<'_>,
    ) -> Poll<Result<Region>> {
        let staged = self
            .queue
            .0
            .staging
            .poll_take(waiter, bytes, self.staging_limit, cx);
        if staged.is_pending() {
            // Staging comes back when earlier pieces are seen to be done. No task may be awaiting
            // them, so have the poller look.
            Point::end_of(self.queue.timeline()).hurry();
        }
        staged
    }

    /// Takes the queue's turn and staging for one piece, both in the same poll.
    ///
    /// It holds neither while it waits for the other, as this future may never be polled again.
    /// Returns `None` if no staging is free and `wait` is false.
    async fn admit_piece(&self, bytes: usize, wait: bool) -> Result<Option<(Admitted, Region)>> {
        let mut admission = self.admission();
        let mut waiter = StagingWaiter::new();
        poll_fn(|cx| {
            let admitted = ready!(admission.poll(cx))?;
            match self.poll_staging(&mut waiter, bytes, cx)? {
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

    /// Copies one piece into staging, on this task, and submits it.
    pub(super) async fn upload_piece(
        &self,
        bytes: &[u8],
        to: Operand<'_>,
    ) -> Result<GpuFuture<()>> {
        let staged = self.admit_piece(bytes.len(), true).await?;
        let (admitted, mut staged) = staged.expect("it waited");
        copy_past_cache(staged.host_bytes()?, bytes);
        let staged = Arc::new(staged);
        admitted.run(|s| s.copy_operand(Operand::whole(&staged, bytes.len()), to))
    }

    /// Submits a piece that a copy thread has filled. Returns `None` if the pool has taken the
    /// piece's staging back.
    pub(super) async fn upload_filled(
        &self,
        piece: Arc<Piece>,
        to: Operand<'_>,
    ) -> Result<Option<GpuFuture<()>>> {
        let admitted = self.admit().await?;
        let copy =
            |Staged(region)| admitted.run(|s| s.copy_operand(Operand::whole(&region, to.len), to));
        piece.take().map(copy).transpose()
    }
}

/// The pieces of a download, as they arrive in staging.
pub(super) struct Arrivals<'a> {
    transfer: &'a Transfer<'a>,
    from: Operand<'a>,
    /// The offset of the first byte that has not been submitted.
    submitted: usize,
    /// The submitted pieces, oldest first, each with its range of `from` and the future of its
    /// copy.
    in_flight: VecDeque<(Range<usize>, Arc<Piece>, GpuFuture<()>)>,
}

impl<'a> Arrivals<'a> {
    pub(super) fn new(transfer: &'a Transfer<'a>, from: Operand<'a>) -> Self {
        Self {
            transfer,
            from,
            submitted: 0,
            in_flight: VecDeque::new(),
        }
    }

    /// Waits for the next piece in order, and returns its range and its bytes, or `None` at the
    /// end.
    pub(super) async fn next(&mut self) -> Result<Option<(Range<usize>, Staged)>> {
        loop {
            self.fill_window().await?;
            let Some((range, piece, copied)) = self.in_flight.pop_front() else {
                return Ok(None);
            };
            copied.await?;
            if let Some(staged) = piece.take() {
                return Ok(Some((range, staged)));
            }
            // The pool took this piece's staging back, and likely that of the later pieces too.
            // Download them all again.
            self.submitted = range.start;
            for (.., copied) in self.in_flight.drain(..) {
                copied.into_payload();
            }
        }
    }

    /// Submits pieces until the window is full, or no staging is free.
    async fn fill_window(&mut self) -> Result<()> {
        // A download that holds staging never waits for more. Otherwise several downloads could
        // each hold some and wait for the others'.
        while self.in_flight.len() < self.transfer.window
            && let Some(range) = piece_at(self.submitted, self.from.bytes)
            && let Some((admitted, staged)) = self
                .transfer
                .admit_piece(range.len(), self.in_flight.is_empty())
                .await?
        {
            let from = self.from.slice::<u8>(range.clone())?;
            let staged = Arc::new(staged);
            let copied =
                admitted.run(|s| s.copy_operand(from, Operand::whole(&staged, from.len)))?;
            self.submitted = range.end;
            let staging = &self.transfer.queue.0.staging;
            let piece = staging.piece(staged, &self.transfer.liveness);
            self.in_flight.push_back((range, piece, copied));
        }
        Ok(())
    }
}
