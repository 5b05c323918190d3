//! Staging: the pinned memory through which transfers copy plain slices, a piece at a time.
//!
//! # Sharing
//!
//! All normal queues share one [`StagingPool`], and `High` queues share another, so that no normal
//! transfer is in their way. Each queue draws on its pool through its own [`Staging`], which has
//! its own line of waiters.
//!
//! The queues of a pool may hold only so many bytes together, but a queue that holds none may
//! always take one piece, and the pool grows for it if necessary. That has two effects. Transfers
//! behind a stuck queue cannot stop those of other queues. And a waiter needs no wake-up from other
//! queues: it waits only while its own queue holds a piece, and the return of that piece wakes it.
//!
//! # Reclaiming
//!
//! A [`Piece`] that has been filled comes back only when its future collects it, but that future
//! may never be polled again. So when a transfer has to wait for staging, it starts a timer on the
//! poller. The timer probes the owner of each uncollected piece (see [`Liveness`]), and takes the
//! pieces of owners that do not respond.
//!
//! The future and the timer both take a piece out of the same mutex, so exactly one of them gets
//! it. A future that finds its piece gone still has the source, and copies that part again. A
//! submission that is writing a reclaimed piece holds its region, so the memory is not reused
//! early.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use super::liveness::{Liveness, PERIOD};
use super::pinned::{Pinned, PinnedPool};
use crate::Result;
use crate::admission::{GpuGate, Line, Supply, Waiter};
use crate::runtime::{Engine, PIECE_BYTES, Phase};
use crate::sync::{Mutex, Nanos};
use crate::track::{ALIGNMENT, Region, Storage, Use};

/// The staging that all queues share: four pieces for each of four workers.
pub(crate) const STAGING_BYTES: usize = 16 * PIECE_BYTES;

/// The staging memory of all queues of one priority.
pub(crate) struct StagingPool {
    /// The memory. It has no limit of its own, because each queue's `Share` enforces the limit.
    pub(super) pinned: Arc<PinnedPool>,
    /// The bytes that all queues hold together.
    used: AtomicUsize,
    uncollected: Mutex<Uncollected>,
}

/// The pieces that the reclaiming timer may take.
#[derive(Default)]
struct Uncollected {
    /// Pieces that were given to futures. Dead entries are pruned whenever one is added.
    pieces: Vec<Weak<Piece>>,
    timer_is_set: bool,
}

impl StagingPool {
    /// Creates a pool and pins its first `reserved` bytes. Blocks the calling thread.
    pub(super) fn open(gate: &Arc<GpuGate>, reserved: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            pinned: PinnedPool::open(gate, usize::MAX, reserved, ALIGNMENT)?,
            used: 0.into(),
            uncollected: Mutex::new(Uncollected::default()),
        }))
    }

    /// Unpins the unused blocks beyond the reserve. Blocks the calling thread.
    pub(super) fn trim(&self) -> Result<()> {
        self.pinned.trim()
    }

    /// Starts the reclaiming timer, unless it is running.
    fn start_reclaiming(self: &Arc<Self>) {
        if !std::mem::replace(&mut self.uncollected.lock().timer_is_set, true) {
            let pool = Arc::clone(self);
            self.pinned.engine().repeat(PERIOD, move || pool.reclaim());
        }
    }

    /// Runs when the timer fires, and takes the pieces of futures that are no longer polled.
    /// Returns the delay until the next run, or `None` once nothing on the `Gpu` waits in any line.
    fn reclaim(&self) -> Option<Nanos> {
        let engine = self.pinned.engine();
        let mut uncollected = self.uncollected.lock();
        uncollected.timer_is_set = engine.counters.waiting.load(Relaxed) > 0;
        let pieces = uncollected
            .timer_is_set
            .then(|| uncollected.pieces.clone())?;
        drop(uncollected);
        let now = engine.now();
        for piece in pieces.iter().filter_map(Weak::upgrade) {
            if piece.owner.probe(now) {
                drop(piece.take());
            }
        }
        Some(PERIOD)
    }
}

/// One queue's access to a staging pool. It is also the storage of the regions that it hands out.
pub(crate) struct Staging {
    pool: Arc<StagingPool>,
    line: Arc<Line<Share>>,
}

/// One queue's share of the pool, which the queue's line rations.
struct Share {
    pool: Arc<StagingPool>,
    /// The bytes of staging that this queue holds.
    held: usize,
}

