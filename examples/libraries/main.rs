//! Serves batches of signals through cuRAND, cuFFT, kernels of its own and cuBLAS, and checks each answer
//! against the CPU. pipeline.rs has the part to read.
//!
//! It runs on the first GPU, where it needs those libraries, or on the simulator if there is none. While
//! clients keep it busy with two lengths, another brings more new ones than the cache holds. So plans are
//! made, shapes are warmed and handles are dropped under load.

mod features;
mod pipeline;
mod twins;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use cuda_await::{ErrorKind, Gpu};
use tokio::task::JoinSet;

use crate::features::Sample;
use crate::pipeline::{Pipeline, SHAPES};

const CLIENTS: usize = 8;
const USUAL_LENGTHS: [usize; 2] = [128, 256];

#[tokio::main]
async fn main() -> Result<()> {
    let gpu = match Gpu::open(0).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            Gpu::simulated(&twins::simulator()).await?
        }
        opened => opened?,
    };
    println!("Running on: {}", gpu.name());
    let pipeline = Arc::new(Pipeline::new(&gpu, true).await?);

    let is_over = Arc::new(AtomicBool::new(false));
    let mut clients = JoinSet::new();
    for client in 0..CLIENTS {
        let (pipeline, is_over) = (Arc::clone(&pipeline), Arc::clone(&is_over));
        let sample = Sample::new(USUAL_LENGTHS[client * USUAL_LENGTHS.len() / CLIENTS]);
        sample.check(&pipeline.serve(client, &sample.signals).await?)?;
        clients.spawn(async move {
            let mut served = 0;
            while !is_over.load(Relaxed) {
                sample.check(&pipeline.serve(client, &sample.signals).await?)?;
                served += 1;
            }
            anyhow::Ok(served)
        });
    }

    for len in (1..=SHAPES).map(|step| 100 + 60 * step) {
        let sample = Sample::new(len);
        let began = Instant::now();
        sample.check(&pipeline.serve(0, &sample.signals).await?)?;
        println!(
            "The first request of {len} samples took {:.1?}.",
            began.elapsed()
        );
    }
    is_over.store(true, Relaxed);
    let served: usize = clients.join_all().await.into_iter().sum::<Result<_>>()?;
    let stalls = gpu.stats().stalls;
    println!(
        "{served} other requests were served meanwhile, and {stalls} closures held a worker. All match the CPU."
    );

    drop(pipeline);
    gpu.shutdown(Duration::from_secs(10)).await;
    Ok(())
}
