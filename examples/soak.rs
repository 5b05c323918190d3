//! Runs mixed work for a while, cancels 30% of it at random, and checks every result.
//!
//! `cargo run --release --example soak -- SECONDS`. It uses the first GPU, or else the simulator,
//! and fails on a wrong result, a hang, or memory that grows after the first third of the run.

#[path = "soak/running.rs"]
mod running;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cuda_await::sim::Simulator;
use cuda_await::{
    ErrorKind, Gpu, Kernel, LaunchConfig, Owned, Queue, Rows, Submission, Target, WaitPolicy,
};
use fastrand::Rng;

const SOURCE: &str = r#"
extern "C" __global__ void add(unsigned *values, unsigned amount, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) values[i] += amount;
}"#;

const TASKS: u64 = 64;
const HUNG_AFTER: Duration = Duration::from_secs(10);

#[derive(Parser)]
struct Options {
    /// How long to run
    #[arg(default_value_t = 10)]
    seconds: u32,

    /// Wait under the default policy, and not under `WaitPolicy::Reactor`
    #[arg(long)]
    adaptive: bool,
}

struct Soak {
    gpu: Gpu,
    add: Kernel,
    running: running::Running,
    queues: Vec<Queue>,
    completed: AtomicU64,
    cancelled: AtomicU64,
}

impl Soak {
    fn add(
        &self,
        s: &Submission,
        values: &mut impl Target<Element = u32>,
        len: usize,
        amount: u32,
    ) -> cuda_await::Result<()> {
        let config = LaunchConfig::for_elements(len);
        // SAFETY: every caller's buffer has `len` values.
        unsafe { s.launch(&self.add, config, (values, amount, len as u32)) }
    }

    /// One operation, of a random kind and size: mostly small, and now and then 2 MiB.
    async fn operate(&self, mut rng: Rng) -> Result<()> {
        let [first, second] = [(); 2].map(|()| &self.queues[rng.usize(..self.queues.len())]);
        if rng.u32(..10) == 0 {
            return self.running.operate(&self.gpu, first, rng).await;
        }
        let largest = if rng.u32(..200) == 0 {
            1 << 19
        } else {
            1 << rng.u32(..12)
        };
        let (len, value, amount) = (
            rng.usize(1..=largest),
            rng.u32(..1 << 30),
            rng.u32(..1 << 30),
        );
        let is_right =
            |values: &[u32]| values.len() == len && values.iter().all(|&sum| sum == value + amount);
        let right = match rng.u32(..18) {
            0..5 => {
                let work = self.gpu.run(|s| {
                    let mut slot = s.slot()?;
                    self.add(s, &mut slot, 1, amount)?;
                    Ok((slot, Owned::new(vec![value; 8])))
                });
                work.await? == (amount, vec![value; 8])
            }
            5..8 => {
                let mut host = self.gpu.host_buffer(len).await?;
                host.write().await?.fill(value);
                first.run(|s| self.add(s, &mut host, len, amount)).await?;
                is_right(host.read().await?)
            }
            8 => {
                let mut host = self.gpu.host_buffer(len).await?;
                let filled = first.submit(|s| {
                    let mut values = s.alloc_zeroed(len)?;
                    self.add(s, &mut values, len, value).map(|()| values)
                });
                let filled = filled.await?;
                let added = second.run(|s| {
                    let mut values = s.chain(filled)?;
                    self.add(s, &mut values, len, amount)?;
                    s.download(&values, &mut host)
                });
                is_right(added.await?)
            }
            9 => is_right(&self.parts([first, second], len, value, amount).await?),
            10 => is_right(&self.adopted([first, second], len, value, amount).await?),
            11 => is_right(&self.scratch(first, len, value, amount).await?),
            12 => is_right(&self.bytes(first, len, value, amount).await?),
            13 => is_right(&self.ranges([first, second], len, value, amount).await?),
            14 => is_right(&self.rows([first, second], len, value, amount).await?),
            15 => is_right(&self.owned([first, second], len, value, amount).await?),
            16 => is_right(&self.file([first, second], len, value, amount).await?),
            _ => {
                let mut values = first.upload(&vec![value; len]).await?;
                drop(
                    second
                        .submit(|s| self.add(s, &mut values, len, amount))
                        .await?,
                );
                is_right(&first.download(&values).await?)
            }
        };
        ensure!(right, "a wrong result of {len} values");
        Ok(())
    }

    /// Two queues each work on a part of one buffer.
    async fn parts(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let mut front = first.upload(&vec![value; 3 * len]).await?;
        let mut back = front.split_off(len)?;
        drop(first.submit(|s| s.fill(&mut front, 0)).await?);
        drop(front);
        let added = second.run(|s| {
            self.add(s, &mut back.split_at_mut(len)?.0, len, amount)?;
            s.copy_within(&mut back, ..len, len)
        });
        added.await?;
        Ok(first.download(&back.slice(len..)?).await?)
    }

    /// One buffer owns the memory of another, which is written through an unordered view.
    async fn adopted(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let owner = first.upload(&vec![value; len]).await?;
        // SAFETY: the owner has `len` values, and nothing else uses them.
        let values = unsafe { self.gpu.adopt_raw_memory(owner.address(), len, owner) }?;
        // SAFETY: each use is awaited before the next.
        let mut view = unsafe { values.unordered() };
        second.run(|s| self.add(s, &mut view, len, amount)).await?;
        Ok(first.download(&values).await?)
    }

