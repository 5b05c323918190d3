//! When to look at work next: a pure function of times.

use crate::sync::{MICROSECOND, MILLISECOND, Nanos};

/// How a [`Gpu`](crate::Gpu) trades CPU time against delay while it waits.
///
/// No policy blocks a worker: a task that checks its own work yields between checks.
///
/// # Examples
///
/// ```
/// use cuda_await::{Gpu, WaitPolicy};
///
/// let builder = Gpu::builder().wait_policy(WaitPolicy::Sleep);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitPolicy {
    /// Learns how long work takes, sleeps through most of it, and wakes the task just before the
    /// end to check for itself.
    #[default]
    Adaptive,
    /// Checks without pause. The lowest delay, for a core while work is in flight.
    Spin,
    /// Sleeps between all checks, and wakes a task only when its work is done.
    Sleep,
}

/// A shorter nap costs as much CPU as not sleeping.
const SHORTEST_NAP: Nanos = 15 * MICROSECOND;
/// Bounds the delay of long work, and of a fault.
const LONGEST_NAP: Nanos = 2 * MILLISECOND;
/// The shortest nap while work is not expected to end.
const SHORTEST_EARLY_NAP: Nanos = 100 * MICROSECOND;
/// About what it takes to wake a thread that has just gone to sleep, and one in a deep sleep.
const SHORTEST_LEAD: Nanos = 27 * MICROSECOND;
const LONGEST_LEAD: Nanos = 250 * MICROSECOND;

/// What is known about the oldest work of a queue.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    /// Since it was submitted: the time that its task has waited.
    pub(super) waited: Nanos,
    /// Since it could start on the device.
    pub(super) running: Nanos,
    pub(super) forecast: Forecast,
    /// Nothing is queued behind it, so the device idles for as long as we are late.
    pub(super) alone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Plan {
    /// The task should be awake now, checking for itself.
    pub(super) check: bool,
    /// How long the poller sleeps if no task is checking.
    pub(super) nap: Nanos,
}

impl WaitPolicy {
    pub(super) fn plan(self, wait: Wait) -> Plan {
        if self == Self::Spin {
            return Plan {
                check: true,
                nap: 0,
            };
        }
        let Forecast { shortest, usual } = wait.forecast;
        let lead = wait.forecast.lead();
        let until_near = shortest.saturating_sub(lead).saturating_sub(wait.running);
        // Naps are a share of the time already waited, so a wrong forecast stays cheap.
        let late_nap = (wait.waited / 50).clamp(SHORTEST_NAP, LONGEST_NAP);
        if until_near > 0 && shortest > lead + SHORTEST_NAP {
            let early_nap = (wait.waited / 3).clamp(SHORTEST_EARLY_NAP, 2 * LONGEST_NAP);
            // Stretching one nap a little saves a wake-up just before the last.
            let nap = if until_near < early_nap * 3 / 2 {
                until_near
            } else {
                early_nap
            };
            let nap = if wait.alone { nap } else { nap.max(late_nap) };
            return Plan { check: false, nap };
        }
        let steady = usual - shortest <= 2 * lead;
        let check_until = match (steady, shortest <= lead) {
            (true, _) => usual + lead,
            (false, true) => shortest + lead,
            (false, false) => 0,
        };
        Plan {
            check: self == Self::Adaptive && wait.alone && wait.running < check_until,
            nap: late_nap,
        }
    }
}

/// How long work is expected to run. With no history, that is no time at all.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub(super) struct Forecast {
    shortest: Nanos,
    /// The second longest, so that one outlier changes nothing.
    usual: Nanos,
}

impl Forecast {
    /// How long before the expected end its task is woken.
    fn lead(self) -> Nanos {
        (SHORTEST_LEAD + self.shortest / 16).min(LONGEST_LEAD)
    }

    /// How long work ran that ended between two looks. It errs short, so that a forecast which
    /// overslept is corrected at once, but a wake-up that was merely late shortens it only a little.
    pub(super) fn estimate(self, seen_running: Nanos, seen_done: Nanos) -> Nanos {
        let near = self.shortest.saturating_sub(self.lead());
        seen_running.max(if seen_done >= near { near } else { 0 })
    }
}

/// The last four durations of each of the last few kinds of work on a queue.
#[derive(Default)]
pub(super) struct History {
    kinds: [Option<(u64, [Nanos; 4])>; 8],
    next_evicted: usize,
}

impl History {
    pub(super) fn forecast(&self, signature: u64) -> Forecast {
        let known = self.kinds.iter().flatten().find(|kind| kind.0 == signature);
        known.map_or_else(Forecast::default, |&(_, mut recent)| {
            recent.sort_unstable();
            Forecast {
                shortest: recent[0],
                usual: recent[2],
            }
        })
    }

