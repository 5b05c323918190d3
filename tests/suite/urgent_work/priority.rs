//! `High` work beside queues that fill the hardware queues or the device's room.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use cuda_await::{ErrorKind, Gpu, GpuFuture, Queue, Result, sim};
use futures::future::{join_all, try_join_all};
use futures::{FutureExt, StreamExt};

use crate::rig::running::{Running, STARTED};
use crate::rig::*;

async fn queues(rig: &Rig, count: usize) -> Vec<Queue> {
    join_all((0..count).map(|_| rig.another_queue())).await
}

fn launch(rig: &Rig, queue: &Queue) -> Result<GpuFuture<()>> {
    queue.try_submit(|s| rig.kernels.empty(s))
}

/// Holds each queue, and gives it as many of `kernels` as it takes. Returns how many each took.
fn fill(rig: &Rig, queues: &[Queue], kernels: usize) -> (Vec<sim::Hold>, Vec<usize>) {
    let holds = queues.iter().map(|it| rig.sim().hold(it)).collect();
    let taken = |queue| (0..kernels).map_while(|_| launch(rig, queue).ok()).count();
    (holds, queues.iter().map(taken).collect())
}

async fn high_queue_in_use(rig: &Rig) -> Queue {
    let high = rig.high_queue().await;
    high.run(|_| Ok(())).await.unwrap();
    high
}

async fn assert_quick(rig: &Rig, high: &Queue) -> Result<()> {
    let graph = promptly(high.capture(|s| rig.kernels.empty(s))).await?;
    assert_eq!(promptly(high.run(|s| rig.kernels.echo(s, 7))).await?, 7);
    promptly(high.run(|s| s.replay(&graph))).await?;
    promptly(high.offload(|_| Ok(()))).await
}

#[tokio::test]
async fn eight_backlogs_hold_up_every_other_stream_and_seven_do_not() -> Result<()> {
    for (backlogs, passes) in [(7, true), (8, false)] {
        let rig = Rig::simulated(Gpu::builder()).await;
        let all = queues(&rig, 24).await;
        let _holds = (
            fill(&rig, &all[backlogs..], 1),
            fill(&rig, &all[..backlogs], 2),
        );
        let work = launch(&rig, &rig.queue)?;
        rig.settle().await;
        assert_eq!(work.fence().is_done()?, passes);
    }
    Ok(())
}

