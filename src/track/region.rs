//! One piece of memory, shared between its buffer and the submissions that use it.
//!
//! The buffer holds the [`Region`] through a [`BufferRegion`], and each submission holds an `Arc`
//! of it until it is settled. When the last of them is dropped, on whichever thread, the memory
//! goes back to its [`Storage`]. If the marks say that it was leaked or given away, it is *written
//! off* instead: the storage is told, and does not get the memory back.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::marks::{Marks, Use};
use super::tracked::Tracked;
use crate::admission::Payment;
use crate::driver::Address;
use crate::runtime::Engine;
use crate::timeline::{Access, Point, Resource, Watcher};
#[cfg(feature = "nccl")]
use crate::timeline::{Kind, unissued};
use crate::{Error, ErrorKind, Result};

/// The pool, module or other owner that a region's memory came from, and returns to.
pub(crate) trait Storage: Send + Sync {
    fn engine(&self) -> &Arc<Engine>;
    /// Whether the memory is pinned host memory, and not device memory.
    fn is_pinned(&self) -> bool;
    /// Takes the memory back. The region is being dropped, so no submission uses it.
    fn take_back(self: Arc<Self>, region: &Region);
    /// Called in place of `take_back` if the memory was leaked or given away.
    fn write_off(&self, _region: &Region) {}
    /// Called when the region's buffer is dropped while submissions or graphs still hold the
    /// region.
    fn buffer_dropped(&self, _region: &Arc<Region>) {}
    /// Whether each region is an allocation of the driver's, which other code could free.
    fn is_drivers_own(&self) -> bool {
        false
    }
    /// The module, if the regions are its variables. Its kernels use them without naming them as
    /// arguments.
    fn module(&self) -> Option<Arc<dyn Tracked>> {
        None
    }
    /// Notes that the region's contents are wrong if any of `sources` fails.
    fn depend_on(&self, _sources: &[Point]) {}

    /// Notes that all of the region has been overwritten.
    fn renew(&self) {}

    /// Notes that other code will free the region's memory.
    fn forget(&self, _region: &Region) {}
    /// The region that was split, if this storage's regions are its parts.
    fn whole(&self) -> Option<&Region> {
        None
    }
    /// The recycler for this storage's regions, if they are reused whole.
    fn recycler(&self) -> Option<Arc<dyn Recycler>> {
        None
    }
}

/// Takes back a region together with its `Arc`, so that reusing it allocates nothing.
pub(crate) trait Recycler {
    /// Takes back a region that nobody else holds, and that has no marks.
    fn recycle(&self, region: Arc<Region>);
}

/// The memory of one buffer, on the device or pinned on the host, with the marks of its uses.
pub(crate) struct Region {
    /// Where the memory starts. It may be zero if `bytes` is.
    address: Address,
    bytes: usize,
    marks: Marks,
    storage: Arc<dyn Storage>,
    /// What the memory costs a budget. As a field it is dropped after `Region::drop`, so the budget
    /// gets the bytes only once the storage has the memory back.
    payment: Option<Arc<Payment>>,
}

impl Region {
    /// # Safety
    ///
    /// The memory is valid, and is where `storage` says. Nothing else uses it until it is taken
    /// back.
    pub(crate) unsafe fn new(address: Address, bytes: usize, storage: Arc<dyn Storage>) -> Self {
        Self {
            address,
            bytes,
            marks: Marks::new(),
            storage,
            payment: None,
        }
    }

    pub(crate) fn paid_with(mut self, payment: Option<Arc<Payment>>) -> Self {
        self.payment = payment;
        self
    }

