//! Measures one task that moves data again and again: a scalar, or 64 MiB.

use std::time::Instant;

use anyhow::{Result, ensure};
use tokio::runtime::Runtime;
use workloads::meter::{self, Measured, micros};
use workloads::row::{Metric, Metrics, delay_metrics};
use workloads::workload::{WARM_UP, scaled};

/// The size of one bulk copy.
pub const BYTES: usize = 64 << 20;

/// Something to repeat, with the memory that it needs.
pub trait Transfer: Send + 'static {
    fn run(&mut self) -> impl Future<Output = Result<()>> + Send;
}

/// A transfer of [`BYTES`], whose source starts out holding [`payload`].
pub trait Bulk: Transfer {
    /// What the destination holds now.
    fn received(self) -> impl Future<Output = Result<Vec<u8>>>;
}

pub fn payload() -> Vec<u8> {
    let mut bytes = vec![0; BYTES];
    fastrand::Rng::with_seed(0xDA7A).fill(&mut bytes);
    bytes
}

pub fn scalar(runtime: &Runtime, transfer: impl Transfer, rounds: usize) -> Result<Metrics> {
    let mut measured = repeat(runtime, transfer, rounds, false)?;
    let (_, times) = measured.output;
    measured.metrics.extend(delay_metrics(times));
    Ok(measured.metrics)
}

pub fn bulk(runtime: &Runtime, copy: impl Bulk, rounds: usize, bystander: bool) -> Result<Metrics> {
    let mut measured = repeat(runtime, copy, rounds, bystander)?;
    let (copy, _) = measured.output;
    let intact = runtime.block_on(copy.received())? == payload();
    ensure!(intact, "the bytes that arrived are not those sent");
    let rate = (rounds * BYTES) as f64 / 1e9 / measured.seconds;
    measured.metrics.insert(Metric::GbPerS, rate);
    Ok(measured.metrics)
}

/// Gives the transfer back, with the microseconds that each round took.
pub fn repeat<T: Transfer>(
    runtime: &Runtime,
    transfer: T,
    rounds: usize,
    bystander: bool,
) -> Result<Measured<(T, Vec<f64>)>> {
    // This also faults in every page of the destination.
    let (transfer, _) = runtime.block_on(on_worker(transfer, scaled(rounds, WARM_UP)))?;
    meter::measure(runtime, bystander, on_worker(transfer, rounds))
}

async fn on_worker<T: Transfer>(mut transfer: T, rounds: usize) -> Result<(T, Vec<f64>)> {
    let task = tokio::spawn(async move {
        let mut times = Vec::with_capacity(rounds);
        for _ in 0..rounds {
            let start = Instant::now();
            transfer.run().await?;
            times.push(micros(start.elapsed()));
        }
        Ok((transfer, times))
    });
    task.await?
}
