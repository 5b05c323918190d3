//! Tasks that compute on the same workers as the task being measured.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::Runtime;
use tokio::task::{JoinSet, yield_now};

/// How long a neighbour computes between yields, on average.
const STEP: Duration = Duration::from_micros(200);

/// How much of each worker the neighbours use.
#[derive(Clone, Copy)]
pub enum Load {
    Half,
    Full,
    /// All of it, in steps of random length, so that the workers cannot stay in phase.
    Uneven,
}

/// Dropping this stops the tasks.
pub struct Neighbours {
    _tasks: JoinSet<()>,
    cpu_nanos: Arc<AtomicU64>,
}

impl Neighbours {
    pub fn start(runtime: &Runtime, load: Load) -> Self {
        let mut tasks = JoinSet::new();
        let cpu_nanos = Arc::<AtomicU64>::default();
        let _entered = runtime.enter();
        for worker in 0..runtime.metrics().num_workers() {
            match load {
                Load::Half => _ = tasks.spawn(half_the_time(Arc::clone(&cpu_nanos), worker as u64)),
                // Tasks cannot be pinned to workers. With two each, an idle worker has one to
                // steal.
                Load::Full | Load::Uneven => {
                    for seed in [2 * worker, 2 * worker + 1] {
                        tasks.spawn(all_the_time(Arc::clone(&cpu_nanos), load, seed as u64));
                    }
                }
            }
        }
        Self {
            _tasks: tasks,
            cpu_nanos,
        }
    }

    /// The CPU time that they have spent computing since the last call.
    pub fn take_cpu_time(&self) -> Duration {
        Duration::from_nanos(self.cpu_nanos.swap(0, Relaxed))
    }
}

async fn all_the_time(cpu_nanos: Arc<AtomicU64>, load: Load, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    loop {
        let length = match load {
            Load::Uneven => STEP.mul_f64(0.5 + rng.f64()),
            _ => STEP,
        };
        step(&cpu_nanos, length).await;
    }
}

/// Computes in bursts of random length, so that the workers are not all busy at the same moments.
async fn half_the_time(cpu_nanos: Arc<AtomicU64>, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    // Tokio rounds each sleep up to a millisecond. A running schedule makes up for that.
    let mut next_burst = tokio::time::Instant::now();
    loop {
        let steps = rng.u32(1..=15);
        for _ in 0..steps {
            step(&cpu_nanos, STEP).await;
        }
        next_burst += 2 * steps * STEP;
        tokio::time::sleep_until(next_burst).await;
    }
}

async fn step(cpu_nanos: &AtomicU64, length: Duration) {
    let start = Instant::now();
    let cpu_before = thread_cpu_nanos();
    while start.elapsed() < length {}
    cpu_nanos.fetch_add(thread_cpu_nanos() - cpu_before, Relaxed);
    yield_now().await;
}

fn thread_cpu_nanos() -> u64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
