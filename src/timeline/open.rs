//! What other threads can know of a timeline's open submission.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// Only the thread that has the timeline's turn changes it.
#[derive(Default)]
pub(crate) struct Open {
    /// Zero while none is open.
    position: AtomicU64,
    /// The number of the command that is being made. All before it are on the stream, or recorded.
    command: AtomicU64,
    /// Its closure may be far from its end, so others should not wait for that.
    gives_way: AtomicBool,
}

impl Open {
    pub(super) fn set_position(&self, position: u64) {
        self.position.store(position, Release);
    }

    pub(super) fn position(&self) -> u64 {
        self.position.load(Acquire)
    }

    pub(crate) fn command(&self) -> u64 {
        self.command.load(Relaxed)
    }

    pub(crate) fn end_command(&self) {
        self.command.store(self.command() + 1, Release);
    }

    pub(crate) fn set_gives_way(&self, gives_way: bool) {
        self.gives_way.store(gives_way, Relaxed);
    }

    /// Whether a use by `command` of the submission at `position` is yet to reach the stream. A
    /// `patient` caller also wants the rest of the closure there.
    pub(crate) fn is_in_the_way(&self, position: u64, command: u64, patient: bool) -> bool {
        self.position.load(Acquire) == position
            && (self.command.load(Acquire) <= command || patient && !self.gives_way.load(Relaxed))
    }
}
