//! Shutting down, and dropping the last handle.

use std::time::Duration;

use cuda_await::ErrorKind::Shutdown;
use cuda_await::{Gpu, Owned, Result};

use crate::rig::kernels::{Kernels, PTX, simulator};
use crate::rig::*;

#[tokio::test]
async fn shutdown_stops_admission_drains_and_frees() -> Result<()> {
    let rig = Rig::with(Gpu::builder().room(2).pinned_limit(256)).await;
    let drops = Drops::default();
    let gpu = rig.gpu.clone();
    let host = rig.gpu.host_buffer::<u8>(256).await?;
    let stream = rig.stream();
    let hold = rig.hold(&rig.queue).await;
    let in_flight = rig.queue.try_submit(|s| rig.kernels.echo(s, 1))?;
    drop(
        rig.queue
            .try_submit(|_| Ok(Owned::new((host, drops.token()))))?,
    );
    let for_room = tokio::spawn(rig.queue.run::<_, ()>(|_| unreachable!()));
    let for_bytes = tokio::spawn(async move { gpu.host_buffer::<u8>(1).await });
    eventually(2, || rig.gpu.stats().waiting).await;

    let mut shutdown = Box::pin(rig.gpu.shutdown(Duration::MAX));
    assert_pending(&mut shutdown);
    assert_error(promptly(for_room).await.unwrap(), Shutdown, "shut down");
    assert_error(promptly(for_bytes).await.unwrap(), Shutdown, "shut down");
    assert_error(rig.queue.try_submit(|_| Ok(())), Shutdown, "");
    assert_error(rig.gpu.check_health().await, Shutdown, "");
    assert_error(
        stream.when(&rig.gpu, Owned::new(drops.token())).await,
        Shutdown,
        "",
    );
    assert_eq!(rig.gpu.faulted().await.kind(), Shutdown);
    assert_pending(&mut shutdown);

    drop(hold);
    assert_eq!(in_flight.await?, 1);
    let report = promptly(shutdown).await;
    assert_eq!(
        (report.unfinished, report.leaked_bytes, report.leaked_values),
        (0, 0, 0)
    );
    assert_eq!(drops.count(), 2);
    assert_eq!(rig.gpu.stats().pinned_reserved_bytes, 0);
    assert!(rig.errors().is_empty());
    Ok(())
}

#[tokio::test]
async fn at_the_deadline_waiters_fail_and_what_is_in_use_leaks() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let mut host = rig.gpu.host_buffer::<u8>(10).await?;
    let _hold = rig.hold(&rig.queue).await;
    let stuck = rig
        .queue
        .try_submit(|s| Ok((s.fill(&mut host, 1)?, Owned::new(drops.token()))))?;
    let waiter = tokio::spawn(stuck);
    let report = promptly(rig.gpu.shutdown(Duration::from_millis(1))).await;
    assert_eq!(
        (report.unfinished, report.leaked_bytes, report.leaked_values),
        (1, 10, 1)
    );
    assert_error(
        promptly(waiter).await.unwrap(),
        Shutdown,
        "before this work finished",
    );
    assert_error(host.try_read(), Shutdown, "");
    rig.settle().await;
    assert_eq!(drops.count(), 0);
    Ok(())
}

#[tokio::test]
async fn device_memory_in_use_at_the_deadline_outlives_its_buffer() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let mut buffer = rig.queue.upload(&[0_u32; 10]).await?;
    let _hold = rig.hold(&rig.queue).await;
    drop(rig.queue.try_submit(|s| s.fill(&mut buffer, 1))?);
    let report = promptly(rig.gpu.shutdown(Duration::from_millis(1))).await;
    assert_eq!(report.leaked_bytes, 40);
    drop(buffer);
    rig.settle().await;
    assert_eq!(rig.gpu.stats().device_bytes, 40);
    Ok(())
}

#[tokio::test]
async fn the_deadline_holds_if_the_future_is_dropped() -> Result<()> {
    let rig = Rig::new().await;
    let _hold = rig.hold(&rig.queue).await;
    let stuck = rig.queue.try_submit(|_| Ok(()))?;
    let _ = futures::poll!(Box::pin(rig.gpu.shutdown(Duration::from_millis(1))));
    assert_error(promptly(stuck).await, Shutdown, "");
    Ok(())
}

#[tokio::test]
async fn the_last_handle_may_drop_inside_a_payload() -> Result<()> {
    let simulator = simulator();
    let drops = Drops::default();
    let gpu = Gpu::simulated(&simulator).await?;
    let kernels = Kernels::of(gpu.load(PTX).await?)?;
    let queue = gpu.queue().await?;
    let host = gpu.host_buffer::<u8>(1).await?;
    let hold = simulator.hold_all();
    let survivor = gpu.submit(|s| kernels.echo(s, 5)).await?;
    drop(queue.try_submit(|_| {
        Ok(Owned::new((
            gpu,
            queue.clone(),
            host,
            kernels,
            drops.token(),
        )))
    })?);
    drop((queue, hold));
    assert_eq!(promptly(survivor).await?, 5);
    eventually((1, 0), || (drops.count(), simulator.live_objects())).await;
    Ok(())
}

#[tokio::test]
async fn a_spare_slot_does_not_keep_its_queue() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.settle().await;
    let before = rig.sim().live_objects();
    let queue = rig.another_queue().await;
    assert_eq!(queue.run(|s| rig.kernels.echo(s, 1)).await?, 1);
    drop(queue);
    eventually(before, || rig.sim().live_objects()).await;
    Ok(())
}

#[tokio::test]
async fn a_buffer_does_not_keep_the_queue_that_uploaded_it() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.settle().await;
    let before = rig.sim().live_objects();
    let mut kept = Vec::new();
    for number in 0..50 {
        kept.push(rig.another_queue().await.upload(&[number]).await?);
    }
    // One more spare stream may have been made, in place of the one that `rig.queue` took.
    eventually(true, || rig.sim().live_objects() <= before + kept.len() + 1).await;
    for (buffer, number) in kept.iter().zip(0..) {
        assert_eq!(rig.queue.download(buffer).await?, [number]);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn dropping_the_last_handle_leaves_no_thread() -> Result<()> {
    if child_role().is_none() {
        run_child(|| (), "alone");
        return Ok(());
    }
    let ours = || {
        let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let names =
            threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("comm")).ok());
        names.filter(|name| name.starts_with("gpu-")).count()
    };
    let gpu = if on_gpu() {
        Gpu::open(0).await?
    } else {
        Gpu::simulated(&simulator()).await?
    };
    let kernels = Kernels::of(gpu.load(PTX).await?)?;
    let queue = gpu.queue().await?;
    queue.offload(move |s| kernels.echo(s, 1)).await?;
    drop(gpu.submit(|s| s.alloc_zeroed::<u8>(1)).await?);
    eventually(true, || ours() >= 6).await;
    drop((gpu, queue));
    eventually(0, ours).await;
    Ok(())
}
