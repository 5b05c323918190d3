//! When to look at work next: a pure function of times.

use super::history::Forecast;
use super::tuning::{
    BACKSTOP, CHECKED_WORK, EARLY_NAP_GROWTH, EARLY_NAP_SHARE, ITEM_NAP, ITEM_NAP_SHARE,
    LEAST_DEVICE_TIME, LONGEST_CHECK, LONGEST_FIRST_CHECK, LONGEST_NAP, LONGEST_TASK_NAP,
    NAPS_PER_RANGE, REACTOR_BACKSTOP, SHALLOW_NAP, SHORTEST_EARLY_NAP, SHORTEST_FIRST_CHECK,
    SHORTEST_NAP, TASK_NAP, WARY_NAP,
};
use crate::sync::Nanos;

/// How a [`Gpu`](crate::Gpu) trades CPU time against delay while it waits.
///
/// No policy blocks a worker: a task checks its own work for at most 10 µs in one poll, or
/// 40 µs under `Reactor`. While workers are too busy to poll it again soon, the crate's own thread
/// checks for it.
///
/// # Examples
///
/// ```
/// use cuda_await::{Gpu, WaitPolicy};
///
/// let builder = Gpu::builder().wait_policy(WaitPolicy::Reactor);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitPolicy {
    /// Learns how long work takes, sleeps through most of it, and wakes the task just before the
    /// end to check for itself. It works on any executor.
    #[default]
    Adaptive,
    /// Checks without pause. The lowest delay, for a core while work is in flight.
    Spin,
    /// Sleeps between all checks, and wakes a task only when its work is done.
    Sleep,
    /// Like `Adaptive`, but a waiting task naps on a timer in its own Tokio runtime, and so needs
    /// no other thread to wake it. This is the best choice for a Tokio service, above all when work
    /// varies in length.
    ///
    /// Outside a runtime, and on other systems than Linux, it is the same as `Adaptive`.
    ///
    /// # Panics
    ///
    /// Tokio panics if work is awaited in a runtime that has no I/O driver. `#[tokio::main]`,
    /// `#[tokio::test]` and `Builder::enable_all` give it one.
    Reactor,
}

/// What is known about the oldest work of a queue.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    /// Since it was submitted: the time that its task has waited.
    pub(super) waited: Nanos,
    /// Since it could start on the device.
    pub(super) running: Nanos,
    pub(super) forecast: Forecast,
    /// How many submissions are queued behind it. With none, the device idles while we are late.
    pub(super) behind: usize,
    pub(super) workers_busy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Plan {
    /// The task should be awake now, checking for itself.
    pub(crate) check: bool,
    /// How long to sleep if no task is checking.
    pub(crate) nap: Nanos,
    /// It is the task that should take that nap, if it can.
    pub(crate) task_naps: bool,
}

impl WaitPolicy {
    /// How much longer the poller sleeps when nobody depends on it.
    pub(crate) fn backstop(self) -> Nanos {
        match self {
            Self::Reactor => REACTOR_BACKSTOP,
            _ => BACKSTOP,
        }
    }

    /// How long a channel's receiver sleeps, when it has `waited` for an item. Nothing says when
    /// one will come, so the delay is kept to a small share of the wait.
    pub(crate) fn item_nap(self, waited: Nanos) -> Nanos {
        let soon = (waited / 2).clamp(SHORTEST_NAP, ITEM_NAP);
        let nap = (waited / ITEM_NAP_SHARE).clamp(soon, LONGEST_NAP);
        match self {
            Self::Spin => 0,
            Self::Sleep => 2 * nap,
            _ => nap,
        }
    }

    pub(super) fn plan(self, wait: Wait) -> Plan {
        let task_naps = self == Self::Reactor && wait.behind == 0;
        let may_check = self != Self::Sleep && wait.behind == 0;
        let worth_checking = || wait.is_worth_checking(task_naps);
        let (check, nap) = match self {
            Self::Spin => (true, 0),
            _ if task_naps => (worth_checking(), wait.task_nap()),
            // A policy that never spins is chosen to save CPU, and each wake-up costs some.
            Self::Sleep => (false, wait.poller_nap(3, 2)),
            _ => (may_check && worth_checking(), wait.poller_nap(1, 1)),
        };
        // Between checks a task yields, and then waits behind all of its worker's other tasks. One
        // that sleeps is picked up by the first worker to be free.
        let yields_in_vain = wait.workers_busy && wait.forecast.usual > LONGEST_CHECK;
        Plan {
            check: check && !yields_in_vain,
            nap,
            task_naps,
        }
    }
}

impl Wait {
    /// How long until the end is near, if a nap fits before then.
    fn until_near(&self) -> Option<Nanos> {
        self.until(self.forecast.earliest())
    }

