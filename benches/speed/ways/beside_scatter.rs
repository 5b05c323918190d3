//! How much a kernel that fills the device is slowed by scattered copies on another queue.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, ensure};
use cuda_await::LaunchConfig;
use workloads::meter::micros;
use workloads::row::{Metric, Metrics, quantile};

use super::ours::Ours;
use super::ours_moves::Scatter;
use crate::moves::MEDIUM;

/// About thirty times the blocks of 256 threads that an H100 holds at once.
const BLOCKS: u32 = 32_768;
const KERNEL_MICROS: f64 = 1000.0;
/// Launches that are timed together, so that the wait for the last counts for little.
const BATCH: u32 = 20;

pub async fn measure(ours: &Ours, rounds: usize) -> Result<Metrics> {
    let mut scatter = Scatter::new(ours, ours.queues[1].clone(), false).await?;
    scatter.submit().await?.await?;
    let mut steps = 1000;
    for _ in 0..3 {
        let scale = KERNEL_MICROS / kernel_micros(ours, steps, 2).await?;
        steps = (f64::from(steps) * scale).clamp(1.0, 1e5) as u32;
    }
    let alone = kernel_micros(ours, steps, rounds).await?;

    let stop = Arc::new(AtomicBool::new(false));
    let start = Instant::now();
    let stopped = Arc::clone(&stop);
    let mut previous = scatter.submit().await?;
    let copier = tokio::spawn(async move {
        let mut copies = 1;
        // The next copy is always queued, so that the kernel never has the device to itself.
        while !stopped.load(Relaxed) {
            std::mem::replace(&mut previous, scatter.submit().await?).await?;
            copies += 1;
        }
        previous.await?;
        anyhow::Ok((scatter, copies))
    });
    let beside = kernel_micros(ours, steps, rounds).await;
    stop.store(true, Relaxed);
    let (scatter, copies) = copier.await??;
    let rate = (copies * MEDIUM) as f64 / 1e9 / start.elapsed().as_secs_f64();
    ensure!(
        scatter.is_intact().await?,
        "the bytes that arrived are not those sent"
    );
    Ok(Metrics::from([
        (Metric::GbPerS, rate),
        (Metric::KernelUs, alone),
        (Metric::SlowdownPct, 100.0 * (beside? / alone - 1.0)),
    ]))
}

/// The time of one launch, in the median batch.
async fn kernel_micros(ours: &Ours, steps: u32, batches: usize) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..batches {
        let start = Instant::now();
        let batch = ours.queues[0].run(|s| {
            // SAFETY: the kernel takes one `u32` and touches no memory.
            (0..BATCH).try_for_each(|_| unsafe {
                s.launch(&ours.compute, LaunchConfig::new(BLOCKS, 256), (steps,))
            })
        });
        batch.await?;
        times.push(micros(start.elapsed()) / f64::from(BATCH));
    }
    Ok(quantile(&mut times, 0.5))
}
