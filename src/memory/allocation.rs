//! One piece of memory, shared between its buffer and the work that uses it.

use std::any::type_name;
use std::future::poll_fn;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::Poll;

use super::{DevicePool, PinnedPool, SlotPool};
use crate::driver::Address;
use crate::poller::{Access, Engine, Marks, Resource, Watcher};
use crate::{Error, ErrorKind, Result};

/// Every buffer starts at a multiple of this.
pub(super) const ALIGNMENT: usize = 256;

/// The size of `len` elements.
pub(crate) fn byte_size<T>(len: usize) -> Result<usize> {
    let name = type_name::<T>();
    if align_of::<T>() > ALIGNMENT {
        return Err(Error::invalid(format!(
            "{name} needs an alignment above {ALIGNMENT} bytes, the most that buffers have"
        )));
    }
    len.checked_mul(size_of::<T>())
        .filter(|&bytes| bytes <= isize::MAX as usize - ALIGNMENT)
        .ok_or_else(|| Error::invalid(format!("the size of {len} elements of {name} overflows")))
}

/// Where memory came from.
pub(super) enum Home {
    Device(Arc<DevicePool>),
    Pinned(Arc<PinnedPool>),
    /// The reserve, and the pool that may keep the allocation for another slot.
    Slot(Arc<PinnedPool>, Weak<SlotPool>),
}

pub(crate) struct Allocation {
    /// Zero if `bytes` is.
    address: Address,
    bytes: usize,
    marks: Marks,
    home: Home,
}

impl Allocation {
    pub(super) fn new(address: Address, bytes: usize, home: Home) -> Self {
        let marks = Marks::new();
        Self {
            address,
            bytes,
            marks,
            home,
        }
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn home(&self) -> &Home {
        &self.home
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        match &self.home {
            Home::Device(pool) => pool.engine(),
            Home::Pinned(pool) | Home::Slot(pool, _) => pool.engine(),
        }
    }

    pub(super) fn own_marks(&self) -> &Marks {
        &self.marks
    }

    /// Forgets the work that has used it. Returns `false` if it must never be used again.
    pub(super) fn renew(&mut self) -> bool {
        self.marks.clear()
    }

    /// The start of pinned memory.
    pub(crate) fn host_pointer<T>(&self) -> *mut T {
        NonNull::new(self.address as *mut T)
            .unwrap_or(NonNull::dangling())
            .as_ptr()
    }

    /// Resolves once no work conflicts with `access` by the host.
    pub(crate) async fn free_for(&self, access: Access) -> Result<()> {
        while let Some(point) = self.marks.blocker(access)? {
            Watcher::new(point).await?;
        }
        Ok(())
    }

    /// Fails if work conflicts with `access` by the host.
    pub(super) fn try_free_for(&self, access: Access) -> Result<()> {
        while let Some(point) = self.marks.blocker(access)? {
            point.outcome().unwrap_or_else(|| {
                let queue = point.lane().name();
                Err(Error::new(
                    ErrorKind::Busy,
                    format!("work on queue {queue:?} is using the buffer; await `read` or `write`"),
                ))
            })?;
        }
        Ok(())
    }

    /// Zeroes pinned memory, a little in each poll.
    ///
    /// # Safety
    ///
    /// The memory is pinned, and nobody else has seen this allocation yet.
    pub(super) async unsafe fn zero(&self) {
        const STEP: usize = 1 << 20;
        let mut done = 0;
        poll_fn(|cx| {
            let step = STEP.min(self.bytes - done);
            // SAFETY: the range is inside the allocation, which the caller has to itself.
            unsafe { self.host_pointer::<u8>().add(done).write_bytes(0, step) };
            done += step;
            if done == self.bytes {
                return Poll::Ready(());
            }
            crate::sync::yield_once(cx);
            Poll::Pending
        })
        .await;
    }
}

impl Resource for Allocation {
    fn marks(&self) -> Option<&Marks> {
        Some(&self.marks)
    }

    fn release(self: Arc<Self>) {
        SlotPool::recycle(self);
    }

    fn leak(&self, engine: &Engine, cause: &Error) {
        if self.marks.set_leaked(cause) {
            engine.counters.leaked_bytes.fetch_add(self.bytes, Relaxed);
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        let disowned = self.marks.is_disowned();
        match &self.home {
            Home::Pinned(pool) if disowned => pool.write_off(self.bytes),
            _ if disowned => {}
            Home::Device(pool) => pool.take_back(self.address, self.bytes),
            Home::Pinned(pool) | Home::Slot(pool, _) => pool.take_back(self.address, self.bytes),
        }
    }
}
