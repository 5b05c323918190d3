//! When to look at the device next, as a pure function of the forecast and the time.
//!
//! A wait has up to three parts:
//!
//! 1. Long before the expected end, naps grow quickly. These looks are needed only if the forecast
//!    is wrong.
//! 2. In the *approach*, naps are short, because a core that sleeps deeply wakes slowly.
//! 3. Once the end is *near*, the task checks steady work without a break. Work that is erratic or
//!    overdue gets short naps instead.

use super::history::Forecast;
use crate::sync::{MICROSECOND, MILLISECOND, Nanos};

/// The shortest nap. A shorter one would cost as much CPU time as not sleeping.
pub(super) const SHORTEST_NAP: Nanos = 15 * MICROSECOND;
/// The nap while work may end at any moment. On average it adds half its length to the delay, and
/// it takes a fifth of a core.
const SHORT_NAP: Nanos = 40 * MICROSECOND;
/// How many naps should fit in the range in which work may end, so that work which varies less gets
/// shorter naps.
const NAPS_PER_RANGE: Nanos = 80;
/// The nap of the approach. A core wakes slowly from naps of twice this length.
pub(super) const SHALLOW_NAP: Nanos = 100 * MICROSECOND;
/// The longest nap. It bounds how late a fault, or an end that comes far too soon, is noticed.
pub(super) const LONGEST_NAP: Nanos = 8 * MILLISECOND;
/// Long before the end, a nap is this many times as long as the wait so far.
const GROWTH: Nanos = 8;
/// A nap may always last the wait so far, divided by this. Work that runs far over its forecast
/// then needs few looks, and is noticed late by only a small share of its time.
const WAIT_SHARE: Nanos = 256;
/// The least time that the host needs to make one submission, and so to replace a finished one.
const SUBMISSION: Nanos = 5 * MICROSECOND;

/// The work that is being waited for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    /// When the wait began.
    pub(crate) submitted: Nanos,
    /// When the device could start on the work, which is when the work ahead of it was seen to end.
    pub(crate) started: Nanos,
    pub(crate) forecast: Forecast,
    /// How many submissions are queued behind the work. With none, the device idles for as long as
    /// the end goes unnoticed.
    pub(crate) behind: usize,
}

/// Who sleeps between looks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sleeper {
    /// The task, on a timer in its own runtime.
    Task,
    /// The poller, which wakes the task when it should check.
    PollerUntilNear,
    /// The poller, which wakes the task only when the work is done.
    PollerUntilDone,
}

impl Work {
    /// Whether the task should be awake, and look without a break.
    pub(super) fn wants_checking(&self, now: Nanos, sleeper: Sleeper) -> bool {
        let running = now.saturating_sub(self.started);
        sleeper != Sleeper::PollerUntilDone
            && self.forecast.is_steady()
            && self.time_left(running, sleeper) == 0
            && running < self.forecast.usual + self.forecast.slack()
    }

    /// How long to sleep, if nobody is checking.
    pub(super) fn nap(&self, now: Nanos, sleeper: Sleeper) -> Nanos {
        let waited = now.saturating_sub(self.submitted);
        let running = now.saturating_sub(self.started);
        // A deep queue keeps the device busy, so its results are collected several at a time.
        let batch = (self.behind as Nanos * SUBMISSION).min(SHORT_NAP.max(waited / 8));
        let range = self.forecast.usual.max(running) - self.forecast.shortest;
        // `short` is the nap once the end is near.
        let short = (range / NAPS_PER_RANGE).clamp(SHORTEST_NAP, SHORT_NAP);
        let short = short.max(waited / WAIT_SHARE).max(batch).min(LONGEST_NAP);

        let left = self.time_left(running, sleeper);
        let approach = if sleeper == Sleeper::Task {
            self.forecast.approach()
        } else {
            0
        };
        // `early` is the nap while the end is far off.
        let early = if self.forecast.wary {
            waited.clamp(SHORTEST_NAP, SHALLOW_NAP.max(short))
        } else {
            (GROWTH * waited).clamp(2 * SHALLOW_NAP, LONGEST_NAP)
        };
        match left {
            0 => short,
            _ if self.behind > 0 => toward(left, early).max(short),
            _ if left > approach + SHALLOW_NAP => toward(left - approach, early),
            _ => toward(left, early.min(SHALLOW_NAP)),
        }
    }

    /// How long until the end is near, or zero if no nap fits before then.
    ///
    /// If the poller does the sleeping, the task's own core has slept through the whole wait, and
    /// wakes slowly. For steady work the end then counts as near one approach sooner.
    fn time_left(&self, running: Nanos, sleeper: Sleeper) -> Nanos {
        let mut near = self.forecast.near();
        if sleeper == Sleeper::PollerUntilNear && self.forecast.is_steady() {
            near = near.saturating_sub(self.forecast.approach());
        }
        if near > SHORTEST_NAP {
            near.saturating_sub(running)
        } else {
            0
        }
    }
}

/// Returns a nap of about `step`, with `left` to go. If little would be left after the step, the
/// nap covers that too, which saves a wake-up.
fn toward(left: Nanos, step: Nanos) -> Nanos {
    if left < step * 3 / 2 { left } else { step }
}

