//! [`MemoryCalls`] on the simulated device.

use std::sync::atomic::Ordering::Relaxed;

use crate::driver::sim::command::Command;
use crate::driver::sim::context::Simulated;
use crate::driver::{Address, Driver, MemoryCalls, PoolSize, Stalling, StreamRef};
use crate::{Error, Result};

impl MemoryCalls for Simulated {
    fn create_pool(&self) -> Result<()> {
        self.call("cuMemPoolCreate", |_| Ok(()))?;
        self.has_pool.store(true, Relaxed);
        Ok(())
    }

    fn available_memory(&self) -> Result<usize> {
        self.call("cuMemGetInfo", |state| Ok(state.memory.available()))
    }

    fn pool_size(&self) -> Result<PoolSize> {
        self.call("cuMemPoolGetAttribute", |state| {
            Ok(state.memory.pool_size())
        })
    }

    fn admit_peer(&self, _peer: &dyn Driver) -> Result<()> {
        self.call("cuMemPoolSetAccess", |_| Ok(()))
    }

    fn allocate(&self, bytes: usize, stream: StreamRef<'_>) -> Result<Address> {
        let name = if self.has_pool.load(Relaxed) {
            "cuMemAllocFromPoolAsync"
        } else {
            "cuMemAlloc"
        };
        self.on_stream(name, stream, |state, index| {
            let start = state.memory.allocate(bytes, false);
            let start = start.ok_or_else(|| Error::driver(name, 2))?;
            if self.has_pool.load(Relaxed) {
                // The memory exists only from this point of the stream on.
                state
                    .memory
                    .note_allocation(start, state.streams.next(index));
                state.enqueue(index, Command::Allocate, 0)?;
            }
            Ok(start)
        })
    }

    unsafe fn free(&self, address: Address, stream: StreamRef<'_>) -> Result<()> {
        if !self.has_pool.load(Relaxed) {
            return self.free_now("cuMemFree", address);
        }
        self.on_stream("cuMemFreeAsync", stream, |state, index| {
            let freed = state.memory.free(address, Some(index), &state.streams);
            freed.map_err(|what| state.rules.violation(what))?;
            state.enqueue(index, Command::Free(address), 0)
        })
    }

    fn trim(&self, bytes: usize) -> Result<()> {
        self.call("cuMemPoolTrimTo", |state| {
            state.memory.trim(bytes);
            Ok(())
        })
    }

    fn is_device_memory(&self, address: Address) -> Result<bool> {
        self.call("cuPointerGetAttributes", |state| {
            Ok(state.memory.is_on_device(address))
        })
    }

    fn is_pinned_memory(&self, range: std::ops::Range<Address>) -> Result<bool> {
        self.call("cuPointerGetAttributes", |state| {
            Ok(state.memory.is_all_pinned(range))
        })
    }

    fn allocate_pinned(&self, bytes: usize, _: Stalling<'_>) -> Result<Address> {
        self.call("cuMemHostAlloc", |state| {
            let start = state.memory.allocate(bytes, true);
            start.ok_or_else(|| Error::driver("cuMemHostAlloc", 2))
        })
    }

    fn allocate_pinned_inline(&self, bytes: usize) -> Result<Address> {
        self.call("cuMemCreate", |state| {
            let start = state.memory.allocate(bytes, true);
            start.ok_or_else(|| Error::driver("cuMemCreate", 2))
        })
    }

    unsafe fn free_pinned(&self, address: Address, _: usize, _: Stalling<'_>) -> Result<()> {
        self.free_now("cuMemFreeHost", address)
    }
}
