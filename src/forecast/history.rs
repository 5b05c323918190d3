//! What a queue has learned of how long its work takes, and of how long its task takes to wake.

use super::tuning::{
    AGREEING_DURATIONS, DURATIONS, KINDS, LATEST_DURATIONS, LONGEST_APPROACH, SHALLOW_NAP,
    TASK_LEAD, WARY_RUNS,
};
use crate::sync::{MICROSECOND, MILLISECOND, Nanos};

/// How long work is expected to run. With no history, that is no time at all.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub(super) struct Forecast {
    pub(super) shortest: Nanos,
    /// The second longest, so that one outlier changes nothing.
    pub(super) usual: Nanos,
    /// How long before the expected end the task is woken.
    pub(super) lead: Nanos,
    /// Not long ago, such work ended far sooner than forecast.
    pub(super) wary: bool,
}

impl Forecast {
    /// Also returns the longest of `durations`, of which there are at least two.
    fn of(durations: &[Nanos], lead: Nanos) -> (Self, Nanos) {
        let (mut shortest, mut usual, mut longest) = (Nanos::MAX, 0, 0);
        for &duration in durations {
            shortest = shortest.min(duration);
            usual = usual.max(duration.min(longest));
            longest = longest.max(duration);
        }
        let forecast = Self {
            shortest,
            usual,
            lead,
            wary: false,
        };
        (forecast, longest)
    }

    /// How far off the expected end a task will check for itself.
    pub(super) fn slack(self) -> Nanos {
        margin(self.shortest).min(250 * MICROSECOND)
    }

    /// Whether the end can be foreseen well enough to wake the task for it.
    pub(super) fn is_steady(self) -> bool {
        self.usual - self.shortest <= 2 * self.slack()
    }

    /// When the task is woken, in time since the work could start.
    pub(super) fn near(self) -> Nanos {
        self.shortest.saturating_sub(self.lead)
    }

    /// How long before that a napping task's naps turn shallow.
    pub(super) fn approach(self) -> Nanos {
        (self.shortest / 8).clamp(SHALLOW_NAP, LONGEST_APPROACH)
    }

    /// From when on an end is no surprise. Erratic work may end before any that is remembered, so
    /// that is sooner by a quarter of its range.
    pub(super) fn earliest(self) -> Nanos {
        let doubt = if self.is_steady() {
            0
        } else {
            (self.usual - self.shortest) / 4
        };
        self.near().saturating_sub(doubt)
    }
}

fn margin(duration: Nanos) -> Nanos {
    25 * MICROSECOND + duration / 16
}

/// Threads wake more slowly from longer sleeps, but checking must stay a small share of the wait.
fn bound_lead(lead: Nanos, duration: Nanos) -> Nanos {
    let longest = (12 * MICROSECOND + duration / 4).min(100 * MICROSECOND + duration / 20);
    lead.min(longest).clamp(20 * MICROSECOND, MILLISECOND)
}

/// What was seen of work that has ended, in times since it could start.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    pub(super) last_running: Nanos,
    pub(super) first_done: Nanos,
    pub(super) task: Task,
}

/// How the early wake went.
#[derive(Clone, Copy)]
pub(super) enum Task {
    /// No task was meant to check for itself.
    Absent,
    /// It was checking from this time on, before the end.
    Awake(Nanos),
    Late,
}

#[derive(Clone, Copy)]
struct Kind {
    id: u64,
    recent: [Nanos; DURATIONS],
    lead: Nanos,
    /// For how many more runs its forecast is wary.
    wary_runs: u8,
}

impl Kind {
    /// A task that naps needs no learned lead, but looks further back before it trusts the
    /// durations: nothing else keeps it from oversleeping.
    fn forecast(&self, task_naps: bool) -> Forecast {
        if !task_naps {
            let (latest, _) = Forecast::of(&self.recent[..LATEST_DURATIONS], self.lead);
            let lead = bound_lead(latest.lead, latest.shortest);
            return Forecast { lead, ..latest };
        }
        let trusted = match Forecast::of(&self.recent[..AGREEING_DURATIONS], TASK_LEAD) {
            (latest, longest) if longest - latest.shortest <= latest.slack() / 2 => latest,
            _ => Forecast::of(&self.recent, TASK_LEAD).0,
        };
        let wary = self.wary_runs > 0;
        Forecast { wary, ..trusted }
    }

