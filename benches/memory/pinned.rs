//! Eight tasks take and drop host buffers of 4 KiB to 256 MiB, beside 20 ms kernels.

use std::time::{Duration, Instant};

use anyhow::Result;
use benches::bystander::{self, Bystander};
use benches::figures::Figure;
use benches::launch_spin;
use cuda_await::Gpu;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::rig::Rig;

const TASKS: u64 = 8;
const KERNEL: Duration = Duration::from_millis(20);
/// Pinning the limit of 1 GiB takes about half a second.
const WARM_UP: Duration = Duration::from_millis(1600);
const SETTLED_FOR: Duration = Duration::from_millis(700);

pub async fn churn(rig: &Rig) -> Result<Vec<Figure>> {
    let queue = rig
        .gpu
        .queue_builder()
        .room(bystander::ROOM)
        .create()
        .await?;
    let bystander = Bystander::start(queue, rig.spin.clone());
    let start = Instant::now();
    let mut tasks = JoinSet::new();
    let end = start + WARM_UP + SETTLED_FOR;
    for seed in 0..TASKS {
        tasks.spawn(take_and_drop(rig.gpu.clone(), seed, end));
    }

    let pinned = || rig.gpu.stats().pinned_reserved_bytes;
    let mut last = pinned();
    let mut late_change = 0;
    while Instant::now() < end {
        rig.queue.run(|s| launch_spin(s, &rig.spin, KERNEL)).await?;
        let before = std::mem::replace(&mut last, pinned());
        if start.elapsed() > WARM_UP {
            late_change += last.abs_diff(before);
        }
    }
    let taken: cuda_await::Result<usize> = tasks.join_all().await.into_iter().sum();
    let (launches, longest) = bystander.stop().await?;
    Ok(vec![
        Figure::millis("the bystander's longest poll", longest).at_most(5.0),
        Figure::count("the bystander's launches", launches as usize),
        Figure::count("buffers taken", taken?),
        Figure::mib("pinned at the end", last),
        // Chance may still bring a new peak, which adds one block.
        Figure::mib("pinned or freed after the warm-up", late_change).at_most(256.0),
    ])
}

/// Each magnitude is as likely as another. Returns how many buffers it took.
async fn take_and_drop(gpu: Gpu, seed: u64, end: Instant) -> cuda_await::Result<usize> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut taken = 0;
    while Instant::now() < end {
        let bytes = (12.0 + 16.5 * rng.f64()).min(28.0).exp2() as usize;
        let _buffer = gpu.host_buffer::<u8>(bytes).await?;
        sleep(Duration::from_millis(1)).await;
        taken += 1;
    }
    Ok(taken)
}
