//! Asking about a lane's oldest work, and settling it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

use super::{BACKSTOP, Lane, Look};
use crate::driver::{Bound, Event, Relaxed as RelaxedCapture};
use crate::poller::gate::Recheck;
use crate::poller::record::{Interest, Record};
use crate::sync::{nanos, wake};
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// About the most work that one visit settles.
const LONGEST_REACH: usize = 64;

impl Lane {
    /// The poller's visit: settles all that has finished, and plans the next visit.
    ///
    /// A query that says "done" costs ten times one that says "not yet", and speaks for all earlier
    /// work too. So on a lane that finishes much between visits, it asks ahead and works back.
    pub(in crate::poller) fn serve(self: &Arc<Self>) {
        let (schedule, driver) = (&self.engine.schedule, self.engine.driver());
        let (mut reach, mut settled) = (self.visits.reach.load(Relaxed), 0);
        loop {
            schedule.beat();
            if let Some(cause) = self.engine.failure() {
                self.give_up(cause);
            }
            let now = self.engine.now();
            let mut state = self.state.lock();
            if state.records.is_empty() {
                if state.resting && settled == 0 && std::mem::take(&mut state.scheduled) {
                    schedule.remove_lane(self);
                }
                state.resting = true;
                self.set_nap(now, BACKSTOP);
                break;
            }
            reach = reach.min(state.records.len());
            let (first, work) = (state.first(), &state.records[reach - 1].work);
            let (position, event) = (
                work.position,
                work.recorded.then(|| Arc::clone(&work.event)),
            );
            drop(state);
            let mut finished = false;
            schedule.in_driver(|| {
                driver.background(&mut || match &event {
                    Some(event) => finished = self.query(**event),
                    None => self.record_again(position),
                });
            });
            self.engine.counters.queries.fetch_add(1, Relaxed);
            drop(event);
            if finished {
                (first..=position).for_each(|position| self.settle(position, None));
                settled += reach;
            } else if reach > 1 {
                reach /= 2;
            } else {
                self.plan_visit(position, now);
                break;
            }
            if settled >= LONGEST_REACH {
                // Other lanes and the timers are served before this one goes on.
                self.set_nap(now, 0);
                break;
            }
        }
        self.visits.reach.store(settled.max(1), Relaxed);
    }

    /// Whether the event has happened. After any error nothing can be proved any more.
    pub(in crate::poller) fn query(&self, event: Event) -> bool {
        let driver = self.engine.driver();
        let _relaxed = RelaxedCapture::new(driver);
        // SAFETY: the lane destroys its events only when it is dropped.
        unsafe { driver.query(event) }.unwrap_or_else(|error| {
            let error = error.during(format_args!("waiting for queue {:?}", self.name));
            self.engine.fail(error.with_kind(ErrorKind::Faulted));
            false
        })
    }

    /// Retries a record that failed. An event that comes later in the stream covers the work too.
    fn record_again(&self, position: u64) {
        let driver = self.engine.driver();
        let mut state = self.state.lock();
        let Some(Record { work, .. }) = state.record(position) else {
            return;
        };
        let record = || -> Result<()> {
            let _bound = Bound::new(driver)?;
            // SAFETY: the lane keeps its stream and its events alive.
            unsafe {
                driver.refuse_capturing(self.stream())?;
                driver.record(*work.event, self.stream())
            }
        };
        work.recorded = record().map_err(|error| self.engine.observe(error)).is_ok();
    }

    /// The work at `position` was still running at `asked`.
    fn plan_visit(&self, position: u64, asked: u64) {
        let mut state = self.state.lock();
        if state.first() != position || state.records.is_empty() {
            // A task settled it meanwhile, and has planned.
            return;
        }
        let now = self.engine.now();
        let plan = self.plan(&state, now);
        let rouse = plan.check && !state.head.task_checks;
        let early = state.records[0].waker.take_if(|_| rouse);
        let head = &mut state.head;
        head.seen_running = head.seen_running.max(asked);
        head.task_checks = plan.check && (head.task_checks || early.is_some());
        self.set_nap(now, if head.task_checks { BACKSTOP } else { plan.nap });
        drop(state);
        early.into_iter().for_each(wake);
    }

