//! The room that all queues share, and pausing admission.
//!
//! One atomic word holds the places in use and the number of closures that are open on callers'
//! threads. While there is room, a queue takes its share with no lock. A queue that finds none sets
//! `CONTENDED` and joins a list, and from then on queues are served in the list's order, until it
//! is empty again. `High` queues have a *reserve* beside that room, which nothing else can take.
//!
//! Some driver calls hold the driver's lock until the device is idle, and would stop every worker
//! that launches meanwhile. A *pause* sets `PAUSED`, under which there is no room, and lets the
//! open closures end before it makes such a call. Tasks then wait in line, and workers stay free.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use super::hardware::HardwareQueues;
use super::line::LINE_TICK;
use crate::runtime::{Engine, Recheck, Span, span};
use crate::sync::{AtomicU64, AtomicUsize, MILLISECOND, Mutex, Nanos};

/// A pause waits this long for open closures. One that takes longer may be waiting for the call
/// that wants the pause.
pub(crate) const PAUSE_PATIENCE: Nanos = 1000 * MILLISECOND;
/// The reserve is this share of the room, on top of it.
const RESERVE_SHARE: usize = 8;
/// The bits below it count places.
const ONE_CLOSURE: u64 = 1 << 32;
const CONTENDED: u64 = 1 << 62;
const PAUSED: u64 = 1 << 63;

pub(crate) struct DeviceRoom {
    engine: Arc<Engine>,
    limit: usize,
    word: CachePadded<AtomicU64>,
    /// The places of the reserve that are in use.
    reserved: AtomicUsize,
    pub(super) hardware: Arc<HardwareQueues>,
    /// The two flags change only under this lock.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    blocked: VecDeque<Blocked>,
    pauses: usize,
}

/// A queue that found no room.
struct Blocked {
    line: Weak<dyn Recheck>,
    is_high: bool,
}

impl State {
    fn position<L>(&self, line: &Arc<L>) -> Option<usize> {
        let is_it = |it: &Blocked| std::ptr::addr_eq(it.line.as_ptr(), Arc::as_ptr(line));
        self.blocked.iter().position(is_it)
    }
}

/// Where a closure's places come from.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Origin {
    #[default]
    Room,
    Reserve,
}

/// No closure opens until it is dropped.
pub(crate) struct Pause<R: Deref<Target = DeviceRoom>> {
    room: R,
    _span: Span,
}

impl<R: Deref<Target = DeviceRoom>> Pause<R> {
    pub(crate) fn new(room: R) -> Self {
        let _span = span!("pause", gpu = room.engine.name());
        let mut state = room.state.lock();
        state.pauses += 1;
        room.word.fetch_or(PAUSED, AcqRel);
        drop(state);
        Self { room, _span }
    }
}

impl<R: Deref<Target = DeviceRoom>> Drop for Pause<R> {
    fn drop(&mut self) {
        let mut state = self.room.state.lock();
        state.pauses -= 1;
        if state.pauses == 0 {
            self.room.word.fetch_and(!PAUSED, AcqRel);
        }
        drop(state);
        self.room.wake_blocked();
    }
}

impl DeviceRoom {
    pub(crate) fn new(engine: &Arc<Engine>, limit: usize) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            limit,
            word: AtomicU64::new(0).into(),
            reserved: AtomicUsize::new(0),
            hardware: HardwareQueues::new(engine),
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

    fn has_reserve(&self, word: u64) -> bool {
        word & PAUSED == 0 && self.reserved.load(Acquire) < self.limit.div_ceil(RESERVE_SHARE)
    }

    /// Whether the queue with this `line` may open a closure, and on whose places. With `take`, it
    /// does. If it may not, it is `blocked`, and its line is rechecked when that may have changed.
    pub(super) fn admits<L: Recheck + 'static>(
        &self,
        line: &Arc<L>,
        is_high: bool,
        blocked: &mut bool,
        take: bool,
    ) -> Option<Origin> {
        let share = if take { 1 + ONE_CLOSURE } else { 0 };
        let uncontended =
            |word| (word & CONTENDED == 0 && self.free(word) > 0).then_some(word + share);
        if !is_high && self.word.fetch_update(AcqRel, Acquire, uncontended).is_ok() {
            return Some(Origin::Room);
        }
        let mut state = self.state.lock();
        let word = self.word.fetch_or(CONTENDED, AcqRel);
        let position = blocked.then(|| state.position(line)).flatten();
        let origin = if is_high && self.has_reserve(word) {
            Some(Origin::Reserve)
        } else {
            (position.unwrap_or(state.blocked.len()) < self.free(word)).then_some(Origin::Room)
        };
        match origin {
            Some(origin) if take => {
                self.word.fetch_add(ONE_CLOSURE, AcqRel);
                self.overdraw(origin, 1);
                if let Some(position) = position {
                    state.blocked.remove(position);
                }
                *blocked = false;
            }
            None if position.is_none() => {
                let line = Arc::downgrade(line) as Weak<dyn Recheck>;
                state.blocked.push_back(Blocked { line, is_high });
                *blocked = true;
            }
            _ => {}
        }
        if state.blocked.is_empty() {
            self.word.fetch_and(!CONTENDED, AcqRel);
        }
        origin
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

    pub(super) fn overdraw(&self, origin: Origin, places: usize) {
        match origin {
            Origin::Room => _ = self.word.fetch_add(places as u64, AcqRel),
            Origin::Reserve => _ = self.reserved.fetch_add(places, AcqRel),
        }
    }

    pub(super) fn end_closure(&self) {
        self.word.fetch_sub(ONE_CLOSURE, AcqRel);
    }

    /// Returns whether the caller must `wake_blocked`.
    pub(super) fn give_back(&self, origin: Origin, mut places: usize) -> bool {
        if origin == Origin::Reserve {
            self.reserved.fetch_sub(std::mem::take(&mut places), AcqRel);
        }
        self.word.fetch_sub(places as u64, AcqRel) & CONTENDED != 0 || self.hardware.are_rationed()
    }

    pub(super) fn wake_blocked(&self) {
        self.hardware.pass_on();
        if self.word.load(Acquire) & CONTENDED != 0 {
            let state = self.state.lock();
            let word = self.word.load(Acquire);
            let all = state.blocked.iter();
            let has_reserve = self.engine.has_high_queue() && self.has_reserve(word);
            let high = all
                .clone()
                .take_while(|_| has_reserve)
                .filter(|it| it.is_high);
            let served = high.chain(all.take(self.free(word)));
            let lines: SmallVec<[_; 8]> = served.filter_map(|it| it.line.upgrade()).collect();
            drop(state);
            lines.into_iter().for_each(Recheck::recheck);
        }
    }

    /// Makes a driver call that stalls, on one of our threads, while no closure is open on a
    /// caller's.
    pub(crate) fn paused<T>(&self, call: impl FnOnce() -> T) -> T {
        // Queues that the last pause held up go first, or a run of pauses would starve them.
        self.wait_while(LINE_TICK, |word| {
            word & CONTENDED != 0 && self.free(word) > 0
        });
        let _pause = Pause::new(self);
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
