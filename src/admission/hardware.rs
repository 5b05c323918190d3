//! Turns at the hardware queues, which keep one free for `High` work.
//!
//! The device has eight. A stream with a *backlog*, a command that waits behind another, blocks
//! one, and once all are blocked every stream waits, whatever its priority. So while there is a
//! `High` queue, a normal queue opens a closure only if it is one of a few *holders*. It stays one
//! for as long as it has a backlog. While others wait it gets a few more submissions, and must then
//! join their line, so it drains.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::room::Level;
use crate::runtime::{Engine, Recheck};
use crate::sync::{MILLISECOND, Mutex, Nanos, contain};

/// The submissions that a holder may make while others wait. They pay for handing over.
const SUBMISSIONS_PER_TURN: u8 = 16;
/// If no holder finishes anything for this long, they may be waiting for those who wait for them.
const PATIENCE: Nanos = 1000 * MILLISECOND;

pub(super) struct HardwareQueues {
    engine: Arc<Engine>,
    count: usize,
    /// Some queue may be waiting.
    contended: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    holders: Vec<Holder>,
    waiting: VecDeque<(Weak<Level>, Weak<dyn Recheck>)>,
    /// When the first of them began to wait, or a holder last finished something.
    moved: Nanos,
    is_watched: bool,
}

struct Holder {
    level: Weak<Level>,
    submissions_left: u8,
}

fn is(level: &Weak<Level>, other: &Level) -> bool {
    std::ptr::eq(level.as_ptr(), other)
}

impl State {
    /// Makes `level` a holder, or renews its turn, unless that would give more than `most`.
    fn give_turn(&mut self, level: &Arc<Level>, most: usize) -> bool {
        let needs_it = |level: Arc<Level>| level.needs_hardware_queue();
        let holders = &mut self.holders;
        holders.retain(|it| it.level.upgrade().is_some_and(needs_it));
        match holders.iter().position(|it| is(&it.level, level)) {
            Some(index) => _ = holders.swap_remove(index),
            None if holders.len() >= most => return false,
            None => {}
        }
        level.set_about_to_submit(true);
        holders.push(Holder {
            level: Arc::downgrade(level),
            submissions_left: SUBMISSIONS_PER_TURN,
        });
        true
    }
}

impl HardwareQueues {
    pub(super) fn new(engine: &Arc<Engine>) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            count: engine.driver().hardware_queues(),
            contended: false.into(),
            state: Mutex::new(State::default()),
        })
    }

    pub(super) fn are_rationed(&self) -> bool {
        self.engine.has_high_queue() || self.contended.load(Relaxed)
    }

    /// Each `High` queue has one kept for it, up to half of all.
    fn most_holders(&self) -> usize {
        match self.engine.high_queues().min(self.count / 2) {
            0 => usize::MAX,
            kept => self.count - kept,
        }
    }

    /// Whether a normal queue may open a closure. With `take`, it means to. If it may not, its
    /// `line` is rechecked once it may.
    pub(super) fn admit<L: Recheck + 'static>(
        self: &Arc<Self>,
        level: &Arc<Level>,
        line: &Arc<L>,
        take: bool,
    ) -> bool {
        let mut state = self.state.lock();
        let others_wait = !state.waiting.is_empty();
        let holder = state.holders.iter_mut().find(|it| is(&it.level, level));
        if let Some(holder) = holder.filter(|it| it.submissions_left > 0) {
            holder.submissions_left -= u8::from(take && others_wait);
            level.set_about_to_submit(true);
            return true;
        }
        if !others_wait && state.give_turn(level, self.most_holders()) {
            return true;
        }
        level.set_about_to_submit(false);
        if !state.waiting.iter().any(|(other, _)| is(other, level)) {
            let line = Arc::downgrade(line) as Weak<dyn Recheck>;
            state.waiting.push_back((Arc::downgrade(level), line));
            self.contended.store(true, Relaxed);
        }
        if !others_wait {
            state.moved = self.engine.now();
        }
        if !std::mem::replace(&mut state.is_watched, true) {
            let queues = Arc::downgrade(self);
            self.engine
                .watch(PATIENCE, move || queues.upgrade()?.watch());
        }
        false
    }

    /// A queue has no waiters any more. The caller must `pass_on`.
    pub(super) fn withdraw(&self, level: &Level) {
        let mut state = self.state.lock();
        state.waiting.retain(|(other, _)| !is(other, level));
    }

    /// Work of this queue has finished. The caller must `pass_on`.
    pub(super) fn note_progress(&self, level: &Level) {
        if self.contended.load(Relaxed) {
            let mut state = self.state.lock();
            if state.holders.iter().any(|it| is(&it.level, level)) {
                state.moved = self.engine.now();
            }
        }
    }

    /// Gives the turns that have ended to those who wait.
    pub(super) fn pass_on(&self) {
        if !self.are_rationed() {
            return;
        }
        let mut served = SmallVec::<[_; 8]>::new();
        let mut state = self.state.lock();
        while let Some((level, line)) = state.waiting.front().cloned() {
            let most = self.most_holders();
            if level
                .upgrade()
                .is_some_and(|it| !state.give_turn(&it, most))
            {
                break;
            }
            state.waiting.pop_front();
            state.moved = self.engine.now();
            served.push(line);
        }
        self.contended.store(!state.waiting.is_empty(), Relaxed);
        drop(state);
        let lines = served.iter().filter_map(Weak::upgrade);
        lines.for_each(Recheck::recheck);
    }

    /// Stops counting the holders if all of them are stuck.
    fn watch(&self) -> Option<Nanos> {
        let mut state = self.state.lock();
        state.is_watched = !state.waiting.is_empty();
        let left = (state.moved + PATIENCE).saturating_sub(self.engine.now());
        if !state.is_watched || left > 0 {
            return state.is_watched.then_some(left);
        }
        let stuck = std::mem::take(&mut state.holders).len();
        drop(state);
        self.pass_on();
        if self.engine.has_high_queue() {
            contain(|| {
                tracing::warn!(
                    target: "cuda_await", gpu = self.engine.name(), stuck,
                    "queues with a backlog that does not move fill the hardware queues; others \
                     now pass, and High queues may wait behind them",
                );
            });
        }
        Some(PATIENCE)
    }
}
