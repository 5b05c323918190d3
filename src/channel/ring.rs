//! A channel's ring in pinned memory, and the host's side of the protocol for it.
//!
//! ```text
//! pinned memory:  | HostWords | items[capacity] | laps[capacity] |
//! device memory:  | copy of the host's word | reserved | tickets |
//! ```
//!
//! Every item gets a *ticket*, counted from zero. Ticket `t` uses cell `t % capacity`, and belongs
//! to lap `t / capacity` of the ring. Only the host writes the word in [`HostWords`], which counts
//! the items received. Only the device writes the cells and their lap numbers.
//!
//! A kernel's thread sends an item in three steps:
//!
//! 1. It reserves room, which fails if `capacity` items are already unreceived.
//! 2. It takes the next ticket with an atomic add in device memory.
//! 3. It writes the item into the ticket's cell, fences, and stores `lap + 1` as the cell's lap
//!    number.
//!
//! The receiver reads in the order of the tickets. When the next cell has the expected lap number,
//! it copies the item out, and then raises its count, which gives the cell back to the senders.
//!
//! # Why this is safe
//!
//! A cell belongs to one side at a time. The receiver loads the lap number with `Acquire`, which
//! pairs with the sender's fence, so it sees the whole item. It stores its count with `Release`,
//! and a sender gets room for the cell's next lap only after seeing that count, so no item is
//! overwritten while it is read. A cell left from the previous lap has a different lap number, and
//! a new ring has zeros, so cells never need clearing.
//!
//! `docs/device-format.md` specifies the layout and the device's side in full.

use std::any::type_name;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::Pod;

use crate::driver::format::{FORMAT, HostWords, RECEIVER_GONE, SenderArg, SenderState};
use crate::memory::Pools;
use crate::track::{ALIGNMENT, BufferRegion, Region};
use crate::{Error, Priority, Queue, Result};

/// The largest size of an item, in bytes.
const LARGEST_ITEM: usize = 4 << 10;

/// The memory of one channel.
pub(super) struct Ring {
    /// The `HostWords`, the items, and their lap numbers.
    pub(super) pinned: Arc<Region>,
    /// The senders' counters in device memory, a `SenderState`. It is held as a buffer's region is,
    /// so that the pool does not reuse the memory while later work may still be given it.
    pub(super) state: BufferRegion,
    /// The addresses and sizes of the ring, in the form in which kernels receive them.
    pub(super) layout: SenderArg,
}

/// Returns where the lap numbers start in pinned memory: after the `HostWords` and the items, each
/// padded to `ALIGNMENT`.
fn laps_offset<T>(capacity: usize) -> usize {
    ALIGNMENT + (capacity * size_of::<T>()).next_multiple_of(ALIGNMENT)
}

impl Ring {
    /// Checks the item type and the capacity, and allocates a zeroed ring.
    pub(super) async fn new<T: Pod>(
        pools: &Pools,
        service: &Queue,
        priority: Priority,
        capacity: usize,
    ) -> Result<Self> {
        if !(1..=LARGEST_ITEM).contains(&size_of::<T>()) || align_of::<T>() > ALIGNMENT {
            return Err(Error::invalid(format!(
                "a channel's items have from 1 to {LARGEST_ITEM} bytes, aligned to at most \
                 {ALIGNMENT}, and {} has {}",
                type_name::<T>(),
                size_of::<T>()
            )));
        }
        Error::require_at_most("a channel's capacity", capacity, u32::MAX as usize)?;

        let pinned = pools
            .host(priority)
            .buffer::<u8>(laps_offset::<T>(capacity) + 4 * capacity)
            .await;
        let during = |error: Error| error.during(format_args!("a channel of {capacity} items"));
        let pinned = pinned.map_err(during)?.region;
        // The zeroing is submitted but not awaited. Kernels that use the state wait for it on the
        // device.
        let zeroed = service.submit(|s| s.alloc_zeroed::<SenderState>(1));
        let zeroed = zeroed.label("channel").await.map_err(during)?;
        let state = zeroed.into_payload().region;
        Ok(Self::of::<T>(pinned, state, capacity))
    }

    /// Lays a ring out over two regions, which must be zeroed and large enough.
    pub(super) fn of<T>(pinned: Arc<Region>, state: BufferRegion, capacity: usize) -> Self {
        let layout = SenderArg {
            host: pinned.address(),
            format: FORMAT,
            item_size: size_of::<T>() as u32,
            state: state.address(),
            items: pinned.address() + ALIGNMENT as u64,
            laps: pinned.address() + laps_offset::<T>(capacity) as u64,
            capacity: capacity as u64,
        };
        Self {
            pinned,
            state,
            layout,
        }
    }

    fn words(&self) -> &HostWords {
        // SAFETY: the pinned region, which `self` holds, starts with the `HostWords`.
        unsafe { HostWords::at(self.layout.host) }
    }

    /// Fails if a kernel has reported that it was built for another item size, or for another
    /// version of the header.
    pub(super) fn check(&self) -> Result<()> {
        self.words().check(self.layout.item_size)
    }

    /// Returns the number of items received so far, which is also the next ticket to read.
    pub(super) fn received(&self) -> u64 {
        self.words().word.load(Relaxed) & !RECEIVER_GONE
    }

    /// Returns whether the next item has arrived.
    pub(super) fn has_item(&self) -> bool {
        let (_, lap, arrived) = self.layout.cell(self.received());
        // SAFETY: the lap number lies in the pinned region, which `self` holds.
        unsafe { &*lap }.load(Acquire) == arrived
    }

    /// Passes up to `most` items that have arrived to `take`, frees their cells, and returns their
    /// number.
    ///
    /// The items are one slice, so they stop at the end of the ring. If there are none, `take` is
    /// not called.
    ///
    /// # Safety
    ///
    /// The ring was made for `T`s, and no other thread is receiving.
    pub(super) unsafe fn receive<T: Pod>(&self, most: usize, take: impl FnOnce(&[T])) -> usize {
        let received = self.received();
        let capacity = self.layout.capacity;
        let most = most.min((capacity - received % capacity) as usize);
        // SAFETY: we hold the ring, and `most` cells follow the first before its end. No sender
        // writes a cell from when its lap number is set until we have counted it as received.
        let items = unsafe {
            let (first, lap, arrived) = self.layout.cell(received);
            let laps = std::slice::from_raw_parts(lap, most);
            let count = laps
                .iter()
                .take_while(|lap| lap.load(Acquire) == arrived)
                .count();
            std::slice::from_raw_parts(first as *const T, count)
        };
        let count = items.len();
        if count > 0 {
            take(items);
            self.words().word.store(received + count as u64, Release);
        }
        count
    }

    /// Tells kernels that the receiver is gone. `receive` must not follow, as it would clear the
    /// flag.
    pub(super) fn close(&self) {
        self.words().word.fetch_or(RECEIVER_GONE, Relaxed);
    }
}
