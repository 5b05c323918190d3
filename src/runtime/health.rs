//! Whether a `Gpu` takes work, and how much work a shutdown still has to wait for.
//!
//! # Phases
//!
//! A `Gpu` starts open, and only moves forward through the [`Phase`]s. A shutdown moves it to
//! `Draining`, then to `Closed`, and to `Failed` if its deadline passes. Any thread that finds the
//! context dead moves it straight to `Failed`.
//!
//! The thread that makes a move may hold locks, so it wakes nobody. The poller does that, in
//! [`Health::tell_listeners`]: each line and timeline looks at the phase again, and wakes the
//! waiters that now get an error.
//!
//! # Shutdown against a new submission
//!
//! A shutdown must not miss a submission that is just being opened. So a submission adds itself to
//! the count first, and reads the phase second. A shutdown sets the phase first, and updates the
//! count second. The two updates of the count have an order, so either the shutdown sees the
//! submission and waits for it, or the submission sees the phase and is refused.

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

/// How far a `Gpu` is from open. Each value includes the bits of those before it, so `fetch_or` can
/// only move the phase forward.
#[derive(Clone, Copy)]
pub(crate) enum Phase {
    /// New work is refused, but transfers and collectives that have begun may submit their
    /// remaining parts.
    Draining = 0b1,
    /// All submissions are refused. Work in flight may still finish.
    Closed = 0b11,
    /// Work in flight is given up too, and its waiters get an error.
    Failed = 0b111,
}

/// Something that has waiters, such as a line or a timeline, and can be told to look again at what
/// they wait for.
pub(crate) trait Recheck: Send + Sync {
    /// Wakes the waiters that can now go on or must now fail. The caller holds no lock. A needless
    /// call is harmless.
    fn recheck(self: Arc<Self>);
}

/// The unit in which `Health::count` counts transfers. The bits below it count submissions.
const ONE_TRANSFER: u64 = 1 << 32;
/// Set in `Health::count` once the `Gpu` has left the open phase. From then on, whoever ends a
/// transfer or the last submission must call `announce`.
const WATCHED: u64 = 1 << 63;

static FORKED: LazyLock<Error> = LazyLock::new(|| {
    let message = "the Gpu was opened before this process forked, and CUDA does not survive a \
                   fork; start the child with exec, or open the Gpu after forking";
    Error::new(ErrorKind::Faulted, message)
});

thread_local! {
    /// While this thread runs the closure of a `Gpu::exclusive`, the context that is held for it.
    static EXCLUSIVE: Cell<Option<Context>> = const { Cell::new(None) };
}

/// Fails if `context` is `exclusive`, a value that [`exclusive_context`] returned. All of that
/// context's queues are held until the closure returns, so waiting for one would never end.
pub(crate) fn refuse_exclusive(exclusive: Option<Context>, context: Context) -> Result<()> {
    if exclusive == Some(context) {
        let message = "a Gpu cannot be used inside the closure of its own `exclusive`; return, and use it then";
        return Err(Error::new(ErrorKind::Busy, message));
    }
    Ok(())
}

/// The context whose `Gpu::exclusive` closure this thread is running, if any.
pub(crate) fn exclusive_context() -> Option<Context> {
    EXCLUSIVE.get()
}

pub(crate) struct Health {
    context: Context,
    /// A `Phase`, or zero while the `Gpu` is open.
    phase: AtomicUsize,
    /// Three values in one word: the submissions that are open or in flight, the transfers that
    /// have begun, and the `WATCHED` flag.
    count: CachePadded<AtomicU64>,
    /// The first cause of `Phase::Failed`. It is set before the phase is.
    failure: OnceLock<Error>,
    /// What `sync::forks` returned when the `Gpu` opened.
    forks: usize,
    /// The wakers of pending `until` futures. Each key is the address of a local of its future,
    /// which is pinned and so unique.
    wakers: Mutex<BTreeMap<usize, Waker>>,
    /// The lines and timelines to recheck after a change of phase.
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

    /// Whether this process is a forked child of the one that opened the `Gpu`. That counts as
    /// `Phase::Failed`.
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

    /// Runs `call` with this thread marked as inside a `Gpu::exclusive` closure. `call` must not
    /// unwind, or the mark would stay.
    pub(crate) fn exclusively<T>(&self, call: impl FnOnce() -> T) -> T {
        let before = EXCLUSIVE.replace(Some(self.context));
        let value = call();
        EXCLUSIVE.set(before);
        value
    }

