//! Interactive queries beside a batch tenant that does its worst.
//!
//! The batch floods the device, copies in bulk, compiles new kernels, and asks for more memory than
//! there is. Each round adds one way to share: priority, a partition, and budgets. With no GPU it
//! runs on the simulator, whose delays mean nothing.

mod simulated;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cuda_await::{
    ErrorKind, Gpu, Kernel, LaunchConfig, MemoryBudget, Priority, Queue, Result, Submission,
};
use futures::future::{try_join_all, try_join4};
use tokio::time::{interval, sleep};

const SOURCE: &str = r#"
extern "C" __global__ void twice(unsigned *x) { x[blockIdx.x * blockDim.x + threadIdx.x] *= 2; }
extern "C" __global__ void crunch() { for (int i = 0; i < 20; i++) __nanosleep(100000); }"#;
const QUERY_LEN: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Sharing {
    Nothing,
    Priority,
    AndPartition,
    AndBudgets,
}

struct Tenant {
    queues: Vec<Queue>,
    budget: Option<MemoryBudget>,
    failures: AtomicU32,
}

impl Tenant {
    /// Runs a request that needs `bytes` of device memory, and counts it if there were none.
    async fn serve(
        &self,
        queue: usize,
        bytes: usize,
        request: impl AsyncFnOnce(Queue) -> Result<()>,
    ) -> Result<()> {
        let queue = match &self.budget {
            Some(budget) => self.queues[queue].charged_to(&budget.reserve(bytes).await?),
            None => self.queues[queue].clone(),
        };
        match request(queue).await {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                Ok(_ = self.failures.fetch_add(1, Relaxed))
            }
            outcome => outcome,
        }
    }

    fn report(&self) {
        for queue in &self.queues {
            let stats = queue.stats();
            println!(
                "  {:8}{:6} done, busy for {:.2?}, waited {:.2?} for room",
                queue.name(),
                stats.completed,
                stats.busy,
                stats.waited
            );
        }
        let peak = self
            .budget
            .as_ref()
            .map(|it| format!(", peak {} KiB", it.stats().peak >> 10));
        println!(
            "  {:8}{:6} failed{}",
            "",
            self.failures.load(Relaxed),
            peak.unwrap_or_default()
        );
    }
}

struct Service {
    gpu: Gpu,
    twice: Kernel,
    crunch: Kernel,
    free: usize,
    interactive: Tenant,
    batch: Tenant,
    is_over: AtomicBool,
}

impl Service {
    async fn new(gpu: &Gpu, sharing: Sharing) -> Result<Arc<Self>> {
        let mut urgent = gpu.queue_builder();
        let mut rest = gpu.queue_builder();
        if sharing >= Sharing::AndPartition {
            let (small, large) = gpu.partition(8).await?;
            (urgent, rest) = (small.queue_builder(), large.queue_builder());
        }
        if sharing >= Sharing::Priority {
            urgent = urgent.priority(Priority::High);
        }
        let free = gpu.memory().await?.free;
        let tenant = |queues, bytes| -> Result<_> {
            let budget = (sharing >= Sharing::AndBudgets).then(|| gpu.memory_budget(bytes));
            Ok(Tenant {
                queues,
                budget: budget.transpose()?,
                failures: 0.into(),
            })
        };
        let batch =
            ["flood", "copies", "compiles", "memory"].map(|it| rest.clone().name(it).create());
        let module = gpu.compile(SOURCE).await?;
        Ok(Arc::new(Self {
            gpu: gpu.clone(),
            twice: module.kernel("twice")?,
            crunch: module.kernel("crunch")?,
            free,
            interactive: tenant(vec![urgent.name("queries").create().await?], free / 10)?,
            batch: tenant(try_join_all(batch).await?, free / 10 * 8)?,
            is_over: false.into(),
        }))
    }

