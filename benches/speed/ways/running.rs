//! Items from a running kernel, stopping one, and what checking the token costs it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use cuda_await::{Gpu, Kernel, LaunchConfig, Module};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};
use futures::TryStreamExt;
use tokio::runtime::Runtime;
use workloads::bridge::{STREAMS, Spin};
use workloads::durations::{MS, US};
use workloads::meter::{self, micros};
use workloads::row::{Metric, Metrics, delay_metrics, quantile};
use workloads::workload::{Running, WARM_UP, scaled};

use super::ours::Ours;

/// The threads in a block of a kernel that fills the device.
const BLOCK: u32 = 256;

pub fn measure(
    runtime: &Runtime,
    ours: &Arc<Ours>,
    what: Running,
    rounds: usize,
) -> Result<Metrics> {
    let module = runtime.block_on(ours.gpu.load(include_str!("running.ptx")))?;
    let run = |rounds| {
        let ours = Arc::clone(ours);
        let module = module.clone();
        let task = async move {
            match what {
                Running::FirstItem => first_item(&ours, &module, rounds).await,
                Running::Items => items(&ours, &module, rounds).await,
                Running::Stop => stop(&ours, &module, rounds).await,
                Running::TokenCost => token_cost(&ours, &module, rounds).await,
            }
        };
        meter::measure(runtime, false, async { tokio::spawn(task).await? })
    };
    run(scaled(rounds, WARM_UP))?;
    let mut measured = run(rounds)?;
    measured.metrics.append(&mut measured.output);
    Ok(measured.metrics)
}

