//! `High` queues and pinned memory: host buffers, channels and slots.

use cuda_await::ErrorKind::{Full, InvalidInput};
use cuda_await::{Gpu, HostBuffer, Result};
use futures::FutureExt;
use futures::future::join_all;
use tokio::task::unconstrained;

use crate::rig::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const LIMIT: usize = 4 * MIB;
const KEPT: usize = LIMIT / 8;

async fn limited() -> Rig {
    Rig::with(Gpu::builder().pinned_limit(LIMIT).pinned_reserve(LIMIT)).await
}

#[track_caller]
fn at_once<T>(future: impl Future<Output = T>) -> T {
    unconstrained(future).now_or_never().expect("it waited")
}

/// Starts a task, and lets it get as far as the line.
async fn in_line<T: Send + 'static>(
    rig: &Rig,
    request: impl Future<Output = Result<T>> + Send + 'static,
) -> tokio::task::JoinHandle<Result<T>> {
    let before = rig.gpu.stats().waiting;
    let task = tokio::spawn(request);
    eventually(true, || rig.gpu.stats().waiting > before).await;
    task
}

fn normal(rig: &Rig, bytes: usize) -> impl Future<Output = Result<HostBuffer<u8>>> + use<> {
    let queue = rig.queue.clone();
    async move { queue.host_buffer(bytes).await }
}

#[tokio::test]
async fn small_requests_and_channels_pass_those_who_wait_at_the_limit() -> Result<()> {
    let rig = limited().await;
    let high = rig.high_queue().await;
    let all = normal(&rig, LIMIT).await?;
    let mut waiting = Vec::new();
    for _ in 0..8 {
        waiting.push(in_line(&rig, normal(&rig, MIB).map(|it| it.map(drop))).await);
    }
    for _ in 0..100 {
        let mut buffer = at_once(high.host_buffer::<u8>(64 * KIB))?;
        assert!(buffer.try_read()?.iter().all(|&byte| byte == 0));
        buffer.try_write()?.fill(7);
        assert_eq!(rig.gpu.stats().pinned_bytes, LIMIT + 64 * KIB);
    }
    let _both: (HostBuffer<u8>, HostBuffer<u32>) = at_once(high.host_buffers((KIB, KIB)))?;
    let _channel = promptly(high.channel::<u32>(16)).await?;
    drop(all);
    for served in promptly(join_all(waiting)).await {
        served.unwrap()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_small_request_waits_for_no_growth_even_after_a_trim() -> Result<()> {
    let rig = Rig::new().await;
    let high = rig.high_queue().await;
    for _ in 0..2 {
        let mut growing = Box::pin(normal(&rig, 32 * MIB));
        assert_pending(&mut growing);
        at_once(high.host_buffer::<u8>(64 * KIB))?;
        growing.await?;
        rig.gpu.trim().await?;
    }
    Ok(())
}

#[tokio::test]
async fn what_is_kept_is_bounded_and_takes_nothing_from_the_limit() -> Result<()> {
    let rig = limited().await;
    let high = rig.high_queue().await;
    let all = promptly(normal(&rig, LIMIT)).await?;
    let kept = at_once(high.host_buffer::<u8>(KEPT))?;
    let mut more = Box::pin(high.host_buffer::<u8>(1));
    assert_pending(&mut more);
    drop(kept);
    let _small = promptly(more).await?;
    drop(all);
    promptly(normal(&rig, LIMIT)).await?;
    promptly(high.host_buffer::<u8>(LIMIT)).await?;
    let above = high.host_buffer::<u8>(LIMIT + 1).await;
    assert_error(above, InvalidInput, "above the limit");
    Ok(())
}

#[tokio::test]
async fn large_requests_go_first_but_a_normal_one_lets_only_eight_pass() -> Result<()> {
    let rig = limited().await;
    let high = rig.high_queue().await;
    for _ in 0..2 {
        let first = normal(&rig, MIB).await?;
        let whole = in_line(&rig, normal(&rig, LIMIT).map(|it| it.map(drop))).await;
        for _ in 0..8 {
            promptly(high.host_buffer::<u8>(MIB)).await?;
        }
        let mut ninth = Box::pin(high.host_buffer::<u8>(MIB));
        assert_pending(&mut ninth);
        assert_eq!(rig.gpu.stats().waiting, 2);
        drop(first);
        promptly(whole).await.unwrap()?;
        promptly(ninth).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_request_that_cannot_be_met_blocks_an_earlier_one_only_for_a_while() -> Result<()> {
    let rig = limited().await;
    let high = rig.high_queue().await;
    let held = normal(&rig, MIB).await?;
    let rest = normal(&rig, LIMIT - MIB).await?;
    let earlier = in_line(&rig, normal(&rig, MIB)).await;
    let whole = in_line(&rig, async move { high.host_buffer::<u8>(LIMIT).await }).await;
    drop(rest);
    // This task needs its second buffer before it lets go of the first.
    drop((promptly(earlier).await.unwrap()?, held));
    promptly(whole).await.unwrap()?;
    Ok(())
}

#[tokio::test]
async fn there_is_a_slot_when_normal_results_fill_them() -> Result<()> {
    let rig = Rig::new().await;
    let high = rig.high_queue().await;
    let mut slots = Vec::new();
    let fill = rig.queue.run(|s| -> Result<()> {
        loop {
            slots.push(s.slot::<[u32; 1024]>()?);
        }
    });
    assert_error(fill.await, Full, "slots");
    assert_eq!(high.run(|s| rig.kernels.echo(s, 3)).await?, 3);
    Ok(())
}

#[tokio::test]
async fn memory_is_kept_only_while_there_is_a_high_queue() -> Result<()> {
    let rig = Rig::new().await;
    let pinned = || rig.gpu.stats().pinned_reserved_bytes;
    assert_eq!(pinned(), 24 * MIB);
    let queues = [rig.high_queue().await, rig.high_queue().await];
    assert_eq!(pinned(), 56 * MIB);
    drop(queues);
    rig.gpu.trim().await?;
    assert_eq!(pinned(), 24 * MIB);
    let _high = rig.high_queue().await;
    rig.gpu.shutdown(PATIENCE).await;
    assert_eq!(pinned(), 0);
    Ok(())
}
