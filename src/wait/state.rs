//! Who waits for the device: the task itself, or the poller on its behalf.
//!
//! A task that waits for itself needs one wake-up where the poller needs two. But a task cannot be
//! relied on: its future may never be polled again, or its runtime may be blocked. So the poller
//! always stands behind it.
//!
//! # Protocol
//!
//! A [`Waiting`] lives under the lock of its owner, a timeline or a channel. The owner stores the
//! task's waker under the same lock, and is one of the poller's timers. [`Who`] moves as follows:
//!
//! - Each poll by the task calls `task_arrives`, may look, and then calls `task_leaves`. That moves
//!   to `Checking`, `Napping` or `OnPoller`.
//! - Each look by the poller that finds nothing calls `poller_leaves`. If the task has not come
//!   back in time, that moves to `OnPoller`. When the end is near, it moves from `OnPoller` to
//!   `Checking`, and the task is woken.
//! - When the wait is over, `restart` moves to `Nobody`, or to `OnPoller` if the next task is
//!   already asleep.
//!
//! No wait can be lost, because `poller_delay` is finite in every state. A task that waits for
//! itself only puts the poller's next look off, again at each poll.

use std::sync::Arc;
use std::task::Context;

use super::policy::WaitPolicy;
use super::rule::{LONGEST_NAP, SHALLOW_NAP, SHORTEST_NAP, Sleeper, Work};
use super::timers::NapTimer;
use crate::sync::{MICROSECOND, Nanos, yield_once};

/// How much longer the poller stays away while the task is checking. The poller must still come,
/// because Tokio's yield never ends inside a `block_on`.
const YIELD_BACKSTOP: Nanos = 400 * MICROSECOND;
/// A task that is polled this much later than planned must have waited for a free worker.
const LATE: Nanos = 60 * MICROSECOND;
/// What one late poll adds to `Waiting::lateness`. Any other poll takes off one.
const LATE_WEIGHT: u8 = 24;

#[derive(Default)]
enum Who {
    /// No task is waiting yet.
    #[default]
    Nobody,
    /// The task looks without a break, and yields in between.
    Checking,
    /// The task sleeps on a timer in its own runtime. Holding the timer keeps other tasks from
    /// taking it.
    Napping { _timer: Arc<NapTimer> },
    /// The task sleeps until the poller wakes it.
    OnPoller,
}

/// The state of one wait. See the module's documentation.
#[derive(Default)]
pub(crate) struct Waiting {
    policy: WaitPolicy,
    who: Who,
    /// The time from which the task's next poll counts as late. `None` unless the task is waiting
    /// for itself.
    late_from: Option<Nanos>,
    /// A score of how busy the workers are. A late poll raises it, and any other poll lowers it, so
    /// a task that has left the waiting to the poller tries for itself again in time.
    lateness: u8,
}

/// How a task gets to its next poll.
#[must_use]
pub(crate) enum Away {
    /// The task yields, and is polled again as soon as its worker is free.
    Yield,
    /// The timer wakes the task after this long.
    Nap(Arc<NapTimer>, Nanos),
    /// The poller wakes the task.
    Sleep,
}

impl Away {
    /// Arranges the next poll. The caller holds no lock, as this may call a waker.
    ///
    /// A timer fails if its runtime is shutting down. The error is ignored, because the poller
    /// takes over when the task does not come back.
    pub(crate) fn go(self, cx: &mut Context<'_>) {
        match self {
            Self::Yield => yield_once(cx),
            Self::Nap(timer, length) => _ = timer.nap(length, cx),
            Self::Sleep => {}
        }
    }
}

impl Waiting {
    pub(crate) fn new(policy: WaitPolicy) -> Self {
        Self {
            policy,
            ..Self::default()
        }
    }

    /// Ends one wait and begins the next. `asleep` says that a task has already stored its waker
    /// for the next.
    pub(crate) fn restart(&mut self, now: Nanos, asleep: bool) {
        self.note_lateness(now);
        self.who = if asleep { Who::OnPoller } else { Who::Nobody };
    }

    pub(crate) fn is_nobody(&self) -> bool {
        matches!(self.who, Who::Nobody)
    }

    /// Whether the task would nap if it had a timer.
    pub(crate) fn task_may_nap(&self, work: &Work) -> bool {
        self.policy == WaitPolicy::Reactor && work.behind == 0
    }

    /// Notes that the task is being polled. Returns whether the task should now check: look without
    /// a break for a while.
    pub(crate) fn task_arrives(&mut self, work: &Work, now: Nanos) -> bool {
        self.note_lateness(now);
        if let Who::Napping { .. } = self.who {
            self.who = Who::Checking;
        }
        self.wants_checking(work, now, self.sleeper(work, self.task_may_nap(work)))
    }

    /// Decides how the task gets to its next poll, after it has found the work unfinished and has
    /// stored its waker. `timer` is a nap timer, if the task could get one.
    pub(crate) fn task_leaves(
        &mut self,
        work: &Work,
        now: Nanos,
        timer: Option<Arc<NapTimer>>,
    ) -> Away {
        let timer = timer.filter(|_| self.task_may_nap(work));
        let sleeper = self.sleeper(work, timer.is_some());
        if self.wants_checking(work, now, sleeper) {
            self.who = Who::Checking;
            self.late_from = Some(now + LATE);
            return Away::Yield;
        }
        let Some(timer) = timer else {
            self.who = Who::OnPoller;
            return Away::Sleep;
        };
        let nap = self.nap(work, now, sleeper);
        self.who = Who::Napping {
            _timer: Arc::clone(&timer),
        };
        self.late_from = Some(now + nap + LATE.max(2 * nap));
        Away::Nap(timer, nap)
    }

