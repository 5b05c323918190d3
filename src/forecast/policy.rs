//! When to look at work next: a pure function of times.

use super::history::Forecast;
use super::tuning::{LONGEST_FIRST_CHECK, LONGEST_NAP, SHORTEST_EARLY_NAP, SHORTEST_NAP};
use crate::sync::Nanos;

/// How a [`Gpu`](crate::Gpu) trades CPU time against delay while it waits.
///
/// No policy blocks a worker: a task checks its own work for at most 10 µs in one poll.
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
pub(crate) struct Plan {
    /// The task should be awake now, checking for itself.
    pub(crate) check: bool,
    /// How long the poller sleeps if no task is checking.
    pub(crate) nap: Nanos,
}

impl WaitPolicy {
    pub(super) fn plan(self, wait: Wait) -> Plan {
        if self == Self::Spin {
            return Plan {
                check: true,
                nap: 0,
            };
        }
        let forecast @ Forecast {
            shortest, usual, ..
        } = wait.forecast;
        let may_check = self == Self::Adaptive && wait.alone;
        // A policy that never spins is chosen to save CPU, and each wake-up costs some.
        let thrift = if self == Self::Sleep { 2 } else { 1 };
        // Naps are a share of the time already waited, so a wrong forecast stays cheap.
        let overdue = wait.waited.saturating_sub(usual);
        let late_nap = (overdue / 50).clamp(SHORTEST_NAP, LONGEST_NAP);
        let early_nap = thrift * (wait.waited / 2).clamp(SHORTEST_EARLY_NAP, 2 * LONGEST_NAP);

        // Erratic work ends sooner than any that is remembered one time in five.
        let steady = forecast.is_steady();
        let doubt = if steady { 0 } else { (usual - shortest) / 4 };
        let near = forecast.near().saturating_sub(doubt);
        let until_near = near.saturating_sub(wait.running);
        if until_near > 0 && near > SHORTEST_NAP {
            // Stretching one nap a little saves a wake-up just before the last.
            let nap = if until_near < early_nap * 3 / 2 {
                until_near
            } else {
                early_nap
            };
            // Check right after submitting, in case this run is much shorter than the forecast.
            let first_check = (shortest / 200).min(LONGEST_FIRST_CHECK);
            return Plan {
                check: may_check && first_check > SHORTEST_NAP && wait.running < first_check,
                nap: if wait.alone { nap } else { nap.max(late_nap) },
            };
        }

        let slack = forecast.slack();
        let check_until = match (steady, shortest <= slack) {
            (true, _) => usual + slack,
            (false, true) => shortest + slack,
            (false, false) => 0,
        };
        // Until it is overdue it is as likely to end at one time as another, so naps do not grow.
        Plan {
            check: may_check && wait.running < check_until,
            nap: (thrift * late_nap.max(usual / 64).min(LONGEST_NAP)).min(early_nap),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::forecast::history::{History, Seen};
    use crate::sync::MICROSECOND;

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
            .for_each(|&earlier| history.learn(7, Seen::exactly(earlier)));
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
                cost.checking > 0 && cost.checking <= 26 * US + duration / 15,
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
                sooner.delay <= (duration / 2).max(200 * US),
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
    fn long_work_that_is_short_for_once_is_caught_before_the_first_nap() {
        let cost = follow(WaitPolicy::Adaptive, &[1_000_000 * US; 4], 90 * US, true);
        assert_eq!((cost.naps, cost.delay), (0, 0));
    }

    #[test]
    fn erratic_work_is_looked_for_before_the_shortest_that_is_remembered() {
        let erratic = [2_000 * US, 4_000 * US, 4_000 * US, 3_000 * US];
        for duration in (1_500..4_000).step_by(70) {
            let cost = follow(WaitPolicy::Adaptive, &erratic, duration * US, true);
            assert!(cost.delay <= 64 * US && cost.naps < 50, "{cost:?}");
        }
    }

    #[test]
    fn work_that_is_mostly_long_is_still_looked_at_early() {
        let mostly_long = [50 * US, 90_000 * US, 90_000 * US, 90_000 * US];
        let cost = follow(WaitPolicy::Adaptive, &mostly_long, 50 * US, true);
        assert!(cost.delay <= 200 * US, "{cost:?}");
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
}
