//! A timeline's side of being awaited.
//!
//! A watcher always stores its waker, so the poller can finish any wait. But the task of the oldest
//! submission may also *wait for itself*: it checks the event, and yields or naps in between. The
//! poller then stays away, and takes over only if that task does not come back in time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};

use super::in_flight::Interest;
use super::state::{State, Timeline};
use crate::driver::Event;
use crate::forecast::tuning::QUICKEST_WORK;
use crate::forecast::{Away, Check};
use crate::runtime::NapTimer;
use crate::sync::{MutexGuard, Nanos, yield_once};

/// What a task that waits for itself does in one poll.
pub(super) struct OwnWait {
    event: Arc<Event>,
    /// How long it goes on checking.
    length: Nanos,
    /// How it then naps. Without one, it yields.
    nap: Option<(Arc<NapTimer>, Nanos)>,
}

impl Timeline {
    /// Stores `waker` for the watcher `id`, which is given a number if it is still zero.
    ///
    /// The caller looks at the outcome again afterwards, as nothing is stored once there is one.
    pub(super) fn watch(&self, position: u64, id: &mut u64, waker: &Waker) -> Option<OwnWait> {
        // Cloned and dropped outside the lock, and only if the stored one will not do.
        let mut spare = (*id == 0).then(|| waker.clone());
        let mut timer = None;
        loop {
            let (now, mut guard) = (self.engine.now(), self.state.lock());
            let state = &mut *guard;
            if self.progress.is_done(position) || self.engine.health.failure().is_some() {
                return None;
            }
            let newcomer = *id == 0;
            if newcomer {
                state.last_watcher += 1;
                *id = state.last_watcher;
            }
            let is_first = |watcher| watcher == *id || (watcher == 0 && newcomer);
            let own = state.at(position).filter(|it| is_first(it.watcher));
            let stored = own.as_ref().and_then(|own| own.waker.as_ref());
            if spare.is_none() && !stored.is_some_and(|stored| stored.will_wake(waker)) {
                drop(guard);
                spare = Some(waker.clone());
                continue;
            }
            let Some(own) = own else {
                spare = spare.and_then(|waker| state.watchers.insert((position, *id), waker));
                self.progress.set_watched(true);
                // It may have been published just now, by a thread that saw no flag.
                let done = self.progress.is_done(position);
                let late = done.then(|| state.watchers.remove(&(position, *id)));
                self.leave_to_poller(guard, position);
                drop((late, spare));
                return None;
            };
            own.watcher = *id;
            if spare.is_some() {
                std::mem::swap(&mut own.waker, &mut spare);
            }
            if !own.recorded || position != state.first() {
                self.leave_to_poller(guard, position);
                return None;
            }
            let (plan, oldest) = (state.plan(now), &mut state.in_flight[0]);
            if plan.task_naps && !plan.check && oldest.timer.is_none() {
                let Some(taken) = timer.take() else {
                    // Making a timer is a call into the runtime.
                    drop(guard);
                    drop(spare.take());
                    timer = Some(self.engine.nap_timers.take());
                    continue;
                };
                oldest.timer = taken;
            }
            let event = Arc::clone(&oldest.event);
            let timer = oldest
                .timer
                .clone()
                .filter(|_| plan.task_naps && !plan.check);
            let nap = timer.map(|timer| (timer, plan.nap));
            let only_work = self.engine.health.in_flight() == 1;
            let length = plan
                .check
                .then(|| state.forecaster.check_for(newcomer, only_work));
            let napping = nap.as_ref().map(|nap| Away::Nap(nap.1));
            let away = length.map(Away::Check).or(napping);
            state.forecaster.polled(now, away);
            let reliable = !state.forecaster.workers_are_busy();
            state.task_waits = plan.check || (nap.is_some() && reliable);
            self.reschedule(guard, now);
            let length = length.unwrap_or(0);
            return away.map(|_| OwnWait { event, length, nap });
        }
    }

    /// Notes that the submission at `position` will be noticed only if the poller looks.
    fn leave_to_poller(&self, mut state: MutexGuard<'_, State>, position: u64) {
        let news = !state.is_left_to_poller();
        state.left_to_poller = state.left_to_poller.max(position);
        if news {
            self.reschedule(state, self.engine.now());
        }
    }

    pub(super) fn hurry(&self, position: u64) {
        self.leave_to_poller(self.state.lock(), position);
    }

    /// Checks the oldest submission, and settles it if it is done. Otherwise arranges for the task
    /// to be polled again.
    pub(super) fn wait(&self, position: u64, id: u64, wait: OwnWait, cx: &mut Context<'_>) {
        let now = self.engine.now();
        let mut check = Check {
            began: now,
            running: None,
            ended: now,
        };
        while !self.query(&wait.event) {
            check.running = Some(std::mem::replace(&mut check.ended, self.engine.now()));
            if check.ended < now + wait.length {
                continue;
            }
            let napping = match wait.nap {
                Some((timer, length)) => timer.nap(length, cx).is_ok(),
                None => {
                    yield_once(cx);
                    true
                }
            };
            let mut state = self.state.lock();
            if state.first() == position {
                state.forecaster.note(&check);
            }
            if !napping {
                self.leave_to_poller(state, position);
            }
            return;
        }
        drop(wait);
        self.settle(position, Some((id, check)));
    }

    /// Whether a new watcher should let its worker's other tasks run, and then `check_ahead`.
    pub(super) fn should_yield_first(&self) -> bool {
        self.first_yields
            .should_yield(self.engine.health.in_flight())
    }

    /// Asks about the newest submission that could be done by now, and failing that, about the one
    /// at `position`. One answer of "done" settles all before it, whose tasks then need not ask.
    pub(super) fn check_ahead(&self, position: u64) {
        let (now, mut state) = (self.engine.now(), self.state.lock());
        let (first, all) = (state.first(), &state.in_flight);
        let old_enough = all.partition_point(|it| it.submitted + QUICKEST_WORK <= now);
        let ahead = Some(first + old_enough as u64 - 1).filter(|&ahead| ahead > position);
        let candidates = [ahead, Some(position)].map(|position| {
            let submission = state.at(position?).filter(|it| it.recorded)?;
            Some((position?, Arc::clone(&submission.event)))
        });
        drop(state);
        let done = candidates
            .into_iter()
            .flatten()
            .find(|it| self.query(&it.1));
        let last_done = done.map(|(position, _)| position);
        self.first_yields
            .note(last_done.is_some() || position < first);
        for position in first..=last_done.unwrap_or(0) {
            let (began, running, ended) = (now, None, now);
            self.settle(
                position,
                Some((
                    0,
                    Check {
                        began,
                        running,
                        ended,
                    },
                )),
            );
        }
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
        let (now, mut state) = (self.engine.now(), self.state.lock());
        let Some(submission) = state.at(position) else {
            return;
        };
        submission.kind = !submission.kind;
        let kind = submission.kind;
        state.left_to_poller = state.left_to_poller.max(position);
        if position == state.first() {
            state.forecaster.start(kind, now, now);
            state.task_waits = false;
        }
        self.reschedule(state, now);
    }

    /// The future of the submission at `position` was dropped without seeing how it ended.
    pub(super) fn cancel(&self, position: u64) {
        let (engine, mut state) = (&self.engine, self.state.lock());
        if let Some(submission) = state.at(position) {
            submission.interest = Interest::Cancelled;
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
