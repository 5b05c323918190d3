//! Overload is back-pressure, and no waiter holds up another.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cuda_await::ErrorKind::Full;
use cuda_await::{Gpu, HostBuffer, Queue, Result};
use futures::future::{join_all, try_join_all};

use crate::rig::*;

#[tokio::test]
async fn room_returns_when_the_device_finishes_not_when_a_future_drops() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.queue_with_room(4).await;
    let hold = rig.hold(&queue).await;
    let launches = |count| queue.try_submit(|s| (0..count).try_for_each(|_| rig.kernels.empty(s)));
    drop((launches(3)?, launches(3)?));
    assert_error(launches(1), Full, "no room");
    let mut waiting = queue.run(|s| rig.kernels.echo(s, 1));
    assert_pending(&mut waiting);
    assert_eq!(rig.gpu.stats().waiting, 1);
    drop(hold);
    assert_eq!(promptly(waiting).await?, 1);
    assert_eq!(rig.gpu.stats().waiting, 0);
    Ok(())
}

#[tokio::test]
async fn the_device_bounds_all_busy_queues_together() -> Result<()> {
    let rig = Rig::with(Gpu::builder().room(3)).await;
    let others = [rig.another_queue().await, rig.another_queue().await];
    let holds = join_all([&rig.queue, &others[0], &others[1]].map(|it| rig.hold(it))).await;
    drop(
        rig.queue
            .try_submit(|s| (0..3).try_for_each(|_| rig.kernels.empty(s)))?,
    );
    for other in &others {
        drop(other.try_submit(|_| Ok(()))?);
        assert_error(other.try_submit(|_| Ok(())), Full, "no room");
    }
    let tasks = [0, 1, 0, 1].map(|index| tokio::spawn(others[index].run(|_| Ok(()))));
    eventually(4, || rig.gpu.stats().waiting).await;
    drop(holds);
    promptly(join_all(tasks))
        .await
        .into_iter()
        .try_for_each(Result::unwrap)
}

async fn flood(rig: &Rig, queues: &[Queue], most_in_flight: usize) -> Result<()> {
    let holds = join_all(queues.iter().map(|queue| rig.hold(queue))).await;
    let tasks = queues.iter().cycle().take(10_000).map(|queue| {
        let kernels = rig.kernels.clone();
        let work = queue.run(move |s| kernels.empty(s));
        tokio::spawn(async { tokio::time::timeout(Duration::from_millis(1), work).await })
    });
    // This runtime has one thread, so a stalled worker would stall the test.
    for task in tasks.collect::<Vec<_>>() {
        assert!(promptly(task).await.unwrap().is_err());
    }
    let stats = rig.gpu.stats();
    assert_eq!((stats.in_flight, stats.waiting), (most_in_flight, 0));
    drop(holds);
    try_join_all(queues.iter().map(|queue| queue.run(|_| Ok(()))))
        .await
        .map(drop)
}

#[tokio::test]
async fn a_flood_of_timeouts_keeps_work_in_flight_bounded() -> Result<()> {
    let rig = Rig::new().await;
    flood(&rig, std::slice::from_ref(&rig.queue), 128).await?;
    flood(
        &rig,
        &join_all((0..64).map(|_| rig.another_queue())).await,
        2048,
    )
    .await
}

#[tokio::test]
async fn waiters_that_nobody_polls_hold_up_nobody() -> Result<()> {
    let rig = Rig::with(Gpu::builder().room(1).pinned_limit(512)).await;
    let other = rig.another_queue().await;
    let buffer = rig.gpu.host_buffer::<u8>(512).await?;
    let hold = (
        rig.hold_watched(&rig.queue).await,
        rig.hold_watched(&other).await,
    );
    let mut for_room: Vec<_> = [&rig.queue, &other]
        .repeat(150)
        .iter()
        .map(|queue| queue.run(|_| Ok(())))
        .collect();
    let mut for_bytes: Vec<_> = (0..300)
        .map(|_| Box::pin(rig.gpu.host_buffer::<u8>(512)))
        .collect();
    for_room.iter_mut().for_each(assert_pending);
    for_bytes.iter_mut().for_each(assert_pending);
    drop((hold, buffer));

    promptly(rig.queue.run(|_| Ok(()))).await?;
    promptly(other.run(|_| Ok(()))).await?;
    promptly(rig.gpu.host_buffer::<u8>(512)).await?;
    // They have lost nothing but their turn.
    promptly(for_room.pop().unwrap()).await?;
    promptly(for_bytes.pop().unwrap()).await.map(drop)
}

#[tokio::test]
async fn a_large_request_that_nobody_polls_holds_up_no_small_one() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_limit(1024)).await;
    let _kept = rig.gpu.host_buffer::<u8>(256).await?;
    let mut large = Box::pin(rig.gpu.host_buffer::<u8>(1024));
    assert_pending(&mut large);
    promptly(rig.gpu.host_buffer::<u8>(256)).await.map(drop)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_large_request_is_not_starved_by_small_ones() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_limit(4096)).await;
    let stop = Arc::new(AtomicBool::new(false));
    let served = Arc::new(AtomicUsize::new(0));
    let small = [(); 32].map(|()| {
        let gpu = rig.gpu.clone();
        let stop = stop.clone();
        let served = served.clone();
        tokio::spawn(async move {
            while !stop.load(SeqCst) {
                let mut host = gpu.host_buffer::<u8>(256).await.unwrap();
                gpu.run(|s| s.fill(&mut host, 1)).await.unwrap();
                served.fetch_add(1, SeqCst);
            }
        })
    });
    eventually(true, || served.load(SeqCst) > 100).await;
    promptly(rig.gpu.host_buffer::<u8>(4096)).await?;
    stop.store(true, SeqCst);
    promptly(try_join_all(small)).await.unwrap();
    Ok(())
}

