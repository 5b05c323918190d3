//! Follows the oldest submission of one timeline, from its start on the device to its end.

use super::history::{Forecast, History, Seen, Task};
use super::policy::{Plan, Wait, WaitPolicy};
use super::tuning::{LATE_NAP, LATE_NAP_WEIGHT, LONGEST_CHECK, LONGEST_TASK_CHECK, SKIPPED_YIELDS};
use crate::sync::Nanos;

#[derive(Default)]
pub(crate) struct Forecaster {
    policy: WaitPolicy,
    history: History,
    yields_to_skip: u8,
    /// Rises with each nap of a task that ended late, and falls with each that did not.
    lateness: u8,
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
    /// When its task's nap is late.
    nap_overdue: Option<Nanos>,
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
            nap_overdue: None,
        };
    }

    /// `behind` counts the submissions after the oldest.
    pub(crate) fn plan(&self, now: Nanos, behind: usize) -> Plan {
        self.policy.plan(Wait {
            waited: now.saturating_sub(self.oldest.submitted),
            running: now.saturating_sub(self.oldest.started),
            forecast: self.oldest.forecast,
            behind,
            workers_busy: !self.naps_are_punctual(),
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

    /// The task was polled, and may begin a `nap`.
    pub(crate) fn polled(&mut self, now: Nanos, nap: Option<Nanos>) {
        let overdue = nap.map(|nap| now + nap + LATE_NAP.max(2 * nap));
        self.lateness = match std::mem::replace(&mut self.oldest.nap_overdue, overdue) {
            Some(overdue) if now > overdue => self.lateness.saturating_add(LATE_NAP_WEIGHT),
            Some(_) => self.lateness.saturating_sub(1),
            None => self.lateness,
        };
    }

    /// They are not when workers are too busy to look at the reactor. Then the poller must help.
    pub(crate) fn naps_are_punctual(&self) -> bool {
        self.lateness <= 2 * LATE_NAP_WEIGHT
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

    /// The oldest submission was seen to be done. `awaited_alone` says that a task was waiting for
    /// it, with nothing queued behind.
    pub(crate) fn finish(&mut self, now: Nanos, awaited_alone: bool) {
        self.polled(now, None);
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
