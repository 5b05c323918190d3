//! The state that both ends of a channel share, and how the receiver waits for an item.
//!
//! The device cannot wake a task. So while the ring is empty and some work could send, somebody has
//! to keep looking at it: the receiver's own task, or the poller on its behalf. While no work could
//! send, nobody looks, so an idle channel costs nothing.
//!
//! A receiver that finds the ring empty stores its waker, and goes on according to the [`Status`]:
//!
//! | Status | What the receiver does | What wakes it |
//! |---|---|---|
//! | `Idle` | It sleeps, and schedules no timer. | The poller, after a submission that is given a sender has called `work_began`. |
//! | `Busy` | It makes the channel a timer of the poller, and yields, naps or sleeps as [`Waiting`] decides. | Its own yield or nap, or the poller on seeing an item or the end. |
//!
//! In either case it is also woken when the last sender goes, and when the `Gpu` faults or shuts
//! down. If the work ends while senders remain, the poller drops the timer, and the channel is idle
//! again.
//!
//! # Why no wake-up is lost
//!
//! The receiver reads the status and stores its waker under one hold of the `state` lock. A
//! submission marks the channel first, and takes that lock in `work_began` afterwards. So either
//! the receiver sees the mark and arranges to look, or `work_began` sees the waker and schedules
//! the poller. `senders_gone` is set under the same lock. The loom models in `models.rs` check both
//! races.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use super::ring::Ring;
use crate::runtime::{Due, Engine, Recheck, Schedule, Timer};
use crate::sync::{Mutex, MutexGuard, Nanos, wake};
use crate::timeline::Point;
use crate::track::{Marks, Use};
use crate::wait::{Waiting, Work};
use crate::{Result, WaitPolicy};

/// The shared part of a channel.
pub(super) struct Channel {
    pub(super) ring: Ring,
    /// The submissions that were given a sender. They count as readers, so that none waits for
    /// another.
    pub(super) marks: Marks,
    /// When the poller should next look at the ring.
    due: Due,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The receiver's waker, while it waits.
    waker: Option<Waker>,
    /// Who is looking at the ring for the receiver. Nobody is while no work could send.
    waiting: Waiting,
    /// When the wait for the next item began. There is no forecast for an item, so naps are a share
    /// of the time waited so far.
    next_item: Work,
    /// The number of items that had been received when the current wait began. If the ring's count
    /// differs, a new wait has begun.
    received: u64,
    /// Whether the channel is one of the poller's timers.
    scheduled: bool,
    /// Whether the last `Sending` has been dropped, so that no more items can come.
    senders_gone: bool,
}

/// What the receiver would find now.
enum Status {
    /// The next item is in the ring.
    Item,
    /// The ring is empty, and the stream ends with this outcome.
    Over(Result<()>),
    /// The ring is empty, but this unfinished work may send.
    Busy(Point),
    /// The ring is empty, and no work could send, but a sender may yet be given to some.
    Idle,
}

impl Channel {
    pub(super) fn new(ring: Ring) -> Arc<Self> {
        let state = State {
            waiting: Waiting::new(ring.pinned.storage().engine().config.policy),
            ..State::default()
        };
        let channel = Arc::new(Self {
            ring,
            marks: Marks::new(),
            due: Due::new(),
            state: Mutex::new(state),
        });
        let listener = Arc::downgrade(&channel) as Weak<dyn Recheck>;
        channel.engine().health.add_listener(listener);
        channel
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        self.ring.pinned.storage().engine()
    }

    /// Works out the channel's status.
    ///
    /// The ring is read last. Once work is seen to have ended, everything that it sent is in the
    /// ring, so this order never reports the end ahead of an item.
    fn status(&self, state: &State) -> Status {
        let health = &self.engine().health;
        let work = self.marks.conflicts(Use::Update).and_then(|mut all| {
            all.iter()
                .filter_map(Point::outcome)
                .collect::<Result<()>>()?;
            Ok(all.pop())
        });
        let without_item = match (work, health.failure()) {
            (Err(error), _) => Status::Over(Err(error)),
            _ if state.senders_gone => Status::Over(Ok(())),
            (_, Some(failure)) => Status::Over(Err(failure.clone())),
            (Ok(Some(work)), _) => Status::Busy(work),
            (Ok(None), _) => health
                .admitting()
                .map_or_else(|closed| Status::Over(Err(closed)), |()| Status::Idle),
        };
        match self.ring.check() {
            _ if self.ring.has_item() => Status::Item,
            Err(mismatch) => Status::Over(Err(mismatch)),
            Ok(()) => without_item,
        }
    }

