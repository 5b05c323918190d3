//! A timeline's side of being awaited.
//!
//! The first watcher of the oldest submission may look for itself. All others only store their
//! wakers, and leave the looking to the poller.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;

use super::in_flight::{InFlight, Interest};
use super::state::{State, Timeline};
use crate::sync::{MICROSECOND, MutexGuard, Nanos};
use crate::wait::Away;

/// The longest that one poll checks. It covers the usual end of steady work, as a yield adds 15 µs.
const LONGEST_CHECK: Nanos = 40 * MICROSECOND;
/// A task yields before it first checks, so that it can submit whatever it is joining this work
/// with. Once that has shown that there is nothing else, it may skip the yield this many times.
const FIRST_CHECKS: u8 = 31;

/// A task's last query in one poll.
#[derive(Clone, Copy)]
pub(crate) struct Look {
    pub(super) watcher: u64,
    pub(super) at: Nanos,
    /// When the one before it found the work running, or zero.
    pub(super) running: Nanos,
}

impl State {
    /// The submission at `position`, if `id` is its first watcher. It is given a number if it has
    /// none.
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

    /// How long a task goes on checking. With other work in flight, its worker has more to do.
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
    /// One poll by the watcher `id`. The caller looks at the outcome again afterwards, as no waker
    /// is stored once there is one.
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
            return self.leave(position, *id, None, cx);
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
                    return self.leave(position, *id, Some((running, may_nap)), cx);
                }
            }
            drop(event);
            let look = Look {
                watcher: *id,
                at: now,
                running,
            };
            self.settle(position, Some(look));
            // Another thread may be settling it just now.
            if self.progress.is_done(position) {
                return;
            }
        }
        self.leave(position, *id, Some((running, may_nap)), cx);
    }

    /// Stores the task's waker, and has it polled again in time. If it may look for itself, `looked`
    /// has when it saw the work running, and whether it may nap.
    fn leave(
        &self,
        position: u64,
        mut id: u64,
        looked: Option<(Nanos, bool)>,
        cx: &mut Context<'_>,
    ) {
        // Both are made, and dropped, outside the lock.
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
            // It may have been published just now, by a thread that saw no flag.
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

    pub(super) fn hurry(&self, position: u64) {
        self.leave_to_poller(self.state.lock(), position);
    }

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

    /// Stopping is forecast as a kind of work of its own, which starts now.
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

    /// The future of the submission at `position` was dropped without seeing how it ended.
    pub(super) fn cancel(&self, position: u64) {
        let engine = &self.engine;
        let mut state = self.state.lock();
        if let Some(submission) = state.at(position) {
            submission.interest = Interest::Cancelled;
            state.usage.cancelled += 1;
            engine.counters.cancelled.fetch_add(1, Relaxed);
            // Others may be waiting for what it holds.
            self.leave_to_poller(state, position);
        } else if let Some(cause) = engine.health.failure()
            && !self.progress.is_done(position)
        {
            drop(state);
            engine.report(cause.clone());
        }
    }
}
