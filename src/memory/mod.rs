//! Buffers, and the pools of device and pinned memory that they come from.

mod adopted;
mod blocks;
mod budget;
mod device;
mod device_pool;
mod host;
mod inline;
mod liveness;
mod operand;
mod parts;
mod pinned;
mod slot;
mod staging;
mod streaming;
mod view;

use std::sync::Arc;

pub use budget::{BudgetStats, Grant, MemoryBudget};
pub use device::DeviceBuffer;
pub use host::{HostBuffer, Lengths};
pub(crate) use liveness::Liveness;
pub use operand::{Source, Target};
pub use slot::Slot;
pub(crate) use staging::{Piece, STAGING_BYTES, Staged, Staging, StagingWaiter};
pub(crate) use streaming::{copy_past_cache, write_past_cache, write_through_cache};
pub use view::{View, ViewMut};

use crate::encode::TrafficCounts;
use crate::runtime::Engine;
use crate::timeline::Timelines;
use crate::track::{ALIGNMENT, Storage};
use crate::{Priority, Result};
use device_pool::DevicePool;
pub(crate) use device_pool::IfShort;
pub(crate) use inline::InlinePool;
use pinned::PinnedPool;
use slot::SlotPool;
use staging::StagingPool;

/// The most pinned memory that is kept for `High` requests, and its share of a small limit.
const MAX_HIGH_POOL: usize = 16 << 20;
const HIGH_POOL_SHARE: usize = 8;

/// The user's settings, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) kept_device: usize,
    pub(crate) pinned: usize,
    pub(crate) pinned_reserve: usize,
}

/// All the memory of one `Gpu`. Slots, staging and the inline pool have pinned memory of their own, so that
/// users' buffers cannot starve them.
pub(crate) struct Pools {
    pub(crate) device: Arc<DevicePool>,
    pinned: Arc<PinnedPool>,
    /// For `High` requests that would have to wait for `pinned`, or find the slots full. It is on
    /// top of the limit, since normal work may need all of that to make progress.
    high_pool: Arc<PinnedPool>,
    slots: Arc<SlotPool>,
    staging: Arc<StagingPool>,
    high_staging: Arc<StagingPool>,
    pub(crate) inline: Arc<InlinePool>,
    /// The traffic of all queues together.
    pub(crate) traffic_counts: Arc<TrafficCounts>,
    #[cfg(feature = "nccl")]
    pub(crate) promises: crate::timeline::Promises,
}

impl Pools {
    /// Blocks.
    pub(crate) fn open(timelines: &Timelines, limits: Limits) -> Result<Self> {
        let gate = timelines.gate();
        let high_limit = MAX_HIGH_POOL.min(limits.pinned / HIGH_POOL_SHARE);
        Ok(Self {
            device: DevicePool::open(timelines, limits.kept_device)?,
            pinned: PinnedPool::open(gate, limits.pinned, limits.pinned_reserve, ALIGNMENT)?,
            high_pool: PinnedPool::open(gate, high_limit, 0, ALIGNMENT)?,
            slots: SlotPool::open(gate)?,
            staging: StagingPool::open(gate, STAGING_BYTES)?,
            high_staging: StagingPool::open(gate, 0)?,
            inline: InlinePool::open(gate)?,
            traffic_counts: Arc::default(),
            #[cfg(feature = "nccl")]
            promises: crate::timeline::Promises::new(),
        })
    }

    fn engine(&self) -> &Arc<Engine> {
        self.pinned.engine()
    }

    /// Pins what only `High` queues use, so that none waits behind another pool's growth. Blocks.
    pub(crate) fn reserve_for_high(&self) {
        let buffers = self.high_pool.reserve(MAX_HIGH_POOL);
        let staging = self.high_staging.pinned.reserve(STAGING_BYTES);
        // After a failure they grow on demand, and whoever needs that is told.
        if let Err(error) = buffers.and(staging) {
            self.engine().observe(error);
        }
    }

    fn high_pool_for(&self, priority: Priority) -> Option<&Arc<PinnedPool>> {
        (priority == Priority::High).then_some(&self.high_pool)
    }

    pub(crate) fn staging(&self, priority: Priority) -> &Arc<StagingPool> {
        match priority {
            Priority::Normal => &self.staging,
            Priority::High => &self.high_staging,
        }
    }

    /// Bytes in host buffers.
    pub(crate) fn pinned_bytes(&self) -> usize {
        self.pinned.used() + self.high_pool.used()
    }

    /// Returns unused memory to the system. Blocks.
    pub(crate) fn trim(&self) -> Result<()> {
        if !self.engine().has_high_queue() {
            self.high_pool.release_reserve();
            self.high_staging.pinned.release_reserve();
        }
        let trimmed = [
            self.device.trim_to(0),
            self.pinned.trim(),
            self.slots.trim(),
            self.staging.trim(),
            self.inline.trim(),
            self.high_pool.trim(),
            self.high_staging.trim(),
        ];
        trimmed.into_iter().collect()
    }
}
