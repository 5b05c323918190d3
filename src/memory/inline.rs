//! Pinned memory that a closure takes while it runs: for copies of small plain slices, and for the
//! tables that describe copies of many ranges.
//!
//! A closure cannot wait, so this pool has no limit, and grows on the closure's own thread. Its use
//! is bounded all the same, because each use counts against the room of the closure's queue.
//!
//! Growth starts a timer on the poller. Once a whole period passes in which the reserve would have
//! been enough, the timer has the memory thread unpin the extra blocks. The two flags only steer
//! that timer, so relaxed ordering is enough for them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::pinned::PinnedPool;
use crate::Result;
use crate::admission::GpuGate;
use crate::runtime::Role;
use crate::sync::{MILLISECOND, Nanos};
use crate::track::{ALIGNMENT, Region, Storage};

/// The memory that is pinned when the `Gpu` opens, and stays pinned.
const RESERVE_BYTES: usize = 4 << 20;

/// A burst is over when the reserve has been enough for this long.
const QUIET: Nanos = 500 * MILLISECOND;

pub(crate) struct InlinePool {
    pinned: Arc<PinnedPool>,
    /// The pool has grown, and a timer will shrink it.
    grown: AtomicBool,
    /// More than half of the reserve's size has been in use since the timer last fired.
    needed: AtomicBool,
}

impl InlinePool {
    /// Creates the pool and pins its reserve. Blocks the calling thread.
    pub(super) fn open(gate: &Arc<GpuGate>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            pinned: PinnedPool::open(gate, usize::MAX, RESERVE_BYTES, ALIGNMENT)?,
            grown: false.into(),
            needed: false.into(),
        }))
    }

    /// Takes `bytes` at once, growing the pool if necessary. The memory is not zeroed. The calling
    /// thread must have the context bound.
    pub(crate) fn take(self: &Arc<Self>, bytes: usize) -> Result<Region> {
        let (region, has_grown) = self.pinned.take_now(bytes)?;
        if has_grown {
            self.shrink_later();
        }
        if self.has_grown() && self.pinned.used() > RESERVE_BYTES / 2 {
            self.needed.store(true, Relaxed);
        }
        Ok(region)
    }

    /// Returns whether the pool has outgrown its reserve, and has not shrunk since.
    pub(crate) fn has_grown(&self) -> bool {
        self.grown.load(Relaxed)
    }

    /// Starts the timer if the pool is larger than its reserve, unless the timer is running.
    fn shrink_later(self: &Arc<Self>) {
        if self.pinned.reserved() > RESERVE_BYTES && !self.grown.swap(true, Relaxed) {
            let pool = Arc::downgrade(self);
            let engine = self.pinned.engine();
            engine.repeat(QUIET, move || pool.upgrade()?.shrink());
        }
    }

    /// Runs when the timer fires. Returns the delay until the next check if the burst goes on, and
    /// otherwise hands the trimming to the memory thread.
    fn shrink(self: Arc<Self>) -> Option<Nanos> {
        let engine = Arc::clone(self.pinned.engine());
        engine.health.is_open().then_some(())?;
        if self.needed.swap(false, Relaxed) {
            return Some(QUIET);
        }
        engine.defer(Role::Memory, move |_| {
            let trimmed = self.trim();
            self.grown.store(false, Relaxed);
            // Blocks that were still in use could not be unpinned, so try again later.
            self.shrink_later();
            trimmed
        });
        None
    }

    /// Unpins the unused blocks beyond the reserve. Blocks the calling thread.
    pub(super) fn trim(&self) -> Result<()> {
        self.pinned.trim()
    }
}
