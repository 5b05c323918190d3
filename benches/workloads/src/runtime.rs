//! The Tokio runtime that a workload runs on.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tokio::runtime::{Builder, Runtime};

use crate::bridge::{Bridge, STREAMS, Spin, Spinner};
use crate::durations::US;

#[derive(Clone, Copy)]
pub enum Host {
    FourWorkers,
    SixteenWorkers,
    OneWorker,
    CurrentThread,
    /// One worker, as Tokio would choose, in a process that may use only one CPU.
    OneCore,
    /// Two workers, in a process that may use only two CPUs.
    TwoCores,
}

impl Host {
    /// How many CPUs the process is pinned to, if it is.
    pub fn cpus(self) -> Option<usize> {
        match self {
            Self::OneCore => Some(1),
            Self::TwoCores => Some(2),
            Self::FourWorkers | Self::SixteenWorkers | Self::OneWorker | Self::CurrentThread => {
                None
            }
        }
    }

    pub fn start(self) -> Result<Runtime> {
        let (mut builder, workers) = match self {
            Self::CurrentThread => (Builder::new_current_thread(), 1),
            Self::OneWorker | Self::OneCore => (Builder::new_multi_thread(), 1),
            Self::TwoCores => (Builder::new_multi_thread(), 2),
            Self::FourWorkers => (Builder::new_multi_thread(), 4),
            Self::SixteenWorkers => (Builder::new_multi_thread(), 16),
        };
        Ok(builder.worker_threads(workers).enable_all().build()?)
    }
}

/// Makes every worker launch and wait once, and uses every stream and kernel, so that no first-use
/// cost of the driver or of the way falls into a measurement.
pub fn warm_up<B: Bridge>(runtime: &Runtime, bridge: &Arc<B>) -> Result<()> {
    let workers = runtime.metrics().num_workers();
    let mut warm = HashSet::new();
    while warm.len() < workers {
        // With fewer tasks than workers, Tokio might wake the same ones every time.
        let tasks: Vec<_> = (0..STREAMS.max(2 * workers))
            .map(|task| runtime.spawn(warm_worker(Arc::clone(bridge), task % STREAMS)))
            .collect();
        for task in tasks {
            warm.insert(runtime.block_on(task)??);
        }
    }
    Ok(())
}

async fn warm_worker<B: Bridge>(bridge: Arc<B>, stream: usize) -> Result<thread::ThreadId> {
    // Holding this worker sends the next task to another one.
    thread::sleep(Duration::from_millis(1));
    let worker = thread::current().id();
    for kernel in [Spinner::Other, Spinner::Main] {
        // Long enough that a way which spins briefly before it sleeps does both.
        let nanos = 100 * US;
        bridge.spin(stream, Spin { kernel, nanos }).await?;
    }
    Ok(worker)
}

/// Pins this thread, and every thread that it starts from now on, to `count` of its CPUs.
#[cfg(target_os = "linux")]
pub fn pin(count: usize) -> Result<()> {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let allowed = sched_getaffinity(None)?;
    let mut chosen = CpuSet::new();
    (0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .take(count)
        .for_each(|cpu| chosen.set(cpu));
    Ok(sched_setaffinity(None, &chosen)?)
}

#[cfg(not(target_os = "linux"))]
pub fn pin(_count: usize) -> Result<()> {
    anyhow::bail!("pinning to CPUs is supported only on Linux")
}
