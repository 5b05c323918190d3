//! This crate's batches: a task for each normal queue.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Ok, Result};
use cuda_await::{DeviceBuffer, Gpu, HostBuffer, LaunchConfig, Queue, QueueBuilder, Submission};
use tokio::sync::mpsc;
use tokio::time::sleep_until;
use workloads::bridge::{Spin, Spinner};
use workloads::workload::Batch;

use super::plan::*;
use super::window::{Tally, Window};
use crate::ways::ours::Ours;

/// More than any queue has room for, so that only the crate limits what is in flight.
const OVERFULL: usize = 2 * LARGE_ROOM;

pub struct Worker {
    queue: Queue,
    work: Work,
}

enum Work {
    Kernels {
        config: LaunchConfig,
        nanos: u64,
        depth: usize,
    },
    Upload(HostBuffer<u8>, DeviceBuffer<u8>),
    Download(DeviceBuffer<u8>, HostBuffer<u8>),
    ReadFile(Arc<File>, DeviceBuffer<u8>),
    HoldPinned,
    Compile,
}

/// Makes the queues and buffers of `batch`, and starts nothing.
pub async fn prepare(ours: &Ours, batch: Batch, builder: QueueBuilder) -> Result<Vec<Worker>> {
    let gpu = &ours.gpu;
    let host = || gpu.host_buffer(BULK_BYTES);
    let device = || gpu.run(|s| s.alloc_zeroed(BULK_BYTES));
    let small_kernels = |depth| Work::Kernels {
        config: LaunchConfig::new(1, 1),
        nanos: KERNEL_NANOS,
        depth,
    };
    let all_work = match batch {
        Batch::Idle => Vec::new(),
        Batch::Queues => (0..MANY_QUEUES).map(|_| small_kernels(OVERFULL)).collect(),
        Batch::Room => (0..ROOMY_QUEUES).map(|_| small_kernels(OVERFULL)).collect(),
        Batch::Copies => vec![
            Work::Upload(host().await?, device().await?),
            Work::Download(device().await?, host().await?),
        ],
        Batch::Transfers => {
            let file = Arc::new(cached_file()?);
            let mut reads = Vec::new();
            for _ in 0..TASKS {
                reads.push(Work::ReadFile(Arc::clone(&file), device().await?));
            }
            reads
        }
        Batch::Pinned => (0..TASKS).map(|_| Work::HoldPinned).collect(),
        Batch::Compile => {
            // The first compile starts NVRTC.
            compile_and_run(gpu, &ours.queues[0]).await?;
            vec![small_kernels(COMPILE_DEPTH), Work::Compile]
        }
        Batch::Full | Batch::Blocks => {
            let (waves, nanos) = waves(batch);
            let block = LaunchConfig::new(1, BLOCK_THREADS);
            let blocks = waves * ours.other_spin.resident_blocks(block)?;
            vec![Work::Kernels {
                config: LaunchConfig::new(blocks, BLOCK_THREADS),
                nanos,
                depth: FULL_DEPTH,
            }]
        }
    };

    let mut workers = Vec::new();
    for work in all_work {
        let queue = match batch {
            Batch::Room => builder.clone().room(LARGE_ROOM).create().await?,
            _ => builder.clone().create().await?,
        };
        workers.push(Worker { queue, work });
    }
    Ok(workers)
}

impl Worker {
    /// Works until the window is over, and then waits for what is in flight.
    pub async fn run(self, ours: Arc<Ours>, window: Window) -> Result<Tally> {
        let queue = &self.queue;
        match self.work {
            Work::Kernels {
                config,
                nanos,
                depth,
            } => {
                // SAFETY: the kernel takes one `u64` and touches no memory.
                let spin = |s: &Submission| unsafe { s.launch(&ours.other_spin, config, (nanos,)) };
                keep_deep(queue, depth, window, spin).await
            }
            Work::Upload(host, mut device) => {
                keep_deep(queue, COPY_DEPTH, window, |s| s.copy(&host, &mut device)).await
            }
            Work::Download(device, mut host) => {
                keep_deep(queue, COPY_DEPTH, window, |s| s.copy(&device, &mut host)).await
            }
            Work::ReadFile(file, mut device) => {
                let mut reads = 0;
                while !window.is_over() {
                    queue.read_file(&file, 0, &mut device).await?;
                    reads += window.count(1);
                }
                Ok(Tally::Operations(reads))
            }
            Work::HoldPinned => hold_pinned(&ours, queue, window).await,
            Work::Compile => compile_often(&ours.gpu, queue, window).await,
        }
    }
}

/// Keeps `depth` submissions in flight, or as many as there is room for. Each is counted as it
/// ends, even while the next waits for room.
async fn keep_deep(
    queue: &Queue,
    depth: usize,
    window: Window,
    mut work: impl FnMut(&Submission) -> cuda_await::Result<()>,
) -> Result<Tally> {
    // The oldest has left the channel, and is being awaited.
    let (sender, mut in_flight) = mpsc::channel(depth - 1);
    let submit = async move {
        while !window.is_over() {
            let place = sender.reserve().await?;
            place.send(queue.submit(&mut work).await?);
        }
        Ok(())
    };
    let count = async {
        let mut ended = 0;
        while let Some(oldest) = in_flight.recv().await {
            oldest.await?;
            ended += window.count(1);
        }
        Ok(ended)
    };
    let ((), ended) = tokio::try_join!(submit, count)?;
    Ok(Tally::Operations(ended))
}

async fn hold_pinned(ours: &Ours, queue: &Queue, window: Window) -> Result<Tally> {
    let spin = Spin {
        kernel: Spinner::Other,
        nanos: HELD_NANOS,
    };
    let mut rounds = 0;
    while !window.is_over() {
        let _held = ours.gpu.host_buffer::<u8>(HELD_BYTES).await?;
        queue.run(|s| ours.enqueue(s, spin)).await?;
        rounds += window.count(1);
    }
    Ok(Tally::Operations(rounds))
}

async fn compile_often(gpu: &Gpu, queue: &Queue, window: Window) -> Result<Tally> {
    let mut longest = Duration::ZERO;
    for due in window.every(COMPILE_PERIOD) {
        sleep_until(due.into()).await;
        longest = longest.max(compile_and_run(gpu, queue).await?);
    }
    Ok(Tally::LongestCompile(longest))
}

/// Gives how long it took until the kernel could be launched.
async fn compile_and_run(gpu: &Gpu, queue: &Queue) -> Result<Duration> {
    let started = Instant::now();
    let kernel = gpu.compile(fresh_source()).await?.kernel("fresh")?;
    let took = started.elapsed();
    // SAFETY: the kernel takes one pointer, and ignores a null one.
    let launch = queue.run(|s| unsafe { s.launch(&kernel, LaunchConfig::new(1, 1), (0_u64,)) });
    launch.await?;
    Ok(took)
}
