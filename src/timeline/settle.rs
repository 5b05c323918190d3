//! Asking about a timeline's oldest submissions, and settling them or giving them up.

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
/// A record that fails this often in a row will never succeed.
const RECORD_TRIES: u8 = 100;

impl Timer for Timeline {
    fn due(&self) -> &Due {
        &self.due
    }

    /// Settles all that has finished, and plans when to come back.
    ///
    /// A query that says "done" costs ten times one that says "not yet", and speaks for all earlier
    /// work too. So on a timeline that finishes much at a time, it asks ahead and works back.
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
    /// A shutdown waits for all work, and must not give up any that has in fact finished.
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
    /// Whether the event has happened. After any error nothing can be proved any more.
    pub(super) fn query(&self, event: &Event) -> bool {
        let driver = self.engine.driver();
        let _relaxed = RelaxedCapture::new(&**driver);
        driver.query(event).map_err(|error| self.fault(error)) == Ok(true)
    }

    fn fault(&self, error: Error) {
        let error = error.during(format_args!("waiting for queue {:?}", self.name()));
        self.engine.fail(error.with_kind(ErrorKind::Faulted));
    }

    /// Retries a record that failed. An event that comes later in the stream covers the work too.
    /// The lock keeps a capture of ours from starting meanwhile.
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

    /// The poller found the submission at `position` still running at `asked`.
    fn plan_next(&self, position: u64, asked: Nanos, settled: usize) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.last_settled = settled;
        if state.first() != position || state.in_flight.is_empty() {
            // A task settled it meanwhile, and has planned.
            return;
        }
        let now = self.engine.now();
        state.seen_running = state.seen_running.max(asked);
        let wakes = state
            .waiting
            .poller_leaves(&state.oldest, now, now >= self.due.get());
        let early = state.in_flight[0].waker.take_if(|_| wakes);
        // Those who wait in a line may be waiting for what this holds.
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

    /// Completes the submission at `position`, whose event has happened. The poller and a checking
    /// task may both call this; the second finds nothing to do. `by` is that task's look.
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
        // Under the lock, as another thread may publish a later position before we publish this.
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
        // Publishing this position also publishes earlier ones, which another thread may be a
        // moment from having released. A waker can block that thread, so this gives up in the end.
        while !self.progress.is_done(position - 1) && engine.now() < now + MILLISECOND {
            yield_now();
        }
        let drained = engine.health.end_submission();
        let watched = self.progress.publish(position);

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

    /// Fails all work in flight. What it held is leaked, as the device may still be using it.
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
            // Other `Gpu`s of the context go on.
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