    /// Resolves to `true` when an item is in the ring, and to `false` or an error when the stream
    /// has ended.
    pub(super) fn poll_item(self: &Arc<Self>, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        let engine = self.engine();
        // Cloning or dropping a waker runs the executor's code, so both happen outside the lock.
        // The same goes for the nap timer below.
        let mut waker = Some(cx.waker().clone());
        let now = engine.now();
        self.state
            .lock()
            .waiting
            .task_arrives(&Work::default(), now);
        let may_nap = engine.config.policy == WaitPolicy::Reactor;
        let timer = may_nap.then(|| engine.nap_timers.take()).flatten();
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let work = match self.status(state) {
            Status::Item => return Poll::Ready(Ok(true)),
            Status::Over(outcome) => return Poll::Ready(outcome.map(|()| false)),
            Status::Busy(work) => Some(work),
            Status::Idle => None,
        };
        std::mem::swap(&mut state.waker, &mut waker);
        let Some(work) = work else {
            state.waiting.restart(now, false);
            return Poll::Pending;
        };
        let received = self.ring.received();
        if std::mem::replace(&mut state.received, received) != received || state.waiting.is_nobody()
        {
            state.next_item.submitted = now;
            state.next_item.started = now;
        }
        let away = state.waiting.task_leaves(&state.next_item, now, timer);
        let delay = state.waiting.poller_delay(&state.next_item, now, false);
        self.schedule(guard, now, delay);
        // The stream may end when this work is settled, so the poller must notice its end even if
        // nobody awaits it.
        work.hurry();
        away.go(cx);
        Poll::Pending
    }

    /// Has the poller look at the channel after `delay`, and unlocks `state`.
    fn schedule(self: &Arc<Self>, mut state: MutexGuard<'_, State>, now: Nanos, delay: Nanos) {
        let schedule = &self.engine().schedule;
        let due = self.due.set(now, delay);
        if !std::mem::replace(&mut state.scheduled, true) {
            schedule.add(Arc::clone(self) as _);
        }
        drop(state);
        schedule.sweep_by(due);
    }

    #[cfg(all(test, loom_models))]
    pub(super) fn is_scheduled(&self) -> bool {
        self.state.lock().scheduled
    }

    /// Wakes the receiver if it is waiting, so that it reads the status again.
    pub(super) fn notify(&self) {
        if let Some(waker) = self.take_waker() {
            wake(waker);
        }
    }

    /// Notes that a submission has been given a sender. An idle receiver must now start looking.
    /// The poller wakes it, because the caller may hold a lock under which no waker may run.
    pub(super) fn work_began(self: &Arc<Self>) {
        let engine = self.engine();
        let state = self.state.lock();
        if state.waker.is_some() && state.waiting.is_nobody() {
            self.schedule(state, engine.now(), 0);
            engine.driver().handed_off();
        }
    }

    /// Ends the stream after the items that are in the ring.
    pub(super) fn senders_gone(&self) {
        self.state.lock().senders_gone = true;
        self.notify();
    }

    /// Removes the channel from the poller's timers at once, so that the poller does not keep the
    /// ring's memory alive until its next look.
    pub(super) fn receiver_gone(&self) {
        drop(self.take_waker());
        let mut state = self.state.lock();
        if std::mem::take(&mut state.scheduled) {
            self.engine().schedule.remove(self);
        }
    }

    /// Ends the current wait, and returns the waker for the caller to use outside the lock.
    fn take_waker(&self) -> Option<Waker> {
        let mut state = self.state.lock();
        state.waiting.restart(self.engine().now(), false);
        state.waker.take()
    }
}

impl Timer for Channel {
    fn due(&self) -> &Due {
        &self.due
    }

    /// Looks at the ring on the poller, and either sets the timer again or ends the wait.
    fn fire(self: Arc<Self>, schedule: &Schedule) {
        let now = self.engine().now();
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let status = state.waker.is_some().then(|| self.status(state));
        // Work may still send, and the task need not check for itself: look again later.
        if let Some(Status::Busy(_)) = status
            && !state.waiting.is_nobody()
            && !state
                .waiting
                .poller_leaves(&state.next_item, now, now >= self.due.get())
        {
            self.due.set(
                now,
                state.waiting.poller_delay(&state.next_item, now, false),
            );
            return drop(guard);
        }
        if std::mem::take(&mut state.scheduled) {
            schedule.remove(&*self);
        }
        state.waiting.restart(now, false);
        // An idle receiver sleeps on, and keeps its waker here for `work_began`.
        let waker = state
            .waker
            .take_if(|_| !matches!(status, Some(Status::Idle)));
        drop(guard);
        if let Some(waker) = waker {
            wake(waker);
        }
    }
}

impl Recheck for Channel {
    /// Wakes the receiver after a fault or a step of a shutdown.
    fn recheck(self: Arc<Self>) {
        self.notify();
    }
}
