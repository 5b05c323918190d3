//! Nothing is freed, reused or shown while the device may touch it.

use std::mem::forget;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use cuda_await::ErrorKind::{Busy, Other};
use cuda_await::{Error, Gpu, Owned, Result};
use futures::FutureExt;
use futures::executor::block_on;

use crate::rig::*;

#[tokio::test]
async fn a_cancelled_payload_drops_once_after_the_work() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let hold = rig.hold(&rig.queue).await;
    let work = || {
        let token = drops.token();
        rig.queue.run(|_| Ok(Owned::new(token)))
    };

    let task = tokio::spawn(work());
    eventually(1, || rig.gpu.stats().in_flight).await;
    task.abort();
    assert!(task.await.is_err());
    assert!(tokio::time::timeout(Duration::ZERO, work()).await.is_err());
    tokio::select! {
        biased;
        _ = work() => panic!("it is held"),
        () = async {} => {}
    }
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .build()
        .unwrap();
    runtime.spawn(work());
    eventually(4, || rig.gpu.stats().in_flight).await;
    runtime.shutdown_background();
    eventually(4, || rig.gpu.stats().cancelled).await;

    rig.settle().await;
    assert_eq!(drops.count(), 0);
    drop(hold);
    eventually(4, || drops.count()).await;
    assert_eq!(drops.threads(), ["gpu-cleanup"; 4]);
    Ok(())
}

#[tokio::test]
async fn a_forgotten_future_leaves_its_buffers_busy() -> Result<()> {
    let rig = Rig::new().await;
    let (mut input, mut output) = rig.gpu.host_buffers((2, 2)).await?;
    input.try_write()?.copy_from_slice(&[5_u32, 6]);
    let mut device = rig.queue.upload(&[0, 0]).await?;
    let hold = rig.hold(&rig.queue).await;
    let mut work = rig.queue.run(|s| {
        s.copy(&input, &mut device)?;
        s.download(&device, &mut output)
    });
    assert_pending(&mut work);
    forget(work);

    drop(device);
    assert_eq!(input.try_read()?, [5, 6]);
    assert_error(input.try_write(), Busy, "queue-0");
    assert_error(output.try_read(), Busy, "queue-0");
    assert_error(output.try_write(), Busy, "queue-0");
    assert_pending(&mut Box::pin(input.write()));
    assert_pending(&mut Box::pin(output.read()));
    drop(input);
    let mut next = rig.gpu.host_buffer::<u32>(2).await?;
    next.try_write()?.fill(99);
    assert_eq!(rig.gpu.stats().device_bytes, 8);

    drop(hold);
    assert_eq!(output.read().await?, [5, 6]);
    assert_eq!(rig.gpu.stats().device_bytes, 0);
    Ok(())
}

#[tokio::test]
async fn a_forgotten_transfer_never_touches_its_slice_again() -> Result<()> {
    let rig = Rig::new().await;
    let mut sent = [1, 2];
    let mut received = [0, 0];
    let mut device = rig.queue.upload(&[0, 0]).await?;
    let hold = rig.hold(&rig.queue).await;
    let mut upload = Box::pin(rig.queue.upload_into(&sent, &mut device));
    assert_pending(&mut upload);
    drop(upload);
    sent.fill(7);
    let mut download =
        std::mem::ManuallyDrop::new(Box::pin(rig.queue.download_into(&device, &mut received)));
    assert_pending(&mut *download);
    drop(hold);
    assert_eq!(rig.queue.download(&device).await?, [1, 2]);
    assert_eq!(received, [0, 0]);
    Ok(())
}

#[tokio::test]
async fn memory_in_use_on_another_queue_is_not_reused() -> Result<()> {
    let rig = Rig::new().await;
    let a = &rig.queue;
    let b = rig.another_queue().await;
    let mut first = a.upload(&[0_u32; 256]).await?;
    let hold = rig.hold(&b).await;
    drop(b.submit(|s| s.fill(&mut first, 0xBAD)).await?);
    drop(first);
    rig.settle().await;
    let canary = a.upload(&[7_u32; 256]).await?;
    drop(hold);
    b.fence().await?;
    assert_eq!(a.download(&canary).await?, [7; 256]);
    Ok(())
}

