//! A lane's side of being awaited.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::{Lane, Look, State};
use crate::driver::Event;
use crate::poller::record::Interest;
use crate::sync::{MICROSECOND, Nanos};

/// The longest that one poll goes on asking. On Tokio each yield wakes another worker, which costs
/// more than several queries.
const BURST: Nanos = 10 * MICROSECOND;
/// A task yields before its first burst, so that it can submit whatever it is joining this with.
/// Once that has shown that there is nothing else, it may skip that yield this many times.
const SKIPPED_YIELDS: u8 = 31;

/// What a watcher should do next.
pub(in crate::poller) enum Advice {
    /// The work is done or has failed.
    Over,
    /// Its waker is stored.
    Sleep,
    /// Its waker is stored, but the end is near: ask about this event, and yield if it is pending.
    Check { event: Arc<Event>, burst: bool },
}

impl Lane {
    /// Stores `waker` for the watcher `id`, which is given a number if it is still zero.
    pub(in crate::poller) fn watch(&self, position: u64, id: &mut u64, waker: &Waker) -> Advice {
        // Cloned and dropped outside the lock, and only if the stored one will not do.
        let mut spare = (*id == 0).then(|| waker.clone());
        loop {
            let now = self.engine.now();
            let mut guard = self.state.lock();
            let state = &mut *guard;
            if self.is_done(position) || self.engine.failure().is_some() {
                return Advice::Over;
            }
            let newcomer = *id == 0;
            if newcomer {
                state.watchers_seen += 1;
                *id = state.watchers_seen;
            }
            let first_watcher = |watcher| watcher == *id || (watcher == 0 && newcomer);
            let Some(record) = state
                .record(position)
                .filter(|record| first_watcher(record.watcher))
            else {
                let Some(waker) = spare.take() else {
                    drop(guard);
                    spare = Some(waker.clone());
                    continue;
                };
                spare = state.watchers.insert((position, *id), waker);
                drop(guard);
                drop(spare);
                return Advice::Sleep;
            };
            record.watcher = *id;
            if spare.is_some() {
                std::mem::swap(&mut record.waker, &mut spare);
            } else if !record
                .waker
                .as_ref()
                .is_some_and(|stored| stored.will_wake(waker))
            {
                drop(guard);
                spare = Some(waker.clone());
                continue;
            }
            let (plan, is_head) = (self.plan(state, now), position == state.first());
            let work = &state.records[0].work;
            if is_head && plan.check && work.recorded {
                state.head.task_checks = true;
                let event = Arc::clone(&work.event);
                let burst = self.may_burst(state, newcomer);
                return Advice::Check { event, burst };
            }
            state.head.task_checks &= !is_head;
            // The poller may be staying away because a task was expected to check.
            if !(state.head.task_checks && plan.check) && now + plan.nap < self.due() {
                let due = self.set_nap(now, plan.nap);
                drop(guard);
                self.engine.schedule.sweep_by(due);
            }
            return Advice::Sleep;
        }
    }

    fn may_burst(&self, state: &mut State, first_poll: bool) -> bool {
        let alone =
            self.engine.in_flight() == 1 && state.records[0].submitted == state.head.started;
        match (alone, first_poll, state.yields_to_skip) {
            (false, ..) => state.yields_to_skip = 0,
            (true, false, _) => state.yields_to_skip = SKIPPED_YIELDS,
            (true, true, 1..) if state.head.forecast.usual <= BURST => {
                state.yields_to_skip -= 1;
                return true;
            }
            (true, true, _) => {}
        }
        !first_poll
    }

    /// A task's own look at the oldest work. Returns whether it found it done, and settled it.
    pub(in crate::poller) fn check(
        &self,
        position: u64,
        id: u64,
        event: Arc<Event>,
        burst: bool,
    ) -> bool {
        let now = self.engine.now();
        let mut look = Look {
            watcher: id,
            first: now,
            last_running: None,
            last: now,
        };
        let end = now + if burst { BURST } else { 0 };
        while !self.query(*event) {
            look.last_running = Some(std::mem::replace(&mut look.last, self.engine.now()));
            if look.last >= end {
                let mut state = self.state.lock();
                if state.first() == position {
                    state.head.note(&look);
                }
                return false;
            }
        }
        drop(event);
        self.settle(position, Some(look));
        true
    }

    pub(in crate::poller) fn unwatch(&self, position: u64, id: u64) {
        let mut state = self.state.lock();
        let waker = match state.record(position).filter(|record| record.watcher == id) {
            Some(record) => {
                record.watcher = 0;
                record.waker.take()
            }
            None => state.watchers.remove(&(position, id)),
        };
        drop(state);
        drop(waker);
    }

    /// The future of the work at `position` was dropped without seeing how it ended.
    pub(in crate::poller) fn cancel(&self, position: u64) {
        let mut state = self.state.lock();
        if let Some(record) = state.record(position) {
            record.interest = Interest::Cancelled;
            self.engine.counters.cancelled.fetch_add(1, Relaxed);
        } else if let Some(cause) = self.engine.failure().filter(|_| !self.is_done(position)) {
            drop(state);
            self.engine.report(cause.clone());
        }
    }
}