#[cfg(test)]
mod tests {
    use super::Sleeper::{PollerUntilDone, PollerUntilNear, Task};
    use super::*;
    use crate::wait::{History, Seen};

    const US: Nanos = MICROSECOND;

    #[derive(Debug, Default)]
    struct Cost {
        delay: Nanos,
        naps: u32,
        checking: Nanos,
    }

    /// Follows the rule through each of these durations, in µs, and learns only what it could see.
    fn follow(sleeper: Sleeper, durations: impl IntoIterator<Item = Nanos>) -> Vec<Cost> {
        let mut history = History::default();
        let run = |duration| {
            let work = Work {
                forecast: history.forecast(1),
                ..Work::default()
            };
            let mut cost = Cost::default();
            let mut last_running = 0;
            let mut now = 0;
            while now < duration * US {
                last_running = now;
                if work.wants_checking(now, sleeper) {
                    now += US;
                    cost.checking += US;
                } else {
                    now += work.nap(now, sleeper);
                    cost.naps += 1;
                }
            }
            let first_done = now;
            history.learn(
                1,
                work.forecast,
                Seen {
                    last_running,
                    first_done,
                },
            );
            cost.delay = now - duration * US;
            cost
        };
        durations.into_iter().map(run).collect()
    }

    fn last(sleeper: Sleeper, durations: &[&[Nanos]]) -> Cost {
        follow(sleeper, durations.concat()).pop().unwrap()
    }

    /// Of 2,000 runs, those that the task notices over `limit` late.
    fn late(limit: Nanos, mut duration: impl FnMut(&mut fastrand::Rng) -> Nanos) -> usize {
        let mut rng = fastrand::Rng::with_seed(1);
        let costs = follow(Task, (0..2020).map(|_| duration(&mut rng)));
        costs[20..]
            .iter()
            .filter(|it| it.delay > limit * US)
            .count()
    }

    #[test]
    fn steady_work_is_slept_through_and_caught_at_its_end() {
        for duration in [100, 2_000, 20_000] {
            for (sleeper, share) in [(Task, 100), (PollerUntilNear, 6)] {
                let cost = last(sleeper, &[&[duration; 10]]);
                assert!(cost.delay <= US && cost.naps <= 10, "{cost:?}");
                assert!(cost.checking <= (40 + duration / share) * US, "{cost:?}");
            }
            let cost = last(PollerUntilDone, &[&[duration; 10]]);
            assert!(cost.checking == 0 && cost.naps <= 6, "{cost:?}");
        }
    }

    #[test]
    fn short_work_is_checked_from_the_start() {
        for earlier in [&[][..], &[8; 4], &[8, 900, 8, 8]] {
            let cost = last(Task, &[earlier, &[8]]);
            assert_eq!((cost.naps, cost.delay), (0, 0));
        }
    }

    #[test]
    fn work_that_takes_longer_than_forecast_costs_a_small_share_of_the_wait() {
        for duration in (1..400).map(|step| step * step) {
            let cost = last(Task, &[&[1; 4], &[duration]]);
            assert!(
                cost.delay <= (duration / 250).max(40) * US,
                "{duration}: {cost:?}"
            );
            assert!(cost.checking <= 32 * US);
        }
    }

    #[test]
    fn a_change_to_longer_work_is_learned_in_a_few_runs() {
        let cost = last(Task, &[&[2_000; 20], &[20_000; 6]]);
        assert!(cost.delay <= US && cost.naps <= 10, "{cost:?}");
    }

    #[test]
    fn erratic_work_is_seldom_overslept_and_never_checked_for_long() {
        for range in [0..4_000, 4_000..6_000, 900..1_100, 10_000..20_000] {
            assert!(late(100, |rng| rng.u64(range.clone())) < 20, "{range:?}");
        }
        assert!(late(150, |rng| if rng.bool() { 700 } else { 5_000 }) < 10);
        let cost = last(Task, &[&[500, 3_000, 1_500, 2_500, 900]]);
        assert_eq!(cost.checking, 0);
    }

    #[test]
    fn work_that_is_short_now_and_then_is_seldom_overslept() {
        for one_in in [10, 30, 100, 300] {
            let duration = |rng: &mut fastrand::Rng| match rng.u32(..one_in) {
                0 => rng.u64(..3_000),
                _ => 3_000,
            };
            assert!(late(150, duration) <= 10, "one in {one_in}");
        }
    }

    #[test]
    fn after_a_surprise_the_next_is_caught_soon_and_in_time_it_is_forgotten() {
        let surprised = [&[20_000; 20][..], &[50], &[20_000; 10]].concat();
        assert!(last(Task, &[&surprised, &[50]]).delay <= 30 * US);
        assert!(last(Task, &[&surprised, &[20_000; 100]]).naps <= 10);
    }

    #[test]
    fn each_kind_has_its_own_forecast_and_the_oldest_is_forgotten() {
        let mut history = History::default();
        for id in 0..17 {
            let seen = Seen {
                last_running: 100 + id,
                first_done: 100 + id,
            };
            history.learn(id, Forecast::default(), seen);
        }
        assert_eq!(
            [0, 1, 8].map(|id| history.forecast(id).shortest),
            [0, 101, 108]
        );
    }
}
