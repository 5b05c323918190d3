//! Pinned memory that a closure takes as it runs: for its small plain slices, and for the tables that
//! copies of many ranges read.
//!
//! A closure cannot wait, so the pool grows at once. Each use counts against the closure's room, which
//! bounds how much is in use. What a burst has pinned is given back once it is over.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::pinned::PinnedPool;
use crate::Result;
use crate::admission::GpuGate;
use crate::runtime::Role;
use crate::sync::{MILLISECOND, Nanos};
use crate::track::{ALIGNMENT, Region, Storage};

/// What is pinned from the start.
const RESERVE_BYTES: usize = 4 << 20;

/// A burst is over when the reserve has been enough for this long.
const QUIET: Nanos = 500 * MILLISECOND;

pub(crate) struct InlinePool {
    pinned: Arc<PinnedPool>,
    /// The pool has grown, and a timer will shrink it.
    grown: AtomicBool,
    /// Memory beyond the reserve was taken since the timer last looked.
    needed: AtomicBool,
}

impl InlinePool {
    /// Blocks.
    pub(super) fn open(gate: &Arc<GpuGate>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            pinned: PinnedPool::open(gate, usize::MAX, RESERVE_BYTES, ALIGNMENT)?,
            grown: false.into(),
            needed: false.into(),
        }))
    }

    /// The memory still holds what its last user left. The context is bound.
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

    /// Whether the reserve has lately not been enough.
    pub(crate) fn has_grown(&self) -> bool {
        self.grown.load(Relaxed)
    }

    fn shrink_later(self: &Arc<Self>) {
        if self.pinned.reserved() > RESERVE_BYTES && !self.grown.swap(true, Relaxed) {
            let pool = Arc::downgrade(self);
            let engine = self.pinned.engine();
            engine.repeat(QUIET, move || pool.upgrade()?.shrink());
        }
    }

    fn shrink(self: Arc<Self>) -> Option<Nanos> {
        let engine = Arc::clone(self.pinned.engine());
        engine.health.is_open().then_some(())?;
        if self.needed.swap(false, Relaxed) {
            return Some(QUIET);
        }
        engine.defer(Role::Memory, move |_| {
            let trimmed = self.trim();
            self.grown.store(false, Relaxed);
            self.shrink_later();
            trimmed
        });
        None
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        self.pinned.trim()
    }
}
