//! Follows the oldest submission of one timeline, from its start on the device to its end.

use super::history::{Forecast, History, Seen, Task};
use super::lateness::{Away, Lateness};
use super::policy::{Plan, Wait, WaitPolicy};
use super::tuning::{
    BACKSTOP_GROWTH, LONGEST_CHECK, LONGEST_TASK_CHECK, OWN_WAITS, SKIPPED_YIELDS,
};
use crate::sync::Nanos;

#[derive(Default)]
pub(crate) struct Forecaster {
    policy: WaitPolicy,
    history: History,
    yields_to_skip: u8,
    /// The submissions in a row whose end a task saw for itself.
    own_waits: u8,
    lateness: Lateness,
    oldest: Oldest,
}

#[derive(Default)]
struct Oldest {
    kind: u64,
    submitted: Nanos,
    /// When the work before it was seen to end.
    started: Nanos,
    seen_running: Nanos,
    forecast: Forecast,
    /// When its task began to check near the end, and still saw it running.
    task_awake: Option<Nanos>,
}

/// The queries that a task made in one poll.
#[derive(Clone, Copy)]
pub(crate) struct Check {
    pub(crate) began: Nanos,
    /// The last that found the work running.
    pub(crate) running: Option<Nanos>,
    pub(crate) ended: Nanos,
}

impl Forecaster {
    pub(crate) fn new(policy: WaitPolicy) -> Self {
        Self {
            policy,
            history: History::new(policy == WaitPolicy::Reactor),
            lateness: Lateness::new(policy),
            ..Self::default()
        }
    }

    /// A submission has become the oldest. Those of one `kind` should take equally long.
    pub(crate) fn start(&mut self, kind: u64, submitted: Nanos, now: Nanos) {
        self.oldest = Oldest {
            kind,
            submitted,
            started: now,
            seen_running: now,
            forecast: self.history.forecast(kind),
            task_awake: None,
        };
    }

    /// `behind` counts the submissions after the oldest.
    pub(crate) fn plan(&self, now: Nanos, behind: usize) -> Plan {
        self.policy.plan(Wait {
            waited: now.saturating_sub(self.oldest.submitted),
            running: now.saturating_sub(self.oldest.started),
            forecast: self.oldest.forecast,
            behind,
            workers_busy: self.workers_are_busy(),
        })
    }

    /// How long a task goes on checking in this poll, after its first query. `only_work` says that
    /// the `Gpu` has nothing else in flight.
    pub(crate) fn check_for(&mut self, first_poll: bool, only_work: bool) -> Nanos {
        let alone = only_work && self.oldest.submitted == self.oldest.started;
        match (alone, first_poll, self.yields_to_skip) {
            (false, ..) => self.yields_to_skip = 0,
            (true, false, _) => self.yields_to_skip = SKIPPED_YIELDS,
            (true, true, 1..) if self.oldest.forecast.usual <= LONGEST_CHECK => {
                self.yields_to_skip -= 1;
                return LONGEST_CHECK;
            }
            (true, true, _) => {}
        }
        match self.policy {
            _ if first_poll => 0,
            WaitPolicy::Reactor if only_work => LONGEST_TASK_CHECK,
            _ => LONGEST_CHECK,
        }
    }

    /// The task was polled, and goes `away` if it waits for itself.
    pub(crate) fn polled(&mut self, now: Nanos, away: Option<Away>) {
        self.lateness.polled(now, away);
    }

    /// How much longer the poller sleeps when nobody depends on it.
    pub(crate) fn backstop(&self) -> Nanos {
        let grown = self.policy == WaitPolicy::Reactor && self.own_waits >= OWN_WAITS;
        self.policy.backstop() * if grown { BACKSTOP_GROWTH } else { 1 }
    }

    /// Then the poller must help.
    pub(crate) fn workers_are_busy(&self) -> bool {
        self.lateness.workers_are_busy()
    }

    pub(crate) fn saw_running(&mut self, at: Nanos) {
        self.oldest.seen_running = self.oldest.seen_running.max(at);
    }

    pub(crate) fn note(&mut self, check: &Check) {
        if let Some(running) = check.running {
            self.saw_running(running);
            if running >= self.oldest.started + self.oldest.forecast.near() {
                self.oldest.task_awake.get_or_insert(check.began);
            }
        }
    }

    /// The oldest submission was seen to be done, `by_task` or by the poller. `awaited_alone` says
    /// that a task was waiting for it, with nothing queued behind.
    pub(crate) fn finish(&mut self, now: Nanos, by_task: bool, awaited_alone: bool) {
        self.own_waits = if by_task {
            self.own_waits.saturating_add(1)
        } else {
            0
        };
        self.lateness.end_wait(now);
        let Oldest { kind, started, .. } = self.oldest;
        let seen = Seen {
            last_running: self.oldest.seen_running - started,
            first_done: now.saturating_sub(started),
            task: match self.oldest.task_awake {
                _ if !awaited_alone || self.policy != WaitPolicy::Adaptive => Task::Absent,
                Some(since) => Task::Awake(since.saturating_sub(started)),
                None => Task::Late,
            },
        };
        self.history.learn(kind, seen);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::MICROSECOND;

    /// Follows work of `duration` whose task is polled every `period`. Returns whether the task was
    /// told to check as the work ended.
    fn checks(forecaster: &mut Forecaster, duration: Nanos, period: Nanos) -> bool {
        forecaster.start(1, 0, 0);
        for now in (0..duration).step_by(period as usize) {
            let plan = forecaster.plan(now, 0);
            let nap = plan.task_naps.then_some(Away::Nap(plan.nap));
            forecaster.polled(
                now,
                plan.check.then_some(Away::Check(LONGEST_CHECK)).or(nap),
            );
            if !plan.check && nap.is_none() {
                break;
            }
        }
        let check = forecaster.plan(duration, 0).check;
        forecaster.saw_running(duration);
        forecaster.finish(duration, check, true);
        check
    }

    #[test]
    fn the_poller_stays_away_longer_only_until_it_is_needed_again() {
        let usual = WaitPolicy::Reactor.backstop();
        let mut forecaster = Forecaster::new(WaitPolicy::Reactor);
        let mut is_longer_after = |runs: u32, by_task: bool| {
            for _ in 0..runs {
                forecaster.start(1, 0, 0);
                forecaster.finish(MICROSECOND, by_task, true);
            }
            forecaster.backstop() > usual
        };
        assert!(!is_longer_after(1, true));
        assert!(is_longer_after(1000, true));
        assert!(!is_longer_after(1, false));
        assert!(!is_longer_after(1, true));
    }

    #[test]
    fn a_task_stops_checking_while_its_worker_is_busy_and_then_starts_again() {
        for policy in [WaitPolicy::Spin, WaitPolicy::Reactor] {
            let mut forecaster = Forecaster::new(policy);
            let mut count_checks = |period: Nanos| {
                let run = |_: &_| checks(&mut forecaster, 2000 * MICROSECOND, period * MICROSECOND);
                (0..100).filter(run).count()
            };
            let [idle, busy, idle_again] = [10, 400, 10].map(&mut count_checks);
            assert!(
                idle >= 99 && busy <= 5 && idle_again >= 70,
                "{policy:?}: {idle} {busy} {idle_again}"
            );
        }
    }
}
