//! Forecasting how long work will take, from the last few runs of the same kind on one queue.
//!
//! A *kind* is a hash of a submission's commands and their rough sizes. For each kind, a
//! [`History`] keeps the latest durations, and sums them up as a [`Forecast`]: the range in which
//! the next run should end.
//!
//! The two possible errors are not equally bad. A forecast that is too short costs a few more
//! looks. A forecast that is too long makes the task sleep past the end of its work, which the user
//! sees as latency. So every estimate here leans towards an early end.

use crate::sync::{MICROSECOND, Nanos};

/// How many kinds of work a queue remembers. A new kind replaces the one that was added first.
const KINDS: usize = 16;
/// How many durations are kept for each kind. Even if durations are random, only one run in 17 is
/// shorter than all 16 before it.
const DURATIONS: usize = 16;
/// If this many of the latest durations agree, the forecast ignores the older ones. A lasting
/// change is then learned after four runs, and not after 16.
const AGREEING: usize = 4;
/// For how many runs a kind stays *wary*, and gets only short naps, after a run has ended far
/// sooner than forecast. If such runs come at random, at whatever rate, under one run in 250 is
/// overslept.
const WARY_RUNS: u8 = 100;
/// How long before the expected end the task should be awake. It is about the time that waking from
/// a short sleep takes.
const LEAD: Nanos = 30 * MICROSECOND;
/// The upper limit of [`Forecast::approach`].
const LONGEST_APPROACH: Nanos = 500 * MICROSECOND;

/// How long work is expected to run. The default, for work with no history, expects it to end at
/// once.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub(crate) struct Forecast {
    /// The shortest of the recent durations.
    pub(super) shortest: Nanos,
    /// The second longest of the recent durations, so that a single slow run changes nothing.
    pub(super) usual: Nanos,
    /// Whether a recent run of this kind ended far sooner than forecast. See [`WARY_RUNS`].
    pub(super) wary: bool,
}

impl Forecast {
    /// How far durations may differ and still count as equal. Longer work is allowed more.
    pub(super) fn slack(self) -> Nanos {
        (LEAD + self.shortest / 16).min(LONGEST_APPROACH / 2)
    }

    /// Whether the durations are close enough together that the task can stay awake for the whole
    /// range in which the work may end.
    pub(super) fn is_steady(self) -> bool {
        self.usual - self.shortest <= 2 * self.slack()
    }

    /// The running time from which the work may end at any moment.
    ///
    /// That is a little before the shortest duration. The more the durations vary, the likelier a
    /// new shortest is, so the margin grows with their spread.
    pub(super) fn near(self) -> Nanos {
        let doubt = (self.usual - self.shortest) / 4;
        self.shortest.saturating_sub(LEAD + doubt)
    }

    /// How long before [`near`](Self::near) the last long sleep should end. A core wakes slowly
    /// from a long sleep, so this last stretch is covered by short naps or by checking.
    pub(super) fn approach(self) -> Nanos {
        (self.shortest / 8).min(LONGEST_APPROACH)
    }
}

/// The two looks between which some work ended. The exact end is never known. Both times are
/// counted from when the work could start.
#[derive(Clone, Copy)]
pub(crate) struct Seen {
    /// The last look that found the work still running.
    pub(crate) last_running: Nanos,
    /// The first look that found the work done.
    pub(crate) first_done: Nanos,
}

/// The recent runs of one kind of work.
#[derive(Clone, Copy)]
struct KindHistory {
    id: u64,
    /// The durations of the recent runs, the latest first.
    durations: [Nanos; DURATIONS],
    /// For how many more runs the forecast is wary.
    wary_runs: u8,
}

impl KindHistory {
    /// Forecasts from the latest few runs if they agree, and otherwise from all that are kept.
    fn forecast(&self) -> Forecast {
        let (latest, longest) = self.forecast_from(AGREEING);
        if longest - latest.shortest <= LEAD / 2 + latest.shortest / 32 {
            latest
        } else {
            self.forecast_from(DURATIONS).0
        }
    }

    /// Returns the forecast from the latest `count` durations, and the longest of those durations.
    fn forecast_from(&self, count: usize) -> (Forecast, Nanos) {
        let mut forecast = Forecast {
            shortest: Nanos::MAX,
            usual: 0,
            wary: self.wary_runs > 0,
        };
        let mut longest = 0;
        for &duration in &self.durations[..count] {
            forecast.shortest = forecast.shortest.min(duration);
            forecast.usual = forecast.usual.max(duration.min(longest));
            longest = longest.max(duration);
        }
        (forecast, longest)
    }

    /// Adds a run, which was waited for with `forecast`.
    ///
    /// The run ended between two looks, and the earlier look is taken as its duration. Taking the
    /// later one would let a forecast that oversleeps confirm itself for ever.
    fn learn(&mut self, seen: Seen, forecast: Forecast) {
        let mut duration = seen.last_running;
        self.wary_runs = self.wary_runs.saturating_sub(1);
        // The end was seen no sooner than expected. The look before it may lie a long nap back, and
        // says little, so the forecast is shortened only by a small step.
        if seen.first_done >= forecast.near() {
            duration = duration.max(
                forecast
                    .shortest
                    .saturating_sub(LEAD / 4)
                    .min(seen.first_done),
            );
        } else if seen.last_running + forecast.approach() + LEAD < forecast.near() {
            // The work ended during the long naps, well before the approach.
            self.wary_runs = WARY_RUNS;
        }
        // A run that is over twice as long as all before it is really different work with the same
        // hash. The earlier surprise says nothing about it.
        if self.durations.iter().all(|&earlier| earlier < duration / 2) {
            self.wary_runs = 0;
        }
        self.durations.rotate_right(1);
        self.durations[0] = duration;
    }
}

/// The recent durations of each kind of work on one queue.
#[derive(Default)]
pub(crate) struct History {
    kinds: [Option<KindHistory>; KINDS],
    /// The slot that the next new kind takes. Slots are reused in turn.
    next_evicted: usize,
}

impl History {
    /// Forecasts the next run of the kind `id`.
    pub(crate) fn forecast(&self, id: u64) -> Forecast {
        let known = self.kinds.iter().flatten().find(|kind| kind.id == id);
        known.map(KindHistory::forecast).unwrap_or_default()
    }

    /// The usual duration of the kind `id`, or `None` if that kind has not run lately.
    pub(crate) fn usual(&self, id: u64) -> Option<Nanos> {
        let known = self.kinds.iter().flatten().find(|kind| kind.id == id);
        known.map(|kind| kind.forecast().usual)
    }

    /// Adds a run of the kind `id`, which was waited for with `forecast`. The first run of a kind
    /// fills its whole history.
    pub(crate) fn learn(&mut self, id: u64, forecast: Forecast, seen: Seen) {
        if let Some(kind) = self.kinds.iter_mut().flatten().find(|kind| kind.id == id) {
            return kind.learn(seen, forecast);
        }
        self.kinds[self.next_evicted] = Some(KindHistory {
            id,
            durations: [seen.last_running; DURATIONS],
            wary_runs: 0,
        });
        self.next_evicted = (self.next_evicted + 1) % KINDS;
    }
}
