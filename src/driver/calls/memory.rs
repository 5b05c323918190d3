//! The driver's calls for device memory and pinned host memory.

use crate::Result;
use crate::driver::{Address, Driver, StreamRef};

/// The bytes that a pool has from the system, and those of them that are not allocated.
#[derive(Clone, Copy, Default)]
pub(crate) struct PoolSize {
    pub(crate) reserved: usize,
    pub(crate) cached: usize,
}

/// Makes the part of a call that *stalls*, if it has one.
pub(crate) type Stalling<'a> = &'a mut dyn FnMut(&mut dyn FnMut());

pub(crate) trait MemoryCalls {
    /// Makes `allocate` and `free` stream-ordered. Not every device can.
    fn create_pool(&self) -> Result<()>;

    /// The most bytes that `allocate` could give: those that are free, or cached in a pool.
    fn available_memory(&self) -> Result<usize>;

    fn pool_size(&self) -> Result<PoolSize>;

    /// Lets the device of `peer` copy the pool's memory directly, if that proves to work. *Blocks.*
    fn admit_peer(&self, peer: &dyn Driver) -> Result<()>;

    fn allocate(&self, bytes: usize, stream: StreamRef<'_>) -> Result<Address>;

    /// *Stalls* if there is no pool.
    unsafe fn free(&self, address: Address, stream: StreamRef<'_>) -> Result<()>;

    /// Returns cached memory to the system until the pool has about `bytes` in all, as far as the
    /// host has synchronized with its frees. *Blocks.*
    fn trim(&self, bytes: usize) -> Result<()>;

    fn is_device_memory(&self, address: Address) -> Result<bool>;

    /// Whether `range` lies in one allocation of pinned memory, which kernels reach at the same addresses.
    fn is_pinned_memory(&self, range: std::ops::Range<Address>) -> Result<bool>;

    /// Gives memory that starts on a page. *Blocks.*
    fn allocate_pinned(&self, bytes: usize, stalling: Stalling<'_>) -> Result<Address>;

    /// The same for a few MiB, on any thread. It waits for no work.
    fn allocate_pinned_inline(&self, bytes: usize) -> Result<Address> {
        self.allocate_pinned(bytes, &mut |call| call())
    }

    /// *Blocks.*
    unsafe fn free_pinned(
        &self,
        start: Address,
        bytes: usize,
        stalling: Stalling<'_>,
    ) -> Result<()>;
}
