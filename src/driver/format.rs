//! The host's side of the layout in `include/cuda_await.cuh`.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::Address;
use crate::{Error, Result};

/// The version of the layout.
pub(crate) const FORMAT: u32 = 1;

/// The pinned words through which the host and a running kernel signal each other.
#[repr(C)]
pub(crate) struct HostWords {
    /// Zero, until a kernel finds that it was built for something else than it was given.
    kernel_format: AtomicU32,
    kernel_item_size: AtomicU32,
    pub(crate) word: AtomicU64,
}

impl HostWords {
    /// # Safety
    ///
    /// The address is that of such words, which are allocated for the lifetime.
    pub(crate) unsafe fn at<'a>(address: Address) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*(address as *const Self) }
    }

    /// Does what a kernel does that has items of this size.
    pub(crate) fn report_mismatch(&self, item_size: usize) {
        self.kernel_item_size.store(item_size as u32, Relaxed);
        self.kernel_format.store(FORMAT, Release);
    }

    /// Fails if a kernel has reported a mismatch. `item_size` is ours.
    pub(crate) fn check(&self, item_size: u32) -> Result<()> {
        let message = match self.kernel_format.load(Acquire) {
            0 => return Ok(()),
            FORMAT => format!(
                "the kernel sends items of {} bytes, and the channel's have {item_size}",
                self.kernel_item_size.load(Relaxed)
            ),
            other => format!(
                "the kernel was built with format {other} of cuda_await.cuh, and this is format \
                 {FORMAT}; build it again"
            ),
        };
        Err(Error::invalid(message))
    }
}

/// A stop token's state on the device: the address of its `HostWords`, and a mirror that is zeroed.
pub(crate) type StopState = [u64; 4];

/// The kernel's `StopToken`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct StopArg {
    pub(crate) state: Address,
    pub(crate) format: u32,
    pub(crate) checked: u32,
}

/// A channel's state on the device, which starts zeroed: a mirror, reservations, and tickets.
pub(crate) type SenderState = [u64; 5];

/// The kernel's `Sender`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SenderArg {
    pub(crate) host: Address,
    pub(crate) format: u32,
    pub(crate) item_size: u32,
    pub(crate) state: Address,
    pub(crate) items: Address,
    pub(crate) laps: Address,
    pub(crate) capacity: u64,
}

/// The bit of a channel's word that says that the receiver is gone. The rest counts items received.
pub(crate) const RECEIVER_GONE: u64 = 1 << 63;

impl SenderArg {
    /// Where the item with this ticket goes, the word that says so, and the value that it then has.
    pub(crate) fn cell(&self, ticket: u64) -> (Address, *const AtomicU32, u32) {
        let lap = ticket / self.capacity;
        let index = ticket % self.capacity;
        let word = (self.laps + 4 * index) as *const AtomicU32;
        let item = self.items + index * u64::from(self.item_size);
        (item, word, (lap as u32).wrapping_add(1))
    }
}

macro_rules! plain_data {
    ($($type:ty),*) => {$(
        // SAFETY: its fields are integers.
        unsafe impl bytemuck::Zeroable for $type {}
        // SAFETY: its fields are integers, with no padding between them.
        unsafe impl bytemuck::Pod for $type {}
    )*};
}
plain_data!(StopArg, SenderArg);
