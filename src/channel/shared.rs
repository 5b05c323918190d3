//! What the two ends of a channel share, and waiting for an item.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use super::ring::Ring;
use crate::runtime::{Due, Engine, Recheck, Schedule, Timer};
use crate::sync::{Mutex, MutexGuard, Nanos, wake};
use crate::timeline::Point;
use crate::track::{Marks, Use};
use crate::wait::{Waiting, Work};
use crate::{Result, WaitPolicy};

pub(super) struct Channel {
    pub(super) ring: Ring,
    /// Work that sends counts as a reader, so that none waits for another.
    pub(super) marks: Marks,
    due: Due,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The receiver's, while it waits.
    waker: Option<Waker>,
    /// It is nobody while no work could send.
    waiting: Waiting,
    /// The wait for the next item. Nothing forecasts it.
    next_item: Work,
    /// The items that had been received when that wait began.
    received: u64,
    /// The channel is one of the poller's timers.
    scheduled: bool,
    senders_gone: bool,
}

enum Status {
    Item,
    Over(Result<()>),
    /// This work may send.
    Busy(Point),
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

    /// The ring is read last: once work is seen to have ended, all that it sent is there.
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

    /// Resolves to whether there is an item, or else that there will be no more.
    pub(super) fn poll_item(self: &Arc<Self>, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        let engine = self.engine();
        // Both are made, and dropped, outside the lock.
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
        // The stream may end with the work, though nobody awaits that.
        work.hurry();
        away.go(cx);
        Poll::Pending
    }

    /// Has the poller come after `delay`, and unlocks.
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

    /// Has the receiver look again.
    pub(super) fn notify(&self) {
        if let Some(waker) = self.take_waker() {
            wake(waker);
        }
    }

    /// Work has been given a sender. If nobody is looking for the receiver, the poller wakes it, as
    /// the caller may hold a lock.
    pub(super) fn work_began(self: &Arc<Self>) {
        let engine = self.engine();
        let state = self.state.lock();
        if state.waker.is_some() && state.waiting.is_nobody() {
            self.schedule(state, engine.now(), 0);
            engine.driver().handed_off();
        }
    }

    pub(super) fn senders_gone(&self) {
        self.state.lock().senders_gone = true;
        self.notify();
    }

    /// The poller lets go of the channel now, so that the ring is not kept until its next look.
    pub(super) fn receiver_gone(&self) {
        drop(self.take_waker());
        let mut state = self.state.lock();
        if std::mem::take(&mut state.scheduled) {
            self.engine().schedule.remove(self);
        }
    }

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

    fn fire(self: Arc<Self>, schedule: &Schedule) {
        let now = self.engine().now();
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let status = state.waker.is_some().then(|| self.status(state));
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
    fn recheck(self: Arc<Self>) {
        self.notify();
    }
}