#[tokio::test]
async fn a_cancelled_upload_keeps_its_pinned_buffer() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_limit(256)).await;
    let mut device = rig.queue.upload(&[0_u8; 256]).await?;
    let mut first = rig.gpu.host_buffer(256).await?;
    first.try_write()?.fill(1);
    let hold = rig.hold(&rig.queue).await;
    drop(rig.queue.submit(|s| s.copy(&first, &mut device)).await?);
    drop(first);

    let mut second = Box::pin(rig.gpu.host_buffer::<u8>(256));
    assert_pending(&mut second);
    rig.settle().await;
    assert_pending(&mut second);
    drop(hold);
    promptly(second).await?.try_write()?.fill(2);
    assert_eq!(rig.queue.download(&device).await?, [1; 256]);
    Ok(())
}

#[tokio::test]
async fn scratch_is_released_when_the_work_ends_though_nobody_awaits() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let hold = rig.hold(&rig.queue).await;
    let unpolled = rig.queue.try_submit(|s| {
        s.keep(drops.token());
        s.alloc_zeroed::<u8>(100).map(drop)
    })?;
    rig.settle().await;
    assert_eq!((rig.gpu.stats().device_bytes, drops.count()), (100, 0));
    drop(hold);
    eventually((0, 1), || (rig.gpu.stats().device_bytes, drops.count())).await;
    unpolled.await
}

#[tokio::test]
async fn a_closure_that_fails_or_panics_halfway_loses_nothing() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let queue = rig.queue_with_room(3).await;
    let mut host = rig.gpu.host_buffer(1).await?;
    let hold = rig.hold(&queue).await;
    let failed = queue.run(|s| {
        s.keep(drops.token());
        rig.kernels.add(s, &mut host, 1, 1)?;
        Err::<(), _>(Error::other("halfway"))
    });
    assert_error(failed.await, Other, "halfway");
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        queue.try_submit::<_, ()>(|s| {
            let _owned = s.own(drops.token());
            rig.kernels.add(s, &mut host, 1, 10)?;
            panic!("halfway");
        })
    }));
    assert!(panicked.is_err());

    rig.settle().await;
    assert_error(host.try_read(), Busy, "");
    assert_eq!(drops.count(), 0);
    drop(hold);
    assert_eq!(host.read().await?, [11]);
    eventually(2, || drops.count()).await;
    let _hold = rig.hold(&queue).await;
    (0..3).try_for_each(|_| queue.try_submit(|_| Ok(())).map(drop))
}

#[tokio::test]
async fn no_drop_waits_for_the_device() -> Result<()> {
    let rig = Rig::new().await;
    let gpu = rig.gpu.clone();
    let queue = rig.another_queue().await;
    let kernels = kernels::Kernels::of(gpu.load(kernels::PTX).await?)?;
    let mut device = queue.upload(&[1]).await?;
    let mut host = gpu.host_buffer(1).await?;
    let graph = queue.capture(|s| kernels.add(s, &mut device, 1, 1)).await?;
    let hold = rig.hold(&queue).await;
    let future = queue.try_submit(|s| {
        s.replay(&graph)?;
        s.copy(&device, &mut host)?;
        Ok((s.time()?, kernels.echo(s, 1)?, Owned::new(1)))
    })?;
    let mut fence = future.fence();
    let offload = queue.offload(|_| Ok(()));
    drop((
        fence.clone(),
        future,
        offload,
        graph,
        device,
        host,
        kernels,
        queue,
        gpu,
    ));
    // This runtime has one thread, so the task runs only if every drop has returned.
    tokio::spawn(async {}).await.unwrap();
    assert_pending(&mut fence);
    drop(hold);
    fence.await
}

