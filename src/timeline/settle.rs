//! Ending submissions: the poller's queries, settling, and giving up after a failure.
//!
//! # Protocol
//!
//! The poller and any number of tasks may find the same event done, as they query outside the lock.
//! Each then calls [`Timeline::settle`], which has three steps:
//!
//! 1. Under the lock, take the submission off the front of `in_flight`, and return its room. Only
//!    one caller finds the submission there, so the other steps happen once.
//! 2. With no lock, release its resources. That may run destructors.
//! 3. Publish its position as done, and wake its watchers.
//!
//! Publishing comes last, so that a task which sees its work done also finds the memory and the
//! room free. The exception is memory that another thread has been releasing for over a
//! millisecond.
//!
//! Once the `Gpu` has failed, nothing more is settled. The poller gives up each submission instead:
//! it leaks the resources, and wakes the watchers, which find the failure.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::in_flight::{Access, Interest};
use super::state::Timeline;
use super::watch::Look;
use crate::driver::{Bound, Event, RelaxedCapture};
use crate::runtime::{Due, Recheck, Schedule, Timer};
use crate::sync::{MILLISECOND, Nanos, contain, nanos, wake, yield_now};
use crate::wait::{Seen, Work};
use crate::{Error, ErrorKind};

/// About the most submissions that the poller settles on one timeline before it serves the others.
const MOST_SETTLED: usize = 64;
/// After this many failures in a row to record an event, the `Gpu` is treated as faulted.
const RECORD_TRIES: u8 = 100;

impl Timer for Timeline {
    fn due(&self) -> &Due {
        &self.due
    }

    /// Settles all that has finished, and plans the poller's next look.
    ///
    /// A query that says "done" costs ten times as much as one that says "not yet", but it proves
    /// all earlier work done too. So the poller first queries as far ahead as it got last time, and
    /// halves the distance whenever the answer is "not yet".
    fn fire(self: Arc<Self>, schedule: &Schedule) {
        let mut ahead = usize::MAX;
        let mut settled = 0;
        loop {
            schedule.show_pulse();
            if let Some(cause) = self.engine.health.failure() {
                self.give_up(cause);
            }
            let now = self.engine.now();
            let mut state = self.state.lock();
            ahead = ahead.min(state.last_settled.max(1));
            ahead = ahead.min(state.in_flight.len());
            if ahead == 0 || settled >= MOST_SETTLED {
                if ahead == 0 && std::mem::take(&mut state.scheduled) {
                    schedule.remove(&*self);
                }
                state.last_settled = settled;
                self.due.set(now, 0);
                return;
            }
            let first = state.first();
            let asked = &state.in_flight[ahead - 1];
            let position = first + ahead as u64 - 1;
            let event = asked.recorded.then(|| Arc::clone(&asked.event));
            drop(state);
            let mut finished = false;
            schedule.in_driver(|| {
                self.engine.driver().background(&mut || match &event {
                    Some(event) => finished = self.query(event),
                    None => self.record_again(position),
                });
            });
            self.engine.counters.queries.fetch_add(1, Relaxed);
            drop(event);
            if finished {
                (first..=position).for_each(|position| self.settle(position, None));
                settled += ahead;
            } else if ahead > 1 {
                ahead /= 2;
            } else {
                return self.plan_next(position, now, settled);
            }
        }
    }
}

impl Recheck for Timeline {
    /// Looks at all work at once, after a change of the `Gpu`'s phase. A shutdown waits for all
    /// work, awaited or not, and must not give up any that has in fact finished.
    fn recheck(self: Arc<Self>) {
        if !self.is_idle() {
            self.hurry(self.last());
            Arc::clone(&self).fire(&self.engine.schedule);
        } else if let Some(cause) = self.engine.health.failure() {
            self.give_up(cause);
        }
    }
}

impl Timeline {
    /// Whether the event has happened. Any error fails the whole `Gpu`, because nothing can then be
    /// proved about the work.
    pub(super) fn query(&self, event: &Event) -> bool {
        let driver = self.engine.driver();
        let _relaxed = RelaxedCapture::new(&**driver);
        driver.query(event).map_err(|error| self.fault(error)) == Ok(true)
    }

    fn fault(&self, error: Error) {
        let error = error.during(format_args!(
            "the device faulted, as first seen while waiting for queue {:?}",
            self.name()
        ));
        self.engine.fail(error.with_kind(ErrorKind::Faulted));
    }

    /// Tries again to record the event of the submission at `position`. The event lands later in
    /// the stream than it should have, which still covers the work.
    ///
    /// The lock is held throughout, so that no capture of ours can start and swallow the event.
    fn record_again(&self, position: u64) {
        let driver = self.engine.driver();
        let mut state = self.state.lock();
        let Some(submission) = state.at(position) else {
            return;
        };
        let recorded = Bound::new(&**driver).and_then(|_bound| {
            let free = !driver.is_capturing(self.stream())?;
            let record = || driver.record(&submission.event, self.stream());
            Ok(free.then(record).transpose()?.is_some())
        });
        match recorded.map_err(|error| self.engine.observe(error)) {
            Ok(recorded) => (submission.recorded, state.failed_records) = (recorded, 0),
            Err(error) if state.failed_records == RECORD_TRIES => self.fault(error),
            Err(_) => state.failed_records += 1,
        }
    }

