//! Whether a `Gpu` takes work, and how much it has.
//!
//! A `Gpu` starts open, and only moves forward through the [`Phase`]s. A shutdown moves it to
//! `Draining`, then to `Closed`, and to `Failed` if its deadline passes. Any thread that sees the
//! context dead moves it straight to `Failed`. After each move the poller has every line and
//! timeline look again, so that their waiters get the error.
//!
//! A shutdown must not miss a submission that is just being opened. So a submission counts itself
//! first and reads the phase second, and a shutdown sets the phase first and touches the count
//! second. One of the two then sees the other.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::task::{Poll, Waker};

use crossbeam_utils::CachePadded;

use crate::driver::Context;
use crate::sync::{AtomicU64, AtomicUsize, Mutex, forks, wake};
use crate::{Error, ErrorKind, Result};

/// Each has the bits of those before it.
#[derive(Clone, Copy)]
pub(crate) enum Phase {
    /// Only transfers that have begun may submit more.
    Draining = 0b1,
    /// Nothing is admitted.
    Closed = 0b11,
    /// Work in flight is given up too.
    Failed = 0b111,
}

/// Something with waiters, whose circumstances may have changed.
pub(crate) trait Recheck: Send + Sync {
    fn recheck(self: Arc<Self>);
}

const ONE_TRANSFER: u64 = 1 << 32;
/// A shutdown or a fault wants to hear when the count falls.
const WATCHED: u64 = 1 << 63;

static FORKED: LazyLock<Error> = LazyLock::new(|| {
    let message = "the Gpu was opened before this process forked, and CUDA does not survive a \
                   fork; start the child with exec, or open the Gpu after forking";
    Error::new(ErrorKind::Faulted, message)
});

thread_local! {
    /// The context whose exclusive section this thread is running a user's closure in.
    static EXCLUSIVE: Cell<Option<Context>> = const { Cell::new(None) };
}

/// Fails if `context` is the one that `exclusive_context` gave, as all that waits for it would wait for ever.
pub(crate) fn refuse_exclusive(exclusive: Option<Context>, context: Context) -> Result<()> {
    if exclusive == Some(context) {
        let message = "a Gpu cannot be used inside the closure of its own `exclusive`; return, and use it then";
        return Err(Error::new(ErrorKind::Busy, message));
    }
    Ok(())
}

pub(crate) fn exclusive_context() -> Option<Context> {
    EXCLUSIVE.get()
}

pub(crate) struct Health {
    context: Context,
    phase: AtomicUsize,
    /// The submissions that are open or in flight, the transfers that have begun, and `WATCHED`.
    count: CachePadded<AtomicU64>,
    failure: OnceLock<Error>,
    forks: usize,
    /// The callers of `until`, each by the address of a local of its future.
    wakers: Mutex<BTreeMap<usize, Waker>>,
    listeners: Mutex<Vec<Weak<dyn Recheck>>>,
}

impl Health {
    pub(super) fn new(context: Context) -> Self {
        Self {
            context,
            phase: AtomicUsize::new(0),
            count: AtomicU64::new(0).into(),
            failure: OnceLock::new(),
            forks: forks(),
            wakers: Mutex::new(BTreeMap::new()),
            listeners: Mutex::new(Vec::new()),
        }
    }

    fn has_reached(&self, phase: Phase) -> bool {
        self.phase.load(Acquire) >= phase as usize || self.is_forked()
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.forks != forks()
    }

    /// Why work in flight was given up, if it was.
    pub(crate) fn failure(&self) -> Option<&Error> {
        let failed = self.has_reached(Phase::Failed);
        failed.then(|| self.failure.get().unwrap_or_else(|| &FORKED))
    }

    /// Fails if new work is refused.
    pub(crate) fn admitting(&self) -> Result<()> {
        self.require_before(Phase::Draining)
    }

    /// Whether the `Gpu` has neither failed nor begun to shut down.
    pub(crate) fn is_open(&self) -> bool {
        !self.has_reached(Phase::Draining)
    }

    /// Runs a user's closure in an exclusive section. It does not unwind.
    pub(crate) fn exclusively<T>(&self, call: impl FnOnce() -> T) -> T {
        let before = EXCLUSIVE.replace(Some(self.context));
        let value = call();
        EXCLUSIVE.set(before);
        value
    }

