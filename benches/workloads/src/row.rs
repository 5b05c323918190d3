//! One result, as it travels from a child process to the report.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::way::Way;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// Median time from before the launch until the task runs again, less the kernel's own time.
    P50Us,
    /// The 99th percentile of the same.
    P99Us,
    OpsPerS,
    /// Gigabytes of 10^9 bytes.
    GbPerS,
    /// The whole process's CPU time over wall time; 100 is one core.
    CpuPct,
    /// The part of that which the workload's other tasks spent computing.
    NeighboursCpuPct,
    /// The longest wait for a worker, of an empty task spawned from outside every millisecond.
    BystanderMaxUs,
    /// The whole process's CPU time for each operation.
    CpuUsPerOp,
    /// The size of a waiting operation's future, plus the heap that it keeps alive.
    BytesPerWaiter,
    /// How often the poller asked the driver about an event.
    Queries,
    /// How often the poller's thread woke up.
    Wakeups,
    /// How long a kernel takes with the device to itself.
    KernelUs,
    /// How much longer it takes beside other work, or when each thread checks a stop token.
    SlowdownPct,
    /// How much longer it takes when each block checks a stop token as a whole.
    BlockSlowdownPct,
    /// The longest that it took to compile and load a kernel.
    LoadMs,
}

pub type Metrics = BTreeMap<Metric, f64>;

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub workload: String,
    pub way: Way,
    /// Written only when true, so that nobody takes such a row for a GPU's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub simulated: bool,
    #[serde(flatten)]
    pub metrics: Metrics,
}

/// The value below which `share` of `samples` lie, interpolating between neighbours.
pub fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_unstable_by(f64::total_cmp);
    let rank = share * (samples.len() - 1) as f64;
    let below = samples[rank.floor() as usize];
    let above = samples[rank.ceil() as usize];
    below + (above - below) * rank.fract()
}

/// Summarises delays given in microseconds.
pub fn delay_metrics(mut delays: Vec<f64>) -> Metrics {
    Metrics::from([
        (Metric::P50Us, quantile(&mut delays, 0.5)),
        (Metric::P99Us, quantile(&mut delays, 0.99)),
    ])
}
