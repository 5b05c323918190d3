//! Buffers, and the pools of device and pinned memory that they come from.

mod adopted;
mod blocks;
mod device;
mod device_pool;
mod host;
mod liveness;
mod operand;
mod parts;
mod pinned;
mod returning;
mod scratch;
mod slot;
mod staging;
mod streaming;
mod tables;
mod view;

use std::sync::Arc;

pub use device::DeviceBuffer;
pub use host::{HostBuffer, Lengths};
pub(crate) use liveness::Liveness;
pub use operand::{Source, Target};
pub use slot::Slot;
pub(crate) use staging::{Piece, STAGING_BYTES, Staged, Staging, StagingWaiter};
pub(crate) use streaming::{copy_past_cache, write_past_cache, write_through_cache};
pub use view::{View, ViewMut};

use crate::Result;
use crate::timeline::Timelines;
use crate::track::ALIGNMENT;
use device_pool::DevicePool;
use pinned::PinnedPool;
use slot::SlotPool;
use staging::StagingPool;
use tables::Tables;

/// The user's settings, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) kept_device: usize,
    pub(crate) pinned: usize,
    pub(crate) pinned_reserve: usize,
}

/// All the memory of one `Gpu`. Slots, staging and tables have pinned memory of their own, so that
/// users' buffers cannot starve them.
pub(crate) struct Pools {
    pub(crate) device: Arc<DevicePool>,
    pub(crate) pinned: Arc<PinnedPool>,
    pub(crate) slots: Arc<SlotPool>,
    pub(crate) staging: Arc<StagingPool>,
    pub(crate) tables: Arc<Tables>,
}

impl Pools {
    /// Blocks.
    pub(crate) fn open(timelines: &Timelines, limits: Limits) -> Result<Self> {
        let room = timelines.room();
        Ok(Self {
            device: DevicePool::open(timelines, limits.kept_device)?,
            pinned: PinnedPool::open(room, limits.pinned, limits.pinned_reserve, ALIGNMENT)?,
            slots: SlotPool::open(room)?,
            staging: StagingPool::open(room)?,
            tables: Tables::open(room)?,
        })
    }

    /// Returns unused memory to the system. Blocks.
    pub(crate) fn trim(&self) -> Result<()> {
        let trimmed = [
            self.device.trim_to(0),
            self.pinned.trim(),
            self.slots.trim(),
            self.staging.trim(),
            self.tables.trim(),
        ];
        trimmed.into_iter().collect()
    }
}
