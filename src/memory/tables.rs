//! Pinned memory for the tables that copies of many ranges read.
//!
//! A closure cannot wait, so the pool grows at once. Room bounds how much is in use, and what a
//! burst has pinned is given back once it is over.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::pinned::{DRIVER_GRANULE, PinnedPool};
use crate::Result;
use crate::admission::DeviceRoom;
use crate::runtime::Role;
use crate::sync::{MILLISECOND, Nanos};
use crate::track::{ALIGNMENT, Region, Storage};

/// A burst is over when the first block has been enough for this long.
const QUIET: Nanos = 500 * MILLISECOND;

pub(crate) struct Tables {
    pinned: Arc<PinnedPool>,
    /// The pool has grown, and a timer will shrink it.
    grown: AtomicBool,
    /// More than the first block was in use since the timer last looked.
    needed: AtomicBool,
}

impl Tables {
    /// Blocks.
    pub(super) fn open(room: &Arc<DeviceRoom>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            pinned: PinnedPool::open(room, usize::MAX, DRIVER_GRANULE, ALIGNMENT)?,
            grown: false.into(),
            needed: false.into(),
        }))
    }

    /// The context is bound.
    pub(crate) fn take(self: &Arc<Self>, bytes: usize) -> Result<Region> {
        let table = self.pinned.take_now(bytes)?;
        self.needed
            .fetch_or(self.pinned.used() > DRIVER_GRANULE, Relaxed);
        self.shrink_later();
        Ok(table)
    }

    fn shrink_later(self: &Arc<Self>) {
        if self.pinned.reserved() > DRIVER_GRANULE && !self.grown.swap(true, Relaxed) {
            let tables = Arc::downgrade(self);
            let engine = self.pinned.engine();
            engine.repeat(QUIET, move || tables.upgrade()?.shrink());
        }
    }

    fn shrink(self: Arc<Self>) -> Option<Nanos> {
        let engine = Arc::clone(self.pinned.engine());
        engine.health.admitting().ok()?;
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
