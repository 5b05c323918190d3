//! How long the kernels of a workload run. Seeded, so every way gets the same sequence.

use std::time::Duration;

use fastrand::Rng;

use crate::bridge::{Spin, Spinner};

/// Nanoseconds in a microsecond.
pub const US: u64 = 1_000;
/// Nanoseconds in a millisecond.
pub const MS: u64 = 1_000_000;

/// All times are in nanoseconds.
#[derive(Clone, Copy)]
pub enum Durations {
    Fixed(u64),
    /// Evenly drawn from the first to the second.
    Between(u64, u64),
    /// One or the other, at random. The kernel is the same, so nothing tells which it will be.
    Either(u64, u64),
    /// One launch in `one_in`, at random, is evenly drawn from zero to `usual`.
    RarelyShort {
        usual: u64,
        one_in: u32,
    },
    /// A Pareto distribution of shape 1.5, cut off at `most`. The median is 1.6 times `least`, and
    /// one launch in a hundred takes over 21 times `least`.
    LongTail {
        least: u64,
        most: u64,
    },
    /// `after` long launches that do not count, then a short one of the same kernel that does.
    Surprise {
        long: u64,
        after: usize,
        short: u64,
    },
    /// Climbs from `low` to `high` and comes back down, once every `period` launches.
    Drift {
        low: u64,
        high: u64,
        period: usize,
    },
    /// Two different kernels, in random order.
    Mixed {
        main: u64,
        other: u64,
    },
    /// The task sleeps for `gap` before each launch.
    Gaps {
        kernel: u64,
        gap: u64,
    },
    /// The same, with each gap evenly drawn from zero to `longest_gap`.
    RandomGaps {
        kernel: u64,
        longest_gap: u64,
    },
}

/// One launch in a task's plan.
#[derive(Clone, Copy)]
pub struct Step {
    pub pause: Option<Duration>,
    pub spin: Spin,
    /// Whether its delay is among the samples.
    pub counts: bool,
}

impl Step {
    fn lasting(nanos: u64) -> Self {
        Self {
            pause: None,
            spin: Spin::lasting(nanos),
            counts: true,
        }
    }
}

impl Durations {
    /// The launches of one task, `rounds` of which count.
    pub fn plan(self, rounds: usize, rng: &mut Rng) -> Vec<Step> {
        let mut steps = Vec::with_capacity(rounds);
        for round in 0..rounds {
            if let Self::Surprise { long, after, .. } = self {
                let lull = Step {
                    counts: false,
                    ..Step::lasting(long)
                };
                steps.extend(std::iter::repeat_n(lull, after));
            }
            steps.push(self.counted_step(round, rng));
        }
        steps
    }

    fn counted_step(self, round: usize, rng: &mut Rng) -> Step {
        match self {
            Self::Fixed(nanos) | Self::Surprise { short: nanos, .. } => Step::lasting(nanos),
            Self::Between(least, most) => Step::lasting(rng.u64(least..=most)),
            Self::Either(one, other) => Step::lasting(if rng.bool() { one } else { other }),
            Self::RarelyShort { usual, one_in } => Step::lasting(match rng.u32(..one_in) {
                0 => rng.u64(..usual),
                _ => usual,
            }),
            Self::LongTail { least, most } => {
                let nanos = least as f64 / (1.0 - rng.f64()).powf(1.0 / 1.5);
                Step::lasting(most.min(nanos as u64))
            }
            Self::Drift { low, high, period } => {
                let phase = round % period;
                let climbed = 2 * phase.min(period - phase) as u64;
                Step::lasting(low + (high - low) * climbed / period as u64)
            }
            Self::Mixed { main, .. } if rng.bool() => Step::lasting(main),
            Self::Mixed { other, .. } => {
                let mut step = Step::lasting(other);
                step.spin.kernel = Spinner::Other;
                step
            }
            Self::Gaps { kernel, gap } => Step {
                pause: Some(Duration::from_nanos(gap)),
                ..Step::lasting(kernel)
            },
            Self::RandomGaps {
                kernel,
                longest_gap,
            } => {
                let gap = rng.u64(0..=longest_gap);
                Self::Gaps { kernel, gap }.counted_step(round, rng)
            }
        }
    }
}