    /// Durations err short, so that a forecast which overslept is corrected at once. But a wake-up
    /// that was merely late shortens it only a little, and makes the next one earlier instead.
    fn learn(&mut self, seen: Seen, task_naps: bool) {
        let forecast @ Forecast { shortest, lead, .. } = self.forecast(task_naps);
        let as_expected = seen.first_done >= forecast.near();
        let far_sooner = seen.last_running + forecast.approach() < forecast.earliest();
        self.wary_runs = if far_sooner && !as_expected {
            WARY_RUNS
        } else {
            self.wary_runs.saturating_sub(1)
        };
        let at_least = if as_expected {
            shortest.saturating_sub(lead / 4)
        } else {
            0
        };
        self.recent.rotate_right(1);
        self.recent[0] = seen.last_running.max(at_least.min(seen.first_done));
        // Two in a row that agree, and dwarf all before them, mean that the work has changed.
        let [last, before, older @ ..] = self.recent;
        let agree = last.abs_diff(before) < last / 16;
        if task_naps && agree && older.iter().all(|&older| older < last / 2) {
            (self.recent, self.wary_runs) = ([last.min(before); DURATIONS], 0);
        }
        if !as_expected || !forecast.is_steady() {
            return;
        }
        // One late wake-up corrects the lead in full, and time to spare is given back slowly.
        let lead = match seen.task {
            Task::Absent => return,
            Task::Awake(since) => lead - shortest.saturating_sub(since).min(lead) / 8,
            Task::Late => lead + lead / 4 + seen.first_done.saturating_sub(shortest),
        };
        self.lead = bound_lead(lead, shortest);
    }
}

/// The last few durations of each of the last few kinds of work.
#[derive(Default)]
pub(super) struct History {
    kinds: [Option<Kind>; KINDS],
    next_evicted: usize,
    task_naps: bool,
}

impl History {
    pub(super) fn new(task_naps: bool) -> Self {
        Self {
            task_naps,
            ..Self::default()
        }
    }

    pub(super) fn forecast(&self, id: u64) -> Forecast {
        let mut kinds = self.kinds.iter().flatten();
        let known = kinds.find(|kind| kind.id == id);
        known
            .map(|kind| kind.forecast(self.task_naps))
            .unwrap_or_default()
    }

    pub(super) fn learn(&mut self, id: u64, seen: Seen) {
        let mut kinds = self.kinds.iter_mut().flatten();
        if let Some(kind) = kinds.find(|kind| kind.id == id) {
            return kind.learn(seen, self.task_naps);
        }
        self.kinds[self.next_evicted] = Some(Kind {
            id,
            recent: [seen.last_running; DURATIONS],
            lead: margin(seen.last_running).min(400 * MICROSECOND),
            wary_runs: 0,
        });
        self.next_evicted = (self.next_evicted + 1) % self.kinds.len();
    }
}

