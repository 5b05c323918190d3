//! Wall time, CPU time and the bystander probe.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::row::{Metric, Metrics};

pub fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}

/// The CPU time of all threads of this process, the driver's included.
fn cpu_time() -> Duration {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.try_into().expect("CPU time is not negative")
}

pub struct Stopwatch {
    wall: Instant,
    cpu: Duration,
}

#[derive(Clone, Copy, Default)]
pub struct Spent {
    pub wall: Duration,
    pub cpu: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self {
            cpu: cpu_time(),
            wall: Instant::now(),
        }
    }

    pub fn stop(self) -> Spent {
        Spent {
            wall: self.wall.elapsed(),
            cpu: cpu_time() - self.cpu,
        }
    }
}

impl Spent {
    pub fn cpu_pct(self) -> f64 {
        100.0 * self.cpu.div_duration_f64(self.wall)
    }
}

impl std::ops::AddAssign for Spent {
    fn add_assign(&mut self, more: Self) {
        self.wall += more.wall;
        self.cpu += more.cpu;
    }
}

/// What [`measure`] saw.
pub struct Measured<T> {
    pub output: T,
    pub seconds: f64,
    /// The CPU share, and the bystander's longest wait if it was asked for.
    pub metrics: Metrics,
}

/// Runs `work` on the calling thread. It should only spawn tasks and join them.
pub fn measure<T>(
    runtime: &Runtime,
    bystander: bool,
    work: impl Future<Output = Result<T>>,
) -> Result<Measured<T>> {
    let (output, spent, probes) = thread::scope(|scope| {
        let (running, stopped) = mpsc::channel();
        let prober = bystander.then(|| scope.spawn(move || probe(runtime, &stopped)));
        let stopwatch = Stopwatch::start();
        let output = runtime.block_on(work);
        let spent = stopwatch.stop();
        drop(running);
        let probes = prober.map(|prober| prober.join().expect("the probe does not panic"));
        (output, spent, probes)
    });

    let mut metrics = Metrics::from([(Metric::CpuPct, spent.cpu_pct())]);
    if let Some(probes) = probes {
        let mut longest = Duration::ZERO;
        for probe in probes {
            longest = longest.max(runtime.block_on(probe)?);
        }
        metrics.insert(Metric::BystanderMaxUs, micros(longest));
    }
    Ok(Measured {
        output: output?,
        seconds: spent.wall.as_secs_f64(),
        metrics,
    })
}

/// Spawns an empty task every millisecond until `stopped` closes. Each gives how long it waited.
fn probe(runtime: &Runtime, stopped: &mpsc::Receiver<()>) -> Vec<JoinHandle<Duration>> {
    let mut probes = Vec::with_capacity(4096);
    loop {
        let spawned = Instant::now();
        probes.push(runtime.spawn(async move { spawned.elapsed() }));
        if stopped.recv_timeout(Duration::from_millis(1)) != Err(RecvTimeoutError::Timeout) {
            return probes;
        }
    }
}

/// Waits up to a second for the process to stop using CPU, and says whether it did.
pub fn falls_quiet() -> bool {
    (0..50).any(|_| {
        let stopwatch = Stopwatch::start();
        thread::sleep(Duration::from_millis(20));
        stopwatch.stop().cpu_pct() < 2.0
    })
}
