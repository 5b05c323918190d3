//! Gives unused device memory back: from the cache to the driver's pool, and from there to the
//! system.
//!
//! While the pool may be holding more unused memory than the user allows, a timer runs on the
//! poller. At the end of each period it takes the peak use during that period, and has the memory
//! thread release what lies above both that peak and the allowance. So a steady load keeps the
//! memory that it needs. The timer stops once there is no excess, so an idle `Gpu` causes no
//! wake-ups.

use std::sync::Arc;
use std::time::Duration;

use super::{DevicePool, State};
use crate::Result;
use crate::driver::Address;
use crate::runtime::Role;
use crate::sync::{MILLISECOND, MutexGuard, Nanos};
use crate::timeline::Timeline;
use crate::track::Storage;

/// The period of the release timer. Excess memory is released after going unused for one whole
/// period, which is at most two periods after its last use.
const RELEASE_PERIOD: Nanos = 700 * MILLISECOND;

/// The driver's pool grows and shrinks in steps of this size, and rounds what it keeps up.
const POOL_STEP: usize = 32 << 20;

/// The most by which the driver's pool is grown or shrunk in one call. The driver meanwhile holds a
/// lock that every allocation needs, and this size bounds that to 2 ms.
pub(super) const LARGEST_RESIZE: usize = 256 << 20;

/// The sleep between two such calls. The driver's lock is not fair, and a thread that waits for it
/// needs this long to wake up and take it.
pub(super) const BETWEEN_RESIZES: Duration = Duration::from_micros(100);

/// Frees blocks that no submission holds, and returns the first error. The calling thread must have
/// the context bound.
fn free(service: &Timeline, blocks: impl Iterator<Item = Address>) -> Result<()> {
    // SAFETY: the cache has evicted the blocks, so no work uses them.
    let free = |address| unsafe { service.engine().driver().free(address, service.stream()) };
    blocks.map(free).fold(Ok(()), Result::and)
}

impl DevicePool {
    /// Frees the evicted blocks now. The calling thread must have the context bound. Without stream
    /// order the frees need a pause, so it must then also be one of the crate's threads.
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

    /// Evicts all idle blocks from the cache, and frees them as `free_evicted` does.
    pub(super) fn free_cache(&self) -> Result<()> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.cache.evict(0, 0, &mut state.evicted);
        drop(guard);
        self.free_evicted()
    }

    /// Has the memory thread free the evicted blocks.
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

    /// Unlocks `state`, and starts the release timer if the pool may hold more unused memory than
    /// it is allowed.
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

    /// Runs at the end of each period, and has the excess released. Returns the next period if the
    /// pool still holds more than its allowance.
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
            // The driver rounds what it keeps up to a step, so ask for one step less to end up
            // within the allowance.
            let keep = if needed > allowed {
                needed
            } else {
                needed.saturating_sub(POOL_STEP)
            };
            Arc::clone(self.engine()).defer(Role::Memory, move |_| self.trim_to(keep));
        }
        again
    }

    /// Shrinks the driver's pool to `bytes`, or as near as live buffers allow. The cache is emptied
    /// first, because each of its blocks could hold on to a whole step of that pool. Blocks the
    /// calling thread.
    pub(crate) fn trim_to(&self, bytes: usize) -> Result<()> {
        self.free_cache()?;
        let driver = self.engine().driver();
        // The driver's pool releases only frees that the host has synchronized with.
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
