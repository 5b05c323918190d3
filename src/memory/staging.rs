//! The pinned memory through which plain slices are copied, a piece at a time.
//!
//! All queues share a limited amount, but a queue that holds none may always take one piece, for
//! which the pool grows. So transfers behind a stuck queue stop no other queue's. Each queue has
//! its own line, and a waiter in it is sure to be woken, because its queue holds a piece that will
//! come back.
//!
//! A piece that has been written comes back when its future collects it. If that future is not
//! being polled, and others are short of staging, the piece is spilled to the heap instead.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use super::pinned::{Pinned, PinnedPool};
use crate::Result;
use crate::admission::{DeviceRoom, Line, Supply, Waiter};
use crate::forecast::tuning::{SPILL_PERIOD, STAGING_BYTES};
use crate::runtime::{Engine, Phase, Role};
use crate::sync::{Mutex, Nanos};
use crate::timeline::Access;
use crate::track::{ALIGNMENT, Region, Storage};

pub(crate) struct StagingPool {
    pinned: Arc<PinnedPool>,
    /// Bytes that all queues hold.
    used: AtomicUsize,
    uncollected: Mutex<Uncollected>,
}

#[derive(Default)]
struct Uncollected {
    /// Each with its memory, until the submission that writes that has been seen done.
    pieces: Vec<(Weak<Piece>, Option<Weak<Region>>)>,
    /// The timer that spills is set.
    spilling: bool,
}

impl StagingPool {
    /// Blocks.
    pub(super) fn open(room: &Arc<DeviceRoom>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            pinned: PinnedPool::open(room, usize::MAX, STAGING_BYTES, ALIGNMENT)?,
            used: 0.into(),
            uncollected: Mutex::new(Uncollected::default()),
        }))
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        self.pinned.trim()
    }

    /// Pinned memory for a table that a command reads, at once.
    pub(crate) fn table(&self, bytes: usize) -> Result<Region> {
        self.pinned.take_now(bytes)
    }

    fn start_spilling(self: &Arc<Self>) {
        if !std::mem::replace(&mut self.uncollected.lock().spilling, true) {
            let pool = Arc::clone(self);
            self.pinned
                .engine()
                .repeat(SPILL_PERIOD, move || pool.spill());
        }
    }

    /// Spills the pieces that were already done at the last call.
    fn spill(&self) -> Option<Nanos> {
        let (engine, mut uncollected) = (self.pinned.engine(), self.uncollected.lock());
        let stale = uncollected
            .pieces
            .extract_if(.., |(_, region)| region.is_none());
        let stale: Vec<_> = stale.map(|(piece, _)| piece).collect();
        // Dropped after the lock, as returning a region wakes a task.
        let mut seen = Vec::new();
        let mut again = engine.counters.waiting.load(Relaxed) > 0;
        for (_, unseen) in &mut uncollected.pieces {
            let region = unseen.as_ref().and_then(Weak::upgrade);
            let is_done = |it: &Arc<Region>| it.host_pointer::<u8>(Access::Read).is_ok();
            again |= unseen
                .take_if(|_| region.as_ref().is_some_and(is_done))
                .is_some();
            seen.push(region);
        }
        uncollected.spilling = again;
        drop((uncollected, seen));
        if stale.iter().any(|piece| piece.strong_count() > 0) {
            engine.defer(Role::Memory, move |_| {
                stale
                    .iter()
                    .filter_map(Weak::upgrade)
                    .for_each(|it| it.spill());
                Ok(())
            });
        }
        again.then_some(SPILL_PERIOD)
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
            self.pool.start_spilling();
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
    pub(crate) fn piece(&self, region: Arc<Region>) -> Arc<Piece> {
        let unseen = Some(Arc::downgrade(&region));
        let piece = Arc::new(Piece(Mutex::new(Contents::Staged(region))));
        let pieces = &mut self.pool.uncollected.lock().pieces;
        pieces.retain(|(piece, _)| piece.strong_count() > 0);
        pieces.push((Arc::downgrade(&piece), unseen));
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
pub(crate) struct Piece(Mutex<Contents>);

pub(crate) enum Contents {
    Staged(Arc<Region>),
    Spilled(Vec<u8>),
}

impl Contents {
    /// Fails unless the submission that writes the bytes has finished.
    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        match self {
            Self::Staged(region) => {
                let start = region.host_pointer(Access::Read)?;
                // SAFETY: a piece is written once, and that is done.
                Ok(unsafe { std::slice::from_raw_parts(start, region.bytes()) })
            }
            Self::Spilled(bytes) => Ok(bytes),
        }
    }
}

impl Piece {
    pub(crate) fn take(self: Arc<Self>) -> Contents {
        std::mem::replace(&mut self.0.lock(), Contents::Spilled(Vec::new()))
    }

    fn spill(&self) {
        let mut contents = self.0.lock();
        if let Ok(bytes) = contents.bytes().map(<[u8]>::to_vec) {
            let staged = std::mem::replace(&mut *contents, Contents::Spilled(bytes));
            // Returning the staging wakes a task, so the lock goes first.
            drop((contents, staged));
        }
    }
}
