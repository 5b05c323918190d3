//! The room that all queues share, and pausing admission.
//!
//! One atomic word holds the places in use and the number of closures that are open on callers'
//! threads. While there is room, a queue takes its share with no lock. A queue that finds none sets
//! `CONTENDED` and joins a list, and from then on queues are served in the list's order, until it
//! is empty again.
//!
//! Some driver calls hold the driver's lock until the device is idle, and would stop every worker
//! that launches meanwhile. A *pause* sets `PAUSED`, under which there is no room, and lets the
//! open closures end before it makes such a call. Tasks then wait in line, and workers stay free.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use super::line::LINE_TICK;
use crate::runtime::{Engine, Recheck};
use crate::sync::{AtomicU64, MILLISECOND, Mutex, Nanos};

/// A pause waits this long for open closures. One that takes longer may be waiting for the call
/// that wants the pause.
const PAUSE_PATIENCE: Nanos = 1000 * MILLISECOND;
/// The bits below it count places.
const ONE_CLOSURE: u64 = 1 << 32;
const CONTENDED: u64 = 1 << 62;
const PAUSED: u64 = 1 << 63;

pub(crate) struct DeviceRoom {
    engine: Arc<Engine>,
    limit: usize,
    word: CachePadded<AtomicU64>,
    /// The two flags change only under this lock.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The lines of the queues that found no room.
    blocked: VecDeque<Weak<dyn Recheck>>,
    pauses: usize,
}

impl State {
    fn position<L>(&self, line: &Arc<L>) -> Option<usize> {
        let is_it = |other: &Weak<_>| std::ptr::addr_eq(other.as_ptr(), Arc::as_ptr(line));
        self.blocked.iter().position(is_it)
    }
}

impl DeviceRoom {
    pub(crate) fn new(engine: &Arc<Engine>, limit: usize) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            limit,
            word: AtomicU64::new(0).into(),
            state: Mutex::new(State::default()),
        })
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    fn free(&self, word: u64) -> usize {
        match word & PAUSED {
            0 => self.limit.saturating_sub((word % ONE_CLOSURE) as usize),
            _ => 0,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.free(self.word.load(Acquire)) == 0
    }

    /// Whether the queue with this `line` may open a closure. With `take`, it does. If it may not,
    /// it is `blocked`, and its line is rechecked when that may have changed.
    pub(super) fn admits<L: Recheck + 'static>(
        &self,
        line: &Arc<L>,
        blocked: &mut bool,
        take: bool,
    ) -> bool {
        let share = if take { 1 + ONE_CLOSURE } else { 0 };
        let uncontended =
            |word| (word & CONTENDED == 0 && self.free(word) > 0).then_some(word + share);
        if self.word.fetch_update(AcqRel, Acquire, uncontended).is_ok() {
            return true;
        }
        let mut state = self.state.lock();
        let free = self.free(self.word.fetch_or(CONTENDED, AcqRel));
        let position = blocked.then(|| state.position(line)).flatten();
        let admitted = position.unwrap_or(state.blocked.len()) < free;
        if admitted && take {
            self.word.fetch_add(share, AcqRel);
            if let Some(position) = position {
                state.blocked.remove(position);
            }
            *blocked = false;
        } else if !admitted && position.is_none() {
            state.blocked.push_back(Arc::downgrade(line) as _);
            *blocked = true;
        }
        if state.blocked.is_empty() {
            self.word.fetch_and(!CONTENDED, AcqRel);
        }
        admitted
    }

    /// The queue with this `line` has no waiters any more.
    pub(super) fn withdraw<L>(&self, line: &Arc<L>) {
        let mut state = self.state.lock();
        if let Some(position) = state.position(line) {
            state.blocked.remove(position);
        }
        if state.blocked.is_empty() {
            self.word.fetch_and(!CONTENDED, AcqRel);
        }
    }

    pub(super) fn overdraw(&self, places: usize) {
        self.word.fetch_add(places as u64, AcqRel);
    }

    pub(super) fn end_closure(&self) {
        self.word.fetch_sub(ONE_CLOSURE, AcqRel);
    }

    /// Returns whether the caller must `wake_blocked`.
    pub(super) fn give_back(&self, places: usize) -> bool {
        self.word.fetch_sub(places as u64, AcqRel) & CONTENDED != 0
    }

    pub(super) fn wake_blocked(&self) {
        let word = self.word.load(Acquire);
        if word & CONTENDED != 0 {
            let state = self.state.lock();
            let first = state
                .blocked
                .iter()
                .take(self.free(self.word.load(Acquire)));
            let lines: SmallVec<[_; 8]> = first.filter_map(Weak::upgrade).collect();
            drop(state);
            lines.into_iter().for_each(Recheck::recheck);
        }
    }

    /// Makes a driver call that stalls, on one of our threads, while no closure is open on a
    /// caller's.
    pub(crate) fn paused<T>(&self, call: impl FnOnce() -> T) -> T {
        struct Pause<'a>(&'a DeviceRoom);
        impl Drop for Pause<'_> {
            fn drop(&mut self) {
                let mut state = self.0.state.lock();
                state.pauses -= 1;
                if state.pauses == 0 {
                    self.0.word.fetch_and(!PAUSED, AcqRel);
                }
                drop(state);
                self.0.wake_blocked();
            }
        }

        // Queues that the last pause held up go first, or a run of pauses would starve them.
        self.wait_while(LINE_TICK, |word| {
            word & CONTENDED != 0 && self.free(word) > 0
        });
        let mut state = self.state.lock();
        state.pauses += 1;
        self.word.fetch_or(PAUSED, AcqRel);
        drop(state);
        let _pause = Pause(self);
        self.wait_while(PAUSE_PATIENCE, |word| word % CONTENDED >= ONE_CLOSURE);
        call()
    }

    fn wait_while(&self, at_most: Nanos, holds: impl Fn(u64) -> bool) {
        let end = self.engine.now() + at_most;
        while holds(self.word.load(Acquire)) && self.engine.now() < end {
            crate::sync::sleep(Duration::from_micros(20));
        }
    }
}

impl Recheck for DeviceRoom {
    fn recheck(self: Arc<Self>) {
        self.wake_blocked();
    }
}
