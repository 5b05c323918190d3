//! The driver's calls for device memory and pinned host memory.

use crate::Result;
use crate::driver::{Address, Driver, StreamRef};

/// How much device memory the driver's pools hold.
#[derive(Clone, Copy, Default)]
pub(crate) struct PoolSize {
    /// The bytes that the pools have taken from the system.
    pub(crate) reserved: usize,
    /// The part of `reserved` that is not allocated.
    pub(crate) cached: usize,
}

/// A wrapper that the caller supplies, and that runs the part of a call that *stalls*.
///
/// Whether pinning memory stalls depends on the driver. With the wrapper, the caller holds other
/// work back only if the call does stall, and only for that part of it.
pub(crate) type Stalling<'a> = &'a mut dyn FnMut(&mut dyn FnMut());

/// Allocates and frees device memory and pinned host memory.
pub(crate) trait MemoryCalls {
    /// Creates the pool that makes `allocate` and `free` stream-ordered. If the device has no pools
    /// this fails, and both fall back to the driver's plain calls.
    fn create_pool(&self) -> Result<()>;

    /// Returns the most bytes that `allocate` could give: the free memory, and what pools have
    /// cached.
    fn available_memory(&self) -> Result<usize>;

    /// Returns how much memory this driver's pools hold.
    fn pool_size(&self) -> Result<PoolSize>;

    /// Lets the device of `peer` copy the pools' memory directly, if a trial copy arrives intact.
    /// *Blocks.*
    fn admit_peer(&self, peer: &dyn Driver) -> Result<()>;

    /// Allocates device memory. With a pool, the memory exists from the current end of `stream` on.
    fn allocate(&self, bytes: usize, stream: StreamRef<'_>) -> Result<Address>;

    /// Frees device memory, after the work that is now on `stream`. *Stalls* if there is no pool.
    ///
    /// # Safety
    ///
    /// All work that uses the memory must have ended, or be ordered before the end of `stream`.
    unsafe fn free(&self, address: Address, stream: StreamRef<'_>) -> Result<()>;

    /// Returns cached memory to the system until the pools hold about `bytes` in all. A pool gives
    /// back only memory whose free the host has synchronized with. *Blocks.*
    fn trim(&self, bytes: usize) -> Result<()>;

    /// Returns whether the driver knows `address` as device memory.
    fn is_device_memory(&self, address: Address) -> Result<bool>;

    /// Returns whether `range` lies within one allocation of pinned memory, which kernels can reach
    /// at the same addresses as the host.
    fn is_pinned_memory(&self, range: std::ops::Range<Address>) -> Result<bool>;

    /// Allocates pinned host memory that starts on a page boundary. *Blocks.*
    fn allocate_pinned(&self, bytes: usize, stalling: Stalling<'_>) -> Result<Address>;

    /// Allocates a few MiB of pinned host memory, on any thread. It waits for no work.
    fn allocate_pinned_inline(&self, bytes: usize) -> Result<Address> {
        self.allocate_pinned(bytes, &mut |call| call())
    }

    /// Frees pinned host memory. *Blocks.*
    ///
    /// # Safety
    ///
    /// `start` and `bytes` must be those of one pinned allocation, which nothing uses any more.
    unsafe fn free_pinned(
        &self,
        start: Address,
        bytes: usize,
        stalling: Stalling<'_>,
    ) -> Result<()>;
}
