//! Measures what an operation costs while very many tasks wait at once.
//!
//! A round stalls the device, lets every task start one short kernel, and then lets the device go.
//! The time and CPU of starting and of draining count; the rest of the stall does not.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::poll_immediate;
use tokio::runtime::Runtime;
use tokio::sync::{Notify, Semaphore};
use workloads::bridge::{STREAMS, Spin};
use workloads::durations::US;
use workloads::meter::{Spent, Stopwatch, micros};
use workloads::row::{Metric, Metrics};
use workloads::workload::scaled;

use crate::heap;
use crate::ways::ours::Ours;

const KERNEL: Spin = Spin::lasting(5 * US);

/// How many operations are timed, however many wait at once.
const OPERATIONS: usize = 200_000;

pub fn measure(runtime: &Runtime, ours: &Arc<Ours>, tasks: usize, scale: f64) -> Result<Metrics> {
    runtime.block_on(async {
        // The first round weighs the waiters, before any pool has grown. Counting is slow, so it
        // is not timed, and serves as the warm-up.
        let heap_growth = round(ours, tasks, true).await?.heap_growth;
        let future_size = size_of_val(&ours.launch(0, KERNEL));
        let bytes = future_size as f64 + heap_growth as f64 / tasks as f64;

        let rounds = scaled(OPERATIONS, scale).div_ceil(tasks);
        let mut spent = Spent::default();
        for _ in 0..rounds {
            spent += round(ours, tasks, false).await?.spent;
        }
        let operations = (rounds * tasks) as f64;
        Ok(Metrics::from([
            (Metric::OpsPerS, operations / spent.wall.as_secs_f64()),
            (Metric::CpuUsPerOp, micros(spent.cpu) / operations),
            (Metric::BytesPerWaiter, bytes),
        ]))
    })
}

struct Round {
    spent: Spent,
    /// Zero unless the round was weighed.
    heap_growth: isize,
}

/// Fails unless every task really was waiting at the same moment.
async fn round(ours: &Arc<Ours>, tasks: usize, weigh: bool) -> Result<Round> {
    let stall = Duration::from_millis(100) + Duration::from_micros(6) * u32::try_from(tasks)?;
    let crowd = Arc::new(Crowd::new(tasks));
    let handles: Vec<_> = (0..tasks)
        .map(|task| tokio::spawn(wait(Arc::clone(ours), task % STREAMS, Arc::clone(&crowd))))
        .collect();
    // Tokio's own memory for the tasks is allocated by now, and so is not counted.
    crowd.spawned.reached().await;
    let stall = ours.stall(stall).await?;

    if weigh {
        heap::start_counting();
    }
    let starting = Stopwatch::start();
    crowd.go.close();
    crowd.started.reached().await;
    let mut spent = starting.stop();
    let mut heap_growth = 0;
    if weigh {
        // A waiter might allocate on a later poll than its first.
        tokio::time::sleep(Duration::from_millis(20)).await;
        heap_growth = heap::stop_counting();
    }
    let early = crowd.finished.load(Relaxed);
    if early > 0 {
        bail!("{early} of {tasks} tasks finished before the last had started to wait");
    }

    stall.end().await?;
    let draining = Stopwatch::start();
    // Last first, so that this thread is not woken for every task.
    for handle in handles.into_iter().rev() {
        handle.await??;
    }
    spent += draining.stop();
    Ok(Round { spent, heap_growth })
}

async fn wait(ours: Arc<Ours>, stream: usize, crowd: Arc<Crowd>) -> Result<()> {
    crowd.spawned.arrive();
    let _closed = crowd.go.acquire().await;

    let mut operation = pin!(ours.launch(stream, KERNEL));
    let first_poll = poll_immediate(&mut operation).await;
    crowd.started.arrive();
    let result = match first_poll {
        Some(result) => result,
        None => operation.await,
    };
    crowd.finished.fetch_add(1, Relaxed);
    Ok(result?)
}

/// What the tasks of one round share. Waiting on any of it allocates nothing.
struct Crowd {
    spawned: Countdown,
    /// Has no permits: closing it starts every task.
    go: Semaphore,
    started: Countdown,
    finished: AtomicUsize,
}

impl Crowd {
    fn new(tasks: usize) -> Self {
        Self {
            spawned: Countdown::new(tasks),
            go: Semaphore::new(0),
            started: Countdown::new(tasks),
            finished: AtomicUsize::new(0),
        }
    }
}

struct Countdown {
    left: AtomicUsize,
    zero: Notify,
}

impl Countdown {
    fn new(count: usize) -> Self {
        Self {
            left: AtomicUsize::new(count),
            zero: Notify::new(),
        }
    }

    fn arrive(&self) {
        if self.left.fetch_sub(1, AcqRel) == 1 {
            self.zero.notify_one();
        }
    }

    async fn reached(&self) {
        self.zero.notified().await;
    }
}
