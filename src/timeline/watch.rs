//! A timeline's side of being awaited.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::in_flight::Interest;
use super::state::Timeline;
use crate::driver::Event;
use crate::forecast::Check;
use crate::sync::Nanos;

impl Timeline {
    /// Stores `waker` for the watcher `id`, which is given a number if it is still zero. If the end
    /// is near, returns the event that the task should check for itself, and for how long.
    ///
    /// The caller looks at the outcome again afterwards, as nothing is stored once there is one.
    pub(super) fn watch(
        &self,
        position: u64,
        id: &mut u64,
        waker: &Waker,
    ) -> Option<(Arc<Event>, Nanos)> {
        // Cloned and dropped outside the lock, and only if the stored one will not do.
        let mut spare = (*id == 0).then(|| waker.clone());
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
                if self.progress.is_done(position) {
                    // It was published just now, by a thread that saw no flag.
                    let late = state.watchers.remove(&(position, *id));
                    drop((guard, late));
                } else {
                    drop(guard);
                }
                drop(spare);
                return None;
            };
            own.watcher = *id;
            if spare.is_some() {
                std::mem::swap(&mut own.waker, &mut spare);
            }
            let (plan, is_oldest) = (state.plan(now), position == state.first());
            if is_oldest && plan.check && state.in_flight[0].recorded {
                state.task_checks = true;
                let only_work = self.engine.health.in_flight() == 1;
                let length = state.forecaster.check_for(newcomer, only_work);
                return Some((Arc::clone(&state.in_flight[0].event), length));
            }
            state.task_checks &= !is_oldest;
            // The poller may be staying away because a task was expected to check.
            if !(state.task_checks && plan.check) && now + plan.nap < self.due.get() {
                let due = self.due.set(now, plan.nap);
                drop(guard);
                self.engine.schedule.sweep_by(due);
            }
            return None;
        }
    }

    /// A task's own queries of the oldest submission, for up to `length`. Returns whether it found
    /// it done, and settled it.
    pub(super) fn check(&self, position: u64, id: u64, event: Arc<Event>, length: Nanos) -> bool {
        let now = self.engine.now();
        let mut check = Check {
            began: now,
            running: None,
            ended: now,
        };
        while !self.query(&event) {
            check.running = Some(std::mem::replace(&mut check.ended, self.engine.now()));
            if check.ended >= now + length {
                let mut state = self.state.lock();
                if state.first() == position {
                    state.forecaster.note(&check);
                }
                return false;
            }
        }
        drop(event);
        self.settle(position, Some((id, check)));
        true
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

    /// The future of the submission at `position` was dropped without seeing how it ended.
    pub(super) fn cancel(&self, position: u64) {
        let (engine, mut state) = (&self.engine, self.state.lock());
        if let Some(submission) = state.at(position) {
            submission.interest = Interest::Cancelled;
            engine.counters.cancelled.fetch_add(1, Relaxed);
        } else if let Some(cause) = engine.health.failure()
            && !self.progress.is_done(position)
        {
            drop(state);
            engine.report(cause.clone());
        }
    }
}
