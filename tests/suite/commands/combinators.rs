//! The futures compose with what `futures` and Tokio offer, inside a spawned task.

use std::time::Duration;

use cuda_await::Result;
use futures::future::{FusedFuture, try_join_all};
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, StreamExt, TryStreamExt};

use crate::rig::*;

macro_rules! on_both_runtimes {
    ($($test:ident)*) => {
        mod current_thread {$(
            #[tokio::test]
            async fn $test() {
                tokio::spawn(super::promptly(super::$test())).await.unwrap().unwrap();
            }
        )*}
        mod multi_thread {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $test() {
                tokio::spawn(super::promptly(super::$test())).await.unwrap().unwrap();
            }
        )*}
    };
}
on_both_runtimes! {
    joins_of_borrowed_downloads select_by_reference timeout shared buffered_deeper_than_the_room
    unordered finished_in_another_task every_future_is_send
}

async fn joins_of_borrowed_downloads() -> Result<()> {
    let rig = Rig::new().await;
    let queue = &rig.queue;
    let x = rig.queue.upload(&[1_u32, 2, 3]).await?;
    let mut hosts = try_join_all((0..3).map(|_| rig.gpu.host_buffer(3))).await?;
    let [a, b, _] = &mut hosts[..] else {
        unreachable!()
    };
    let (a, b) = tokio::join!(
        queue.run(|s| s.download(&x, a)),
        queue.run(|s| s.download(&x.slice(1..)?, b))
    );
    assert_eq!((&*a?, &*b?), (&[1, 2, 3][..], &[2, 3][..]));

    let downloads = hosts
        .iter_mut()
        .map(|host| queue.run(|s| s.download(&x, host)));
    assert_eq!(try_join_all(downloads).await?, [[1, 2, 3]; 3]);
    Ok(())
}

async fn select_by_reference() -> Result<()> {
    let rig = Rig::new().await;
    let mut hold = Some(rig.hold(&rig.queue).await);
    let mut ticks = 0;
    let mut work = rig.queue.run(|s| rig.kernels.echo(s, 9));
    let value = loop {
        assert!(!work.is_terminated());
        tokio::select! {
            value = &mut work => break value?,
            () = tokio::task::yield_now() => ticks += 1,
        }
        hold.take_if(|_| ticks == 100);
    };
    assert!(value == 9 && ticks >= 100 && work.is_terminated());
    Ok(())
}

async fn timeout() -> Result<()> {
    let rig = Rig::new().await;
    let hold = rig.hold(&rig.queue).await;
    let mut work = rig.queue.submit(|s| rig.kernels.echo(s, 4)).await?;
    assert!(
        tokio::time::timeout(Duration::ZERO, &mut work)
            .await
            .is_err()
    );
    drop(hold);
    assert_eq!(tokio::time::timeout(Duration::MAX, work).await.unwrap()?, 4);
    Ok(())
}

async fn shared() -> Result<()> {
    let rig = Rig::new().await;
    let work = rig.queue.submit(|s| rig.kernels.echo(s, 6)).await?.shared();
    for task in [(); 4].map(|()| tokio::spawn(work.clone())) {
        assert_eq!(task.await.unwrap()?, 6);
    }
    Ok(())
}

async fn buffered_deeper_than_the_room() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.queue_with_room(2).await;
    let kernels = &rig.kernels;
    let echo = |value| queue.run(move |s| kernels.echo(s, value));
    let mut results = stream::iter(0..40).map(echo).buffered(16);
    let mut total = 0;
    while let Some(value) = results.try_next().await? {
        total += echo(value).await?;
    }
    assert_eq!(total, 780);
    Ok(())
}

async fn unordered() -> Result<()> {
    let rig = Rig::new().await;
    let gpu = &rig.gpu;
    let kernels = &rig.kernels;
    let all: FuturesUnordered<_> = (0..2000)
        .map(|value| gpu.run(move |s| kernels.echo(s, value)))
        .collect();
    let mut values: Vec<u32> = all.try_collect().await?;
    values.sort_unstable();
    assert!(values.into_iter().eq(0..2000));
    Ok(())
}

async fn finished_in_another_task() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.queue_with_room(1).await;
    let kernels = rig.kernels.clone();
    let hold = rig.hold(&queue).await;
    let mut in_flight = queue.submit(|s| kernels.echo(s, 1)).await?;
    let mut waiting = queue.run(move |s| kernels.echo(s, 2));
    assert!(
        futures::poll!(&mut in_flight).is_pending() && futures::poll!(&mut waiting).is_pending()
    );
    let first = tokio::spawn(in_flight);
    let second = tokio::spawn(waiting);
    rig.settle().await;
    drop(hold);
    assert_eq!((first.await.unwrap()?, second.await.unwrap()?), (1, 2));
    Ok(())
}

async fn every_future_is_send() -> Result<()> {
    let rig = Rig::new().await;
    let gpu = &rig.gpu;
    let queue = &rig.queue;
    let (mut a, b) = gpu.host_buffers((1, 1)).await?;
    a.write().await?[0] = 5_u8;
    let mut x = queue.upload(a.read().await?).await?;
    queue.upload_into(b.read().await?, &mut x).await?;
    let graph = queue.capture(|s| s.fill(&mut x, 8)).await?;
    queue.offload(move |s| s.replay(&graph)).await?;
    gpu.check_health().await?;
    gpu.trim().await?;
    assert_eq!(queue.download(&x).await?, [8]);
    gpu.shutdown(Duration::MAX).await;
    gpu.faulted().await;
    Ok(())
}

#[test]
fn no_runtime_is_needed() -> Result<()> {
    futures::executor::block_on(async {
        let rig = Rig::new().await;
        let numbers = vec![1; 600_000];
        let x = rig.queue.upload(&numbers).await?;
        assert_eq!(
            rig.queue
                .run(|s| rig.kernels.sum(s, &x.slice(..9)?, 9))
                .await?,
            9
        );
        assert!(rig.queue.download(&x).await? == numbers);
        assert_eq!(rig.gpu.shutdown(Duration::MAX).await.unfinished, 0);
        Ok(())
    })
}
