//! The timeline's side of a [`Watcher`](super::Watcher)'s poll.
//!
//! Only the first watcher of the oldest submission may query the event for itself. `wait::Waiting`
//! tells it whether to *check* (query in a loop), to *nap* (query again after a timer), or to sleep
//! until the poller wakes it. Every other watcher stores its waker, and leaves the queries to the
//! poller.
//!
//! # Why no wake-up is lost
//!
//! A waker is stored under the timeline's lock, in one of two places:
//!
//! - The first watcher's waker goes in the submission's `InFlight`. Whoever settles the submission
//!   takes that out of `in_flight` under the same lock, and so gets the waker with it.
//! - Any other waker goes in the timeline's map. So does a first watcher's, if its submission has
//!   been taken out but is not yet published. The `WATCHED` flag, which `state.rs` explains, makes
//!   sure that the publisher finds it.
//!
//! If the position is already done or has failed, no waker is stored, and the watcher sees the
//! outcome before it returns.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;

use super::in_flight::{InFlight, Interest};
use super::state::{State, Timeline};
use crate::sync::{MICROSECOND, MutexGuard, Nanos};
use crate::wait::Away;

/// The longest that one poll queries without a break. It is long enough to cover the usual end of
/// steady work, because a yield in between would add 15 µs.
const LONGEST_CHECK: Nanos = 40 * MICROSECOND;
/// How many futures in a row may check in their very first poll.
///
/// A future normally yields before it checks, because its task may be joining it with other work
/// that has yet to be submitted. If the work is still alone after the yield, the task probably has
/// no such work, and the next futures skip the yield.
const FIRST_CHECKS: u8 = 31;

/// The query with which a task found work done.
#[derive(Clone, Copy)]
pub(crate) struct Look {
    /// The id of the task's watcher, which then needs no wake-up. Zero if it has none yet.
    pub(super) watcher: u64,
    /// When the query was made.
    pub(super) at: Nanos,
    /// When the query before it found the work still running, or zero if there was none in this
    /// poll.
    pub(super) running: Nanos,
}

impl State {
    /// Returns the submission at `position`, if the watcher `id` is its first. A new watcher, whose
    /// id is zero, gets an id here, and becomes the first if the submission has none.
    fn as_first_watcher(&mut self, position: u64, id: &mut u64) -> Option<&mut InFlight> {
        let is_new = *id == 0;
        if is_new {
            self.last_watcher += 1;
            *id = self.last_watcher;
        }
        let submission = self.at(position)?;
        if is_new && submission.watcher == 0 {
            submission.watcher = *id;
        }
        (submission.watcher == *id).then_some(submission)
    }

    /// How long this poll may keep querying. Zero means a single query. If other work is in flight,
    /// the worker probably has other tasks to run, so it makes a single query.
    fn check_length(&mut self, is_first_poll: bool, is_only_work: bool) -> Nanos {
        if !is_only_work {
            self.first_checks = 0;
            return 0;
        }
        if !is_first_poll {
            self.first_checks = FIRST_CHECKS;
            return LONGEST_CHECK;
        }
        let may_check = self.first_checks > 0;
        self.first_checks -= u8::from(may_check);
        if may_check { LONGEST_CHECK } else { 0 }
    }
}

impl Timeline {
    /// Handles one poll by the watcher `id`: queries the event if that is allowed and worthwhile,
    /// and otherwise arranges the next poll.
    ///
    /// The caller must look at the outcome again afterwards, as no waker is stored once there is an
    /// outcome.
    pub(super) fn watch(&self, position: u64, id: &mut u64, may_look: bool, cx: &mut Context<'_>) {
        let is_first_poll = *id == 0;
        let mut now = self.engine.now();
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let is_oldest = position == state.first();
        let own = state
            .as_first_watcher(position, id)
            .filter(|submission| may_look && is_oldest && submission.recorded);
        let Some(event) = own.map(|it| Arc::clone(&it.event)) else {
            drop(guard);
            return self.store_waker(position, *id, None, cx);
        };
        let checks = state.waiting.task_arrives(&state.oldest, now);
        let may_nap = state.waiting.task_may_nap(&state.oldest);
        let is_only_work = self.engine.health.in_flight() == 1;
        let length = checks.then(|| state.check_length(is_first_poll, is_only_work));
        drop(guard);

        let mut running = 0;
        if checks || (may_nap && !is_first_poll) {
            let end = now + length.unwrap_or(0);
            while !self.query(&event) {
                running = std::mem::replace(&mut now, self.engine.now());
                if now >= end {
                    return self.store_waker(position, *id, Some((running, may_nap)), cx);
                }
            }
            drop(event);
            let look = Look {
                watcher: *id,
                at: now,
                running,
            };
            self.settle(position, Some(look));
            // If another thread won the race to settle, it may not have published yet. The task
            // then waits for that like any other watcher.
            if self.progress.is_done(position) {
                return;
            }
        }
        self.store_waker(position, *id, Some((running, may_nap)), cx);
    }