    async fn query(self: Arc<Self>, number: u32, started: Instant) -> Result<Duration> {
        let request = async |queue: Queue| {
            let mut host = queue.host_buffer(QUERY_LEN).await?;
            host.write().await?.fill(number);
            let answer = queue.run(|s| {
                let mut x = s.upload(&host)?;
                // SAFETY: there is one thread for each value.
                unsafe {
                    s.launch(
                        &self.twice,
                        LaunchConfig::for_elements(QUERY_LEN),
                        (&mut x,),
                    )
                }?;
                s.download(&x, &mut host)
            });
            assert_eq!(
                answer.label(format!("query-{number}")).await?,
                [2 * number; QUERY_LEN]
            );
            Ok(())
        };
        self.interactive.serve(0, 4 * QUERY_LEN, request).await?;
        Ok(started.elapsed())
    }

    /// Runs so many `tasks` that each repeat `job`.
    async fn repeat<F: Future<Output = Result<()>>>(
        &self,
        tasks: usize,
        job: impl Fn() -> F,
    ) -> Result<()> {
        let task = |_| async {
            while !self.is_over.load(Relaxed) {
                job().await?;
                sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        };
        try_join_all((0..tasks).map(task)).await.map(drop)
    }

    async fn run_batch(self: Arc<Self>) -> Result<()> {
        let batch = &self.batch;
        let blocks = 10 * self.crunch.resident_blocks(LaunchConfig::new(1, 1024))?;
        let host = self
            .gpu
            .host_buffer::<u8>((self.free / 100).min(64 << 20))
            .await?;
        let compiled = AtomicU32::new(0);
        // SAFETY: the kernel takes nothing.
        let crunch =
            |s: &Submission| unsafe { s.launch(&self.crunch, LaunchConfig::new(blocks, 1024), ()) };

        let flood = self.repeat(3, || batch.queues[0].run(crunch));
        let copy = async |queue: Queue| queue.run(|s| s.upload(&host)).await.map(drop);
        let copies = self.repeat(4, || batch.serve(1, host.len(), copy));
        let compiles = self.repeat(1, || async {
            let source = format!("// {}\n{SOURCE}", compiled.fetch_add(1, Relaxed));
            let fresh = self.gpu.compile(source).await?.kernel("crunch")?;
            // SAFETY: the kernel takes nothing.
            let launch = |s: &Submission| unsafe { s.launch(&fresh, LaunchConfig::new(1, 1), ()) };
            batch.queues[2].run(launch).await
        });
        let allocate = async |queue: Queue| queue.alloc_zeroed::<u8>(self.free / 4).await.map(drop);
        let memory = self.repeat(6, || batch.serve(3, self.free / 4, allocate));
        try_join4(flood, copies, compiles, memory).await.map(drop)
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let gpu = match Gpu::open(0).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            Gpu::simulated(&simulated::simulator()).await?
        }
        opened => opened?,
    };
    println!("Running on: {}", gpu.name());
    for sharing in [
        Sharing::Nothing,
        Sharing::Priority,
        Sharing::AndPartition,
        Sharing::AndBudgets,
    ] {
        let service = Service::new(&gpu, sharing).await?;
        let batch = tokio::spawn(Arc::clone(&service).run_batch());
        sleep(Duration::from_millis(300)).await;
        let mut ticks = interval(Duration::from_millis(2));
        let mut queries = Vec::new();
        for number in 0..1000 {
            ticks.tick().await;
            queries.push(tokio::spawn(
                Arc::clone(&service).query(number, Instant::now()),
            ));
        }
        service.is_over.store(true, Relaxed);
        let mut delays: Vec<_> = try_join_all(queries)
            .await?
            .into_iter()
            .collect::<Result<_>>()?;
        batch.await??;

        delays.sort();
        println!(
            "{sharing:?}: queries take {:.2?}, and {:.2?} at p99",
            delays[500], delays[990]
        );
        service.interactive.report();
        service.batch.report();
    }
    Ok(())
}