#[tokio::test]
async fn a_smuggled_payload_still_waits_for_its_own_work() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let held = &rig.queue;
    let free = rig.another_queue().await;
    let x = held.upload(&[3]).await?;
    let mut host = rig.gpu.host_buffer(1).await?;
    let hold = rig.hold(held).await;
    let mut smuggled = None;
    drop(held.try_submit(|s| {
        smuggled = Some((
            rig.kernels.echo(s, 8)?,
            s.download(&x, &mut host)?,
            s.own(5).1,
            s.time()?,
        ));
        Ok(())
    })?);
    let (slot, download, owned, timing) = smuggled.unwrap();
    let mut slot = free.try_submit(|_| Ok(slot))?;
    let mut download = free.try_submit(|_| Ok(vec![download]))?;
    let mut owned = free.try_submit(|_| Ok([Some(owned)]))?;
    let mut timing = free.try_submit(|_| Ok(((), timing)))?;
    free.fence().await?;
    assert_pending(&mut slot);
    assert_pending(&mut download);
    assert_pending(&mut owned);
    assert_pending(&mut timing);

    let chained = held.try_submit(|_| Ok(Owned::new(drops.token())))?;
    let mut dropper = free.try_submit(|s| s.chain(chained).map(drop))?;
    rig.settle().await;
    assert_pending(&mut dropper);
    assert_eq!(drops.count(), 0);

    drop(hold);
    assert_eq!(
        (slot.await?, download.await?[0][0], owned.await?),
        (8, 3, [Some(5)])
    );
    timing.await?;
    eventually(1, || drops.count()).await;
    Ok(())
}

#[tokio::test]
async fn a_buffer_that_an_open_closure_touched_is_waited_for() -> Result<()> {
    let rig = Rig::new().await;
    let writer = &rig.queue;
    let reader = rig.another_queue().await;
    let mut x = writer.upload(&[1]).await?;
    let hold = rig.hold(writer).await;
    let mut total = None;
    drop(writer.try_submit(|s| {
        rig.kernels.add(s, &mut x, 1, 41)?;
        total = Some(reader.try_submit(|s| rig.kernels.sum(s, &x, 1))?);
        Ok(())
    })?);
    let mut total = total.unwrap();
    rig.settle().await;
    assert_pending(&mut total);
    drop(hold);
    assert_eq!(total.await?, 42);
    Ok(())
}

#[tokio::test]
async fn an_owned_value_is_out_of_reach_while_its_closure_runs() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let mut stolen = None;
    let work = rig.queue.try_submit(|s| {
        let (value, owned) = s.own(1);
        let mut thief = other.try_submit(|_| Ok(owned))?;
        std::thread::scope(|scope| _ = scope.spawn(|| block_on(other.fence())));
        assert!((&mut thief).now_or_never().is_none());
        (*value, stolen) = (2, Some(thief));
        Ok(())
    });
    work?.await?;
    assert_eq!(stolen.unwrap().await?, 2);
    Ok(())
}

#[tokio::test]
async fn whoever_sees_work_done_finds_its_room_and_buffers_free() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.queue_with_room(1).await;
    let mut host = rig.gpu.host_buffer(1).await?;
    for round in 0..2000 {
        host.try_write()?[0] = round;
        queue
            .try_submit(|s| rig.kernels.add(s, &mut host, 1, 1))?
            .await?;
        assert_eq!(host.try_read()?[0], round + 1);
    }
    Ok(())
}

#[tokio::test]
async fn work_resolves_in_order_while_events_are_recycled() -> Result<()> {
    let rig = Rig::new().await;
    let queue = &rig.queue;
    let stream = rig.stream();
    for round in 0..30 {
        let first = queue.try_submit(|s| rig.kernels.echo(s, round))?;
        let first_fence = first.fence();
        let hold = stream.hold();
        let mut second = queue.try_submit(|s| stream.join(s))?;
        assert_eq!(first.await?, round);
        assert_pending(&mut second);
        assert!(first_fence.is_done()? && !second.fence().is_done()?);
        drop(hold);
        second.await?;
    }
    Ok(())
}