    /// Completes the work at `position`, whose event has happened. The poller and a checking task
    /// may both call this; the second finds nothing to do. `by` is what that task saw.
    pub(in crate::poller) fn settle(&self, position: u64, by: Option<Look>) {
        let engine = &self.engine;
        let mut state = self.state.lock();
        if state.first() != position || engine.failure().is_some() {
            return;
        }
        let Some(Record {
            mut work,
            origin,
            submitted,
            interest,
            watcher,
            waker,
        }) = state.records.pop_front()
        else {
            return;
        };
        by.inspect(|look| state.head.note(look));
        let now = by.map_or_else(|| engine.now(), |look| look.last);
        let meant_to_check = engine.config.policy == WaitPolicy::Adaptive
            && watcher != 0
            && state.records.is_empty();
        let seen = state.head.seen(now, meant_to_check);
        state.history.learn(work.signature, seen);
        state.spare_events.push_back(work.event);
        state.start_head(now);
        let next = by.is_some() && !state.records.is_empty();
        let due = next.then(|| self.set_nap(now, self.plan(&state, now).nap));
        drop(state);

        // Whoever sees the work done must find its room and its scratch memory free.
        let room = (work.commands > 0).then(|| self.room.give_back(work.commands, false));
        work.held.drain(..).for_each(|resource| resource.release());
        engine.counters.completed.fetch_add(1, Relaxed);
        let outcome = match interest {
            Interest::Awaited => "completed",
            Interest::Cancelled => "cancelled",
            Interest::Rejected => "rejected",
        };
        origin.finish(outcome, now.saturating_sub(submitted));
        let drained = engine.retire();
        self.done.fetch_max(position, AcqRel);

        let mut state = self.state.lock();
        state.spare_lists.push(work.held);
        let others_watch = !state.watchers.is_empty();
        drop(state);
        waker
            .filter(|_| by.is_none_or(|look| look.watcher != watcher))
            .into_iter()
            .for_each(wake);
        if others_watch {
            self.wake_watchers(position);
        }
        if let Some(room) = room {
            room.run();
        }
        if let Some(due) = due {
            engine.schedule.sweep_by(due);
        }
        if drained {
            engine.announce();
        }
    }

    fn wake_watchers(&self, up_to: u64) {
        loop {
            let mut state = self.state.lock();
            let Some(first) = state
                .watchers
                .first_entry()
                .filter(|first| first.key().0 <= up_to)
            else {
                return;
            };
            let waker = first.remove();
            drop(state);
            wake(waker);
        }
    }

    /// Fails all work in flight. What it held is leaked, as the device may still be using it.
    fn give_up(&self, cause: &Error) {
        let engine = &self.engine;
        loop {
            let mut state = self.state.lock();
            let Some(Record {
                work,
                origin,
                submitted,
                interest,
                waker,
                ..
            }) = state.records.pop_front()
            else {
                drop(state);
                return self.wake_watchers(u64::MAX);
            };
            state.spare_events.push_back(work.event);
            drop(state);
            engine.driver().abandon();
            work.held
                .iter()
                .for_each(|resource| resource.leak(engine, cause));
            engine.counters.failed.fetch_add(1, Relaxed);
            if interest != Interest::Awaited {
                engine.report(cause.clone());
            }
            origin.finish("failed", engine.now().saturating_sub(submitted));
            if engine.retire() {
                engine.announce();
            }
            waker.into_iter().for_each(wake);
        }
    }

    pub(in crate::poller) fn warn_if_slow(&self) {
        let mut state = self.state.lock();
        let Some(record) = state.records.front() else {
            return;
        };
        let (label, pending) = (
            record.origin.label,
            self.engine.now().saturating_sub(record.submitted),
        );
        if pending > nanos(self.engine.config.warn_after)
            && !std::mem::replace(&mut state.head.warned, true)
        {
            drop(state);
            tracing::warn!(
                target: "cuda_await",
                gpu = self.engine.name(),
                queue = self.name(),
                label,
                pending = ?Duration::from_nanos(pending),
                "GPU work is still pending",
            );
        }
    }
}

impl Recheck for Lane {
    fn recheck(self: Arc<Self>) {
        if let Some(cause) = self.engine.failure() {
            self.give_up(cause);
        }
    }
}