    /// Fails inside such a closure.
    pub(crate) fn refuse_exclusive(&self) -> Result<()> {
        refuse_exclusive(exclusive_context(), self.context)
    }

    /// Fails from `phase` on, and inside an exclusive closure.
    pub(crate) fn require_before(&self, phase: Phase) -> Result<()> {
        self.refuse_from(phase)
            .and_then(|()| self.refuse_exclusive())
    }

    /// Fails from `phase` on. It is for calls that never wait, and so may be made in an exclusive closure.
    pub(crate) fn refuse_from(&self, phase: Phase) -> Result<()> {
        if !self.has_reached(phase) {
            return Ok(());
        }
        let message = "the Gpu was shut down and takes no new work";
        let failure = self.failure().cloned();
        Err(failure.unwrap_or_else(|| Error::new(ErrorKind::Shutdown, message)))
    }

    /// Moves to `phase`, and returns whether that is news. The first cause is kept.
    pub(super) fn advance(&self, phase: Phase, cause: Option<Error>) -> bool {
        if let Some(cause) = cause {
            self.failure.get_or_init(|| cause);
        }
        let earlier = self.phase.fetch_or(phase as usize, AcqRel);
        self.count.fetch_or(WATCHED, AcqRel);
        earlier < phase as usize
    }

    pub(crate) fn in_flight(&self) -> usize {
        (self.count.load(Acquire) % ONE_TRANSFER) as usize
    }

    pub(crate) fn transfers(&self) -> usize {
        ((self.count.load(Acquire) & !WATCHED) / ONE_TRANSFER) as usize
    }

    pub(super) fn begin_transfer(&self) {
        self.count.fetch_add(ONE_TRANSFER, AcqRel);
    }

    pub(super) fn end_transfer(&self) {
        if self.count.fetch_sub(ONE_TRANSFER, AcqRel) & WATCHED != 0 {
            self.announce();
        }
    }

    /// Counts a submission. The caller then checks the phase.
    pub(crate) fn begin_submission(&self) {
        self.count.fetch_add(1, AcqRel);
    }

    /// Returns whether the caller must `announce`.
    #[must_use]
    pub(crate) fn end_submission(&self) -> bool {
        let before = self.count.fetch_sub(1, AcqRel);
        before & WATCHED != 0 && before % ONE_TRANSFER == 1
    }

    /// Has all callers of `until` look again: after a change of phase, and from then on when the
    /// last submission or any transfer ends. One at a time, so that a waker that panics or blocks
    /// loses no other.
    pub(crate) fn announce(&self) {
        let keys: Vec<_> = self.wakers.lock().keys().copied().collect();
        for key in keys {
            let waker = self.wakers.lock().remove(&key);
            if let Some(waker) = waker {
                wake(waker);
            }
        }
    }

    /// Resolves when `ready` gives a value. It is asked again at each announcement.
    pub(crate) async fn until<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        struct Entry<'a>(&'a Health);
        impl Drop for Entry<'_> {
            fn drop(&mut self) {
                let waker = self.0.wakers.lock().remove(&(&raw const *self).addr());
                drop(waker);
            }
        }

        if let Some(value) = ready() {
            return value;
        }
        let entry = Entry(self);
        poll_fn(|cx| {
            let key = (&raw const entry).addr();
            let waker = cx.waker().clone();
            let replaced = self.wakers.lock().insert(key, waker);
            drop(replaced);
            ready().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    pub(crate) fn add_listener(&self, listener: Weak<dyn Recheck>) {
        let mut listeners = self.listeners.lock();
        if listeners.len() == listeners.capacity() {
            listeners.retain(|listener| listener.strong_count() > 0);
            // So that the next pruning is as far off as this one was long.
            let live = listeners.len();
            listeners.reserve(live);
        }
        listeners.push(listener);
    }

    /// Fails the waiters that the phase concerns. Doing so twice is harmless.
    pub(crate) fn tell_listeners(&self) {
        let listeners = self.listeners.lock().clone();
        let live = listeners.iter().filter_map(Weak::upgrade);
        live.for_each(Recheck::recheck);
        self.announce();
    }
}
