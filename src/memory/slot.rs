//! Small results that a kernel writes straight into pinned memory.

use std::any::type_name;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use bytemuck::Pod;

use super::{PinnedPool, Pools, Source, Target};
use crate::admission::GpuGate;
use crate::encode::{Encoder, Operand};
use crate::runtime::Engine;
use crate::sync::Mutex;
use crate::timeline::Resource;
use crate::track::{Recycler, Region, Storage};
use crate::{Error, ErrorKind, Result};

/// The most slots of each size that are kept for reuse. One poll may have to free them all.
const SPARE_SLOTS: usize = 1024;
const RESERVE_BYTES: usize = 4 << 20;
/// A cache line.
const GRANULE: usize = 64;
const LARGEST: usize = 4 << 10;

/// One zeroed value in pinned memory, from [`Submission::slot`](crate::Submission::slot).
///
/// Pass `&mut slot` to a kernel, which sees a `T*`. Return the slot from the closure, and `.await`
/// gives the `T`, with no copy on the device. Atomics on host memory are slow, so a kernel should
/// write it once: accumulate in a [`DeviceBuffer`](crate::DeviceBuffer), and copy that here.
pub struct Slot<T> {
    /// Taken only by `drop`.
    region: Option<Arc<Region>>,
    element: PhantomData<T>,
}

impl<T: Pod> Slot<T> {
    pub(crate) fn new(pools: &Pools, encoder: &Encoder) -> Result<Self> {
        encoder.refuse_in_graph("a result slot")?;
        if size_of::<T>() > LARGEST || align_of::<T>() > GRANULE {
            return Err(Error::invalid(format!(
                "a slot holds at most {LARGEST} bytes, aligned to at most {GRANULE}; \
                 use a `HostBuffer` for {}",
                type_name::<T>()
            )));
        }
        let high_pool = pools.high_pool_for(encoder.timeline().room().priority());
        Ok(Self {
            region: Some(pools.slots.take_zeroed(size_of::<T>(), high_pool)?),
            element: PhantomData,
        })
    }
}

impl<T> Slot<T> {
    pub(crate) fn region(&self) -> &Arc<Region> {
        let region = self.region.as_ref();
        region.expect("a slot has its memory until it is dropped")
    }
}

impl<T: Pod> Source for Slot<T> {
    type Element = T;

    fn operand(&self) -> Operand<'_> {
        Operand::whole(self.region(), 1)
    }
}

impl<T: Pod> Target for Slot<T> {}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if let Some(region) = self.region.take() {
            region.release();
        }
    }
}

impl<T> fmt::Debug for Slot<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").finish_non_exhaustive()
    }
}

pub(crate) struct SlotPool {
    reserve: Arc<Reserve>,
    /// Earlier slots by their size in bytes, with their memory, so that a steady stream of results
    /// allocates nothing. Nobody else holds them.
    spare: Mutex<BTreeMap<usize, Vec<Arc<Region>>>>,
}

/// The storage of slots. It does not keep the pool, whose spare slots keep it.
struct Reserve(Arc<PinnedPool>, Weak<SlotPool>);

impl SlotPool {
    /// Blocks.
    pub(super) fn open(gate: &Arc<GpuGate>) -> Result<Arc<Self>> {
        let pinned = PinnedPool::open(gate, RESERVE_BYTES, RESERVE_BYTES, GRANULE)?;
        Ok(Arc::new_cyclic(|pool| Self {
            reserve: Arc::new(Reserve(pinned, pool.clone())),
            spare: Mutex::new(BTreeMap::new()),
        }))
    }

    /// It falls back on `kept` when the slots are full.
    fn take_zeroed(
        &self,
        bytes: usize,
        high_pool: Option<&Arc<PinnedPool>>,
    ) -> Result<Arc<Region>> {
        let spare = self.spare.lock().get_mut(&bytes).and_then(Vec::pop);
        let mut region = spare.map_or_else(|| self.allocate(bytes, high_pool), Ok)?;
        let unshared = Arc::get_mut(&mut region).expect("nobody else holds it");
        unshared.host_bytes()?.fill(0);
        Ok(region)
    }

    fn allocate(&self, bytes: usize, high_pool: Option<&Arc<PinnedPool>>) -> Result<Arc<Region>> {
        let take = || self.reserve.0.try_take([bytes], &self.reserve);
        let mut granted = take()?;
        if granted.is_none() {
            self.drop_spares();
            granted = take()?;
        }
        if let (None, Some(high_pool)) = (&granted, high_pool) {
            granted = high_pool.try_take([bytes], high_pool)?;
        }
        granted.map(|[region]| Arc::new(region)).ok_or_else(|| {
            let message = format!(
                "unclaimed results fill the {RESERVE_BYTES} bytes kept for slots; \
                 await or drop earlier futures"
            );
            Error::new(ErrorKind::Full, message)
        })
    }

    fn drop_spares(&self) {
        let spare = std::mem::take(&mut *self.spare.lock());
        drop(spare);
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        self.drop_spares();
        self.reserve.0.trim()
    }
}

impl Storage for Reserve {
    fn engine(&self) -> &Arc<Engine> {
        self.0.engine()
    }

    fn is_pinned(&self) -> bool {
        true
    }

    fn take_back(self: Arc<Self>, region: &Region) {
        self.0.give_back(region);
    }

    fn recycler(&self) -> Option<Arc<dyn Recycler>> {
        Some(self.1.upgrade()?)
    }
}

impl Recycler for SlotPool {
    fn recycle(&self, region: Arc<Region>) {
        let mut spare = self.spare.lock();
        let of_its_size = spare.entry(region.bytes()).or_default();
        if of_its_size.len() < SPARE_SLOTS {
            of_its_size.push(region);
        }
    }
}
