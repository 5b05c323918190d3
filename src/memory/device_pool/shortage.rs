//! Finding device memory when it may be short, waiting for what is on its way back, and saying where
//! the rest is.

use std::sync::Arc;

use futures::future::select_all;

use super::{DevicePool, State};
use crate::admission::Account;
use crate::driver::{Address, Driver, StreamRef};
use crate::error::code::OUT_OF_MEMORY;
use crate::memory::scratch::Payer;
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
            let (coming, work) = returning.list(overdrawn.map(|it| Payer::new(Some(it))));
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
            self.free_returned()?;
        }
        self.engine().driver().available_memory()
    }

    /// Before it fails, it frees what the memory thread has not got to yet. The driver is slow to
    /// refuse a large allocation, so that is asked for at most once, and only if it should fit.
    pub(super) fn find(
        &self,
        driver: &dyn Driver,
        bytes: usize,
        stream: StreamRef<'_>,
    ) -> Result<Address> {
        if bytes < CHECKED_ALLOCATION {
            match driver.allocate(bytes, stream) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                allocated => return allocated,
            }
        }
        let available = match self.available() {
            Err(error) if error.kind() == ErrorKind::Unavailable => None,
            available => Some(available?).filter(|_| !driver.capabilities().shares_memory),
        };
        self.state.lock().available = available.unwrap_or(0);
        if available.is_some_and(|it| it < bytes && bytes >= CHECKED_ALLOCATION) {
            return Err(Error::driver("the allocation", OUT_OF_MEMORY));
        }
        self.grow_for(bytes, stream)?;
        driver.allocate(bytes, stream)
    }

    /// Says where the memory is, if it has run out.
    pub(super) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::OutOfMemory {
            return error;
        }
        let driver = self.engine().driver();
        let total = driver.capabilities().memory;
        let cached = driver.pool_size().map_or(0, |size| size.cached);
        let State {
            used, available, ..
        } = *self.state.lock();
        let free = available.saturating_sub(cached);
        let elsewhere = total.saturating_sub(used + cached + free);
        error.with_detail(format_args!(
            "of the device's {total} bytes, {used} are in this Gpu's buffers, {cached} in its \
             cache and {elsewhere} elsewhere, and {free} are free; to have requests wait for \
             memory, use `Gpu::memory_budget`"
        ))
    }
}
