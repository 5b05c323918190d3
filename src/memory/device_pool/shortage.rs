//! Allocating from the driver when device memory may be short.
//!
//! Before an allocation fails, it drops its rounding, frees the cache, and, if its caller can wait,
//! waits for dropped buffers that work is still using. If it fails all the same, its error says
//! where the device's memory is.

use std::sync::Arc;

use futures::future::select_all;

use super::DevicePool;
use super::cache::Payer;
use super::release::{BETWEEN_RESIZES, LARGEST_RESIZE};
use crate::admission::Account;
use crate::driver::{Address, StreamRef};
use crate::error::code::OUT_OF_MEMORY;
use crate::runtime::span;
use crate::timeline::Watcher;
use crate::track::Storage;
use crate::{Error, ErrorKind, Result};

/// From this size on, an allocation is first checked against the free memory. The check takes
/// 25 µs, and a large allocation that fails takes 100 ms.
const CHECKED_ALLOCATION: usize = 32 << 20;

impl DevicePool {
    /// Runs `allocate`, which needs `bytes`, and retries it for as long as it lacks only memory
    /// that is on its way back to the device or to `account`.
    pub(crate) async fn until_it_fits<T, F: Future<Output = Result<T>>>(
        &self,
        bytes: usize,
        account: Option<&Arc<Account>>,
        allocate: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            let before = self.state.lock().taken_back;
            let error = match allocate().await {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
                allocated => return allocated,
            };
            // An error with no driver code means that the grant ran out, and not the device. Only
            // that grant's own dropped buffers can help then.
            let overdrawn = account.filter(|_| error.driver_code().is_none());
            let returning = self.state.lock().returning.clone();
            let (coming, work) = returning.list(overdrawn.map(|account| Payer::new(Some(account))));
            let (available, came) = overdrawn.map_or_else(
                || {
                    let state = self.state.lock();
                    (state.available, state.taken_back.wrapping_sub(before))
                },
                |account| (0, account.left()),
            );
            // `came` is free by now, and `coming` is still held by work. Give up if nothing will
            // change, or if even all of it would not be enough.
            if came + coming == 0 || available + came + coming < bytes {
                return Err(error);
            }
            // Retry at once if what came back may be enough. Otherwise wait for some work to end.
            if available + came < bytes || (came == 0 && !work.is_empty()) {
                let _span = span!("memory", kind = "device", bytes);
                select_all(work.into_iter().map(Watcher::new)).await.0?;
            }
        }
    }

    /// Returns the bytes that could be allocated now, counting the cache's idle blocks. The calling
    /// thread must have the context bound.
    pub(crate) fn available(&self) -> Result<usize> {
        if self.stream_ordered {
            self.free_evicted()?;
        }
        let cached = self.state.lock().cache.idle_bytes();
        Ok(self.engine().driver().available_memory()? + cached)
    }

    /// Allocates a block of `size`, or, if memory is short, of only the `bytes` that the buffer
    /// needs. Returns the block's address and size.
    ///
    /// The cache is freed before this gives up. The driver is slow to refuse a large allocation, so
    /// one is attempted only if it looks as if it will fit.
    pub(super) fn allocate_from_driver(
        &self,
        size: usize,
        bytes: usize,
        stream: StreamRef<'_>,
    ) -> Result<(Address, usize)> {
        let driver = self.engine().driver();
        // `None` means that the figure is unknown, or is no guide because the device shares the
        // host's memory.
        let available = || match self.available() {
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(None),
            available => {
                available.map(|free| Some(free).filter(|_| !driver.capabilities().shares_memory))
            }
        };
        let allocate = |size| {
            self.grow_for(size, stream)?;
            Ok::<_, Error>((driver.allocate(size, stream)?, size))
        };
        if self.stream_ordered {
            // Freeing the evicted blocks first lets the driver's pool reuse them instead of
            // growing.
            self.free_evicted()?;
        }
        let is_large = bytes >= CHECKED_ALLOCATION;
        let cached = self.state.lock().cache.idle_bytes();
        if !is_large || available()?.is_none_or(|available| available >= size + cached) {
            match allocate(size) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                allocated => return allocated,
            }
        }
        loop {
            let taken_back = self.state.lock().taken_back;
            if self.stream_ordered {
                self.free_cache()?;
            }
            let available = available()?;
            self.state.lock().available = available.unwrap_or(0);
            let allocated = if is_large && available.is_some_and(|free| free < bytes) {
                Err(Error::driver("the allocation", OUT_OF_MEMORY))
            } else {
                allocate(bytes)
            };
            // Other requests may have used what was freed, and left their own blocks in the cache.
            let came = self.state.lock().taken_back.wrapping_sub(taken_back);
            let may_fit_now = came > 0 && available.unwrap_or(0) + came >= bytes;
            match allocated {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && may_fit_now => {}
                allocated => return allocated,
            }
        }
    }

    /// Grows the driver's pool in steps ahead of a large allocation, by allocating most of `bytes`
    /// in pieces and freeing them. Growing in one go would hold the driver's lock for too long.
    fn grow_for(&self, bytes: usize, stream: StreamRef<'_>) -> Result<()> {
        let driver = self.engine().driver();
        let is_one_step = |cached: usize| bytes <= cached + LARGEST_RESIZE;
        if !self.stream_ordered || is_one_step(0) || is_one_step(driver.pool_size()?.cached) {
            return Ok(());
        }
        let mut steps = Vec::new();
        let grown = (0..bytes / LARGEST_RESIZE).try_for_each(|_| {
            steps.push(driver.allocate(LARGEST_RESIZE, stream)?);
            std::thread::sleep(BETWEEN_RESIZES);
            Ok(())
        });
        let mut state = self.state.lock();
        state.peak = state
            .peak
            .max(state.cache.used() + steps.len() * LARGEST_RESIZE);
        drop(state);
        // SAFETY: nothing was given the memory.
        let free = |address| unsafe { driver.free(address, stream) };
        steps.into_iter().map(free).fold(grown, Result::and)
    }

    /// Adds a breakdown of the device's memory to an out-of-memory error. Other errors pass
    /// unchanged.
    pub(super) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::OutOfMemory {
            return error;
        }
        let driver = self.engine().driver();
        let total = driver.capabilities().memory;
        let cached = driver.pool_size().map_or(0, |size| size.cached);
        let state = self.state.lock();
        let (used, available) = (state.cache.used(), state.available);
        let cached = cached + state.cache.idle_bytes();
        drop(state);
        let free = available.saturating_sub(cached);
        let elsewhere = total.saturating_sub(used + cached + free);
        error.with_detail(format_args!(
            "of the device's {total} bytes, {used} are in this Gpu's buffers, {cached} in its \
             cache and {elsewhere} elsewhere, and {free} are free; to have requests wait for \
             memory, use `Gpu::memory_budget`"
        ))
    }
}