#[cfg(test)]
impl Seen {
    pub(super) fn exactly(duration: Nanos) -> Self {
        Self {
            last_running: duration,
            first_done: duration,
            task: Task::Absent,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: Nanos = MICROSECOND;

    #[test]
    fn history_is_kept_by_kind_and_forgets() {
        let mut history = History::default();
        for duration in [9, 5, 6, 7, 100] {
            history.learn(1, Seen::exactly(duration));
        }
        history.learn(2, Seen::exactly(50));
        let range = |forecast: Forecast| (forecast.shortest, forecast.usual);
        assert_eq!(
            [1, 2].map(|kind| range(history.forecast(kind))),
            [(5, 7), (50, 50)]
        );
        (3..10).for_each(|id| history.learn(id, Seen::exactly(1)));
        assert_eq!(
            [1, 2].map(|kind| range(history.forecast(kind))),
            [(0, 0), (50, 50)]
        );
    }

    #[test]
    fn a_surprise_corrects_the_forecast_at_once() {
        let mut history = History::default();
        history.learn(1, Seen::exactly(2000 * US));
        history.learn(
            1,
            Seen {
                last_running: 100 * US,
                first_done: 200 * US,
                task: Task::Late,
            },
        );
        assert_eq!(history.forecast(1).shortest, 100 * US);
    }

    #[test]
    fn a_napping_task_learns_longer_work_from_two_runs() {
        let mut history = History::new(true);
        let shortest = [2, 20, 2, 2, 50, 50].map(|millis| {
            history.learn(1, Seen::exactly(millis * MILLISECOND));
            history.forecast(1).shortest / MILLISECOND
        });
        assert_eq!(shortest, [2, 2, 2, 2, 2, 50]);
    }

    #[test]
    fn the_forecast_does_not_depend_on_the_order_of_durations() {
        for code in 0..256 {
            let mut durations = [0, 2, 4, 6].map(|shift| code >> shift & 3);
            let mut history = History::default();
            for duration in durations {
                history.learn(1, Seen::exactly(duration));
            }
            durations.sort_unstable();
            let forecast = history.forecast(1);
            assert_eq!(
                (forecast.shortest, forecast.usual),
                (durations[0], durations[2])
            );
        }
    }

    /// Runs one round whose task takes `wake_up` to wake. Returns how long it checked, if at all.
    fn round(history: &mut History, duration: Nanos, wake_up: Nanos) -> Option<Nanos> {
        let near = history.forecast(1).near();
        let awake = near + wake_up;
        let seen = if awake < duration {
            Seen {
                task: Task::Awake(awake),
                ..Seen::exactly(duration)
            }
        } else {
            Seen {
                last_running: near.min(duration * 2 / 3),
                first_done: awake,
                task: Task::Late,
            }
        };
        history.learn(1, seen);
        (awake < duration).then(|| duration - awake)
    }

    /// Runs 200 rounds. Returns how many were late, and the mean time spent checking.
    fn late_and_checking(
        history: &mut History,
        duration: Nanos,
        mut wake_up: impl FnMut() -> Nanos,
    ) -> (usize, Nanos) {
        let rounds = (0..200).filter_map(|_| round(history, duration, wake_up()));
        let checking: Vec<_> = rounds.collect();
        (200 - checking.len(), checking.iter().sum::<Nanos>() / 200)
    }

    #[test]
    fn the_lead_follows_how_long_the_task_takes_to_wake() {
        let (duration, mut history) = (2000 * US, History::default());
        history.learn(1, Seen::exactly(duration));
        for wake_up in [150 * US, 40 * US, 120 * US] {
            let (late, mean) = late_and_checking(&mut history, duration, || wake_up);
            assert!(late <= 30 && mean < 40 * US, "{wake_up}: {late} {mean}");
        }
    }

    #[test]
    fn the_lead_covers_wake_ups_that_vary() {
        let (duration, mut history) = (2000 * US, History::default());
        history.learn(1, Seen::exactly(duration));
        let mut rng = fastrand::Rng::with_seed(1);
        for wake_up in [150 * US, 40 * US, 120 * US] {
            let varied = || rng.u64(wake_up * 3 / 4..wake_up * 5 / 4);
            let (late, mean) = late_and_checking(&mut history, duration, varied);
            assert!(
                late <= 35 && mean < 10 * US + wake_up / 3,
                "{wake_up}: {late} {mean}"
            );
        }
    }

    #[test]
    fn work_that_has_grown_long_is_late_at_most_once() {
        for wake_up in [130 * US, 700 * US] {
            let mut history = History::default();
            history.learn(1, Seen::exactly(100 * US));
            let unforeseen = Seen {
                task: Task::Late,
                ..Seen::exactly(20_000 * US)
            };
            (0..4).for_each(|_| history.learn(1, unforeseen));
            let rounds = (0..10).filter_map(|_| round(&mut history, 20_000 * US, wake_up));
            let checking: Vec<_> = rounds.collect();
            assert!(
                checking.len() == 9 && checking.iter().all(|&time| time < wake_up / 2),
                "{wake_up}: {checking:?}"
            );
        }
    }
}