#[tokio::test]
async fn buffers_taken_together_cannot_deadlock_and_leave_the_reserves_alone() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_limit(512)).await;
    let task = async |value: u32| {
        let (mut input, mut output): (HostBuffer<u32>, HostBuffer<u32>) =
            rig.gpu.host_buffers((64, 1)).await?;
        assert_eq!(rig.gpu.stats().pinned_bytes, 512);
        input.try_write()?.fill(value);
        // The pool is full, yet staging and slots work.
        let x = rig.queue.upload(input.try_read()?).await?;
        let total = rig.queue.run(|s| {
            Ok((
                rig.kernels.sum(s, &x, 64)?,
                s.download(&x.slice(..1)?, &mut output)?,
            ))
        });
        total.await.map(|(total, first)| total + first[0])
    };
    assert_eq!(
        promptly(try_join_all([1, 2, 3].map(task))).await?,
        [65, 130, 195]
    );
    Ok(())
}

#[tokio::test]
async fn a_small_buffer_taken_with_a_large_one_does_not_keep_its_memory() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_limit(32 << 20)).await;
    let before = rig.gpu.stats().pinned_reserved_bytes;
    let mut kept = Vec::new();
    for _ in 0..4 {
        let (_, small): (HostBuffer<u8>, HostBuffer<u8>) =
            rig.gpu.host_buffers((9 << 20, 10)).await?;
        kept.push(small);
    }
    assert_eq!(
        rig.gpu.stats().pinned_reserved_bytes - before,
        (9 + 8) << 20
    );
    Ok(())
}

#[tokio::test]
async fn memory_freed_by_one_size_serves_another() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_limit(1 << 20)).await;
    let mut reserved = None;
    for len in [256, 4096, 1 << 20, 768, 1 << 17] {
        let all = (0..(1 << 20) / len).map(|_| rig.gpu.host_buffer::<u8>(len));
        drop(promptly(try_join_all(all)).await?);
        let now = rig.gpu.stats().pinned_reserved_bytes;
        assert_eq!(*reserved.get_or_insert(now), now);
    }
    Ok(())
}

#[tokio::test]
async fn blocks_that_fit_nobody_make_way() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_limit(12 << 20)).await;
    let before = rig.gpu.stats().pinned_reserved_bytes;
    for mib in [9, 10, 12] {
        drop(rig.gpu.host_buffer::<u8>(mib << 20).await?);
        assert_eq!(rig.gpu.stats().pinned_reserved_bytes - before, mib << 20);
    }
    Ok(())
}

#[tokio::test]
async fn downloads_that_nobody_collects_give_their_staging_back() -> Result<()> {
    let rig = Rig::new().await;
    let sent = vec![7_u8; 4 << 20];
    let x = rig.queue.upload(&sent).await?;
    let hold = rig.hold(&rig.queue).await;
    let mut sleeping = [(); 5].map(|()| Box::pin(rig.queue.download(&x)));
    sleeping.iter_mut().for_each(assert_pending);
    assert_eq!(rig.gpu.stats().waiting, 1);
    drop(hold);
    assert!(promptly(rig.queue.download(&x)).await? == sent);
    for download in sleeping {
        assert!(promptly(download).await? == sent);
    }
    Ok(())
}

#[tokio::test]
async fn a_task_that_always_finds_room_lets_others_run() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.queue_with_room(512).await;
    let bystander = tokio::spawn(async {});
    for _ in 0..300 {
        drop(queue.submit(|_| Ok(())).await?);
    }
    assert!(bystander.is_finished());
    Ok(())
}

#[tokio::test]
async fn queries_grow_with_queues_not_with_futures() -> Result<()> {
    let rig = Rig::new().await;
    let hold = rig.hold(&rig.queue).await;
    let work = rig.queue.try_submit(|_| Ok(()))?;
    let fences = (0..5000).map(|_| tokio::spawn(work.fence()));
    let runs = (0..5000).map(|_| tokio::spawn(rig.queue.run(|_| Ok(()))));
    let tasks: Vec<_> = fences.chain(runs).collect();
    eventually(5000 - 127, || rig.gpu.stats().waiting).await;

    let before = rig.gpu.stats();
    eventually(true, || rig.gpu.stats().wakeups > before.wakeups + 50).await;
    let after = rig.gpu.stats();
    // With one future it is one query for each wake-up, and one more for a sweep that ran late.
    assert!(after.queries - before.queries <= 2 * (after.wakeups - before.wakeups));
    drop(hold);
    promptly(join_all(tasks))
        .await
        .into_iter()
        .try_for_each(Result::unwrap)
}

#[tokio::test]
async fn an_idle_gpu_makes_no_call_and_no_wake_up() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.queue.run(|s| rig.kernels.empty(s)).await?;
    rig.assert_idle().await;
    Ok(())
}
