//! What one queue does, or is, costs the others nothing.

use std::time::Duration;

use cuda_await::ErrorKind::Full;
use cuda_await::{Gpu, GpuFuture, LaunchConfig, Queue, Result, Submission, sim};
use futures::FutureExt;
use futures::future::join_all;

use crate::rig::*;

const MIB: usize = 1 << 20;

async fn queues(rig: &Rig, count: usize) -> Vec<Queue> {
    join_all((0..count).map(|_| rig.another_queue())).await
}

fn launch(rig: &Rig, queue: &Queue, kernels: usize) -> Result<GpuFuture<()>> {
    queue.try_submit(|s| (0..kernels).try_for_each(|_| rig.kernels.empty(s)))
}

/// Holds each queue, and gives it single kernels until it takes no more. Returns how many all took.
fn fill(rig: &Rig, queues: &[Queue]) -> (Vec<sim::Hold>, usize) {
    let holds = queues.iter().map(|it| rig.sim().hold(it)).collect();
    let taken = |queue| std::iter::from_fn(|| launch(rig, queue, 1).ok()).count();
    (holds, queues.iter().map(taken).sum())
}

#[tokio::test]
async fn an_idle_queue_runs_beside_seven_full_ones_whatever_high_queues_do() -> Result<()> {
    for (high_queues, are_used) in [(0, false), (1, false), (1, true)] {
        let rig = Rig::simulated(Gpu::builder()).await;
        let high = join_all((0..high_queues).map(|_| rig.high_queue())).await;
        for queue in high.iter().filter(|_| are_used) {
            launch(&rig, queue, 1)?.await?;
        }
        let (_holds, taken) = fill(&rig, &queues(&rig, 7).await);
        // Eight normal queues could leave a `High` one no hardware queue, so their backlogs are kept short.
        assert_eq!(taken, if are_used { 7 * 2 } else { 7 * 128 });
        promptly(launch(&rig, &rig.queue, 1)?).await?;
        promptly(launch(&rig, &rig.queue, 5)?).await?;
    }
    Ok(())
}

#[tokio::test]
async fn high_queues_that_are_new_or_out_of_use_take_nothing_from_normal_ones() -> Result<()> {
    for were_used in [false, true] {
        let rig = Rig::simulated(Gpu::builder()).await;
        let high = join_all((0..4).map(|_| rig.high_queue())).await;
        for queue in high.iter().filter(|_| were_used) {
            launch(&rig, queue, 1)?.await?;
        }
        rig.sim().advance(Duration::from_secs(11)).await;
        assert_eq!(fill(&rig, &queues(&rig, 8).await).1, 8 * 128);
    }
    Ok(())
}

#[tokio::test]
async fn a_high_upload_keeps_to_the_engine_unless_the_blocks_that_fill_the_device_are_short()
-> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let high = rig.high_queue().await;
    let bulk = rig.gpu.host_buffer::<u8>(4 * MIB).await?;
    let resident = rig
        .kernels
        .empty
        .resident_blocks(LaunchConfig::new(1, 1024))?;
    let batch = |s: &Submission| {
        s.upload(&bulk)?;
        // SAFETY: it takes no arguments.
        unsafe {
            s.launch(
                &rig.kernels.empty,
                LaunchConfig::new(100_000 * resident, 1024),
                (),
            )
        }
    };
    // The first run shows how long the blocks take. A copy by kernel passes the engine that is held.
    for is_kernel in [false, true] {
        let hold = rig.sim().hold_copy(&rig.queue);
        let busy = rig.queue.submit(batch).await?;
        let upload = high.submit(|s| s.upload(&bulk.slice(..64 << 10)?)).await?;
        rig.settle().await;
        assert_eq!(upload.fence().is_done()?, is_kernel);
        drop(hold);
        futures::try_join!(busy, upload)?;
    }
    Ok(())
}