    /// Fails if this thread is inside a `Gpu::exclusive` closure for this context.
    pub(crate) fn refuse_exclusive(&self) -> Result<()> {
        refuse_exclusive(exclusive_context(), self.context)
    }

    /// Fails from `phase` on, and inside an exclusive closure.
    pub(crate) fn require_before(&self, phase: Phase) -> Result<()> {
        self.refuse_from(phase)
            .and_then(|()| self.refuse_exclusive())
    }

    /// Fails from `phase` on. Unlike `require_before` it passes inside an exclusive closure, so it
    /// is only for calls that never wait.
    pub(crate) fn refuse_from(&self, phase: Phase) -> Result<()> {
        if !self.has_reached(phase) {
            return Ok(());
        }
        let message = "the Gpu was shut down and takes no new work";
        let failure = self.failure().cloned();
        Err(failure.unwrap_or_else(|| Error::new(ErrorKind::Shutdown, message)))
    }

    /// Moves to `phase`, and returns whether the `Gpu` had not reached it before. Only the first
    /// `cause` is kept.
    pub(super) fn advance(&self, phase: Phase, cause: Option<Error>) -> bool {
        if let Some(cause) = cause {
            self.failure.get_or_init(|| cause);
        }
        let earlier = self.phase.fetch_or(phase as usize, AcqRel);
        self.count.fetch_or(WATCHED, AcqRel);
        earlier < phase as usize
    }

    /// How many submissions are open or in flight.
    pub(crate) fn in_flight(&self) -> usize {
        (self.count.load(Acquire) % ONE_TRANSFER) as usize
    }

    /// How many `Begun` guards exist.
    pub(crate) fn transfers(&self) -> usize {
        ((self.count.load(Acquire) & !WATCHED) / ONE_TRANSFER) as usize
    }

    /// Counts a transfer or a collective. The caller must check the phase afterwards.
    pub(super) fn begin_transfer(&self) {
        self.count.fetch_add(ONE_TRANSFER, AcqRel);
    }

    pub(super) fn end_transfer(&self) {
        if self.count.fetch_sub(ONE_TRANSFER, AcqRel) & WATCHED != 0 {
            self.announce();
        }
    }

    /// Counts a submission. The caller must check the phase afterwards.
    pub(crate) fn begin_submission(&self) {
        self.count.fetch_add(1, AcqRel);
    }

    /// Takes a submission off the count. Returns whether it was the last one of a `Gpu` that is no
    /// longer open, in which case the caller must `announce`, outside any lock.
    #[must_use]
    pub(crate) fn end_submission(&self) -> bool {
        let before = self.count.fetch_sub(1, AcqRel);
        before & WATCHED != 0 && before % ONE_TRANSFER == 1
    }

    /// Wakes every pending `until`. It is called after a change of phase, and from then on whenever
    /// a transfer or the last submission ends.
    ///
    /// The wakers are taken out one at a time, so that one which blocks does not take the others
    /// with it.
    pub(crate) fn announce(&self) {
        let keys: Vec<_> = self.wakers.lock().keys().copied().collect();
        for key in keys {
            let waker = self.wakers.lock().remove(&key);
            if let Some(waker) = waker {
                wake(waker);
            }
        }
    }

    /// Resolves when `ready` returns a value. `ready` is called again after each `announce`.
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

    /// Has `listener` rechecked after each change of phase, for as long as it lives.
    pub(crate) fn add_listener(&self, listener: Weak<dyn Recheck>) {
        let mut listeners = self.listeners.lock();
        if listeners.len() == listeners.capacity() {
            listeners.retain(|listener| listener.strong_count() > 0);
            // Leave as much free space as there are live entries, so that pruning takes amortised
            // constant time.
            let live = listeners.len();
            listeners.reserve(live);
        }
        listeners.push(listener);
    }

    /// Has every listener, and every pending `until`, look at the phase again. Doing so twice is
    /// harmless.
    pub(crate) fn tell_listeners(&self) {
        let listeners = self.listeners.lock().clone();
        let live = listeners.iter().filter_map(Weak::upgrade);
        live.for_each(Recheck::recheck);
        self.announce();
    }
}
