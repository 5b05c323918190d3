//! [`MemoryCalls`] on CUDA.

use cudarc::driver::sys;

use super::safe_call;
use crate::Result;
use crate::driver::cuda::context::Cuda;
use crate::driver::cuda::pool::Pools;
use crate::driver::cuda::status::call;
use crate::driver::cuda::{peers, pointer};
use crate::driver::{Address, Driver, MemoryCalls, PoolSize, Stalling, StreamRef};

impl MemoryCalls for Cuda {
    fn create_pool(&self) -> Result<()> {
        let opened = Pools::open(self.cudarc().cu_device(), self.own().stream.borrow());
        opened.map(|pools| _ = self.pools.set(pools))
    }

    fn available_memory(&self) -> Result<usize> {
        let mut free = 0;
        let mut total = 0;
        safe_call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok(free + self.pools.get().map_or(Ok(0), Pools::cached)?)
    }

    fn pool_size(&self) -> Result<PoolSize> {
        self.pools
            .get()
            .map_or(Ok(PoolSize::default()), Pools::size)
    }

    fn admit_peer(&self, peer: &dyn Driver) -> Result<()> {
        peers::admit(self, peer.real()?)
    }

    fn allocate(&self, bytes: usize, stream: StreamRef<'_>) -> Result<Address> {
        if let Some(pools) = self.pools.get() {
            return pools.allocate(bytes, stream);
        }
        let mut start = 0;
        safe_call!(cuMemAlloc_v2(&mut start, bytes)).map(|()| start)
    }

    unsafe fn free(&self, address: Address, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe {
            match self.pools.get() {
                Some(_) => call!(cuMemFreeAsync(address, stream.0 as _)),
                None => call!(cuMemFree_v2(address)),
            }
        }
    }

    fn trim(&self, bytes: usize) -> Result<()> {
        self.pools.get().map_or(Ok(()), |pools| pools.trim(bytes))
    }

    fn is_device_memory(&self, address: Address) -> Result<bool> {
        Ok(pointer::memory_type(address)? == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
    }

    fn is_pinned_memory(&self, range: std::ops::Range<Address>) -> Result<bool> {
        pointer::is_pinned(range)
    }

    fn allocate_pinned(&self, bytes: usize, stalling: Stalling<'_>) -> Result<Address> {
        self.pinning.allocate(bytes, stalling)
    }

    unsafe fn free_pinned(
        &self,
        start: Address,
        bytes: usize,
        stalling: Stalling<'_>,
    ) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { self.pinning.free(start, bytes, stalling) }
    }
}
