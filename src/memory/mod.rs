//! Device memory, pinned memory, and values that work in flight keeps alive.
//!
//! The device is never lent memory that the caller owns outright. An allocation is shared between
//! its buffer and the record of each work that uses it, and goes home when the last lets go.

mod allocation;
mod blocks;
mod commands;
mod device;
mod device_pool;
mod host;
mod kept;
mod operand;
mod pinned;
mod slices;
mod slot;
mod staging;
mod view;

use std::sync::Arc;

pub(crate) use allocation::{Allocation, byte_size};
pub(crate) use commands::{copy, fill, require_same_len};
pub use device::DeviceBuffer;
pub use host::{HostBuffer, Lengths};
pub(crate) use kept::Kept;
pub(crate) use operand::Operand;
pub use operand::{Source, Target};
pub(crate) use slices::Loan;
pub use slot::Slot;
pub(crate) use staging::{PIECE_BYTES, Piece};
pub use view::{View, ViewMut};

use crate::Result;
use crate::poller::Engine;
use device_pool::DevicePool;
use pinned::PinnedPool;
use slot::SlotPool;
use staging::Staging;

/// All the memory of one `Gpu`. Slots and staging have reserves of their own, so that users'
/// buffers cannot starve them.
pub(crate) struct Pools {
    pub(crate) device: Arc<DevicePool>,
    pub(crate) pinned: Arc<PinnedPool>,
    pub(crate) slots: Arc<SlotPool>,
    pub(crate) staging: Arc<Staging>,
}

impl Pools {
    /// Blocks.
    pub(crate) fn open(engine: &Arc<Engine>, pinned_limit: usize) -> Result<Self> {
        Ok(Self {
            device: DevicePool::open(engine)?,
            pinned: PinnedPool::growing(engine, pinned_limit),
            slots: SlotPool::open(engine)?,
            staging: Staging::open(engine)?,
        })
    }

    /// Returns unused memory to the system, and the reserves too after a shutdown. Blocks.
    pub(crate) fn trim(&self) -> Result<()> {
        let mut result = self.device.trim().and(self.pinned.trim());
        if self.pinned.engine().admitting().is_err() {
            result = result.and(self.slots.trim()).and(self.staging.trim());
        }
        result
    }
}
