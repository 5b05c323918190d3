//! The span of time that is measured, and what was counted in it.

use std::iter::successors;
use std::time::{Duration, Instant};

use workloads::row::{Metric, Metrics, delay_metrics};
use workloads::workload::Batch;

use super::plan::REQUEST_PERIOD;

/// Requests start within it. The batch starts before it, and submits nothing after it.
#[derive(Clone, Copy)]
pub struct Window {
    start: Instant,
    end: Instant,
}

/// What one task or thread of the batch did.
pub enum Tally {
    /// How many operations ended within the window.
    Operations(usize),
    LongestCompile(Duration),
}

impl Window {
    /// Opens once a batch that starts now has filled its queues and grown its pools.
    pub fn for_batch(batch: Batch, requests: usize) -> Self {
        let lead = Duration::from_millis(match batch {
            Batch::Idle => 0,
            // Pinning 1 GiB takes half a second.
            Batch::Pinned => 1000,
            _ => 400,
        });
        let start = Instant::now() + lead;
        let end = start + REQUEST_PERIOD * requests as u32;
        Self { start, end }
    }

    pub fn is_over(self) -> bool {
        Instant::now() >= self.end
    }

    /// How many of these `operations`, which have just ended, count.
    pub fn count(self, operations: usize) -> usize {
        let within = (self.start..self.end).contains(&Instant::now());
        if within { operations } else { 0 }
    }

    pub fn every(self, period: Duration) -> impl Iterator<Item = Instant> {
        successors(Some(self.start), move |&time| Some(time + period))
            .take_while(move |&time| time < self.end)
    }

    /// `delays` are the requests', in microseconds.
    pub fn metrics(self, delays: Vec<f64>, tallies: Vec<Tally>) -> Metrics {
        let mut metrics = delay_metrics(delays);
        let mut operations = 0;
        for tally in tallies {
            match tally {
                Tally::Operations(count) => operations += count,
                Tally::LongestCompile(time) => {
                    metrics.insert(Metric::LoadMs, time.as_secs_f64() * 1e3);
                }
            }
        }
        let seconds = (self.end - self.start).as_secs_f64();
        metrics.insert(Metric::OpsPerS, operations as f64 / seconds);
        metrics
    }
}