    /// Notes that the poller has found the work unfinished. Returns whether to wake the task, so
    /// that the task checks from now on.
    ///
    /// `due` says that the poller came at its deadline, and not early. A task that waits for itself
    /// keeps moving that deadline, so it has then failed to come back, and the poller takes over.
    pub(crate) fn poller_leaves(&mut self, work: &Work, now: Nanos, due: bool) -> bool {
        match self.who {
            Who::Checking | Who::Napping { .. } if due => self.who = Who::OnPoller,
            Who::OnPoller => {}
            _ => return false,
        }
        let wakes = self.wants_checking(work, now, self.sleeper(work, false));
        if wakes {
            self.who = Who::Checking;
        }
        wakes
    }

    /// How long the poller may stay away. `needed` says that somebody other than the task depends
    /// on the end being noticed, so that the poller must keep looking even if the task does too.
    pub(crate) fn poller_delay(&self, work: &Work, now: Nanos, needed: bool) -> Nanos {
        let task_naps = matches!(self.who, Who::Napping { .. });
        let nap = self.nap(work, now, self.sleeper(work, task_naps));
        match self.who {
            _ if needed => nap,
            Who::OnPoller => nap,
            Who::Napping { .. } if self.workers_are_busy() => nap,
            Who::Checking => nap + YIELD_BACKSTOP,
            Who::Nobody | Who::Napping { .. } => nap + LONGEST_NAP,
        }
    }

    fn sleeper(&self, work: &Work, task_naps: bool) -> Sleeper {
        if task_naps {
            Sleeper::Task
        } else if self.policy == WaitPolicy::Sleep || work.behind > 0 {
            Sleeper::PollerUntilDone
        } else {
            Sleeper::PollerUntilNear
        }
    }

    /// Whether the task should be awake and checking now.
    ///
    /// Checking yields between polls, and a task that has yielded waits behind all of its worker's
    /// other tasks. A task that sleeps is instead picked up by the first worker to be free. So
    /// while the workers are busy, only the very shortest work is checked.
    fn wants_checking(&self, work: &Work, now: Nanos, sleeper: Sleeper) -> bool {
        let yields_in_vain = self.workers_are_busy() && work.forecast.usual > SHORTEST_NAP;
        !yields_in_vain && (self.policy == WaitPolicy::Spin || work.wants_checking(now, sleeper))
    }

    fn nap(&self, work: &Work, now: Nanos, sleeper: Sleeper) -> Nanos {
        match work.nap(now, sleeper) {
            _ if self.policy == WaitPolicy::Spin => 0,
            // Busy workers do not sleep, so looking often costs them little.
            ..=SHALLOW_NAP if sleeper == Sleeper::Task && self.workers_are_busy() => SHORTEST_NAP,
            nap => nap,
        }
    }

    /// Whether the task has lately been polled late. That takes three late polls, so that a single
    /// hiccup changes nothing.
    fn workers_are_busy(&self) -> bool {
        self.lateness > 2 * LATE_WEIGHT
    }

    fn note_lateness(&mut self, now: Nanos) {
        self.lateness = match self.late_from.take() {
            Some(late) if now > late => self.lateness.saturating_add(LATE_WEIGHT),
            _ => self.lateness.saturating_sub(1),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: Nanos = MICROSECOND;

    /// Steady work of 2 ms.
    fn work() -> Work {
        let mut work = Work::default();
        work.forecast.shortest = 2000 * US;
        work.forecast.usual = 2000 * US;
        work
    }

    #[test]
    fn the_poller_wakes_the_task_near_the_end_and_takes_over_if_it_does_not_come() {
        let work = work();
        let mut waiting = Waiting::new(WaitPolicy::Adaptive);
        assert!(matches!(waiting.task_leaves(&work, 0, None), Away::Sleep));
        assert!(!waiting.poller_leaves(&work, 1000 * US, true));
        assert!(waiting.poller_leaves(&work, 1800 * US, true));
        assert!(waiting.poller_delay(&work, 1800 * US, false) > YIELD_BACKSTOP);
        assert!(!waiting.poller_leaves(&work, 1900 * US, false));
        assert!(!waiting.poller_leaves(&work, 2300 * US, true));
        assert!(waiting.poller_delay(&work, 2300 * US, false) < SHALLOW_NAP);
    }

    #[test]
    fn no_task_checks_under_sleep_or_ahead_of_a_backlog() {
        let backlog = Work {
            behind: 1,
            ..work()
        };
        let checks = |policy, work| Waiting::new(policy).task_arrives(&work, 1990 * US);
        assert!(checks(WaitPolicy::Reactor, work()) && checks(WaitPolicy::Spin, backlog));
        assert!(!checks(WaitPolicy::Sleep, work()) && !checks(WaitPolicy::Reactor, backlog));
    }

    #[test]
    fn a_task_stops_checking_while_its_worker_is_busy_and_then_starts_again() {
        let mut waiting = Waiting::new(WaitPolicy::Spin);
        let mut now = 0;
        let mut count_yields = |gap: Nanos| {
            let poll = |_: &_| {
                now += gap * US;
                waiting.task_arrives(&work(), now);
                matches!(waiting.task_leaves(&work(), now, None), Away::Yield)
            };
            (0..200).filter(poll).count()
        };
        let [idle, busy, idle_again] = [10, 400, 10].map(&mut count_yields);
        assert!(
            idle == 200 && busy < 20 && idle_again > 150,
            "{idle} {busy} {idle_again}"
        );
    }
}