/// The delay is from before the launch until the task has the item, less the kernel's 2 ms.
async fn first_item(ours: &Ours, module: &Module, rounds: usize) -> Result<Metrics> {
    const SEND_AFTER: u64 = 2 * MS;
    let kernel = module.kernel("one_item")?;
    let mut delays = Vec::new();
    let (sender, mut receiver) = ours.gpu.channel::<u64>(16).await?;
    for round in 0..rounds as u64 {
        let start = Instant::now();
        let args = (&sender, round, SEND_AFTER, 20 * MS);
        // SAFETY: the kernel takes these, and touches no other memory.
        let work =
            ours.queues[0].submit(|s| unsafe { s.launch(&kernel, LaunchConfig::new(1, 1), args) });
        let work = work.await?;
        let item = receiver.try_next().await?;
        delays.push(micros(start.elapsed()) - (SEND_AFTER / US) as f64);
        ensure!(item == Some(round), "round {round} gave {item:?}");
        work.await?;
    }
    Ok(delay_metrics(delays))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Item {
    thread: u32,
    index: u32,
    check: u64,
}

/// The time is from before the launch until the stream has ended and every item is checked.
async fn items(ours: &Ours, module: &Module, each: usize) -> Result<Metrics> {
    const THREADS: usize = 1024;
    let kernel = module.kernel("many_items")?;
    let each = u32::try_from(each)?;
    let (sender, mut receiver) = ours.gpu.channel::<Item>(65_536).await?;
    let mut counts = vec![0; THREADS];
    let mut items = Vec::new();
    // Enough for a fifth of the target rate.
    let patience = 1000 * MS + u64::from(each) * 150 * US;
    let config = LaunchConfig::new(THREADS as u32 / 32, 32);
    let start = Instant::now();
    // SAFETY: the kernel takes these, and touches no other memory.
    let work =
        ours.queues[0].submit(|s| unsafe { s.launch(&kernel, config, (sender, each, patience)) });
    let work = work.await?;
    while receiver.recv_many(&mut items, 4096).await? > 0 {
        for item in items.drain(..) {
            let whole = !item.check == u64::from(item.thread) << 32 | u64::from(item.index);
            let next = counts.get_mut(item.thread as usize);
            let next = next.filter(|next| whole && **next == item.index);
            *next.context("an item was torn, lost or repeated")? += 1;
        }
    }
    let rate = THREADS as f64 * f64::from(each) / start.elapsed().as_secs_f64();
    work.await?;
    ensure!(counts.iter().all(|&it| it == each), "items are missing");
    Ok(Metrics::from([(Metric::OpsPerS, rate)]))
}

/// How many blocks the device runs at once.
fn resident_blocks(gpu: &Gpu) -> Result<u32> {
    let context = gpu.context()?;
    let processors = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let threads = context.attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
    Ok(u32::try_from(processors)? * (u32::try_from(threads)? / BLOCK))
}

/// Tasks that keep two kernels of 200 µs on each of the eight queues.
#[derive(Default)]
struct Traffic {
    finished: AtomicUsize,
    over: AtomicBool,
}

impl Traffic {
    async fn drive(self: Arc<Self>, ours: Arc<Ours>, queue: usize) -> Result<()> {
        while !self.over.load(Relaxed) {
            ours.launch(queue, Spin::lasting(200 * US)).await?;
            self.finished.fetch_add(1, Relaxed);
        }
        Ok(())
    }
}

async fn stop(ours: &Arc<Ours>, module: &Module, rounds: usize) -> Result<Metrics> {
    let kernel = module.kernel("until_stopped")?;
    let queue = ours.gpu.queue().await?;
    // All but one block for each of the other queues, whose kernels could otherwise not start.
    let blocks = resident_blocks(&ours.gpu)? - STREAMS as u32;
    let (sender, mut all_started) = ours.gpu.channel::<u32>(1).await?;
    let traffic = Arc::<Traffic>::default();
    let drive = |task| tokio::spawn(Arc::clone(&traffic).drive(Arc::clone(ours), task % STREAMS));
    let tasks: Vec<_> = (0..2 * STREAMS).map(drive).collect();

    let mut rng = fastrand::Rng::with_seed(0);
    let mut delays = Vec::new();
    let mut beside = 0;
    for _ in 0..rounds {
        let work = queue.submit(|s| {
            let args = (&mut s.alloc_zeroed::<u32>(1)?, &sender, s.stop_token()?);
            // SAFETY: the kernel takes these, and changes one `u32`.
            unsafe { s.launch(&kernel, LaunchConfig::new(blocks, BLOCK), args) }
        });
        let work = work.await?;
        let started = tokio::time::timeout(Duration::from_secs(1), all_started.try_next()).await;
        started.context("the device did not start all blocks at once")??;
        let before = traffic.finished.load(Relaxed);
        tokio::time::sleep(Duration::from_millis(rng.u64(2..=8))).await;
        beside += traffic.finished.load(Relaxed) - before;

        let fence = queue.fence();
        ensure!(!fence.is_done()?, "the kernel ended before it was stopped");
        let start = Instant::now();
        drop(work);
        fence.await?;
        delays.push(micros(start.elapsed()));
        ensure!(start.elapsed().as_secs() < 1, "the kernel did not stop");
    }
    traffic.over.store(true, Relaxed);
    for task in tasks {
        task.await??;
    }
    // Without the long kernel they would finish about 200 in each round.
    ensure!(
        beside > 3 * STREAMS * rounds,
        "the other queues finished only {beside} kernels in {rounds} rounds"
    );
    Ok(delay_metrics(delays))
}

/// The three kernels take turns, so that a drifting clock speed slows them alike.
async fn token_cost(ours: &Ours, module: &Module, rounds: usize) -> Result<Metrics> {
    const CHECKS: u32 = 200;
    const MICROS_BETWEEN: f64 = 100.0;
    let config = LaunchConfig::new(resident_blocks(&ours.gpu)?, BLOCK);
    let time = async |kernel: Kernel, has_token: bool, steps: u32| {
        // SAFETY: the kernels take these, and touch no other memory.
        let timed = ours.queues[0].run(|s| unsafe {
            let timing = s.time()?;
            match has_token {
                true => s.launch(&kernel, config, (CHECKS, steps, s.stop_token()?)),
                false => s.launch(&kernel, config, (CHECKS, steps)),
            }
            .map(|()| timing)
        });
        timed.await.map(micros)
    };
    let mut steps = 1000;
    for _ in 0..3 {
        let between = time(module.kernel("unchecked")?, false, steps).await? / f64::from(CHECKS);
        steps = (f64::from(steps) * MICROS_BETWEEN / between).clamp(16.0, 1e5) as u32;
    }

    let mut times = [const { Vec::new() }; 3];
    for _ in 0..rounds {
        times[0].push(time(module.kernel("unchecked")?, false, steps).await?);
        times[1].push(time(module.kernel("threads_check")?, true, steps).await?);
        times[2].push(time(module.kernel("blocks_check")?, true, steps).await?);
    }
    let [alone, threads, blocks] = times.map(|mut times| quantile(&mut times, 0.5));
    Ok(Metrics::from([
        (Metric::KernelUs, alone),
        (Metric::SlowdownPct, 100.0 * (threads / alone - 1.0)),
        (Metric::BlockSlowdownPct, 100.0 * (blocks / alone - 1.0)),
    ]))
}