impl Supply for Share {
    /// The bytes to take, and the most that all queues together may hold afterwards.
    type Want = (usize, usize);
    type Grant = ();

    fn ready(&mut self, (bytes, limit): Self::Want, _: &Arc<Line<Self>>) -> bool {
        self.held == 0 || self.pool.used.load(Relaxed) + bytes <= limit
    }

    fn take(&mut self, (bytes, limit): Self::Want, line: &Arc<Line<Self>>) -> Option<()> {
        self.ready((bytes, limit), line).then(|| {
            self.held += bytes;
            self.pool.used.fetch_add(bytes, Relaxed);
        })
    }
}

/// A transfer's places in two lines: for its queue's share, and for pinned memory while the pool
/// grows.
pub(crate) struct StagingWaiter(Waiter<Share>, Waiter<Pinned>);

impl StagingWaiter {
    pub(crate) fn new() -> Self {
        // A transfer that has begun may finish while a shutdown drains, so these wait until
        // `Closed`.
        Self(Waiter::until(Phase::Closed), Waiter::until(Phase::Closed))
    }
}

impl Staging {
    pub(crate) fn new(pool: &Arc<StagingPool>) -> Arc<Self> {
        let share = Share {
            pool: Arc::clone(pool),
            held: 0,
        };
        Arc::new(Self {
            line: Line::new(pool.pinned.engine(), share),
            pool: Arc::clone(pool),
        })
    }

    /// Polls for a region of 1 to `PIECE_BYTES` bytes, which is not zeroed. `limit` is the most
    /// that all queues may hold together.
    pub(crate) fn poll_take(
        self: &Arc<Self>,
        waiter: &mut StagingWaiter,
        bytes: usize,
        limit: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Region>> {
        if self
            .line
            .poll_take(&mut waiter.0, (bytes, limit), cx)?
            .is_pending()
        {
            self.pool.start_reclaiming();
            return Poll::Pending;
        }
        let taken = self.pool.pinned.poll_take(&mut waiter.1, [bytes], self, cx);
        // The share is not held across a wait, as the future might never be polled again.
        if !matches!(taken, Poll::Ready(Ok(_))) {
            self.return_share(bytes);
        }
        taken.map_ok(|[region]| region)
    }

    fn return_share(&self, bytes: usize) {
        self.pool.used.fetch_sub(bytes, Relaxed);
        self.line.change(|share| share.held -= bytes);
    }

    /// Registers a region that has been filled, or that a submission will fill, as a piece that can
    /// be reclaimed if `owner` stops being polled.
    pub(crate) fn piece(&self, region: Arc<Region>, owner: &Arc<Liveness>) -> Arc<Piece> {
        let piece = Arc::new(Piece {
            staged: Mutex::new(Some(Staged(region))),
            owner: Arc::clone(owner),
        });
        let pieces = &mut self.pool.uncollected.lock().pieces;
        pieces.retain(|piece| piece.strong_count() > 0);
        pieces.push(Arc::downgrade(&piece));
        piece
    }
}

impl Storage for Staging {
    fn engine(&self) -> &Arc<Engine> {
        self.line.engine()
    }

    fn is_pinned(&self) -> bool {
        true
    }

    fn take_back(self: Arc<Self>, region: &Region) {
        self.pool.pinned.give_back(region);
        self.return_share(region.bytes());
    }

    fn write_off(&self, region: &Region) {
        self.return_share(region.bytes());
    }
}

/// One part of a transfer in staging memory, waiting for its future to collect it.
pub(crate) struct Piece {
    /// `None` once the piece has been collected or reclaimed.
    staged: Mutex<Option<Staged>>,
    owner: Arc<Liveness>,
}

impl Piece {
    /// Takes the piece's memory. Returns `None` if it has been taken already, which for the owner
    /// means that it was reclaimed.
    pub(crate) fn take(&self) -> Option<Staged> {
        self.staged.lock().take()
    }
}

/// The memory of a piece that has been collected, and so can no longer be reclaimed.
pub(crate) struct Staged(pub(crate) Arc<Region>);

impl Staged {
    /// Returns the piece's contents. Fails unless the submission that writes them has finished.
    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        let start = self.0.host_pointer(Use::Read)?;
        // SAFETY: a piece is written only once, and `host_pointer` has checked that this has ended.
        Ok(unsafe { std::slice::from_raw_parts(start, self.0.bytes()) })
    }
}
