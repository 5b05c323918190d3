//! Closures that may block.

use std::sync::mpsc;

use cuda_await::{Error, ErrorKind, Owned, Result};
use tokio::sync::oneshot;

use crate::rig::*;

#[tokio::test]
async fn a_blocked_closure_stalls_no_task_and_dropped_ones_are_skipped() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let (unblock, blocked) = mpsc::channel();
    let (start, started) = oneshot::channel();
    let first = tokio::spawn(rig.queue.offload(move |_| {
        start.send(()).unwrap();
        blocked.recv().unwrap();
        Ok(Owned::new(
            std::thread::current().name().unwrap().to_owned(),
        ))
    }));
    started.await.unwrap();

    assert_error(
        rig.queue.try_submit(|_| Ok(())),
        ErrorKind::Full,
        "another has its turn",
    );
    let token = drops.token();
    let mut skipped = rig.queue.offload::<_, ()>(move |_| {
        std::mem::forget(token);
        unreachable!("its future was dropped");
    });
    assert_pending(&mut skipped);
    drop(skipped);
    assert_eq!(rig.gpu.run(|s| rig.kernels.echo(s, 1)).await?, 1);
    unblock.send(()).unwrap();
    assert_eq!(first.await.unwrap()?, "gpu-offload");
    rig.queue.offload(|_| Ok(())).await?;
    assert_eq!(drops.count(), 1);
    Ok(())
}

#[tokio::test]
async fn it_may_launch_more_than_the_driver_holds() -> Result<()> {
    let rig = Rig::new().await;
    let kernels = rig.kernels.clone();
    let total = rig.queue.offload(move |s| {
        let mut x = s.alloc_zeroed(1)?;
        (0..3000).try_for_each(|_| kernels.add(s, &mut x, 1, 1))?;
        kernels.sum(s, &x, 1)
    });
    assert_eq!(total.await?, 3000);
    Ok(())
}

#[tokio::test]
async fn errors_and_panics_reach_the_task_or_else_the_handler() -> Result<()> {
    let rig = Rig::new().await;
    let failed = rig.queue.offload::<_, ()>(|_| Err(Error::other("awaited")));
    assert_error(failed.await, ErrorKind::Other, "awaited");
    let panicked = tokio::spawn(rig.queue.offload::<_, ()>(|_| panic!("on purpose")));
    assert!(panicked.await.unwrap_err().is_panic());

    let (unblock, blocked) = mpsc::channel::<()>();
    let (start, started) = oneshot::channel();
    let mut abandoned = rig.queue.offload::<_, ()>(move |_| {
        start.send(()).unwrap();
        blocked.recv().unwrap_err();
        Err(Error::other("unawaited"))
    });
    tokio::select! {
        _ = &mut abandoned => unreachable!(),
        _ = started => drop((abandoned, unblock)),
    }
    eventually(vec!["unawaited".to_owned()], || {
        rig.errors().iter().map(Error::to_string).collect()
    })
    .await;
    rig.queue.offload(|_| Ok(())).await
}

#[tokio::test]
async fn closures_that_wait_run_in_order_with_no_further_poll() -> Result<()> {
    let rig = Rig::new().await;
    let (unblock, blocked) = mpsc::channel::<()>();
    let mut first = rig
        .queue
        .offload(move |_| blocked.recv().map_err(Error::other));
    assert_pending(&mut first);
    let (ran, order) = mpsc::channel();
    let offload = |number| {
        let ran = ran.clone();
        rig.queue
            .offload(move |_| ran.send(number).map_err(Error::other))
    };
    let mut waiting: Vec<_> = (0..4).map(offload).collect();
    waiting.iter_mut().for_each(assert_pending);
    drop(waiting.remove(1));
    unblock.send(()).unwrap();
    assert_eq!(
        [(); 3].map(|()| order.recv_timeout(PATIENCE).unwrap()),
        [0, 2, 3]
    );
    futures::future::try_join_all(waiting).await.map(drop)
}
