//! The host's side of the memory layout in `include/cuda_await.cuh`.
//!
//! Stop tokens and channels let the host and a running kernel talk through memory. The structs here
//! must match those of the header field for field. docs/device-format.md describes the protocol.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::Address;
use crate::{Error, Result};

/// The version of the layout. A kernel compares it with its own, and reports a mismatch.
pub(crate) const FORMAT: u32 = 1;

/// The pinned words through which the host and a running kernel signal each other.
#[repr(C)]
pub(crate) struct HostWords {
    /// Zero, until a kernel finds that its layout or item size is not the host's. It then stores
    /// its own format here, after `kernel_item_size`.
    kernel_format: AtomicU32,
    /// The item size of the kernel that reported a mismatch.
    kernel_item_size: AtomicU32,
    /// Written by the host. For a stop token it is non-zero once the token is raised. For a channel
    /// it counts the items received, and has the bit [`RECEIVER_GONE`].
    pub(crate) word: AtomicU64,
}

impl HostWords {
    /// Borrows the words at `address`.
    ///
    /// # Safety
    ///
    /// `address` must point to a `HostWords` that stays allocated for `'a`.
    pub(crate) unsafe fn at<'a>(address: Address) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*(address as *const Self) }
    }

    /// Reports a wrong item size, as a kernel would. The simulator's twins use this.
    pub(crate) fn report_mismatch(&self, item_size: usize) {
        self.kernel_item_size.store(item_size as u32, Relaxed);
        self.kernel_format.store(FORMAT, Release);
    }

    /// Fails if a kernel has reported a mismatch. `item_size` is the host's, for the message.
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

/// A stop token's state in device memory: the address of its [`HostWords`], and then the device's
/// copy of the host's word, which starts zeroed.
pub(crate) type StopState = [u64; 4];

/// The argument that a kernel receives as a `cuda_await::StopToken`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct StopArg {
    pub(crate) state: Address,
    pub(crate) format: u32,
    pub(crate) checked: u32,
}

/// A channel's state in device memory, which starts zeroed: the device's copy of the host's word,
/// and the counts of reservations and of tickets. A ticket is an item's number in the stream.
pub(crate) type SenderState = [u64; 5];

/// The argument that a kernel receives as a `cuda_await::Sender`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SenderArg {
    /// The channel's [`HostWords`].
    pub(crate) host: Address,
    pub(crate) format: u32,
    pub(crate) item_size: u32,
    pub(crate) state: Address,
    /// The ring's `capacity` cells.
    pub(crate) items: Address,
    /// A 32-bit word for each cell, which says on which lap of the ring the cell was last filled.
    pub(crate) laps: Address,
    pub(crate) capacity: u64,
}

/// The bit of a channel's word that says that the receiver is gone. The rest counts items received.
pub(crate) const RECEIVER_GONE: u64 = 1 << 63;

impl SenderArg {
    /// Locates the item with this ticket. Returns the address of its cell, the cell's lap word, and
    /// the value that the word has once the item is there.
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
