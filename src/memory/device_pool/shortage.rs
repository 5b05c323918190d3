//! Finding device memory when it may be short, waiting for what is on its way back, and saying where
//! the rest is.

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
    /// Makes an allocation of `bytes`, and again for as long as it lacks only memory that is on its
    /// way back to the device, or to its `account`.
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
            if came + coming == 0 || available + came + coming < bytes {
                return Err(error);
            }
            if available + came < bytes || (came == 0 && !work.is_empty()) {
                let _span = span!("memory", kind = "device", bytes);
                select_all(work.into_iter().map(Watcher::new)).await.0?;
            }
        }
    }

    /// The bytes that could be allocated now. The context is bound.
    pub(crate) fn available(&self) -> Result<usize> {
        if self.stream_ordered {
            self.free_evicted()?;
        }
        let cached = self.state.lock().cache.idle_bytes();
        Ok(self.engine().driver().available_memory()? + cached)
    }

    /// Allocates a block of `size`, or if memory is short, of only the `bytes` that are needed. Returns
    /// its address and its size.
    ///
    /// Before it fails, it frees the cache. The driver is slow to refuse a large allocation, so that
    /// is asked for only if it should fit.
    pub(super) fn allocate_from_driver(
        &self,
        size: usize,
        bytes: usize,
        stream: StreamRef<'_>,
    ) -> Result<(Address, usize)> {
        let driver = self.engine().driver();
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
            // The driver's pool can then reuse them, and need not grow.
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

    /// Has the driver's pool keep most of `bytes`, by allocating that much in steps and freeing it.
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

    /// Says where the memory is, if it has run out.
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
