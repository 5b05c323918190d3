//! The pinned memory through which plain slices are copied, a piece at a time.
//!
//! All queues share a limited amount, but a queue that holds none may always take one piece, for
//! which the pool grows. So transfers behind a stuck queue stop no other queue's. Each queue has
//! its own line, and a waiter in it is sure to be woken, because its queue holds a piece that will
//! come back.
//!
//! `High` queues share a pool of their own in the same way, so no normal transfer is in their way.
//!
//! A piece that has been written comes back when its future collects it, but a future may never be
//! polled again. So while others are short of staging, the futures that have pieces are woken, and
//! one that does not come loses them. Its source is still there, so it can copy them again.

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

pub(crate) struct StagingPool {
    pub(super) pinned: Arc<PinnedPool>,
    /// Bytes that all queues hold.
    used: AtomicUsize,
    uncollected: Mutex<Uncollected>,
}

#[derive(Default)]
struct Uncollected {
    pieces: Vec<Weak<Piece>>,
    timer_is_set: bool,
}

impl StagingPool {
    /// Blocks, to pin `reserved` bytes.
    pub(super) fn open(gate: &Arc<GpuGate>, reserved: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            pinned: PinnedPool::open(gate, usize::MAX, reserved, ALIGNMENT)?,
            used: 0.into(),
            uncollected: Mutex::new(Uncollected::default()),
        }))
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        self.pinned.trim()
    }

    fn start_reclaiming(self: &Arc<Self>) {
        if !std::mem::replace(&mut self.uncollected.lock().timer_is_set, true) {
            let pool = Arc::clone(self);
            self.pinned.engine().repeat(PERIOD, move || pool.reclaim());
        }
    }

    /// Takes the pieces of futures that are not being polled, for as long as anybody waits.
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

/// One queue's use of the staging.
pub(crate) struct Staging {
    pool: Arc<StagingPool>,
    line: Arc<Line<Share>>,
}

/// The supply of a queue's line for staging.
struct Share {
    pool: Arc<StagingPool>,
    held: usize,
}

impl Supply for Share {
    /// Bytes, and how many all queues may then hold.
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

/// A transfer's places in line for its queue's share, and for memory while the pool grows.
pub(crate) struct StagingWaiter(Waiter<Share>, Waiter<Pinned>);

impl StagingWaiter {
    pub(crate) fn new() -> Self {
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

    /// Takes from 1 to `PIECE_BYTES` bytes, which still hold what an earlier transfer left.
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
        if !matches!(taken, Poll::Ready(Ok(_))) {
            self.return_share(bytes);
        }
        taken.map_ok(|[region]| region)
    }

    fn return_share(&self, bytes: usize) {
        self.pool.used.fetch_sub(bytes, Relaxed);
        self.line.change(|share| share.held -= bytes);
    }

    /// Makes a piece of staging that a thread has written, or a submission has been told to.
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

/// Part of a transfer, until its future takes it.
pub(crate) struct Piece {
    staged: Mutex<Option<Staged>>,
    owner: Arc<Liveness>,
}

impl Piece {
    /// Gives nothing if the staging was reclaimed.
    pub(crate) fn take(&self) -> Option<Staged> {
        self.staged.lock().take()
    }
}

pub(crate) struct Staged(pub(crate) Arc<Region>);

impl Staged {
    /// Fails unless the submission that writes the bytes has finished.
    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        let start = self.0.host_pointer(Use::Read)?;
        // SAFETY: a piece is written once, and that is done.
        Ok(unsafe { std::slice::from_raw_parts(start, self.0.bytes()) })
    }
}
