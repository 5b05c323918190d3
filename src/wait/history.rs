//! How long each kind of work has taken on one queue, and so how long it should take next.

use crate::sync::{MICROSECOND, Nanos};

/// The kinds of work that a queue remembers.
const KINDS: usize = 16;
/// The durations that it remembers of each. Erratic work ends before all of them one time in 17.
const DURATIONS: usize = 16;
/// If the latest this many agree, the older ones are ignored, so that a change is learned soon.
const AGREEING: usize = 4;
/// Work that has ended far too soon may do so again, so it gets no deep sleep for this many runs.
/// If it does so at random, however often, under one run in 250 is then overslept.
const WARY_RUNS: u8 = 100;
/// How long before the expected end the task should be awake: a wake-up from a shallow sleep.
const LEAD: Nanos = 30 * MICROSECOND;
/// The most that a wake-up from a deep sleep is allowed for.
const LONGEST_APPROACH: Nanos = 500 * MICROSECOND;

/// How long work is expected to run. With no history, that is no time at all.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub(crate) struct Forecast {
    pub(super) shortest: Nanos,
    /// The second longest, so that one outlier changes nothing.
    pub(super) usual: Nanos,
    /// Not long ago, such work ended far sooner than forecast.
    pub(super) wary: bool,
}

impl Forecast {
    /// How far durations may differ and still count as the same.
    pub(super) fn slack(self) -> Nanos {
        (LEAD + self.shortest / 16).min(LONGEST_APPROACH / 2)
    }

    /// Whether the end can be foreseen well enough to keep the task awake for it.
    pub(super) fn is_steady(self) -> bool {
        self.usual - self.shortest <= 2 * self.slack()
    }

    /// From when on the end is likely. The more durations vary, the more likely a new shortest is.
    pub(super) fn near(self) -> Nanos {
        let doubt = (self.usual - self.shortest) / 4;
        self.shortest.saturating_sub(LEAD + doubt)
    }

    /// How long before that a deep sleep should end.
    pub(super) fn approach(self) -> Nanos {
        (self.shortest / 8).min(LONGEST_APPROACH)
    }
}

/// When work that has ended was looked at, in times since it could start.
#[derive(Clone, Copy)]
pub(crate) struct Seen {
    pub(crate) last_running: Nanos,
    pub(crate) first_done: Nanos,
}

#[derive(Clone, Copy)]
struct KindHistory {
    id: u64,
    /// The latest first.
    durations: [Nanos; DURATIONS],
    wary_runs: u8,
}

impl KindHistory {
    fn forecast(&self) -> Forecast {
        let (latest, longest) = self.forecast_from(AGREEING);
        if longest - latest.shortest <= LEAD / 2 + latest.shortest / 32 {
            latest
        } else {
            self.forecast_from(DURATIONS).0
        }
    }

    /// The forecast from the latest `count` durations, and the longest of those.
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

    /// The end lay between two looks. The earlier one counts, so that a forecast which overslept is
    /// corrected at once. But if the later one came as planned, it shortens only a little.
    fn learn(&mut self, seen: Seen, forecast: Forecast) {
        let mut duration = seen.last_running;
        self.wary_runs = self.wary_runs.saturating_sub(1);
        if seen.first_done >= forecast.near() {
            duration = duration.max(
                forecast
                    .shortest
                    .saturating_sub(LEAD / 4)
                    .min(seen.first_done),
            );
        } else if seen.last_running + forecast.approach() + LEAD < forecast.near() {
            self.wary_runs = WARY_RUNS;
        }
        // Work that dwarfs all before it is other work, which has not surprised us yet.
        if self.durations.iter().all(|&earlier| earlier < duration / 2) {
            self.wary_runs = 0;
        }
        self.durations.rotate_right(1);
        self.durations[0] = duration;
    }
}

#[derive(Default)]
pub(crate) struct History {
    kinds: [Option<KindHistory>; KINDS],
    next_evicted: usize,
}

impl History {
    /// Submissions with one `id` should take equally long.
    pub(crate) fn forecast(&self, id: u64) -> Forecast {
        let known = self.kinds.iter().flatten().find(|kind| kind.id == id);
        known.map(KindHistory::forecast).unwrap_or_default()
    }

    pub(crate) fn usual(&self, id: u64) -> Option<Nanos> {
        let known = self.kinds.iter().flatten().find(|kind| kind.id == id);
        known.map(|kind| kind.forecast().usual)
    }

    /// Work with this `forecast` has ended.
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
