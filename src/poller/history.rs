//! What a queue has learned of how long its work takes, and of how long its task takes to wake.

use crate::sync::{MICROSECOND, Nanos};

/// How long work is expected to run. With no history, that is no time at all.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub(super) struct Forecast {
    pub(super) shortest: Nanos,
    /// The second longest, so that one outlier changes nothing.
    pub(super) usual: Nanos,
    /// How long before the expected end the task is woken.
    pub(super) lead: Nanos,
}

impl Forecast {
    /// How far off the expected end a task will check for itself.
    pub(super) fn slack(self) -> Nanos {
        margin(self.shortest).min(250 * MICROSECOND)
    }
}

fn margin(duration: Nanos) -> Nanos {
    25 * MICROSECOND + duration / 16
}

/// Threads wake more slowly from longer sleeps, but checking must stay a small share of the wait.
fn bound_lead(lead: Nanos, duration: Nanos) -> Nanos {
    let longest = (12 * MICROSECOND + duration / 4).min(100 * MICROSECOND + duration / 20);
    lead.min(longest).clamp(20 * MICROSECOND, 400 * MICROSECOND)
}

/// What was seen of work that has ended, in times since it could start.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    pub(super) last_running: Nanos,
    pub(super) first_done: Nanos,
    /// Whether its task was awake before the end, if it was meant to be.
    pub(super) in_time: Option<bool>,
}

#[derive(Clone, Copy)]
struct Kind {
    signature: u64,
    recent: [Nanos; 4],
    lead: Nanos,
}

impl Kind {
    fn forecast(mut self) -> Forecast {
        self.recent.sort_unstable();
        Forecast {
            shortest: self.recent[0],
            usual: self.recent[2],
            lead: bound_lead(self.lead, self.recent[0]),
        }
    }

    /// Durations err short, so that a forecast which overslept is corrected at once. But a wake-up
    /// that was merely late shortens it only a little, and makes the next one earlier instead.
    fn learn(&mut self, seen: Seen) {
        let Forecast { shortest, lead, .. } = self.forecast();
        let as_expected = seen.first_done + lead >= shortest;
        let at_least = if as_expected {
            shortest.saturating_sub(lead / 4)
        } else {
            0
        };
        self.recent.rotate_right(1);
        self.recent[0] = seen.last_running.max(at_least.min(seen.first_done));
        // These steps balance when about one wake-up in eight is late.
        match seen.in_time.filter(|_| as_expected) {
            Some(true) => self.lead = lead - lead / 32,
            Some(false) => self.lead = lead + lead / 4,
            None => {}
        }
    }
}

/// The last four durations of each of the last few kinds of work.
#[derive(Default)]
pub(super) struct History {
    kinds: [Option<Kind>; 8],
    next_evicted: usize,
}

impl History {
    pub(super) fn forecast(&self, signature: u64) -> Forecast {
        let mut kinds = self.kinds.iter().flatten();
        let known = kinds.find(|kind| kind.signature == signature);
        known.map(|kind| kind.forecast()).unwrap_or_default()
    }

    pub(super) fn learn(&mut self, signature: u64, seen: Seen) {
        let mut kinds = self.kinds.iter_mut().flatten();
        if let Some(kind) = kinds.find(|kind| kind.signature == signature) {
            return kind.learn(seen);
        }
        self.kinds[self.next_evicted] = Some(Kind {
            signature,
            recent: [seen.last_running; 4],
            lead: margin(seen.last_running),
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
            in_time: None,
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
        (3..10).for_each(|signature| history.learn(signature, Seen::exactly(1)));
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
                in_time: Some(false),
            },
        );
        assert_eq!(history.forecast(1).shortest, 100 * US);
    }

    #[test]
    fn the_lead_follows_how_long_the_task_takes_to_wake() {
        let (duration, mut history) = (2000 * US, History::default());
        history.learn(1, Seen::exactly(duration));
        for wake_up in [150 * US, 40 * US, 120 * US] {
            let (mut late, mut checking) = (0, 0);
            for _ in 0..200 {
                let Forecast { shortest, lead, .. } = history.forecast(1);
                let awake = shortest - lead + wake_up;
                let in_time = awake < duration;
                late += u32::from(!in_time);
                checking += duration.saturating_sub(awake);
                let last_running = if in_time { duration } else { duration * 2 / 3 };
                history.learn(
                    1,
                    Seen {
                        last_running,
                        first_done: awake.max(duration),
                        in_time: Some(in_time),
                    },
                );
            }
            assert!(
                late <= 30 && checking / 200 < 40 * US,
                "{wake_up}: {late} {checking}"
            );
        }
    }
}
