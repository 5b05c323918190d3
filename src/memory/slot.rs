//! Small results that a kernel writes straight into pinned memory.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::allocation::{Allocation, Home};
use super::{Operand, PinnedPool, Source, Target};
use crate::driver::Address;
use crate::poller::{Engine, Work};
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Result};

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
    /// Shells of earlier slots, so that a steady stream of results allocates nothing.
    spare: Mutex<Vec<Arc<Allocation>>>,
}

impl SlotPool {
    /// Blocks.
    pub(super) fn open(engine: &Arc<Engine>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            reserve: PinnedPool::reserve(engine, RESERVE_BYTES, GRANULE)?,
            spare: Mutex::new(Vec::new()),
        }))
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        self.reserve.engine()
    }

    fn take_zeroed(self: &Arc<Self>, bytes: usize) -> Result<Arc<Allocation>> {
        let full = || {
            let message = format!(
                "unclaimed results fill the {RESERVE_BYTES} bytes kept for slots; \
                 await or drop earlier futures"
            );
            Error::new(ErrorKind::Full, message)
        };
        let address = match self.reserve.want([bytes]) {
            [0, ..] => 0,
            want => self.reserve.gate.try_take(want)?.ok_or_else(full)??[0],
        };
        let allocation = Allocation::new(address, bytes, Home::Slot(Arc::clone(self)));
        // SAFETY: the range is pinned, and was granted to us alone.
        unsafe { allocation.host_pointer::<u8>().write_bytes(0, bytes) };
        let Some(mut shell) = self.spare.lock().pop() else {
            return Ok(Arc::new(allocation));
        };
        *Arc::get_mut(&mut shell).expect("a spare shell is not shared") = allocation;
        Ok(shell)
    }

    pub(super) fn take_back(&self, address: Address, bytes: usize) {
        self.reserve.take_back(address, bytes);
    }

    /// Drops a hold on any allocation, and keeps the shell if it was the last hold on a slot.
    pub(super) fn recycle(mut shell: Arc<Allocation>) {
        if let Some(allocation) = Arc::get_mut(&mut shell)
            && let Home::Slot(pool) = allocation.home()
        {
            let pool = Arc::clone(pool);
            *allocation = Allocation::new(0, 0, Home::Spare);
            pool.spare.lock().push(shell);
        }
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        self.reserve.trim()
    }
}
