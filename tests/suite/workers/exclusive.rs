//! Exclusive sections: users' own, and those that new queues and graphs need.

use std::panic::AssertUnwindSafe;
use std::sync::mpsc;
use std::time::Duration;

use cuda_await::ErrorKind::{Busy, Full};
use cuda_await::{Error, Gpu, Queue, Result};
use futures::FutureExt;
use futures::executor::block_on;
use futures::future::try_join_all;

use crate::rig::kernels::PTX;
use crate::rig::*;

/// Polls `future` until it waits for the device, and checks that `other` is never held meanwhile.
async fn assert_only_it_waits(
    rig: &Rig,
    future: &mut (impl Future + Unpin),
    other: &Queue,
) -> Result<()> {
    for _ in 0..4 {
        assert_pending(future);
        match &rig.simulator {
            Some(simulator) => simulator.advance(Duration::from_secs(1)).await,
            None => rig.settle().await,
        }
        promptly(other.try_submit(|s| rig.kernels.empty(s))?).await?;
    }
    Ok(())
}

#[tokio::test]
async fn it_waits_holding_nobody_and_then_runs_while_every_queue_is_held() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.high_queue().await;
    let hold = rig.hold_watched(&rig.queue).await;
    let (began, mut has_begun) = tokio::sync::oneshot::channel();
    let (end, ended) = mpsc::channel();
    let mut section = rig
        .gpu
        .exclusive(move || began.send(()).ok().and_then(|()| ended.recv().ok()))
        .boxed();
    assert_only_it_waits(&rig, &mut section, &other).await?;
    assert!(has_begun.try_recv().is_err());
    rig.release(hold).await;
    promptly(has_begun).await.unwrap();
    assert_error(other.try_submit(|_| Ok(())), Full, "no room");
    end.send(7).unwrap();
    assert_eq!(promptly(section).await?, Some(7));
    rig.assert_usable().await
}

#[tokio::test]
async fn one_that_is_dropped_while_it_waits_never_runs() -> Result<()> {
    let rig = Rig::new().await;
    let (drops, other) = (Drops::default(), rig.another_queue().await);
    let (token, (ran, has_run)) = (drops.token(), mpsc::channel());
    let hold = rig.hold_watched(&rig.queue).await;
    let mut section = rig.gpu.exclusive(move || ran.send(token).is_ok()).boxed();
    assert_only_it_waits(&rig, &mut section, &other).await?;
    drop(section);
    eventually(1, || drops.count()).await;
    rig.release(hold).await;
    assert!(has_run.recv().is_err());
    rig.assert_usable().await
}

#[tokio::test]
async fn a_panic_reaches_the_task_and_lets_the_queues_go() -> Result<()> {
    let rig = Rig::new().await;
    let section = rig
        .gpu
        .exclusive(|| std::panic::resume_unwind(Box::new(7)) as ());
    let panic = AssertUnwindSafe(section).catch_unwind().await.unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&7));
    rig.assert_usable().await
}

#[tokio::test]
async fn using_the_gpu_inside_it_is_an_error() -> Result<()> {
    let rig = Rig::new().await;
    let (gpu, queue) = (rig.gpu.clone(), rig.queue.clone());
    let inside = rig.gpu.exclusive(move || {
        let uses = [
            queue.run(|_| Ok(())).boxed(),
            queue.offload(|_| Ok(())).boxed(),
            queue.upload(&[1]).map(|it| it.map(drop)).boxed(),
            gpu.host_buffer::<u8>(1).map(|it| it.map(drop)).boxed(),
            gpu.queue().map(|it| it.map(drop)).boxed(),
            gpu.load(PTX).map(|it| it.map(drop)).boxed(),
            gpu.trim().boxed(),
            gpu.exclusive(|| ()).boxed(),
        ];
        let second = on_gpu().then(|| Gpu::open(0).map(|it| it.map(drop)).boxed());
        uses.into_iter()
            .chain(second)
            .map(block_on)
            .collect::<Vec<_>>()
    });
    for outcome in promptly(inside).await? {
        assert_error(outcome, Busy, "inside the closure of its own `exclusive`");
    }
    rig.assert_usable().await
}

