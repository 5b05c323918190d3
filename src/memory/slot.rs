//! Small results that a kernel writes straight into pinned memory.
//!
//! Slots are taken inside closures, which cannot wait, so they come from a fixed reserve, and
//! taking one fails when the reserve is full. A used slot's whole `Region` is recycled, so a steady
//! stream of results allocates nothing, not even on the heap.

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

/// The most slots of each size that are kept for reuse. It is bounded because a single poll may
/// have to free them all.
const SPARE_SLOTS: usize = 1024;
/// The pinned memory for slots. The pool never grows beyond it.
const RESERVE_BYTES: usize = 4 << 20;
/// Slots are rounded up to a cache line, so that no two share one.
const GRANULE: usize = 64;
/// The size of the largest value that a slot can hold.
const LARGEST: usize = 4 << 10;

/// One value in pinned memory, through which a kernel returns a small result.
///
/// Create a zeroed slot with [`Submission::slot`](crate::Submission::slot), and pass `&mut slot` to
/// a kernel, which sees a `T*`. If the closure returns the slot, awaiting the work gives the `T`,
/// with no separate copy command.
///
/// Atomics on host memory are slow, so a kernel should write a slot only once. To accumulate a
/// result, use a [`DeviceBuffer`](crate::DeviceBuffer), and copy that into the slot.
///
/// # Examples
///
/// ```
/// use cuda_await::LaunchConfig;
///
/// const SOURCE: &str = r#"extern "C" __global__ void answer(int *out) { *out = 42; }"#;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # simulator.kernel("answer", |launch| Ok(launch.slice_mut::<i32>(0)?[0] = 42));
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// let kernel = gpu.compile(SOURCE).await?.kernel("answer")?;
/// let answer = queue.run(|s| {
///     let mut slot = s.slot::<i32>()?;
///     // SAFETY: the kernel writes one `int`.
///     unsafe { s.launch(&kernel, LaunchConfig::new(1, 1), (&mut slot,)) }?;
///     Ok(slot)
/// });
/// assert_eq!(answer.await?, 42);
/// # Ok(()) }
/// ```
pub struct Slot<T> {
    /// Always `Some`, until `drop` takes the region to recycle it.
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

/// The pinned memory that slots come from, and the used slots that are ready for reuse.
pub(crate) struct SlotPool {
    reserve: Arc<Reserve>,
    /// Regions of earlier slots, by their size in bytes. Nothing else holds them.
    spare: Mutex<BTreeMap<usize, Vec<Arc<Region>>>>,
}

/// The storage of slots' regions. Its link to the `SlotPool` is weak, because the pool's spare
/// regions hold this storage, and a strong link would make a cycle.
struct Reserve(Arc<PinnedPool>, Weak<SlotPool>);

impl SlotPool {
    /// Creates the pool and pins all its memory. Blocks the calling thread.
    pub(super) fn open(gate: &Arc<GpuGate>) -> Result<Arc<Self>> {
        let pinned = PinnedPool::open(gate, RESERVE_BYTES, RESERVE_BYTES, GRANULE)?;
        Ok(Arc::new_cyclic(|pool| Self {
            reserve: Arc::new(Reserve(pinned, pool.clone())),
            spare: Mutex::new(BTreeMap::new()),
        }))
    }

    /// Returns a zeroed region of `bytes`, reusing a spare one if possible.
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

    /// Cuts a new region from the reserve. If that is full, frees the spare slots of other sizes
    /// and tries again, and then falls back on `high_pool`.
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

    /// Returns all spare slots to the reserve. They are dropped outside the lock, because each
    /// takes the reserve's lock and may wake a waiter.
    fn drop_spares(&self) {
        let spare = std::mem::take(&mut *self.spare.lock());
        drop(spare);
    }

    /// Frees the spare slots. The reserve itself is unpinned only once the `Gpu` is no longer open.
    /// Blocks the calling thread.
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
