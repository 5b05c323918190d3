//! Who is waiting: the task, or the poller for it.
//!
//! Whoever has a `Waiting` stores the task's waker beside it, and is one of the poller's timers. So
//! the poller can finish any wait. While the task waits for itself, each of its polls only puts the
//! poller off. If the task does not come back, as when its future is no longer polled or its
//! runtime is blocked, the poller takes over.

use std::sync::Arc;
use std::task::Context;

use super::policy::WaitPolicy;
use super::rule::{LONGEST_NAP, SHALLOW_NAP, SHORTEST_NAP, Sleeper, Work};
use super::timers::NapTimer;
use crate::sync::{MICROSECOND, Nanos, yield_once};

/// How long the poller leaves to a task that has yielded. A yield never ends in a `block_on`.
const YIELD_BACKSTOP: Nanos = 400 * MICROSECOND;
/// A task that is this much later than its nap can explain had to wait for a worker.
const LATE: Nanos = 60 * MICROSECOND;
/// Being late once counts as much as being on time this often.
const LATE_WEIGHT: u8 = 24;

#[derive(Default)]
enum Who {
    /// No task is waiting yet.
    #[default]
    Nobody,
    /// The task looks without a break, and yields in between.
    Checking,
    /// The task sleeps on this timer, which nobody else can have meanwhile.
    Napping { _timer: Arc<NapTimer> },
    /// The task sleeps until the poller wakes it.
    OnPoller,
}

#[derive(Default)]
pub(crate) struct Waiting {
    policy: WaitPolicy,
    who: Who,
    /// When the task is late, if it waits for itself.
    late_from: Option<Nanos>,
    /// Rises when a task is late. Any other poll lowers it, so a task that has left the waiting to
    /// the poller tries again in time.
    lateness: u8,
}

/// How a task gets to its next poll.
#[must_use]
pub(crate) enum Away {
    Yield,
    Nap(Arc<NapTimer>, Nanos),
    Sleep,
}

impl Away {
    /// Called outside any lock. If a runtime is going away its timers fail, and the poller comes.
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

    /// The wait is over, and the next begins. Its task may already be `asleep`.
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

    /// The task is being polled. Returns whether it should look without a break for a while.
    pub(crate) fn task_arrives(&mut self, work: &Work, now: Nanos) -> bool {
        self.note_lateness(now);
        if let Who::Napping { .. } = self.who {
            self.who = Who::Checking;
        }
        self.wants_checking(work, now, self.sleeper(work, self.task_may_nap(work)))
    }

    /// The task has found nothing, and has stored its waker.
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

    /// The poller has found nothing. If it was `due`, the task did not come back in time. Returns
    /// whether to wake the task, so that it checks.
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

    /// How long the poller may stay away. It is `needed` if anybody but the task depends on it.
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

    /// After a yield a task waits behind all of its worker's other tasks, while one that sleeps is
    /// picked up by the first worker to be free. So on busy workers only the shortest work is checked.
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

    /// It takes three late polls, so a hiccup changes nothing.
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