#[tokio::test]
async fn queues_are_made_beside_a_long_kernel_and_only_the_maker_of_too_many_waits() -> Result<()> {
    let rig = Rig::new().await;
    let high = rig.high_queue().await;
    let hold = rig.hold_watched(&rig.queue).await;
    let _few = promptly(try_join_all((0..20).map(|_| rig.gpu.queue()))).await?;
    let mut more = try_join_all((0..20).map(|_| rig.gpu.queue())).boxed();
    assert_only_it_waits(&rig, &mut more, &high).await?;
    rig.release(hold).await;
    promptly(more).await.map(drop)
}

#[tokio::test]
async fn a_queue_for_each_request_needs_no_section() -> Result<()> {
    let rig = Rig::new().await;
    let hold = rig.hold_watched(&rig.queue).await;
    for round in 0..60 {
        assert_eq!(
            promptly(rig.gpu.queue())
                .await?
                .run(|s| rig.kernels.echo(s, round))
                .await?,
            round
        );
        if round % 8 == 0 {
            rig.settle().await;
        }
    }
    rig.release(hold).await;
    Ok(())
}

#[tokio::test]
async fn graphs_are_made_beside_a_long_kernel_and_only_the_maker_of_a_huge_one_waits() -> Result<()>
{
    let rig = &Rig::new().await;
    let (high, other) = (rig.high_queue().await, rig.another_queue().await);
    let capture = |nodes| other.capture(move |s| (0..nodes).try_for_each(|_| rig.kernels.empty(s)));
    let hold = rig.hold_watched(&rig.queue).await;
    for _ in 0..20 {
        let graph = promptly(capture(300)).await?;
        other.run(|s| s.replay(&graph)).await?;
    }
    let mut huge = capture(3000).boxed_local();
    assert_only_it_waits(rig, &mut huge, &high).await?;
    rig.release(hold).await;
    let graph = promptly(huge).await?;
    other.run(|s| s.replay(&graph)).await
}

#[tokio::test]
async fn a_load_beside_a_long_offload_holds_nobody() -> Result<()> {
    let rig = Rig::new().await;
    let high = rig.high_queue().await;
    let hold = rig.hold(&rig.queue).await;
    let (kernels, (launched, has_launched)) =
        (rig.kernels.clone(), tokio::sync::oneshot::channel());
    let (end, ended) = mpsc::channel::<()>();
    let offload = tokio::spawn(rig.queue.offload(move |s| {
        kernels.empty(s)?;
        launched.send(()).unwrap();

        _ = ended.recv();
        Ok(())
    }));
    has_launched.await.unwrap();
    let mut load = rig.gpu.load(PTX).boxed();
    let start = std::time::Instant::now();
    // `advance` would wait for the closure, so the patience with it passes in real time.
    while start.elapsed() < Duration::from_millis(300) {
        assert_pending(&mut load);
        high.try_submit(|s| rig.kernels.empty(s))?.await?;
    }
    drop(hold);
    promptly(load).await?;
    drop(end);
    offload.await.map_err(Error::other)?
}

#[tokio::test]
async fn a_load_ends_although_each_request_makes_a_queue() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let mut load = rig.gpu.load(PTX).boxed();
    let mut running = None;
    // Each request starts before the one before it ends, unless it is held.
    for round in 0.. {
        assert!(round < 8, "the load never ended");
        let queue = rig.gpu.queue().await?;
        let hold = rig.sim().hold(&queue);
        let request = queue.try_submit(|s| rig.kernels.empty(s));
        running = request.ok().map(|work| (hold, work));
        rig.settle().await;
        if (&mut load).now_or_never().is_some() {
            break;
        }
        rig.sim().advance(Duration::from_millis(40)).await;
    }
    drop(running);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_second_gpu_of_the_context_waits_for_the_firsts_work_and_holds_nobody() -> Result<()> {
    let rig = Rig::real().await;
    let (high, second) = (rig.high_queue().await, Gpu::open(0).await?);
    let hold = rig.hold_watched(&rig.queue).await;
    let mut both = futures::future::try_join(second.load(PTX), Gpu::open(0)).boxed();
    assert_only_it_waits(&rig, &mut both, &high).await?;
    rig.release(hold).await;
    promptly(both).await.map(drop)
}
