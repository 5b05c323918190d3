//! Queues beside each other.

use std::time::{Duration, Instant};

use anyhow::Result;
use benches::figures::Figure;
use cuda_await::Priority::{High, Normal};
use cuda_await::{LaunchConfig, Queue};
use futures::future::try_join_all;

use crate::rig::{MS, Rig};

/// Submits single kernels of this length until a queue has no room, or has `most`.
fn fill(rig: &Rig, queue: &Queue, most: usize, each: Duration) {
    let submit = |_| {
        queue
            .try_submit(|s| benches::launch_spin(s, &rig.spin, each))
            .ok()
    };
    (0..most).map_while(submit).for_each(drop);
}

/// Seven queues are full of 8 ms kernels, and an idle `High` queue exists.
pub async fn beside_full_queues(rig: &Rig) -> Result<Vec<Figure>> {
    let _high = rig.queues(1, High).await?;
    let queues = rig.queues(8, Normal).await?;
    rig.delay(&queues[7]).await?;
    queues[..7]
        .iter()
        .for_each(|queue| fill(rig, queue, 128, 8 * MS));
    let delay = rig.delay(&queues[7]).await?;
    Ok(vec![
        Figure::millis("an empty kernel on an eighth queue", delay).at_most(1.0),
    ])
}

/// Eight queues each await closures of two 5 ms kernels, beside four idle `High` queues.
pub async fn throughput(rig: &Rig) -> Result<Vec<Figure>> {
    let _high = rig.queues(4, High).await?;
    let queues = rig.queues(8, Normal).await?;
    let start = Instant::now();
    let serve = async |queue| {
        for _ in 0..30 {
            rig.submit(queue, 2, 5 * MS).await?.await?;
        }
        anyhow::Ok(())
    };
    try_join_all(queues.iter().map(serve)).await?;
    Ok(vec![
        Figure::millis("300 ms of work on each", start.elapsed()).at_most(330.0),
    ])
}

/// A batch uploads 4 MiB, and then fills the device for 500 ms.
pub async fn upload_beside_long_blocks(rig: &Rig) -> Result<Vec<Figure>> {
    let (batch, high) = (rig.gpu.queue().await?, rig.queues(1, High).await?.remove(0));
    let (bulk, small) = (
        rig.gpu.host_buffer::<u8>(4 << 20).await?,
        high.host_buffer::<u8>(64 << 10).await?,
    );
    high.run(|s| s.upload(&small)).await?;
    let full = LaunchConfig::new(rig.spin.resident_blocks(LaunchConfig::new(1, 1024))?, 1024);
    let busy = batch.submit(|s| {
        s.upload(&bulk)?;
        // SAFETY: the kernel takes one `u64` and touches no memory.
        unsafe { s.launch(&rig.spin, full, (500_000_000_u64,)) }
    });
    let _busy = busy.await?;
    tokio::time::sleep(50 * MS).await;
    let start = Instant::now();
    high.run(|s| s.upload(&small)).await?;
    Ok(vec![
        Figure::millis("an upload of 64 KiB", start.elapsed()).at_most(1.0),
    ])
}

/// Sixteen new queues each run one closure of 80 kernels, for 1.6 s.
pub async fn beside_long_closures(rig: &Rig) -> Result<Vec<Figure>> {
    let queues = rig.queues(16, Normal).await?;
    let batch = try_join_all(
        queues
            .iter()
            .map(async |it| anyhow::Ok(rig.submit(it, 80, 20 * MS).await?.await?)),
    );
    let (_, worst) = rig.beside_urgent(batch).await?;
    Ok(vec![
        Figure::millis("the longest urgent request", worst.delay).at_most(5.0),
    ])
}

/// A batch has all of the device's room, and one `High` queue runs 300 kernels.
pub async fn beside_another_high_queue(rig: &Rig) -> Result<Vec<Figure>> {
    let high = rig.queues(2, High).await?;
    rig.delay(&high[1]).await?;
    let batch = try_join_all((0..4).map(|_| rig.gpu.queue_builder().room(512).create())).await?;
    batch.iter().for_each(|queue| fill(rig, queue, 512, 2 * MS));
    let _busy = rig.submit(&high[0], 300, 2 * MS).await?;
    let start = Instant::now();
    try_join_all([rig.delay(&high[1]), rig.delay(&high[1])]).await?;
    Ok(vec![
        Figure::millis("two empty kernels on another", start.elapsed()).at_most(1.0),
    ])
}
