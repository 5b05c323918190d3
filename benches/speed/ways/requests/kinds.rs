//! Ten thousand kinds of closure on one queue, so that none finds a chain of its own.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use cuda_await::LaunchConfig;
use fastrand::Rng;
use workloads::row::{Metric, Metrics};

use crate::ways::ours::Ours;

const KINDS: u64 = 10_000;

/// Each closure has from 2 to 24 kernels, drawn by its kind.
pub async fn measure(ours: Arc<Ours>, rounds: usize) -> Result<Metrics> {
    let queue = ours.gpu.queue().await?;
    let mut order = Rng::with_seed(0);
    let start = Instant::now();
    for _ in 0..rounds {
        let mut kind = Rng::with_seed(order.u64(..KINDS));
        let work = queue.run(|s| {
            let len = kind.usize(1..5000);
            let [mut source, mut target] = [s.alloc_zeroed::<f32>(len)?, s.alloc_zeroed(len)?];
            for _ in 0..kind.usize(2..=24) {
                let kernel = &ours.adders[kind.usize(..ours.adders.len())];
                let args = (&mut target, &source, kind.f32(), len as u32, 0_u64);
                // SAFETY: the kernel takes these, and both buffers have that many floats.
                unsafe { s.launch(kernel, LaunchConfig::for_elements(len), args) }?;
                std::mem::swap(&mut source, &mut target);
            }
            Ok(())
        });
        work.await?;
    }
    Ok(Metrics::from([(
        Metric::OpsPerS,
        rounds as f64 / start.elapsed().as_secs_f64(),
    )]))
}
