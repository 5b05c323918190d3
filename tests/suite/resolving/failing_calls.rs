//! Any driver call may fail without losing room, an event or a buffer.

use std::time::Duration;

use cuda_await::sim::Simulator;
use cuda_await::{ErrorKind, Gpu, Owned, Result};

use crate::rig::kernels::{Kernels, PTX, simulator};
use crate::rig::*;

fn small() -> cuda_await::GpuBuilder {
    Gpu::builder().room(16).on_error(|_| ())
}

/// Makes every kind of driver call.
async fn tour(gpu: &Gpu, simulator: &Simulator, drops: &Drops) -> Result<()> {
    let token = Owned::new(drops.token());
    let kernels = Kernels::of(gpu.load(PTX).await?)?;
    gpu.compile("__global__ void empty() {}").await?;
    let first = gpu.queue().await?;
    let second = gpu.queue().await?;
    let mut x = first.upload(&[1, 2]).await?;
    let mut host = gpu.host_buffer(2).await?;
    let graph = first.capture(|s| kernels.add(s, &mut x, 2, 1)).await?;
    let hold = simulator.hold(&first);
    let replay = first.try_submit(|s| Ok((s.time()?, s.replay(&graph)?, token)))?;
    let rest = second.try_submit(|s| {
        s.alloc_zeroed::<u8>(1)?;
        Ok((
            s.chain(replay)?,
            kernels.sum(s, &x, 2)?,
            s.download(&x, &mut host)?,
        ))
    })?;
    drop(hold);
    let (_, total, view) = rest.await?;
    assert_eq!((total, &*view), (5, &[2, 3][..]));
    let stream = simulator.stream(gpu)?;
    gpu.when(&stream, ()).await?;
    gpu.when(&stream.record_event()?, ()).await?;
    second.run(|s| s.join(&stream)).await?;
    gpu.check_health().await?;
    gpu.trim().await
}

#[tokio::test]
async fn each_call_fails_in_turn_at_each_of_its_uses() {
    let clean = simulator();
    tour(
        &small().simulated(&clean).await.unwrap(),
        &clean,
        &Drops::default(),
    )
    .await
    .unwrap();
    eventually(0, || clean.live_objects()).await;
    assert!(clean.calls().len() >= 24, "{:?}", clean.calls());

    // A failed query is a fault, which has its own tests.
    for (call, uses) in clean
        .calls()
        .into_iter()
        .filter(|call| call.0 != "cuEventQuery")
    {
        for skip in 0..uses {
            let simulator = simulator();
            let drops = Drops::default();
            simulator.fail_call(call, skip, UNKNOWN_ERROR);
            let named = |error: cuda_await::Error| {
                assert!(error.to_string().contains(call), "{call} {skip}: {error}");
                assert_eq!(error.driver_code(), Some(UNKNOWN_ERROR));
            };
            let gpu = small().simulated(&simulator);
            if let Ok(gpu) = gpu.await.map_err(named) {
                let _ = promptly(tour(&gpu, &simulator, &drops))
                    .await
                    .map_err(named);
                eventually((0, 0), || (gpu.stats().in_flight, gpu.stats().pinned_bytes)).await;
                eventually((0, 1), || (gpu.stats().device_bytes, drops.count())).await;
                assert_all_room_is_back(&gpu, &simulator).await;
            }
            // Only what the failed call itself was to destroy may be left.
            let frees = ["Destroy", "Free", "Unload"]
                .iter()
                .any(|verb| call.contains(verb));
            eventually(true, || simulator.live_objects() <= usize::from(frees)).await;
        }
    }
}

async fn assert_all_room_is_back(gpu: &Gpu, simulator: &Simulator) {
    // The planned failure may not have been used up.
    let Ok(queue) = gpu.queue().await else { return };
    let _hold = simulator.hold(&queue);
    let full = |_: &_| {
        queue
            .try_submit(|_| Ok(()))
            .is_err_and(|error| error.kind() == ErrorKind::Full)
    };
    assert!((0..).find(full).unwrap() >= 16);
}

#[tokio::test]
async fn nothing_is_released_early_when_the_record_fails() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let drops = Drops::default();
    let mut host = rig.gpu.host_buffer(1).await?;
    let hold = rig.hold(&rig.queue).await;
    rig.keep_failing("cuEventRecord", 3, UNKNOWN_ERROR);
    let refused = rig
        .queue
        .try_submit(|s| Ok((s.fill(&mut host, 4)?, Owned::new(drops.token()))));
    assert_error(refused, ErrorKind::Driver, "cuEventRecord");
    eventually(4, || rig.sim().calls()["cuEventRecord"]).await;
    rig.settle().await;
    assert_error(host.try_read(), ErrorKind::Busy, "");
    assert_eq!(drops.count(), 0);
    drop(hold);
    assert_eq!(promptly(host.read()).await?, [4]);
    eventually(1, || drops.count()).await;
    Ok(())
}

#[tokio::test]
async fn what_a_failed_join_cannot_cover_is_leaked() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let drops = Drops::default();
    let stream = rig.stream();
    rig.sim().fail_call("cuStreamWaitEvent", 0, UNKNOWN_ERROR);
    let failed = rig.queue.run(|s| {
        s.keep(drops.token());
        stream.join(s)
    });
    assert_error(failed.await, ErrorKind::Driver, "cuStreamWaitEvent");
    assert_eq!(rig.gpu.shutdown(Duration::MAX).await.leaked_values, 1);
    assert_eq!(drops.count(), 0);
    Ok(())
}

#[tokio::test]
async fn memory_that_was_just_dropped_can_be_allocated_again() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.sim().set_memory(1000);
    for _ in 0..200 {
        rig.queue.run(|s| s.alloc_zeroed::<u8>(1000)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_failure_to_pin_is_reported_and_does_not_last() -> Result<()> {
    // More than one, because the pool tries again for a task that is slow to collect its error.
    const FAILURES: u64 = 16;
    const OUT_OF_MEMORY: u32 = 2;
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.keep_failing("cuMemHostAlloc", FAILURES, OUT_OF_MEMORY);
    let calls = || rig.sim().calls()["cuMemHostAlloc"];
    let last_failure = calls() + FAILURES;
    let mut taken = rig.gpu.host_buffer::<u8>(1).await;
    loop {
        assert_error(taken, ErrorKind::OutOfMemory, "pinning");
        taken = rig.gpu.host_buffer::<u8>(1).await;
        if calls() > last_failure {
            return taken.map(drop);
        }
    }
}

#[tokio::test]
async fn a_device_without_memory_pools_works() -> Result<()> {
    const NOT_SUPPORTED: u32 = 801;
    let simulator = simulator();
    simulator.fail_call("cuMemPoolCreate", 0, NOT_SUPPORTED);
    let gpu = Gpu::simulated(&simulator).await?;
    assert!(simulator.calls().contains_key("cuMemPoolCreate"));
    promptly(tour(&gpu, &simulator, &Drops::default())).await?;

    let queue = gpu.queue().await?;
    let sent = vec![7_u8; 3 << 20];
    let x = queue.upload(&sent).await?;
    let zeros = queue.run(|s| s.alloc_zeroed::<u32>(2)).await?;
    assert!(queue.download(&x).await? == sent);
    assert_eq!(queue.download(&zeros).await?, [0, 0]);
    drop((x, zeros));
    eventually(0, || gpu.stats().device_bytes).await;
    drop((queue, gpu));
    eventually(0, || simulator.live_objects()).await;
    assert_eq!(simulator.calls().get("cuMemAllocFromPoolAsync"), None);
    Ok(())
}
