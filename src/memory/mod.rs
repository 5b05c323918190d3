//! Buffers, and the pools of device and pinned memory that they come from.

mod blocks;
mod device;
mod device_pool;
mod host;
mod operand;
mod pinned;
mod slot;
mod staging;
mod view;

use std::sync::Arc;

pub use device::DeviceBuffer;
pub use host::{HostBuffer, Lengths};
pub use operand::{Source, Target};
pub use slot::Slot;
pub(crate) use staging::{Piece, Staging, StagingWaiter};
pub use view::{View, ViewMut};

use crate::Result;
use crate::timeline::Timelines;
use device_pool::DevicePool;
use pinned::PinnedPool;
use slot::SlotPool;
use staging::StagingPool;

/// All the memory of one `Gpu`. Slots and staging have pinned memory of their own, so that users'
/// buffers cannot starve them.
pub(crate) struct Pools {
    pub(crate) device: Arc<DevicePool>,
    pub(crate) pinned: Arc<PinnedPool>,
    pub(crate) slots: Arc<SlotPool>,
    pub(crate) staging: Arc<StagingPool>,
}

impl Pools {
    /// Blocks.
    pub(crate) fn open(timelines: &Timelines, pinned_limit: usize) -> Result<Self> {
        let room = timelines.room();
        Ok(Self {
            device: DevicePool::open(timelines)?,
            pinned: PinnedPool::open(room, pinned_limit, 0, crate::track::ALIGNMENT)?,
            slots: SlotPool::open(room)?,
            staging: StagingPool::open(room)?,
        })
    }

    /// Returns unused memory to the system. Blocks.
    pub(crate) fn trim(&self) -> Result<()> {
        let trimmed = [
            self.device.trim(),
            self.pinned.trim(),
            self.slots.trim(),
            self.staging.trim(),
        ];
        trimmed.into_iter().collect()
    }
}
