//! Giving device memory back to the driver, and to the system.
//!
//! While the pool may keep more than the user allows, a timer looks at the most that was in use during
//! each period, and gives the rest back to the system. So a steady load keeps what it needs, and an
//! idle `Gpu` stops the timer.

use std::sync::Arc;
use std::time::Duration;

use super::{DevicePool, State};
use crate::Result;
use crate::driver::Address;
use crate::runtime::Role;
use crate::sync::{MILLISECOND, MutexGuard, Nanos};
use crate::timeline::Timeline;
use crate::track::Storage;

/// Cached memory that was not needed for a whole period is returned, so within two of them.
const RELEASE_PERIOD: Nanos = 700 * MILLISECOND;

/// The driver's pool grows and shrinks in steps of this size, and rounds what it keeps up.
const POOL_STEP: usize = 32 << 20;

/// While the pool grows or shrinks, the driver holds a lock that every allocation needs. With this
/// much at a time, that is for up to 2 ms.
pub(super) const LARGEST_RESIZE: usize = 256 << 20;

/// That lock is not fair, so a thread that waits for it needs this long to wake and take it.
pub(super) const BETWEEN_RESIZES: Duration = Duration::from_micros(100);

/// Frees blocks that no submission holds. The context is bound.
fn free(service: &Timeline, blocks: impl Iterator<Item = Address>) -> Result<()> {
    // SAFETY: the cache has evicted the blocks, so no work uses them.
    let free = |address| unsafe { service.engine().driver().free(address, service.stream()) };
    blocks.map(free).fold(Ok(()), Result::and)
}

impl DevicePool {
    /// The context is bound. Without stream order, this is one of our threads.
    pub(super) fn free_evicted(&self) -> Result<()> {
        let free_all = || {
            let mut freeing = self.freeing.lock();
            std::mem::swap(&mut *freeing, &mut self.state.lock().evicted);
            free(&self.service, freeing.drain(..))
        };
        if self.stream_ordered {
            free_all()
        } else {
            self.service.room().gate().paused(free_all)
        }
    }

    /// Like `free_evicted`, with all idle blocks of the cache too.
    pub(super) fn free_cache(&self) -> Result<()> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.cache.evict(0, 0, &mut state.evicted);
        drop(guard);
        self.free_evicted()
    }

    pub(super) fn free_evicted_soon(self: &Arc<Self>) {
        let pool = Arc::clone(self);
        self.engine().defer(Role::Memory, move |engine| {
            pool.free_evicted()?;
            // Holes make the driver's pool larger than all that was ever allocated at once.
            let reserved = engine.driver().pool_size()?.reserved;
            let mut state = pool.state.lock();
            state.peak = state.peak.max(reserved);
            pool.watch_excess(state);
            Ok(())
        });
    }

    /// Unlocks, and sets the timer if the pool may have more than it can keep.
    pub(super) fn watch_excess(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let unused = state.peak.saturating_sub(state.cache.used());
        let has_excess = self.stream_ordered && unused > self.keep_limit;
        if has_excess && !std::mem::replace(&mut state.timer_is_set, true) {
            drop(state);
            let pool = Arc::downgrade(self);
            self.engine()
                .repeat(RELEASE_PERIOD, move || pool.upgrade()?.release_excess());
        }
    }

    /// Ends a period. Returns the length of the next, if the pool still has more than it may keep.
    fn release_excess(self: Arc<Self>) -> Option<Nanos> {
        let mut state = self.state.lock();
        let used = state.cache.used();
        let allowed = used.saturating_add(self.keep_limit);
        let needed = std::mem::replace(&mut state.recent_peak, used).max(allowed);
        let excess = state.peak > needed;
        state.peak = state.peak.min(needed);
        state.timer_is_set = state.peak > allowed && self.engine().health.is_open();
        let again = state.timer_is_set.then_some(RELEASE_PERIOD);
        drop(state);
        if excess {
            let keep = if needed > allowed {
                needed
            } else {
                needed.saturating_sub(POOL_STEP)
            };
            Arc::clone(self.engine()).defer(Role::Memory, move |_| self.trim_to(keep));
        }
        again
    }

    /// Empties the cache too, as each of its blocks could keep a whole step of the driver's pool. Blocks.
    pub(crate) fn trim_to(&self, bytes: usize) -> Result<()> {
        self.free_cache()?;
        let driver = self.engine().driver();
        driver.synchronize(self.service.stream())?;
        let mut size = driver.pool_size()?.reserved;
        loop {
            size = size.saturating_sub(LARGEST_RESIZE).max(bytes);
            driver.trim(size)?;
            if size == bytes {
                return Ok(());
            }
            std::thread::sleep(BETWEEN_RESIZES);
        }
    }
}

impl Drop for DevicePool {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        let mut blocks = std::mem::take(&mut state.evicted);
        state.cache.evict(0, 0, &mut blocks);
        if !blocks.is_empty() {
            let service = Arc::clone(&self.service);
            self.engine()
                .defer(Role::Memory, move |_| free(&service, blocks.into_iter()));
        }
    }
}
