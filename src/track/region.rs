//! One piece of memory, shared between its buffer and the submissions that use it.

use std::any::type_name;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::marks::{Marks, Tracked};
use crate::driver::Address;
use crate::runtime::Engine;
use crate::timeline::{Access, Resource, Watcher};
use crate::{Error, ErrorKind, Result};

/// Every buffer starts at a multiple of this.
pub(crate) const ALIGNMENT: usize = 256;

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

/// What a region's memory came from, and returns to.
pub(crate) trait Storage: Send + Sync {
    fn engine(&self) -> &Arc<Engine>;
    /// Whether the memory is on the host.
    fn is_pinned(&self) -> bool;
    /// The region is being dropped, so no submission uses its memory.
    fn take_back(self: Arc<Self>, region: &Region);
    /// The region is being dropped, but its memory was leaked or given away.
    fn write_off(&self, _region: &Region) {}
    fn recycler(&self) -> Option<Arc<dyn Recycler>> {
        None
    }
}

/// What reuses a storage's regions whole.
pub(crate) trait Recycler {
    /// Nobody else holds the region, and it has no marks.
    fn recycle(&self, region: Arc<Region>);
}

pub(crate) struct Region {
    /// Zero if `bytes` is.
    address: Address,
    bytes: usize,
    marks: Marks,
    storage: Arc<dyn Storage>,
}

impl Region {
    /// # Safety
    ///
    /// The memory is valid, and is where `storage` says. Nothing else uses it until it is taken back.
    pub(crate) unsafe fn new(address: Address, bytes: usize, storage: Arc<dyn Storage>) -> Self {
        Self {
            address,
            bytes,
            marks: Marks::new(),
            storage,
        }
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn storage(&self) -> &Arc<dyn Storage> {
        &self.storage
    }

    /// Resolves once no submission conflicts with `access` by the host.
    pub(crate) async fn free_for(&self, access: Access) -> Result<()> {
        while let Some(point) = self.marks.blocker(access)? {
            Watcher::new(point).await?;
        }
        Ok(())
    }

    /// The start of pinned memory, unless a submission conflicts with `access` by the host.
    pub(crate) fn host_pointer<T>(&self, access: Access) -> Result<*mut T> {
        assert!(self.storage.is_pinned());
        for point in self.marks.conflicts(access)? {
            point.outcome().unwrap_or_else(|| {
                let queue = point.timeline.name();
                Err(Error::new(
                    ErrorKind::Busy,
                    format!("work on queue {queue:?} is using the buffer; await `read` or `write`"),
                ))
            })?;
        }
        let start = NonNull::new(self.address as *mut T);
        Ok(start.unwrap_or(NonNull::dangling()).as_ptr())
    }

    /// The bytes of pinned memory that nobody else holds.
    pub(crate) fn host_bytes(&mut self) -> Result<&mut [u8]> {
        let start = self.host_pointer(Access::Write)?;
        // SAFETY: no submission uses the memory, and a new one would need a share of the region.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, self.bytes) })
    }
}

impl Resource for Region {
    fn release(mut self: Arc<Self>) {
        if let Some(last) = Arc::get_mut(&mut self)
            && let Some(recycler) = last.storage.recycler()
            && last.marks.clear()
        {
            recycler.recycle(self);
        }
    }

    fn leak(&self, engine: &Engine, cause: &Error, access: Access) {
        if self.marks.set_leaked(cause, access) {
            engine.counters.leaked_bytes.fetch_add(self.bytes, Relaxed);
        }
    }
}

impl Tracked for Region {
    fn marks(&self) -> &Marks {
        &self.marks
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        match self.marks.is_ours() {
            _ if self.bytes == 0 => {}
            true => Arc::clone(&self.storage).take_back(self),
            false => self.storage.write_off(self),
        }
    }
}
