//! Small results that a kernel writes straight into pinned memory.

use std::any::type_name;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::allocation::{Allocation, Home};
use super::{Operand, PinnedPool, Source, Target};
use crate::poller::{Engine, Work};
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Result};

const RESERVE_BYTES: usize = 4 << 20;
/// A cache line.
const GRANULE: usize = 64;
const LARGEST: usize = 4 << 10;
/// Of each size. One poll may have to free them all.
const MOST_SPARES: usize = 1024;

/// One zeroed value in pinned memory, from [`Submission::slot`](crate::Submission::slot).
///
/// Pass `&mut slot` to a kernel, which sees a `T*`. Return the slot from the closure, and `.await`
/// gives the `T`, with no copy on the device. Atomics on host memory are slow, so a kernel should
/// write it once: accumulate in a [`DeviceBuffer`](crate::DeviceBuffer), and copy that here.
pub struct Slot<T> {
    /// Taken only by `drop`.
    allocation: Option<Arc<Allocation>>,
    element: PhantomData<T>,
}

impl<T: Pod> Slot<T> {
    pub(crate) fn new(pool: &Arc<SlotPool>, work: &Work) -> Result<Self> {
        work.refuse_in_graph("a result slot")?;
        if size_of::<T>() > LARGEST || align_of::<T>() > GRANULE {
            return Err(Error::invalid(format!(
                "a slot holds at most {LARGEST} bytes, aligned to at most {GRANULE}; \
                 use a `HostBuffer` for {}",
                type_name::<T>()
            )));
        }
        Ok(Self {
            allocation: Some(pool.take_zeroed(size_of::<T>())?),
            element: PhantomData,
        })
    }
}

impl<T> Slot<T> {
    pub(crate) fn allocation(&self) -> &Arc<Allocation> {
        let allocation = self.allocation.as_ref();
        allocation.expect("a slot has its memory until it is dropped")
    }
}

impl<T: Pod> Source for Slot<T> {
    type Element = T;

    fn operand(&self) -> Operand<'_> {
        Operand::whole(self.allocation(), 1)
    }
}

impl<T: Pod> Target for Slot<T> {}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take() {
            SlotPool::recycle(allocation);
        }
    }
}

impl<T> fmt::Debug for Slot<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").finish_non_exhaustive()
    }
}

pub(crate) struct SlotPool {
    reserve: Arc<PinnedPool>,
    /// Earlier slots by their size in bytes, with their memory, so that a steady stream of results
    /// allocates nothing. Nobody else holds them.
    spare: Mutex<BTreeMap<usize, Vec<Arc<Allocation>>>>,
}

impl SlotPool {
    /// Blocks.
    pub(super) fn open(engine: &Arc<Engine>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            reserve: PinnedPool::reserve(engine, RESERVE_BYTES, GRANULE)?,
            spare: Mutex::new(BTreeMap::new()),
        }))
    }

    fn take_zeroed(self: &Arc<Self>, bytes: usize) -> Result<Arc<Allocation>> {
        let spare = self.spare.lock().get_mut(&bytes).and_then(Vec::pop);
        let allocation = spare.map_or_else(|| self.allocate(bytes), Ok)?;
        // SAFETY: the range is pinned, and nobody else holds it.
        unsafe { allocation.host_pointer::<u8>().write_bytes(0, bytes) };
        Ok(allocation)
    }

    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Arc<Allocation>> {
        let full = || {
            let message = format!(
                "unclaimed results fill the {RESERVE_BYTES} bytes kept for slots; \
                 await or drop earlier futures"
            );
            Error::new(ErrorKind::Full, message)
        };
        let take = || self.reserve.gate.try_take(self.reserve.want([bytes]));
        let mut granted = take()?;
        if granted.is_none() {
            self.drop_spares();
            granted = take()?;
        }
        let [address, ..] = granted.ok_or_else(full)??;
        let home = Home::Slot(Arc::clone(&self.reserve), Arc::downgrade(self));
        Ok(Arc::new(Allocation::new(address, bytes, home)))
    }

    /// Drops a hold on any allocation, and keeps it as a spare if that was the last hold on a slot.
    pub(super) fn recycle(mut hold: Arc<Allocation>) {
        if let Some(allocation) = Arc::get_mut(&mut hold)
            && let Home::Slot(_, pool) = allocation.home()
            && let Some(pool) = pool.upgrade()
            && allocation.renew()
        {
            let mut spare = pool.spare.lock();
            let of_its_size = spare.entry(hold.bytes()).or_default();
            if of_its_size.len() < MOST_SPARES {
                of_its_size.push(hold);
            }
        }
    }

    fn drop_spares(&self) {
        let spare = std::mem::take(&mut *self.spare.lock());
        drop(spare);
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        self.drop_spares();
        self.reserve.trim()
    }
}