    fn until(&self, time: Nanos) -> Option<Nanos> {
        (time > self.running && time > SHORTEST_NAP).then(|| time - self.running)
    }

    /// Whether the task should ask without a break. If `task_naps`, it does so for all of short
    /// erratic work, and right after submitting only while the forecast is wary.
    fn is_worth_checking(&self, task_naps: bool) -> bool {
        let forecast @ Forecast {
            shortest, usual, ..
        } = self.forecast;
        let until = if self.until_near().is_some() {
            // Check right after submitting, in case this run is much shorter than the forecast.
            let first_check = (shortest / 200).min(LONGEST_FIRST_CHECK);
            if first_check > SHORTEST_FIRST_CHECK && (forecast.wary || !task_naps) {
                first_check
            } else {
                0
            }
        } else if forecast.is_steady() || (task_naps && usual <= CHECKED_WORK) {
            usual + forecast.slack()
        } else if shortest <= forecast.slack() {
            shortest + forecast.slack()
        } else {
            0
        };
        self.running < until
    }

    /// Naps are a share of the time already waited, so a wrong forecast stays cheap. Those before
    /// the end is near are longer by `early_thrift`, and later ones by `thrift`.
    fn poller_nap(&self, early_thrift: Nanos, thrift: Nanos) -> Nanos {
        let early = early_thrift * (self.waited / 2).clamp(SHORTEST_EARLY_NAP, 2 * LONGEST_NAP);
        let overdue = self.waited.saturating_sub(self.forecast.usual);
        // On a deep queue, results that have waited long are collected several at a time.
        let queued = self.waited.saturating_sub(self.running);
        let batch = (queued / 8).min(self.behind as Nanos * LEAST_DEVICE_TIME);
        let late = (overdue / 50).max(batch).clamp(SHORTEST_NAP, LONGEST_NAP);
        match self.until_near() {
            Some(left) if self.behind == 0 => toward(left, early),
            Some(left) => toward(left, early).max(late),
            // Until it is overdue it is as likely to end at one time as another, so naps do not
            // grow.
            None => (thrift * late.max(self.forecast.usual / 64).min(LONGEST_NAP)).min(early),
        }
    }

    /// A core wakes slowly from a deep sleep, so naps turn shallow well before the end is likely.
    fn task_nap(&self) -> Nanos {
        let Forecast {
            shortest, usual, ..
        } = self.forecast;
        let length = usual.max(self.running);
        let likely = ((length - shortest) / NAPS_PER_RANGE)
            .clamp(SHORTEST_NAP, TASK_NAP)
            .max((length / 256).min(SHALLOW_NAP))
            .max((length / 1000).min(LONGEST_NAP));
        let early = (EARLY_NAP_GROWTH * self.waited).clamp(SHORTEST_EARLY_NAP, LONGEST_TASK_NAP);
        let approach = self.forecast.approach();
        let nap = match self.until(self.forecast.near()) {
            None => likely,
            // The further before all that is remembered, the less likely an end is. Far from it,
            // each nap halves the time that is left.
            Some(left) if !self.forecast.is_steady() && usual > CHECKED_WORK => {
                let shallow = (likely + left / EARLY_NAP_SHARE).min(likely.max(SHALLOW_NAP));
                let halfway = self.until_near().unwrap_or(0) / 2;
                shallow.max(halfway).min(early)
            }
            Some(left) if left > approach + SHALLOW_NAP => toward(left - approach, early),
            Some(left) => toward(left, SHALLOW_NAP),
        };
        // Busy workers do not sleep, so looking often costs them little.
        if self.workers_busy && nap <= SHALLOW_NAP {
            SHORTEST_NAP
        } else if self.forecast.wary {
            nap.min(likely.max(WARY_NAP))
        } else {
            nap
        }
    }
}