    pub(super) fn learn(&mut self, signature: u64, duration: Nanos) {
        if let Some((_, recent)) = self
            .kinds
            .iter_mut()
            .flatten()
            .find(|kind| kind.0 == signature)
        {
            recent.rotate_right(1);
            recent[0] = duration;
        } else {
            self.kinds[self.next_evicted] = Some((signature, [duration; 4]));
            self.next_evicted = (self.next_evicted + 1) % self.kinds.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: Nanos = MICROSECOND;

    #[derive(Debug)]
    struct Cost {
        delay: Nanos,
        naps: u32,
        checking: Nanos,
    }

    /// Follows the policy through work that takes `duration`, after `earlier` ones.
    fn follow(policy: WaitPolicy, earlier: &[Nanos], duration: Nanos, alone: bool) -> Cost {
        let mut history = History::default();
        earlier
            .iter()
            .for_each(|&earlier| history.learn(7, earlier));
        let (mut now, mut naps, mut checking) = (0, 0, 0);
        while now < duration {
            let forecast = history.forecast(7);
            let plan = policy.plan(Wait {
                waited: now,
                running: now,
                forecast,
                alone,
            });
            if plan.check {
                (now, checking) = (now + US, checking + US);
            } else {
                (now, naps) = (now + plan.nap, naps + 1);
            }
        }
        Cost {
            delay: now - duration,
            naps,
            checking,
        }
    }

    #[test]
    fn steady_work_is_slept_through_and_caught_at_its_end() {
        for duration in [100 * US, 2_000 * US, 20_000 * US] {
            let cost = follow(WaitPolicy::Adaptive, &[duration; 4], duration, true);
            assert!(cost.delay <= US && cost.naps <= 25, "{cost:?}");
            assert!(
                cost.checking > 0 && cost.checking <= 28 * US + duration / 16,
                "{cost:?}"
            );
        }
    }

    #[test]
    fn short_work_is_checked_from_the_start() {
        for earlier in [
            &[][..],
            &[8 * US; 4],
            &[8 * US, 900 * US, 900 * US, 900 * US],
        ] {
            let cost = follow(WaitPolicy::Adaptive, earlier, 8 * US, true);
            assert_eq!((cost.naps, cost.delay), (0, 0));
        }
    }

    #[test]
    fn a_wrong_forecast_costs_a_share_of_the_wait() {
        for duration in (1..400).map(|step| step * step * US) {
            let sooner = follow(WaitPolicy::Adaptive, &[1_000_000 * US; 4], duration, true);
            assert!(
                sooner.delay <= (duration / 3).max(100 * US),
                "{duration}: {sooner:?}"
            );
            let later = follow(WaitPolicy::Adaptive, &[US; 4], duration, true);
            assert!(
                later.delay <= (duration / 50).max(15 * US),
                "{duration}: {later:?}"
            );
            assert!(later.checking <= 32 * US);
        }
    }

    #[test]
    fn no_task_spins_for_erratic_work_or_a_backlog_or_under_sleep() {
        let (erratic, steady) = (
            [500 * US, 3_000 * US, 1_500 * US, 2_500 * US],
            [500 * US; 4],
        );
        assert_eq!(
            follow(WaitPolicy::Adaptive, &erratic, 900 * US, true).checking,
            0
        );
        assert_eq!(
            follow(WaitPolicy::Adaptive, &steady, 500 * US, false).checking,
            0
        );
        assert_eq!(
            follow(WaitPolicy::Sleep, &steady, 500 * US, true).checking,
            0
        );
        assert_eq!(follow(WaitPolicy::Spin, &erratic, 900 * US, false).naps, 0);
    }

    #[test]
    fn a_late_wake_up_shortens_a_forecast_a_little_and_a_surprise_a_lot() {
        let forecast = Forecast {
            shortest: 1600 * US,
            usual: 1600 * US,
        };
        assert_eq!(forecast.estimate(1590 * US, 1600 * US), 1590 * US);
        assert_eq!(forecast.estimate(1100 * US, 1700 * US), 1473 * US);
        assert_eq!(forecast.estimate(100 * US, 200 * US), 100 * US);
    }

    #[test]
    fn history_is_kept_by_kind_and_forgets() {
        let mut history = History::default();
        [9, 5, 6, 7, 100]
            .into_iter()
            .for_each(|duration| history.learn(1, duration));
        history.learn(2, 50);
        assert_eq!(
            history.forecast(1),
            Forecast {
                shortest: 5,
                usual: 7
            }
        );
        assert_eq!(
            history.forecast(2),
            Forecast {
                shortest: 50,
                usual: 50
            }
        );
        (3..10).for_each(|signature| history.learn(signature, 1));
        assert_eq!(history.forecast(1), Forecast::default());
        assert_eq!(history.forecast(2).shortest, 50);
    }
}