    /// The values may get the memory of a temporary, of this task's or another's.
    async fn scratch(
        &self,
        queue: &Queue,
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let padded = len.max(16 << 10);
        let values = queue.run(|s| {
            s.fill(&mut s.alloc_zeroed(padded)?, u32::MAX)?;
            let mut values = s.alloc_zeroed(padded)?;
            self.add(s, &mut values.slice_mut(..len)?, len, value + amount)?;
            Ok(values)
        });
        Ok(queue.download(&values.await?.slice(..len)?).await?)
    }

    /// A part of a host buffer is cast, and read as `Bytes`.
    async fn bytes(&self, queue: &Queue, len: usize, value: u32, amount: u32) -> Result<Vec<u32>> {
        let mut host = self.gpu.host_buffer::<u8>(4 + 4 * len).await?;
        let mut values = host.split_off(4)?.cast()?;
        values.write().await?.fill(value);
        queue.run(|s| self.add(s, &mut values, len, amount)).await?;
        Ok(bytemuck::cast_slice(&values.into_bytes()?).to_vec())
    }

    /// Ranges of the values are gathered in a host buffer.
    async fn ranges(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let mut host = self.gpu.host_buffer(len).await?;
        let mut values = first.upload(&vec![value; len]).await?;
        drop(
            first
                .submit(|s| self.add(s, &mut values, len, amount))
                .await?,
        );
        let ranges = (0..len).step_by(100).map(|to| (0..(len - to).min(100), to));
        second
            .run(|s| s.copy_ranges(&values, &mut host, ranges))
            .await?;
        Ok(host.read().await?.to_vec())
    }

    /// The first column of a matrix is copied out of it.
    async fn rows(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let matrix = first.upload(&[value, 0].repeat(len)).await?;
        let column = second.run(|s| {
            let mut column = s.alloc_zeroed(len)?;
            s.copy_2d(&matrix, &mut column, Rows::new(len, 1).source_pitch(2))?;
            self.add(s, &mut column, len, amount).map(|()| column)
        });
        Ok(first.download(&column.await?).await?)
    }

    /// One `Vec` goes to the device and comes back, on the crate's threads.
    async fn owned(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let (mut values, vec) = first.upload_owned(vec![value; len]).await?;
        drop(
            second
                .submit(|s| self.add(s, &mut values, len, amount))
                .await?,
        );
        Ok(first.download_owned_into(&values, vec).await?)
    }

    /// The values pass through a file.
    async fn file(
        &self,
        [first, second]: [&Queue; 2],
        len: usize,
        value: u32,
        amount: u32,
    ) -> Result<Vec<u32>> {
        let file = Arc::new(tempfile::tempfile()?);
        first
            .write_file(&file, 3, &first.upload(&vec![value; len]).await?)
            .await?;
        let mut values = second.alloc_zeroed(len).await?;
        second.read_file(&file, 3, &mut values).await?;
        drop(
            first
                .submit(|s| self.add(s, &mut values, len, amount))
                .await?,
        );
        Ok(second.download(&values).await?)
    }

    async fn work(self: Arc<Self>, mut rng: Rng, end: Instant) -> Result<()> {
        while Instant::now() < end {
            let operation = pin!(self.operate(rng.fork()));
            // Some that are meant to be cancelled finish first, so the odds follow the share so far.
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
    fn report(&self) -> Result<[usize; 3]> {
        let (stats, [completed, cancelled]) = (self.gpu.stats(), self.counts());
        let host = memory_stats::memory_stats().context("reading the process's memory")?;
        let device = match self.gpu.context() {
            Ok(context) => context.mem_get_info().map(|(free, all)| all - free)?,
            Err(_) => stats.device_bytes,
        };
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
        true => Gpu::builder(),
        false => Gpu::builder().wait_policy(WaitPolicy::Reactor),
    };
    let gpu = match builder.clone().open(0).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            builder.simulated(&simulator()).await?
        }
        opened => opened?,
    };
    println!("Running on: {}", gpu.name());
    let soak = Arc::new(Soak {
        add: gpu.compile(SOURCE).await?.kernel("add")?,
        running: running::Running::compile(&gpu).await?,
        queues: futures::future::try_join_all((0..4).map(|_| gpu.queue())).await?,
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
        samples.push(soak.report()?);
    }
    for task in tasks {
        task.await??;
    }

    // Pools grow by whole blocks, of up to 32 MiB, when chance brings a new peak.
    let flat = (0..3).all(|kind| samples[5][kind] <= samples[1][kind] + 32);
    ensure!(flat, "memory grew after the warm-up");
    let (report, stats) = (soak.gpu.shutdown(HUNG_AFTER).await, soak.gpu.stats());
    let left = report.unfinished + report.leaked_bytes + stats.device_bytes + stats.pinned_bytes;
    ensure!(left == 0, "something was left: {stats:?}");
    println!("None wrong, none hung, and nothing left.");
    Ok(())
}

fn simulator() -> Simulator {
    let simulator = Simulator::new();
    simulator.kernel("count", running::count);
    simulator.kernel("add", |launch| {
        let (values, amount) = (launch.slice_mut::<u32>(0)?, launch.value::<u32>(1)?);
        values.iter_mut().for_each(|value| *value += amount);
        Ok(())
    });
    simulator
}