/// A nap of about `step`, with `left` to go. Stretching one a little saves a wake-up.
fn toward(left: Nanos, step: Nanos) -> Nanos {
    if left < step * 3 / 2 { left } else { step }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_with;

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
        let mut history = History::new(policy == WaitPolicy::Reactor);
        earlier
            .iter()
            .for_each(|&earlier| history.learn(7, Seen::exactly(earlier)));
        run(policy, &mut history, duration, alone)
    }

    /// The same for one more run, from which `history` learns only what could be seen.
    fn run(policy: WaitPolicy, history: &mut History, duration: Nanos, alone: bool) -> Cost {
        let (mut now, mut naps, mut checking) = (0, 0, 0);
        let (forecast, mut last_running) = (history.forecast(7), 0);
        while now < duration {
            last_running = now;
            let plan = policy.plan(Wait {
                waited: now,
                running: now,
                forecast,
                behind: usize::from(!alone),
                workers_busy: false,
            });
            if plan.check {
                (now, checking) = (now + US, checking + US);
            } else {
                (now, naps) = (now + plan.nap, naps + 1);
            }
        }
        let seen = Seen {
            last_running,
            ..Seen::exactly(now)
        };
        history.learn(7, seen);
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
    fn a_napping_task_seldom_oversleeps_erratic_work() {
        let mut rng = fastrand::Rng::with_seed(1);
        for range in [0..4_000, 4_000..6_000, 900..1_100, 10_000..20_000] {
            let costs = follow_each(|| rng.u64(range.clone()) * US);
            let late = costs.iter().filter(|cost| cost.delay > 100 * US);
            assert!(late.count() < 20, "{range:?}");
        }
    }

    /// Follows a napping task through 2,000 durations, each after those before it.
    fn follow_each(duration: impl FnMut() -> Nanos) -> Vec<Cost> {
        let mut history = History::new(true);
        let cost = |duration| run(WaitPolicy::Reactor, &mut history, duration, true);
        let mut costs: Vec<_> = repeat_with(duration).take(2_020).map(cost).collect();
        costs.split_off(20)
    }

    #[test]
    fn work_that_is_short_half_the_time_does_not_pass_for_steady() {
        let mut rng = fastrand::Rng::with_seed(1);
        let costs = follow_each(|| if rng.bool() { 700 * US } else { 5_000 * US });
        let late = costs.iter().filter(|cost| cost.delay > 100 * US);
        assert!(late.count() < 10);
    }

    #[test]
    fn work_that_is_short_now_and_then_is_seldom_overslept() {
        let mut rng = fastrand::Rng::with_seed(1);
        for one_in in [10, 30, 100, 300] {
            let costs = follow_each(|| match rng.u32(..one_in) {
                0 => rng.u64(..3_000) * US,
                _ => 3_000 * US,
            });
            let late = costs.iter().filter(|cost| cost.delay > 150 * US).count();
            assert!(late <= 10, "one in {one_in}: {late}");
        }
    }

    #[test]
    fn steady_work_takes_a_task_few_naps_once_a_surprise_is_long_past() {
        let naps = |since: usize| {
            let earlier = [
                vec![2_000 * US; 20],
                vec![300 * US],
                vec![2_000 * US; since],
            ];
            follow(WaitPolicy::Reactor, &earlier.concat(), 2_000 * US, true).naps
        };
        assert!(naps(20) > 10 && naps(200) <= 5, "{:?}", [20, 200].map(naps));
    }

    #[test]
    fn a_surprise_is_forgotten_when_the_work_changes() {
        let long = 30_000 * US;
        let after = |before: &[Nanos]| {
            let earlier = [before, &[long; 2]].concat();
            follow(WaitPolicy::Reactor, &earlier, long, true).naps
        };
        assert_eq!(after(&[3_000 * US, 3_000 * US, 100 * US]), after(&[]));
    }

    #[test]
    fn a_napping_task_checks_after_submitting_only_once_it_has_been_surprised() {
        let (long, short) = (40_000 * US, 70 * US);
        let trusted = follow(WaitPolicy::Reactor, &[long; 20], long, true);
        assert!(trusted.checking <= 30 * US, "{trusted:?}");
        let earlier = [[long; 20].as_slice(), &[short], &[long; 20]].concat();
        assert_eq!(follow(WaitPolicy::Reactor, &earlier, short, true).delay, 0);
    }

    #[test]
    fn erratic_work_that_ends_before_all_that_is_remembered_is_caught_almost_as_soon() {
        let mut rng = fastrand::Rng::with_seed(1);
        let costs = follow_each(|| rng.u64(..3_000) * US);
        let late = costs.iter().filter(|cost| cost.delay > TASK_NAP * 3 / 2);
        assert!(late.count() < 5);
    }

    #[test]
    fn a_narrower_range_of_durations_is_caught_sooner_with_fewer_naps() {
        let mut rng = fastrand::Rng::with_seed(1);
        let [wide, narrow] = [3_000..7_000, 4_400..5_600].map(|range| {
            let costs = follow_each(|| rng.u64(range.clone()) * US);
            let sum = |(delay, naps), cost: &Cost| (delay + cost.delay, naps + cost.naps);
            costs.iter().fold((0, 0), sum)
        });
        assert!(narrow.0 < wide.0 * 2 / 3, "{narrow:?} {wide:?}");
        assert!(narrow.1 < wide.1, "{narrow:?} {wide:?}");
    }

    #[test]
    fn short_erratic_work_is_slept_through_until_it_may_end() {
        let erratic = [120 * US, 300 * US, 280 * US, 200 * US];
        let cost = follow(WaitPolicy::Reactor, &erratic, 150 * US, true);
        assert_eq!((cost.naps, cost.checking, cost.delay), (1, 60 * US, 0));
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
