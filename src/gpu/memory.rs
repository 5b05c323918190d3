//! How much memory the device has, and sharing it out.

use std::sync::Arc;

use super::Gpu;
use crate::runtime::Role;
use crate::{Error, MemoryBudget, Result};

/// The device's memory in bytes, from [`Gpu::memory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// All that it has.
    pub total: usize,
    /// What could be allocated now. That includes what is only cached.
    pub free: usize,
}

impl Gpu {
    /// Asks how much memory the device has, and how much of it is free.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn memory(&self) -> Result<DeviceMemory> {
        let pool = Arc::clone(&self.0.pools.device);
        let free = self.engine().call(Role::Memory, move |_| pool.available());
        Ok(DeviceMemory {
            total: self.engine().driver().capabilities().memory,
            free: free.await?,
        })
    }

    /// Makes a [budget](MemoryBudget) of device memory, for all requests or for one tenant's.
    ///
    /// Leave a tenth of what is [free](Self::memory) outside all budgets, for the driver's rounding,
    /// modules and libraries.
    ///
    /// # Errors
    ///
    /// Refuses zero, and more than the device has.
    pub fn memory_budget(&self, bytes: usize) -> Result<MemoryBudget> {
        let total = self.engine().driver().capabilities().memory;
        Error::require_at_most("a memory budget's bytes", bytes, total)?;
        Ok(MemoryBudget::new(self.engine(), bytes))
    }

    /// Returns the pools' unused device and pinned memory to the system, and destroys idle
    /// [chains](crate::GpuBuilder::chains).
    ///
    /// On a driver with no virtual memory calls for the host, it waits for the device, and
    /// submissions wait meanwhile.
    ///
    /// # Cancel safety
    ///
    /// Once polled, it finishes even if the future is dropped.
    pub async fn trim(&self) -> Result<()> {
        let pools = Arc::clone(&self.0.pools);
        let chains = self.0.timelines.chains().cloned();
        let trimmed = self.engine().call(Role::Memory, move |_| {
            chains.inspect(|it| it.trim());
            pools.trim()
        });
        trimmed.await
    }
}
