//! A channel's memory, and reading it.

use std::any::type_name;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::Pod;

use crate::driver::format::{FORMAT, HostWords, RECEIVER_GONE, SenderArg, SenderState};
use crate::memory::Pools;
use crate::track::{ALIGNMENT, BufferRegion, Region};
use crate::{Error, Priority, Queue, Result};

const LARGEST_ITEM: usize = 4 << 10;

pub(super) struct Ring {
    /// The `HostWords`, the items, and their lap numbers.
    pub(super) pinned: Arc<Region>,
    /// The `SenderState`. As a buffer's, its memory is not reused while later work may still use it.
    pub(super) state: BufferRegion,
    pub(super) layout: SenderArg,
}

fn laps_offset<T>(capacity: usize) -> usize {
    ALIGNMENT + (capacity * size_of::<T>()).next_multiple_of(ALIGNMENT)
}

impl Ring {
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
        // Kernels wait for the zeros on the device.
        let zeroed = service.submit(|s| s.alloc_zeroed::<SenderState>(1));
        let zeroed = zeroed.label("channel").await.map_err(during)?;
        let state = zeroed.into_payload().region;
        Ok(Self::of::<T>(pinned, state, capacity))
    }

    /// Both regions are zeroed, and large enough.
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
        // SAFETY: the pinned memory starts with them.
        unsafe { HostWords::at(self.layout.host) }
    }

    /// Fails if a kernel was built for other items, or another format.
    pub(super) fn check(&self) -> Result<()> {
        self.words().check(self.layout.item_size)
    }

    pub(super) fn received(&self) -> u64 {
        self.words().word.load(Relaxed) & !RECEIVER_GONE
    }

    pub(super) fn has_item(&self) -> bool {
        let (_, lap, arrived) = self.layout.cell(self.received());
        // SAFETY: we hold the ring.
        unsafe { &*lap }.load(Acquire) == arrived
    }

    /// Shows `take` up to `most` items that have arrived, and frees their cells. Returns how many.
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

    pub(super) fn close(&self) {
        self.words().word.fetch_or(RECEIVER_GONE, Relaxed);
    }
}