    pub(crate) fn payment(&self) -> Option<&Arc<Payment>> {
        self.payment.as_ref()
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

    /// Cuts the region into parts of these `sizes`, which add up to its own size. Only the region's
    /// buffer may call this, and must then let go of the region.
    pub(crate) fn split(
        self: &Arc<Self>,
        sizes: impl Iterator<Item = usize>,
    ) -> Result<Vec<Arc<Self>>> {
        if self.storage.module().is_some() {
            // Other buffers of the same variable would not be ordered with the parts.
            return Err(Error::invalid(
                "a module's variable cannot be split; take views of it",
            ));
        }
        if self.marks.graph_conflicts(Access::Write) {
            return Err(Error::invalid(
                "a graph holds the buffer; drop it and await its replays first",
            ));
        }
        #[cfg(feature = "nccl")]
        if self
            .marks
            .conflicts(Use::Write)
            .unwrap_or_default()
            .iter()
            .any(|point| point.timeline.kind() == Kind::Promises)
        {
            return Err(unissued());
        }
        let storage: Arc<dyn Storage> = match self.storage.whole() {
            Some(_) => Arc::clone(&self.storage),
            None => Arc::new(Parts(Arc::clone(self))),
        };
        let mut next = self.address;
        let part = |bytes: usize| {
            let address = next;
            let marks = self.marks.for_part();
            let storage = Arc::clone(&storage);
            next += bytes as Address;
            assert!(next - self.address <= self.bytes as Address);
            Arc::new(Self {
                address,
                bytes,
                marks,
                storage,
                payment: None,
            })
        };
        let parts = sizes.map(part).collect();
        // From now on, uses of the memory are marked on the parts, and not here.
        self.marks.set_escaped();
        Ok(parts)
    }

    /// Notes that all of the memory has been overwritten.
    pub(crate) fn renew(&self) {
        self.marks.renew();
        self.storage.renew();
    }

    /// Whether `renew` may change anything.
    pub(crate) fn needs_renewal(&self) -> bool {
        self.marks.needs_renewal() || self.storage.module().is_some()
    }

    /// Resolves once no submission conflicts with a use by the host.
    pub(crate) async fn free_for(&self, how: Use) -> Result<()> {
        while let Some(point) = self.marks.blocker(how)? {
            Watcher::new(point).await?;
        }
        Ok(())
    }

    /// Returns the start of pinned memory, for a use by the host. Fails with `Busy` if unfinished
    /// work conflicts with that use, and with the work's error if it was leaked or has failed.
    pub(crate) fn host_pointer<T>(&self, how: Use) -> Result<*mut T> {
        assert!(self.storage.is_pinned());
        // A submission that took the region before it was split holds the whole, and so would have
        // leaked the whole.
        if let Some(whole) = self.storage.whole() {
            whole.marks.refusal(how.access())?;
        }
        for point in self.marks.conflicts(how)? {
            point.outcome().unwrap_or_else(|| {
                // The caller will probably try again, so have the poller look for the end.
                point.hurry();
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

    /// Returns the bytes of a pinned region that is not shared yet.
    pub(crate) fn host_bytes(&mut self) -> Result<&mut [u8]> {
        let start = self.host_pointer(Use::Write)?;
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

    fn depend_on(&self, sources: &[Point], access: Access) {
        if access == Access::Write {
            self.marks.add_sources(sources);
            self.storage.depend_on(sources);
        }
    }

    fn leak(&self, engine: &Engine, cause: &Error, access: Access) {
        match (self.marks.set_leaked(cause, access), self.storage.whole()) {
            (_, Some(whole)) => whole.leak(engine, cause, access),
            (true, None) => _ = engine.counters.leaked_bytes.fetch_add(self.bytes, Relaxed),
            (false, None) => {}
        }
    }
}

impl Tracked for Region {
    fn marks(&self) -> &Marks {
        &self.marks
    }

    fn as_region(&self) -> Option<&Region> {
        Some(self)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.bytes > 0 {
            if self.marks.is_ours() {
                Arc::clone(&self.storage).take_back(self);
            } else {
                self.storage.write_off(self);
            }
        }
        if let Some(payment) = &self.payment
            && self.marks.refusal(Access::Write).is_err()
        {
            payment.write_off();
        }
    }
}

/// The storage of a split region's parts. The last of them to go drops the whole.
struct Parts(Arc<Region>);

impl Storage for Parts {
    fn engine(&self) -> &Arc<Engine> {
        self.0.storage.engine()
    }

    fn is_pinned(&self) -> bool {
        self.0.storage.is_pinned()
    }

    fn take_back(self: Arc<Self>, _: &Region) {}

    fn buffer_dropped(&self, part: &Arc<Region>) {
        self.0.storage.buffer_dropped(part);
    }

    fn whole(&self) -> Option<&Region> {
        Some(&self.0)
    }
}

/// A buffer's own hold on its region. Once it is gone, only graphs can make new uses of the region.
pub(crate) struct BufferRegion(Arc<Region>);

impl Region {
    /// The payment for the allocation that this region is, or is a part of.
    fn allocations_payment(&self) -> Option<&Arc<Payment>> {
        self.storage.whole().unwrap_or(self).payment()
    }
}

impl From<Arc<Region>> for BufferRegion {
    fn from(region: Arc<Region>) -> Self {
        if let Some(payment) = region.allocations_payment() {
            payment.add_buffer();
        }
        Self(region)
    }
}

impl Deref for BufferRegion {
    type Target = Arc<Region>;

    fn deref(&self) -> &Arc<Region> {
        &self.0
    }
}

impl Drop for BufferRegion {
    fn drop(&mut self) {
        if let Some(payment) = self.0.allocations_payment() {
            let may_be_in_use = Arc::strong_count(&self.0) > 1 || self.0.storage.whole().is_some();
            payment.remove_buffer(|| may_be_in_use && !self.0.marks.graph_conflicts(Access::Write));
        }
        if Arc::strong_count(&self.0) > 1 {
            self.0.marks.set_buffer_dropped();
            self.0.storage.buffer_dropped(&self.0);
        }
    }
}
