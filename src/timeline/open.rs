//! What other threads can know of a timeline's open submission, and waiting for it to get on.
//!
//! A thread that waits enters `WAITS`, sets the submission's `is_awaited`, and only then looks at it
//! again. The submission's own thread changes it first, and then clears `is_awaited`. Both do so with a
//! swap, so either the waiter sees the change, or the other thread sees the waiter and wakes it.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use crate::{Error, ErrorKind, Result};

/// Each thread that waits for another's closure, with that other thread. Closures of any two `Gpu`s can
/// meet, so there is one list for the process.
static WAITS: Mutex<Vec<(ThreadId, ThreadId)>> = Mutex::new(Vec::new());
static CHANGED: Condvar = Condvar::new();

/// Only the thread that has the timeline's turn changes it.
#[derive(Default)]
pub(crate) struct Open {
    /// Zero while none is open.
    position: AtomicU64,
    /// The number of the command that is being made. All before it are on the stream, or recorded.
    command: AtomicU64,
    /// Its closure may block for long, so others wait only for the command that it is making.
    is_offloaded: AtomicBool,
    is_awaited: AtomicBool,
}

impl Open {
    pub(super) fn begin(&self, position: u64) {
        self.position.store(position, Release);
    }

    pub(super) fn end(&self) {
        self.position.store(0, Release);
        self.wake_waiters();
    }

    pub(super) fn position(&self) -> u64 {
        self.position.load(Acquire)
    }

    pub(crate) fn command(&self) -> u64 {
        self.command.load(Relaxed)
    }

    pub(crate) fn end_command(&self) {
        self.command.store(self.command() + 1, Release);
        if self.is_offloaded.load(Relaxed) {
            self.wake_waiters();
        }
    }

    pub(crate) fn set_offloaded(&self, is_offloaded: bool) {
        self.is_offloaded.store(is_offloaded, Relaxed);
    }

    /// Whether a use by `command` of the submission at `position` keeps other threads from using the same.
    pub(crate) fn is_in_the_way(&self, position: u64, command: u64) -> bool {
        self.position() == position
            && (self.command.load(Acquire) <= command || !self.is_offloaded.load(Relaxed))
    }

    /// Blocks while that is so. The submission is `owner`'s. Fails if the two would wait for each other.
    pub(crate) fn wait(&self, position: u64, command: u64, owner: ThreadId) -> Result<()> {
        let this = thread::current().id();
        let mut waits = WAITS.lock().unwrap_or_else(PoisonError::into_inner);
        let is_in_the_way = || {
            self.is_awaited.swap(true, AcqRel);
            self.is_in_the_way(position, command)
        };
        while is_in_the_way() {
            let awaited_by =
                |thread: &ThreadId| Some(waits.iter().find(|wait| wait.0 == *thread)?.1);
            if std::iter::successors(Some(owner), awaited_by).any(|thread| thread == this) {
                let message = "closures on two threads each need a graph's buffer or a module's variable that \
                               the other is using; have all closures use them in the same order";
                return Err(Error::new(ErrorKind::Busy, message));
            }
            waits.push((this, owner));
            waits = CHANGED.wait(waits).unwrap_or_else(PoisonError::into_inner);
            waits.retain(|wait| wait.0 != this);
        }
        Ok(())
    }

    /// Runs on the submission's own thread. Its waiters are taken off the list here, or this thread's next
    /// closure could take one that has yet to wake for a deadlock.
    fn wake_waiters(&self) {
        if self.is_awaited.swap(false, AcqRel) {
            let this = thread::current().id();
            WAITS
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .retain(|wait| wait.1 != this);
            CHANGED.notify_all();
        }
    }
}
