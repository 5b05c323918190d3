//! What the two ends of a channel share, and waiting for an item.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use super::ring::Ring;
use crate::runtime::{Due, Engine, NapTimer, Recheck, Schedule, Timer};
use crate::sync::{Mutex, Nanos, wake, yield_once};
use crate::timeline::Point;
use crate::track::{Marks, Use};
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
    /// When it began to, or when work began, if that was later.
    since: Nanos,
    /// The items that it had received by then.
    received: u64,
    /// What its task naps on. The poller is then only the backstop.
    timer: Option<Arc<NapTimer>>,
    /// The channel is one of the poller's timers.
    scheduled: bool,
    /// Work has begun, and the receiver does not know.
    was_idle: bool,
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
        let (marks, due, state) = (Marks::new(), Due::new(), Mutex::new(State::default()));
        let channel = Arc::new(Self {
            ring,
            marks,
            due,
            state,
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
        let (engine, policy) = (self.engine(), self.engine().config.policy);
        // Cloned, made and dropped outside the lock.
        let (mut waker, now) = (Some(cx.waker().clone()), engine.now());
        let (mut timer, received) = (self.state.lock().timer.take(), self.ring.received());
        if timer.is_none() && policy == WaitPolicy::Reactor {
            timer = engine.nap_timers.take();
        }
        let mut state = self.state.lock();
        let status = self.status(&state);
        let work = match status {
            Status::Item => return Poll::Ready(Ok(true)),
            Status::Over(outcome) => return Poll::Ready(outcome.map(|()| false)),
            Status::Busy(work) => Some(work),
            Status::Idle => None,
        };
        std::mem::swap(&mut state.waker, &mut waker);
        let Some(work) = work else {
            return Poll::Pending;
        };
        if std::mem::replace(&mut state.received, received) != received || !state.scheduled {
            state.since = now;
        }
        let nap = policy.item_nap(now.saturating_sub(state.since));
        state.timer.clone_from(&timer);
        let due = self.set_due(&state, now);
        if !std::mem::replace(&mut state.scheduled, true) {
            engine.schedule.add(Arc::clone(self) as _);
        }
        drop(state);
        engine.schedule.sweep_by(due);
        // The stream may end with the work, though nobody awaits that.
        work.hurry();
        match timer {
            // If the runtime is going away, the poller still looks.
            Some(timer) => _ = timer.nap(nap, cx),
            None if nap == 0 => yield_once(cx),
            None => {}
        }
        Poll::Pending
    }

    fn set_due(&self, state: &State, now: Nanos) -> Nanos {
        let policy = self.engine().config.policy;
        let nap = policy.item_nap(now.saturating_sub(state.since));
        let task_looks = state.timer.is_some() || nap == 0;
        self.due
            .set(now, nap + if task_looks { policy.backstop() } else { 0 })
    }

    /// Has the receiver look again.
    pub(super) fn notify(&self) {
        self.take_waker().into_iter().for_each(wake);
    }

    /// Work has been given a sender. If nobody is looking for the receiver, the poller wakes it, as
    /// the caller may hold a lock.
    pub(super) fn work_began(self: &Arc<Self>) {
        let (engine, mut state) = (self.engine(), self.state.lock());
        if state.waker.is_some() && !std::mem::replace(&mut state.scheduled, true) {
            state.was_idle = true;
            let due = self.due.set(engine.now(), 0);
            engine.schedule.add(Arc::clone(self) as _);
            drop(state);
            engine.schedule.sweep_by(due);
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
        let (waker, _timer) = (state.waker.take(), state.timer.take());
        drop(state);
        waker
    }
}

impl Timer for Channel {
    fn due(&self) -> &Due {
        &self.due
    }

    fn fire(self: Arc<Self>, schedule: &Schedule) {
        let (now, mut state) = (self.engine().now(), self.state.lock());
        let status = state.waker.is_some().then(|| self.status(&state));
        if let (false, Some(Status::Busy(_))) = (std::mem::take(&mut state.was_idle), &status) {
            self.set_due(&state, now);
            return drop(state);
        }
        if std::mem::take(&mut state.scheduled) {
            schedule.remove(&*self);
        }
        let waker = state
            .waker
            .take_if(|_| !matches!(status, Some(Status::Idle)));
        let _timer = state.timer.take();
        drop(state);
        waker.into_iter().for_each(wake);
    }
}

impl Recheck for Channel {
    fn recheck(self: Arc<Self>) {
        self.notify();
    }
}
