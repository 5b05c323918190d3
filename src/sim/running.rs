//! A twin's side of a kernel that runs for long: its steps, its stop token and its channels.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::{Pod, pod_read_unaligned};

use super::Launch;
use crate::Result;
use crate::driver::format::{HostWords, RECEIVER_GONE, SenderArg, SenderState, StopArg, StopState};

impl Launch<'_> {
    /// Has the twin called again for this launch, once it has returned.
    ///
    /// A twin must not loop until it is stopped or has room to send, as all queues share the
    /// simulator's thread. It does one round in each step instead. Other work runs between steps,
    /// and [`Hold::step`](super::Hold::step) lets one pass. Steps that are not held are 100 µs
    /// apart, unless the kernel has a [duration](super::Simulator::set_duration).
    pub fn another_step(&self) {
        self.step.another.set(true);
    }

    /// Returns how often the twin has been called for this launch before.
    pub fn step(&self) -> u64 {
        self.step.index
    }

    /// Returns whether a [stop token](crate::StopToken) has been raised.
    pub fn should_stop(&self, index: usize) -> Result<bool> {
        let token: StopArg = pod_read_unaligned(self.argument::<StopArg>(index, true)?.0);
        // SAFETY: the submission holds the state, and the words that a fill has made it point to.
        let words = unsafe { HostWords::at((token.state as *const StopState).read()[0]) };
        Ok(words.word.load(Relaxed) != 0)
    }

    /// Sends through a [`Sender`](crate::Sender). Returns `false` if the ring is full or the
    /// receiver is gone. As on a GPU, an item of the wrong size is not sent, and gives the receiver
    /// an error.
    pub fn try_send<T: Pod>(&self, index: usize, item: T) -> Result<bool> {
        let (sender, words) = self.sender(index)?;
        if size_of::<T>() != sender.item_size as usize {
            words.report_mismatch(size_of::<T>());
            return Ok(false);
        }
        // SAFETY: the submission holds the state, and only this thread runs twins.
        let [.., tickets] = unsafe { &mut *(sender.state as *mut SenderState) };
        let received = words.word.load(Acquire);
        if received >= RECEIVER_GONE || *tickets >= received + sender.capacity {
            return Ok(false);
        }
        let (cell, lap, arrived) = sender.cell(*tickets);
        *tickets += 1;
        // SAFETY: the submission holds the ring, and the cell's last item has been received.
        unsafe {
            (cell as *mut T).write_unaligned(item);
            (*lap).store(arrived, Release);
        }
        Ok(true)
    }

    /// Returns whether nothing more that a [`Sender`](crate::Sender) sends will be received.
    pub fn receiver_is_gone(&self, index: usize) -> Result<bool> {
        let (sender, words) = self.sender(index)?;
        Ok(words.word.load(Relaxed) >= RECEIVER_GONE || words.check(sender.item_size).is_err())
    }

    fn sender(&self, index: usize) -> Result<(SenderArg, &HostWords)> {
        let sender: SenderArg = pod_read_unaligned(self.argument::<SenderArg>(index, true)?.0);
        // SAFETY: the submission holds the ring, which starts with them.
        Ok((sender, unsafe { HostWords::at(sender.host) }))
    }
}
