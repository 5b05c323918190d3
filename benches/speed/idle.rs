//! Measures what the poller does once the work has stopped.

use std::thread::sleep;
use std::time::Duration;

use cuda_await::Gpu;
use workloads::meter::Stopwatch;
use workloads::row::{Metric, Metrics};

/// Watches `gpu`, which has just been used, for one second after a rest.
pub fn measure(gpu: &Gpu) -> Metrics {
    sleep(Duration::from_millis(300));
    let before = gpu.stats();
    let stopwatch = Stopwatch::start();
    sleep(Duration::from_secs(1));
    let spent = stopwatch.stop();
    let after = gpu.stats();
    Metrics::from([
        (Metric::CpuPct, spent.cpu_pct()),
        (Metric::Queries, (after.queries - before.queries) as f64),
        (Metric::Wakeups, (after.wakeups - before.wakeups) as f64),
    ])
}