    /// Plans the poller's next look, after a query at the time `asked` found the submission at
    /// `position` still running. It also wakes the task if that should start checking, and logs
    /// work that is slow.
    fn plan_next(&self, position: u64, asked: Nanos, settled: usize) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.last_settled = settled;
        if state.first() != position || state.in_flight.is_empty() {
            // A task settled the submission meanwhile, so the answer to this query is out of date.
            return;
        }
        let now = self.engine.now();
        state.seen_running = state.seen_running.max(asked);
        let wakes = state
            .waiting
            .poller_leaves(&state.oldest, now, now >= self.due.get());
        let early = state.in_flight[0].waker.take_if(|_| wakes);
        // Futures that wait in a line may need the room or the memory that this submission holds.
        let needed = self.engine.counters.waiting.load(Relaxed) > 0;
        self.due.set(now, state.poller_delay(now, needed));

        let oldest = &state.in_flight[0];
        let pending = now.saturating_sub(oldest.submitted);
        let slow = pending > nanos(self.engine.config.warn_after);
        let warn = slow && !std::mem::replace(&mut state.warned, true);
        let warned_of = warn.then(|| oldest.trace.label.clone());
        drop(guard);
        if let Some(waker) = early {
            wake(waker);
        }
        if let Some(label) = warned_of.as_deref() {
            let gpu = self.engine.name();
            let queue = self.name();
            let pending = Duration::from_nanos(pending);
            contain(|| {
                tracing::warn!(target: "cuda_await", gpu, queue, label, ?pending, "GPU work is still pending");
            });
        }
    }

    /// Completes the submission at `position`, whose event has happened. It does nothing unless
    /// that submission is the oldest in flight, so several threads may call it for the same
    /// position.
    ///
    /// `by` describes the query if a task made it, and is `None` for the poller.
    pub(crate) fn settle(&self, position: u64, by: Option<Look>) {
        let engine = &self.engine;
        let mut state = self.state.lock();
        if state.first() != position || engine.health.failure().is_some() {
            return;
        }
        let Some(mut done) = state.in_flight.pop_front() else {
            return;
        };
        let now = by.map_or_else(|| engine.now(), |look| look.at);
        let Work {
            started, forecast, ..
        } = state.oldest;
        let seen = Seen {
            last_running: state.seen_running.max(by.map_or(0, |look| look.running)) - started,
            first_done: now.saturating_sub(started),
        };
        state.history.learn(done.kind, forecast, seen);
        let foreign_event = state.recycle(done.event);
        state.usage.completed += 1;
        if state.in_flight.is_empty() {
            state.usage.become_idle(now);
        }
        // The room goes back under the lock. Once we unlock, another thread may settle and publish
        // a later position, which makes this one done too.
        let room_wanted = self.room().give_back(done.charge);
        state.start_oldest(now);
        if by.is_some() && state.is_left_to_poller() {
            self.hasten(state, now);
        } else {
            drop(state);
        }

        drop(foreign_event);
        // Whoever sees the work done should find its scratch memory free.
        for (held, _) in done.held {
            held.release();
        }
        engine.counters.completed.fetch_add(1, Relaxed);
        let outcome = match done.interest {
            Interest::Awaited => "completed",
            Interest::Cancelled => "cancelled",
            Interest::Rejected => "rejected",
        };
        done.trace
            .finish(outcome, now.saturating_sub(done.submitted));
        // Publishing this position also publishes earlier ones, whose resources another thread may
        // still be releasing. So wait for that thread, but only briefly, as a user's code can block
        // it.
        while !self.progress.is_done(position - 1) && engine.now() < now + MILLISECOND {
            yield_now();
        }
        let drained = engine.health.end_submission();
        let watched = self.progress.publish(position);

        // A task that settles its own submission is being polled, and needs no wake-up.
        let is_awake = by.is_some_and(|look| look.watcher == done.watcher);
        if let Some(waker) = done.waker.filter(|_| !is_awake) {
            wake(waker);
        }
        if watched {
            self.wake_watchers(position);
        }
        if room_wanted {
            self.room().wake_waiters();
        }
        if drained {
            engine.health.announce();
        }
    }

    /// Wakes the watchers in the map whose positions are at most `up_to`. It takes them out one at
    /// a time, so that if a waker blocks, the rest are still there for another thread.
    pub(super) fn wake_watchers(&self, up_to: u64) {
        loop {
            let mut state = self.state.lock();
            let Some(first) = state.watchers.first_entry() else {
                return self.progress.set_watched(false);
            };
            if first.key().0 > up_to {
                return;
            }
            let waker = first.remove();
            drop(state);
            wake(waker);
        }
    }

    /// Fails all work in flight. Its resources are leaked, as the device may still be using them.
    fn give_up(&self, cause: &Error) {
        let engine = &self.engine;
        loop {
            let mut state = self.state.lock();
            let Some(mut lost) = state.in_flight.pop_front() else {
                state.usage.become_idle(engine.now());
                drop(state);
                return self.wake_watchers(u64::MAX);
            };
            let foreign_event = state.recycle(lost.event);
            drop((state, foreign_event));
            engine.driver().abandon();
            // The room is shared with the context's other `Gpu`s, which may still be healthy.
            if self.room().give_back(lost.charge) {
                self.room().wake_waiters();
            }
            for (held, _) in &lost.held {
                held.leak(engine, cause, Access::Write);
            }
            engine.counters.failed.fetch_add(1, Relaxed);
            if lost.interest != Interest::Awaited {
                engine.report(cause.clone());
            }
            let in_flight = engine.now().saturating_sub(lost.submitted);
            lost.trace.finish("failed", in_flight);
            if engine.health.end_submission() {
                engine.health.announce();
            }
            if let Some(waker) = lost.waker {
                wake(waker);
            }
        }
    }
}
