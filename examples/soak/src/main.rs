//! Runs mixed work for a while, cancels 30% of it at random, and checks every result.
//!
//! `cargo run --release -p soak -- SECONDS`. It uses the first GPU, or else the simulator,
//! and fails on a wrong result, a hang, or memory that grows after the first third of the run.

mod operations;
mod running;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cuda_await::nccl::{Communicator, Id};
use cuda_await::sim::Simulator;
use cuda_await::{ErrorKind, Gpu, Kernel, MemoryBudget, Priority, Queue, WaitPolicy};
use fastrand::Rng;

const SOURCE: &str = r#"
extern "C" __global__ void add(unsigned *values, unsigned amount, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) values[i] += amount;
}"#;

const TASKS: u64 = 64;
/// The largest operation needs all of it.
const BUDGET: usize = 4 << 20;
const HUNG_AFTER: Duration = Duration::from_secs(10);

#[derive(Parser)]
struct Options {
    /// How long to run
    #[arg(default_value_t = 10)]
    seconds: u32,

    /// Wait under `WaitPolicy::Adaptive`, and not under the default policy
    #[arg(long)]
    adaptive: bool,
}

struct Soak {
    gpu: Gpu,
    add: Kernel,
    running: running::Running,
    queues: Vec<Queue>,
    budget: MemoryBudget,
    /// It has one rank, and is absent without NCCL.
    world: Option<Communicator>,
    completed: AtomicU64,
    cancelled: AtomicU64,
}

impl Soak {
    async fn work(self: Arc<Self>, mut rng: Rng, end: Instant) -> Result<()> {
        while Instant::now() < end {
            let operation = pin!(self.operate(rng.fork()));
            // Some that are meant to be cancelled finish first, so the odds follow the share so
            // far.
            let [completed, cancelled] = self.counts();
            let odds = if cancelled * 7 < completed * 3 {
                60
            } else {
                25
            };
            if rng.u32(..100) < odds {
                self.cancel(operation, rng.u32(1..6)).await?;
            } else {
                let finished = tokio::time::timeout(HUNG_AFTER, operation).await;
                finished.context("an operation hung")??;
                self.completed.fetch_add(1, Relaxed);
            }
        }
        Ok(())
    }

    /// Drops an operation after some polls, unless it has finished by then.
    async fn cancel(
        &self,
        mut operation: impl Future<Output = Result<()>> + Unpin,
        polls: u32,
    ) -> Result<()> {
        for _ in 0..polls {
            if let std::task::Poll::Ready(result) = futures::poll!(&mut operation) {
                self.completed.fetch_add(1, Relaxed);
                return result;
            }
            tokio::task::yield_now().await;
        }
        self.cancelled.fetch_add(1, Relaxed);
        Ok(())
    }

    fn counts(&self) -> [u64; 2] {
        [&self.completed, &self.cancelled].map(|count| count.load(Relaxed))
    }

    /// Prints the progress, and returns the MiB in use on the host, pinned, and on the device.
    async fn report(&self) -> Result<[usize; 3]> {
        let stats = self.gpu.stats();
        let [completed, cancelled] = self.counts();
        let host = memory_stats::memory_stats().context("reading the process's memory")?;
        // The cache counts as free, as it grows with each new peak of any size, up to its own limit.
        let memory = self.gpu.memory().await?;
        let device = memory.total - memory.free;
        let mib = [host.physical_mem, stats.pinned_reserved_bytes, device].map(|bytes| bytes >> 20);
        println!("{completed} completed, {cancelled} cancelled; MiB host, pinned, device: {mib:?}");
        Ok(mib)
    }
}

#[tokio::main(worker_threads = 4)]
async fn main() -> Result<()> {
    let options = Options::parse();
    let length = Duration::from_secs(options.seconds.into());
    let builder = match options.adaptive {
        true => Gpu::builder().wait_policy(WaitPolicy::Adaptive),
        false => Gpu::builder(),
    };
    let gpu = match builder.clone().open(0).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            builder.simulated(&simulator()).await?
        }
        opened => opened?,
    };
    println!("Running on: {}", gpu.name());
    let (small, rest) = gpu.partition(8).await?;
    let urgent = small.queue_builder().priority(Priority::High);
    let queues = [
        urgent,
        rest.queue_builder(),
        gpu.queue_builder(),
        gpu.queue_builder(),
    ];
    let queues = futures::future::try_join_all(queues.map(|it| it.create())).await?;
    let world = match Id::new(&gpu).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            println!("No collectives: {error}");
            None
        }
        id => Some(Communicator::join(&queues[3], id?, 0, 1).await?),
    };
    let soak = Arc::new(Soak {
        add: gpu.compile(SOURCE).await?.kernel("add")?,
        running: running::Running::compile(&gpu).await?,
        queues,
        world,
        budget: gpu.memory_budget(BUDGET)?,
        gpu,
        completed: 0.into(),
        cancelled: 0.into(),
    });

    let end = Instant::now() + length;
    let spawn = |seed| tokio::spawn(Arc::clone(&soak).work(Rng::with_seed(seed), end));
    let tasks: Vec<_> = (0..TASKS).map(spawn).collect();
    let mut samples = Vec::new();
    for _ in 0..6 {
        tokio::time::sleep(length / 6).await;
        samples.push(soak.report().await?);
    }
    for task in tasks {
        task.await??;
    }

    // Pools grow by whole blocks, of up to 32 MiB, when chance brings a new peak.
    let flat = (0..3).all(|kind| samples[5][kind] <= samples[1][kind] + 32);
    ensure!(flat, "memory grew after the warm-up");
    let chained: u64 = soak.queues.iter().map(|it| it.stats().chained).sum();
    println!("{chained} commands went in chains.");
    let soak = Arc::into_inner(soak).context("all tasks have ended")?;
    if let Some(world) = soak.world {
        world.close().await?;
    }
    let report = soak.gpu.shutdown(HUNG_AFTER).await;
    let stats = soak.gpu.stats();
    let left = report.unfinished + report.leaked_bytes + stats.device_bytes + stats.pinned_bytes;
    ensure!(left == 0, "something was left: {stats:?}");
    let budget = soak.budget.stats();
    ensure!(budget.used == 0, "some of the budget was left: {budget:?}");
    println!("None wrong, none hung, and nothing left.");
    Ok(())
}

fn simulator() -> Simulator {
    let simulator = Simulator::new();
    simulator.kernel("count", running::count);
    simulator.kernel("add", |launch| {
        let values = launch.slice_mut::<u32>(0)?;
        let amount = launch.value::<u32>(1)?;
        values.iter_mut().for_each(|value| *value += amount);
        Ok(())
    });
    simulator
}
