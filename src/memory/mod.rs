//! Buffers, and the pools of device and pinned memory that they come from.
//!
//! A buffer is a typed handle to a [`Region`](crate::track::Region). Every submission that uses the
//! buffer holds the region too, so the memory outlives a dropped buffer until the device is done
//! with it. The last holder hands the memory back to the region's [`Storage`], which is usually one
//! of the pools here.
//!
//! The public types are in `device`, `host`, `slot` and `view`. `operand` has the traits through
//! which commands accept them, `parts` splits and casts them, and `adopted` wraps memory that other
//! code owns. `budget` lets requests wait for device memory instead of failing.
//!
//! [`Pools`] holds all the pools of one `Gpu`. Device memory comes from `device_pool`. Pinned
//! memory is slow to allocate, so it is pinned in large blocks, which `pinned` and `blocks` cut
//! into ranges. Each use has a pinned pool of its own, so that none can starve another:
//!
//! | Pool | Serves | When it runs out |
//! |---|---|---|
//! | `pinned` | Host buffers and channels | It grows up to the user's limit. Then requests wait. |
//! | `high_pool` | `High` requests that would otherwise wait | They wait for either pool. |
//! | `slots` | Small results of kernels | The request fails with `Full`. |
//! | `staging`, `high_staging` | Transfers of plain slices | The transfer waits for its queue's earlier pieces. |
//! | `inline` | Small copies inside closures | It grows at once, as a closure cannot wait. |
//!
//! Two helpers serve transfers: `liveness` finds futures that are no longer polled, and `streaming`
//! copies to and from staging memory.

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

/// The largest size of the pinned pool that is set aside for `High` requests.
const MAX_HIGH_POOL: usize = 16 << 20;
/// Under a small pinned limit, the `High` pool's size is the limit divided by this.
const HIGH_POOL_SHARE: usize = 8;

/// The memory settings of a `GpuBuilder`, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// How much unused device memory may stay allocated for reuse.
    pub(crate) device_cache: usize,
    /// The most pinned memory that host buffers may use at once.
    pub(crate) pinned: usize,
    /// How much memory to pin for host buffers when the `Gpu` opens.
    pub(crate) pinned_reserve: usize,
}

/// All the memory pools of one `Gpu`.
pub(crate) struct Pools {
    pub(crate) device: Arc<DevicePool>,
    /// The pool of host buffers.
    pinned: Arc<PinnedPool>,
    /// The fallback for `High` requests that would have to wait for `pinned`, or that find `slots`
    /// full. It comes on top of the user's limit, because normal work may need the whole limit to
    /// make progress.
    high_pool: Arc<PinnedPool>,
    slots: Arc<SlotPool>,
    staging: Arc<StagingPool>,
    high_staging: Arc<StagingPool>,
    pub(crate) inline: Arc<InlinePool>,
    /// The traffic of all queues together.
    pub(crate) traffic_counts: Arc<TrafficCounts>,
    /// The order of collectives across all communicators of this `Gpu`.
    #[cfg(feature = "nccl")]
    pub(crate) promises: crate::timeline::Promises,
}

impl Pools {
    /// Creates the pools and pins their reserves. Blocks the calling thread.
    pub(crate) fn open(timelines: &Timelines, limits: Limits) -> Result<Self> {
        let gate = timelines.gate();
        let high_limit = MAX_HIGH_POOL.min(limits.pinned / HIGH_POOL_SHARE);
        Ok(Self {
            device: DevicePool::open(timelines, limits.device_cache)?,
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

    /// Pins the memory that only `High` queues use, so that an urgent request need not wait behind
    /// another pool's growth. Blocks the calling thread.
    pub(crate) fn reserve_for_high(&self) {
        let buffers = self.high_pool.reserve(MAX_HIGH_POOL);
        let staging = self.high_staging.pinned.reserve(STAGING_BYTES);
        // A failure is not fatal: the pools then grow on demand, and a request for which they
        // cannot grow gets the error.
        if let Err(error) = buffers.and(staging) {
            self.engine().observe(error);
        }
    }

    /// Returns the fallback pool, if requests of this `priority` may use it.
    fn high_pool_for(&self, priority: Priority) -> Option<&Arc<PinnedPool>> {
        (priority == Priority::High).then_some(&self.high_pool)
    }

    pub(crate) fn staging(&self, priority: Priority) -> &Arc<StagingPool> {
        match priority {
            Priority::Normal => &self.staging,
            Priority::High => &self.high_staging,
        }
    }

    /// Returns the bytes that are handed out from the host buffers' pool and from the `High` pool.
    pub(crate) fn pinned_bytes(&self) -> usize {
        self.pinned.used() + self.high_pool.used()
    }

    /// Returns unused memory to the system. Every pool is trimmed even if one fails, and the first
    /// error is returned. Blocks the calling thread.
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