#[tokio::test]
async fn a_high_upload_waits_for_a_block_of_milliseconds_rather_than_for_a_queue_that_only_copies()
-> Result<()> {
    for (millis, is_apart, is_kernel) in [(3, true, true), (3, false, false), (60, true, false)] {
        let rig = Rig::simulated(Gpu::builder()).await;
        let (high, apart) = (rig.high_queue().await, rig.another_queue().await);
        let copies = if is_apart { &apart } else { &rig.queue };
        let bulk = rig.gpu.host_buffer::<u8>(16 * MIB).await?;
        let resident = rig
            .kernels
            .empty
            .resident_blocks(LaunchConfig::new(1, 1024))?;
        // SAFETY: it takes no arguments.
        let fill = |s: &Submission| unsafe {
            s.launch(
                &rig.kernels.empty,
                LaunchConfig::new(1000 * resident, 1024),
                (),
            )
        };

        // One run shows that each of a thousand waves of blocks takes this long.
        let hold = rig.sim().hold(&rig.queue);
        let mut first = rig.queue.submit(fill).await?;
        assert_pending(&mut first);
        rig.sim().advance(Duration::from_secs(millis)).await;
        drop(hold);
        first.await?;

        let holds = [rig.sim().hold_copy(&apart), rig.sim().hold(&rig.queue)];
        // This keeps the engine in every case, and is too little to count as sustained.
        drop(apart.submit(|s| s.upload(&bulk.slice(..MIB)?)).await?);
        let filling = rig.queue.submit(fill).await?;
        let copying = copies.submit(|s| s.upload(&bulk)).await?;

        let upload = high.submit(|s| s.upload(&bulk.slice(..64 << 10)?)).await?;
        rig.settle().await;
        assert_eq!(upload.fence().is_done()?, is_kernel, "{millis} {is_apart}");
        drop(holds);
        futures::try_join!(filling, copying, upload)?;
    }
    Ok(())
}

#[tokio::test]
async fn sixteen_long_closures_that_are_new_never_block_a_high_queue() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let high = rig.high_queue().await;
    let batch = queues(&rig, 16).await;
    let _holds: Vec<_> = batch.iter().map(|it| rig.sim().hold(it)).collect();
    batch
        .iter()
        .try_for_each(|it| launch(&rig, it, 80).map(drop))?;
    for _ in 0..3 {
        promptly(launch(&rig, &high, 1)?).await?;
        rig.sim().advance(Duration::from_secs(1)).await;
    }
    Ok(())
}

#[tokio::test]
async fn each_high_queue_has_a_reserve_of_room_of_its_own() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let high = [rig.high_queue().await, rig.high_queue().await];
    let batch = join_all((0..4).map(|_| rig.queue_with_room(512))).await;
    let (_holds, taken) = fill(&rig, &batch);
    assert_eq!(taken, 2048);
    let _hold = rig.sim().hold(&high[0]);
    drop(launch(&rig, &high[0], 300)?);
    assert_eq!(fill(&rig, &high[1..]).1, 128);
    Ok(())
}

#[tokio::test]
async fn normal_channels_cannot_take_the_pinned_memory_that_is_kept() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_limit(4 * MIB)).await;
    let high = rig.high_queue().await;
    let _all = rig.gpu.host_buffer::<u8>(4 * MIB).await?;
    let mut channels = join_all((0..400).map(|_| rig.gpu.channel::<u32>(256))).boxed();
    for _ in 0..3 {
        assert_pending(&mut channels);
        rig.settle().await;
    }
    promptly(high.host_buffer::<u8>(MIB / 4)).await?;
    promptly(high.channel::<u32>(256)).await.map(drop)
}

#[tokio::test]
async fn idle_queues_stop_short_of_what_the_driver_holds() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder().chains(false)).await;
    let all = queues(&rig, 12).await;
    let _hold = rig.sim().hold_all();
    assert_eq!(
        all.iter()
            .map_while(|it| launch(&rig, it, 800).ok())
            .count(),
        8
    );
    assert_error(launch(&rig, &rig.queue, 1), Full, "no room");
    Ok(())
}