#[tokio::test]
async fn a_hardware_queue_is_kept_for_each_high_queue_in_use() -> Result<()> {
    for (count, backlogs) in [(0, 24), (1, 7), (2, 6), (9, 4)] {
        let rig = Rig::simulated(Gpu::builder()).await;
        let high = join_all((0..count).map(|_| high_queue_in_use(&rig))).await;
        let (_holds, taken) = fill(&rig, &queues(&rig, 24).await, 4);
        assert_eq!(taken.iter().filter(|&&it| it > 1).count(), backlogs);
        for queue in &high {
            assert_quick(&rig, queue).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn no_backlog_grows_while_more_queues_are_busy_than_there_are_hardware_queues() -> Result<()>
{
    let rig = Rig::simulated(Gpu::builder()).await;
    let _high = high_queue_in_use(&rig).await;
    let all = queues(&rig, 8).await;
    let (holds, _) = fill(&rig, &all, 1);
    let mut waiter = all[0].submit(|s| rig.kernels.echo(s, 1));
    assert_pending(&mut waiter);
    holds[7].step();
    rig.settle().await;
    let admitted = promptly(waiter).await?;
    drop(holds);
    assert_eq!(admitted.await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_backlog_is_kept_short_only_where_many_queues_could_become_busy() -> Result<()> {
    for (count, is_short) in [(6, false), (7, true)] {
        let rig = Rig::simulated(Gpu::builder()).await;
        let _high = high_queue_in_use(&rig).await;
        let all = queues(&rig, count).await;
        let (holds, _) = fill(&rig, &all[..1], 1);
        rig.sim().advance(Duration::from_millis(10)).await;
        drop(holds);
        all[0].fence().await?;
        assert_eq!(
            fill(&rig, &all[..1], 100).1,
            [if is_short { 2 } else { 100 }]
        );
    }
    Ok(())
}

#[tokio::test]
async fn beside_backlogs_that_never_end_a_waiter_goes_once_its_work_ends_or_high_rests()
-> Result<()> {
    for does_work_end in [true, false] {
        let rig = Rig::simulated(Gpu::builder()).await;
        let _high = high_queue_in_use(&rig).await;
        let (holds, _) = fill(&rig, &queues(&rig, 7).await, 2);
        let (own, _) = fill(&rig, std::slice::from_ref(&rig.queue), 1);
        let waiter = tokio::spawn(rig.queue.submit(|_| Ok(())));
        eventually(1, || rig.gpu.stats().waiting).await;
        match does_work_end {
            true => own[0].step(),
            false => rig.sim().advance(Duration::from_secs(11)).await,
        }
        drop(promptly(waiter).await.unwrap()?);
        drop(holds);
    }
    Ok(())
}

#[tokio::test]
async fn normal_queues_go_on_beside_endless_kernels_and_a_high_queue_that_never_rests() -> Result<()>
{
    let rig = Rig::new().await;
    let running = Running::load(&rig).await?;
    let high = rig.high_queue().await;
    let all = queues(&rig, 32).await;
    let mut endless = Vec::new();
    for queue in &all[24..] {
        let (sender, mut news) = rig.gpu.channel(2).await?;
        endless.push(promptly(queue.submit(|s| running.until_stopped(s, sender))).await?);
        assert_eq!(promptly(news.next()).await.unwrap()?, STARTED);
    }
    // None of them keeps a hardware queue.
    rig.settle().await;
    if rig.simulator.is_some() {
        assert_eq!(fill(&rig, &all[..7], 2).1, [2; 7]);
    }
    let requests = Cell::new(0);
    let never_resting = join_all((0..4).map(async |_| {
        loop {
            high.run(|s| rig.kernels.empty(s)).await.unwrap();
            requests.set(requests.get() + 1);
        }
    }));
    let batch = all[..24].iter().map(async |queue| {
        try_join_all((0..100).map(|_| queue.run(|s| rig.kernels.empty(s)))).await
    });
    tokio::select! {
        _ = never_resting => {}
        done = promptly(try_join_all(batch)) => drop(done?),
    }
    assert!(requests.get() > 0);
    for work in endless {
        work.stop();
        assert_eq!(promptly(work).await.unwrap_err().kind(), ErrorKind::Stopped);
    }
    Ok(())
}

#[tokio::test]
async fn high_work_passes_queues_that_hold_all_the_room() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let high = rig.high_queue().await;
    let all = join_all((0..4).map(|_| rig.queue_with_room(512))).await;
    let (_holds, taken) = fill(&rig, &all, 600);
    assert_eq!(taken, [512; 4]);
    let _hold = rig.hold_watched(&rig.queue).await;
    let mut normal = rig.queue.submit(|s| rig.kernels.empty(s));
    assert_pending(&mut normal);
    assert_quick(&rig, &high).await?;
    drop(promptly(rig.gpu.channel::<u32>(4)).await?);
    assert_pending(&mut normal);
    Ok(())
}

#[tokio::test]
async fn high_work_is_bounded_and_takes_turns_beyond_its_reserve() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder().room(16)).await;
    let high = rig.high_queue().await;
    let (holds, taken) = fill(&rig, std::slice::from_ref(&high), 100);
    assert_eq!(taken, [16]);
    let _hold = rig.hold_watched(&rig.queue).await;
    let normal = tokio::spawn(rig.queue.submit(|_| Ok(())));
    eventually(1, || rig.gpu.stats().waiting).await;
    let more = tokio::spawn(async move {
        loop {
            drop(high.submit(|_| Ok(())).await.unwrap());
        }
    });
    // The normal queue came first, so the first place that is free is its own. Later ones are too, if
    // its task was too slow to take that.
    for step in 0..12 {
        eventually(true, || {
            normal.is_finished() || rig.gpu.stats().waiting == 2
        })
        .await;
        assert!(step > 1 || !normal.is_finished());
        holds[0].step();
        rig.settle().await;
    }
    drop(promptly(normal).await.unwrap()?);
    more.abort();
    Ok(())
}

/// Afterwards every turn at the hardware queues must have come back.
#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn random_work_on_many_queues_ends_beside_high_queues_and_loads() -> Result<()> {
    let rig = Arc::new(Rig::with(Gpu::builder().room(96)).await);
    let mut all = queues(&rig, 14).await;
    all.push(rig.high_queue().await);
    let task = |seed| {
        let rig = Arc::clone(&rig);
        let all = all.clone();
        tokio::spawn(async move {
            let mut rng = fastrand::Rng::with_seed(seed);
            for round in 0..150 {
                let queue = &all[rng.usize(..all.len())];
                let fence = all[rng.usize(..all.len())].fence();
                let kernels = rng.usize(..4);
                let work = queue.run(|s| {
                    if kernels == 2 {
                        s.after(&fence)?;
                    }
                    (0..kernels).try_for_each(|_| rig.kernels.empty(s))?;
                    rig.kernels.echo(s, round)
                });
                match rng.u32(..200) {
                    0 => drop(rig.gpu.load(kernels::PTX).await?),
                    1..100 => drop(work.now_or_never()),
                    _ => assert_eq!(work.await?, round),
                }
            }
            Ok::<_, cuda_await::Error>(())
        })
    };
    for outcome in promptly(join_all((0..32).map(task))).await {
        outcome.unwrap()?;
    }
    rig.assert_usable().await?;
    if rig.simulator.is_some() {
        launch(&rig, &all[14])?.await?;
        rig.settle().await;
        assert_eq!(fill(&rig, &all[..8], 2).1, [2, 2, 2, 2, 2, 2, 2, 1]);
    }
    Ok(())
}
