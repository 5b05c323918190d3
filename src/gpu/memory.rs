//! The device's memory as a whole: how much there is, budgets for it, and giving it back.

use std::sync::Arc;

use super::Gpu;
use crate::runtime::Role;
use crate::{Error, MemoryBudget, Result};

/// The size of the device's memory and how much of it is free.
///
/// See [`Gpu::memory`], which returns it, for an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// The size of the device's memory, in bytes.
    pub total: usize,
    /// The bytes that could be allocated now, including memory that this `Gpu` has only cached.
    pub free: usize,
}

impl Gpu {
    /// Asks how much memory the device has, and how much of it is free.
    ///
    /// # Errors
    ///
    /// Fails with [`Faulted`](crate::ErrorKind::Faulted) if the context is dead, and with
    /// [`Driver`](crate::ErrorKind::Driver) if the driver refuses the query for another reason.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let memory = gpu.memory().await?;
    /// println!("{} of {} MiB are free", memory.free >> 20, memory.total >> 20);
    /// assert!(memory.free <= memory.total);
    /// # Ok(()) }
    /// ```
    pub async fn memory(&self) -> Result<DeviceMemory> {
        let pool = Arc::clone(&self.0.pools.device);
        let free = self.engine().call(Role::Memory, move |_| pool.available());
        Ok(DeviceMemory {
            total: self.engine().driver().capabilities().memory,
            free: free.await?,
        })
    }

    /// Makes a [`MemoryBudget`] of `bytes`, at which requests wait for device memory instead of
    /// failing.
    ///
    /// Make one budget for all requests, or one for each tenant. A budget only counts, and sets no
    /// memory aside. So leave a tenth of the [free memory](Self::memory) outside all budgets, for
    /// the driver's rounding, modules and libraries.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `bytes` is zero or more than
    /// the device has.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let budget = gpu.memory_budget(gpu.memory().await?.free / 10 * 9)?;
    /// let grant = budget.reserve(4000).await?;
    /// assert_eq!(budget.stats().used, grant.bytes());
    /// # Ok(()) }
    /// ```
    pub fn memory_budget(&self, bytes: usize) -> Result<MemoryBudget> {
        let total = self.engine().driver().capabilities().memory;
        Error::require_at_most("a memory budget's bytes", bytes, total)?;
        Ok(MemoryBudget::new(self.engine(), bytes))
    }

    /// Returns cached device memory and unused pinned memory to the system.
    ///
    /// It also destroys idle [chains](crate::GpuBuilder::chains). Call it before other code needs
    /// the memory. Later allocations are slower until the pools have grown again.
    ///
    /// If the driver lacks the virtual memory calls for host memory, freeing pinned memory waits
    /// for an idle device, and submissions wait meanwhile.
    ///
    /// # Errors
    ///
    /// Fails with [`Faulted`](crate::ErrorKind::Faulted) if the context is dead, and with
    /// [`Driver`](crate::ErrorKind::Driver) if the driver refuses to free the memory for another
    /// reason.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the trimming finishes even if the future is dropped.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// drop(gpu.host_buffer::<u8>(8 << 20).await?);
    /// let before = gpu.stats().pinned_reserved_bytes;
    /// gpu.trim().await?;
    /// assert!(gpu.stats().pinned_reserved_bytes < before);
    /// # Ok(()) }
    /// ```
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
