//! What other threads can see of a timeline's open submission, and how they wait for it.
//!
//! Two closures on different threads can want the same resource, such as a graph's buffer. An event
//! cannot order commands that are not yet on a stream, so the later thread blocks until the earlier
//! one is out of the way: until its closure ends or, if that is offloaded, its current command
//! does.
//!
//! # Protocol
//!
//! The waiting thread locks [`WAITS`], sets `is_awaited`, and only then looks at the submission
//! again. The submission's own thread first changes the submission, and then clears `is_awaited`.
//! Both use a swap, so either the waiter sees the change, or the owner sees the flag and wakes the
//! waiter.
//!
//! `WAITS` also says who waits for whom. A thread whose wait would close a cycle gets `Busy`
//! instead of a deadlock.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use crate::{Error, ErrorKind, Result};

/// Pairs of a waiting thread and the thread whose closure it waits for. Closures of any two `Gpu`s
/// can meet, so there is one list for the process.
static WAITS: Mutex<Vec<(ThreadId, ThreadId)>> = Mutex::new(Vec::new());
/// Notified when an awaited submission ends, or ends a command.
static CHANGED: Condvar = Condvar::new();

/// The progress of a timeline's open submission. Only the thread that has the timeline's turn
/// changes it, apart from `is_awaited`.
#[derive(Default)]
pub(crate) struct Open {
    /// The open submission's position, or zero while none is open.
    position: AtomicU64,
    /// The number of the command that is being made. All earlier commands are on the stream, or
    /// recorded.
    command: AtomicU64,
    /// Whether the closure is offloaded. Such a closure may block for long, so others wait only for
    /// its current command.
    is_offloaded: AtomicBool,
    /// Whether a thread may be blocked in `wait`.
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

    /// Whether other threads must still keep off a resource that `command` of the submission at
    /// `position` has used.
    pub(crate) fn is_in_the_way(&self, position: u64, command: u64) -> bool {
        self.position() == position
            && (self.command.load(Acquire) <= command || !self.is_offloaded.load(Relaxed))
    }

    /// Blocks for as long as `is_in_the_way` holds. `owner` is the thread that runs the
    /// submission's closure. Fails if `owner` is waiting for this thread, directly or through
    /// others.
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

    /// Wakes the threads that wait for this one. It runs on the submission's own thread.
    ///
    /// Their entries are removed here, and not when they wake. Otherwise this thread's next closure
    /// could find a stale entry, and report a deadlock that does not exist.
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