    /// Stores the task's waker, and arranges its next poll.
    ///
    /// `looked` is `None` if the watcher must leave the queries to the poller. Otherwise it says
    /// when this poll last saw the work running, or zero, and whether the task may nap.
    fn store_waker(
        &self,
        position: u64,
        mut id: u64,
        looked: Option<(Nanos, bool)>,
        cx: &mut Context<'_>,
    ) {
        // Cloning or dropping a waker runs a user's code, and making a timer may too. So both
        // happen outside the lock.
        let mut waker = Some(cx.waker().clone());
        let timer = looked
            .filter(|&(_, may_nap)| may_nap)
            .and_then(|_| self.engine.nap_timers.take());
        let now = self.engine.now();
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if self.progress.is_done(position) || self.progress.failure().is_some() {
            return;
        }
        let Some(own) = state.as_first_watcher(position, &mut id) else {
            waker = waker.and_then(|waker| state.watchers.insert((position, id), waker));
            self.progress.set_watched(true);
            // The position may have been published just before the flag was set, by a thread that
            // therefore will not look at the map.
            let done = self.progress.is_done(position);
            let late = done.then(|| state.watchers.remove(&(position, id)));
            self.leave_to_poller(guard, position);
            return drop((late, waker));
        };
        std::mem::swap(&mut own.waker, &mut waker);
        let Some((running, _)) = looked else {
            return self.leave_to_poller(guard, position);
        };
        state.seen_running = state.seen_running.max(running);
        let away = state.waiting.task_leaves(&state.oldest, now, timer);
        match away {
            Away::Yield | Away::Nap(..) if !state.is_left_to_poller() => {
                self.reschedule(guard, now)
            }
            _ => self.hasten(guard, now),
        }
        away.go(cx);
    }

    /// Notes that the submission at `position` will be noticed only if the poller looks.
    fn leave_to_poller(&self, mut state: MutexGuard<'_, State>, position: u64) {
        let is_news = !state.is_left_to_poller();
        state.left_to_poller = state.left_to_poller.max(position);
        if is_news {
            self.hasten(state, self.engine.now());
        }
    }

    /// Has the poller look promptly for the end of `position`, although no task may be awaiting it.
    pub(super) fn hurry(&self, position: u64) {
        self.leave_to_poller(self.state.lock(), position);
    }

    /// Removes the waker of a watcher that is being dropped.
    pub(super) fn unwatch(&self, position: u64, id: u64) {
        let mut state = self.state.lock();
        let waker = match state.at(position).filter(|it| it.watcher == id) {
            Some(own) => {
                own.watcher = 0;
                own.waker.take()
            }
            None => state.watchers.remove(&(position, id)),
        };
        drop(state);
        drop(waker);
    }

    /// Notes that the submission at `position` was asked to stop.
    ///
    /// Its forecast no longer applies, and its short run must not be learned as usual. So the time
    /// that it takes to stop is forecast as a kind of work of its own, which starts now.
    pub(super) fn expect_stop(&self, position: u64) {
        let now = self.engine.now();
        let mut state = self.state.lock();
        let Some(submission) = state.at(position) else {
            return;
        };
        submission.kind = !submission.kind;
        state.left_to_poller = state.left_to_poller.max(position);
        if position == state.first() {
            state.start_oldest(now);
            state.oldest.submitted = now;
        }
        self.hasten(state, now);
    }

    /// Notes that the future of the submission at `position` was dropped before it saw the outcome.
    /// If the work has already been given up, the error goes to the handler instead.
    pub(super) fn cancel(&self, position: u64) {
        let engine = &self.engine;
        let mut state = self.state.lock();
        if let Some(submission) = state.at(position) {
            submission.interest = Interest::Cancelled;
            state.usage.cancelled += 1;
            engine.counters.cancelled.fetch_add(1, Relaxed);
            // Other tasks may be waiting for the submission's room or memory.
            self.leave_to_poller(state, position);
        } else if let Some(cause) = engine.health.failure()
            && !self.progress.is_done(position)
        {
            drop(state);
            engine.report(cause.clone());
        }
    }
}
