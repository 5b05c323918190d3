//! Loads and unloads beside other work.

use std::time::Duration;

use cuda_await::{ErrorKind, Gpu, GpuFuture, Queue, Result, sim};
use futures::FutureExt;
use futures::future::try_join_all;

use crate::rig::kernels::PTX;
use crate::rig::*;

const LOAD: &str = "cuModuleLoadDataEx";

fn launch(rig: &Rig, queue: &Queue) -> Result<GpuFuture<()>> {
    queue.try_submit(|s| rig.kernels.empty(s))
}

fn is_held(rig: &Rig, queue: &Queue) -> bool {
    launch(rig, queue).is_err_and(|error| error.kind() == ErrorKind::Full)
}

/// Polls a load until it waits for the device.
async fn start(rig: &Rig, load: &mut (impl Future + Unpin)) {
    for _ in 0..3 {
        assert_pending(load);
        rig.settle().await;
    }
}

#[tokio::test]
async fn a_load_beside_a_long_kernel_holds_nobody_and_ends_with_it() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let stream = rig.stream();
    let hold = rig.hold_watched(&rig.queue).await;
    let before = rig.calls(LOAD);
    let mut load = rig.gpu.load(PTX).boxed();
    start(&rig, &mut load).await;

    launch(&rig, &other)?.await?;
    promptly(stream.when(&rig.gpu, ())).await?;
    promptly(other.capture(|s| rig.kernels.empty(s))).await?;
    promptly(rig.gpu.queue()).await?;
    assert_eq!(rig.calls(LOAD), before);
    assert_pending(&mut load);
    rig.release(hold).await;
    promptly(load).await?.kernel("empty").map(drop)
}

#[tokio::test]
async fn a_dropped_load_is_never_made() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let hold = rig.hold_watched(&rig.queue).await;
    let before = rig.calls(LOAD);
    let mut load = rig.gpu.load(PTX).boxed();
    start(&rig, &mut load).await;
    drop(load);
    rig.settle().await;
    launch(&rig, &other)?.await?;
    rig.release(hold).await;
    rig.assert_usable().await?;
    assert_eq!(rig.calls(LOAD), before);
    Ok(())
}

/// Makes `rig.queue` an hour deep, with one submission that is ahead of a load and one behind it.
/// Returns once the first has ended.
async fn deep_queue(rig: &Rig, load: &mut (impl Future + Unpin)) -> Result<sim::Hold> {
    let hold = rig.sim().hold(&rig.queue);
    let ahead = launch(rig, &rig.queue)?;
    start(rig, load).await;
    rig.sim().advance(Duration::from_secs(3600)).await;
    drop(launch(rig, &rig.queue)?);
    hold.step();
    ahead.await?;
    rig.settle().await;
    Ok(hold)
}

#[tokio::test]
async fn a_deep_queue_drains_while_shallow_ones_go_on() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let shallow = [rig.high_queue().await, rig.another_queue().await];
    let mut load = rig.gpu.load(PTX).boxed();
    let hold = deep_queue(&rig, &mut load).await?;
    assert!(is_held(&rig, &rig.queue));
    for queue in &shallow {
        launch(&rig, queue)?.await?;
    }
    assert_pending(&mut load);
    hold.step();
    promptly(load).await?;
    assert!(!is_held(&rig, &rig.queue));
    Ok(())
}

#[tokio::test]
async fn a_queue_that_does_not_drain_is_let_go_and_the_load_tries_again() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let mut load = rig.gpu.load(PTX).boxed();
    let hold = deep_queue(&rig, &mut load).await?;
    assert!(is_held(&rig, &rig.queue));
    rig.sim().advance(Duration::from_secs(3 * 3600)).await;
    assert!(!is_held(&rig, &rig.queue));
    assert_pending(&mut load);
    drop(hold);
    promptly(load).await.map(drop)
}

#[tokio::test]
async fn dropping_a_load_lets_go_of_the_queues_that_it_held() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let mut load = rig.gpu.load(PTX).boxed();
    let _hold = deep_queue(&rig, &mut load).await?;
    assert!(is_held(&rig, &rig.queue));
    drop(load);
    rig.settle().await;
    assert!(!is_held(&rig, &rig.queue));
    Ok(())
}

#[tokio::test]
async fn loads_that_wait_together_share_one_pause() -> Result<()> {
    // A pause ends early if its thread is descheduled for a few milliseconds, so this may take another try.
    for _ in 0..10 {
        let rig = Rig::simulated(Gpu::builder()).await;
        let before = rig.calls(LOAD).unwrap();
        let mut loads =
            try_join_all((0..3).map(|_| rig.gpu.load(".version 7.0 .entry tiny() {}"))).boxed();
        let hold = deep_queue(&rig, &mut loads).await?;
        // It is admitted after the first pause, and then stays in flight.
        let queue = rig.queue.clone();
        let next = tokio::spawn(async move { queue.submit(|_| Ok(())).await.map(drop) });
        hold.step();
        promptly(next).await.unwrap()?;
        if rig.calls(LOAD) == Some(before + 3) {
            assert_eq!(promptly(loads).await?.len(), 3);
            return Ok(());
        }
    }
    panic!("the loads never shared a pause")
}

#[tokio::test]
async fn a_shutdown_or_a_fault_ends_a_load_that_waits() -> Result<()> {
    for kind in [ErrorKind::Shutdown, ErrorKind::Faulted] {
        let rig = Rig::simulated(Gpu::builder()).await;
        let mut load = rig.gpu.load(PTX).boxed();
        let _hold = deep_queue(&rig, &mut load).await?;
        let mut shutdown = rig.gpu.shutdown(PATIENCE * 2).boxed();
        match kind {
            ErrorKind::Shutdown => assert_pending(&mut shutdown),
            _ => rig.fault(),
        }
        assert_eq!(promptly(load).await.unwrap_err().kind(), kind);
    }
    Ok(())
}

#[tokio::test]
async fn a_closure_may_wait_for_a_load() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let gpu = rig.gpu.clone();
    let load = move |_: &_| futures::executor::block_on(gpu.load(PTX)).map(drop);
    promptly(rig.queue.offload(load)).await
}

/// Keeps two kernels in flight on `rig.queue`, whenever it may.
async fn keep_busy(rig: &Rig) -> Result<()> {
    let mut last = rig.queue.submit(|s| rig.kernels.empty(s)).await?;
    loop {
        let next = rig.queue.submit(|s| rig.kernels.empty(s)).await?;
        std::mem::replace(&mut last, next).await?;
    }
}

#[tokio::test]
async fn a_dropped_module_is_unloaded_on_a_gpu_that_is_never_idle() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let module = rig.gpu.load(PTX).await?;
    let hold = rig.sim().hold(&rig.queue);
    drop(launch(&rig, &rig.queue)?);
    drop(module);
    // The next submission is always made before the last one ends.
    for round in 0.. {
        assert!(round < 5, "the queue was never held");
        rig.sim().advance(Duration::from_secs(10)).await;
        let held = is_held(&rig, &rig.queue);
        assert_eq!(rig.calls("cuModuleUnload"), Some(0));
        hold.step();
        rig.settle().await;
        if held {
            break;
        }
    }
    assert_eq!(rig.calls("cuModuleUnload"), Some(1));
    Ok(())
}

#[tokio::test]
async fn a_thousand_modules_on_a_busy_gpu_leave_nothing() -> Result<()> {
    const SOURCE: &str = r#"
        __device__ char ballast[16 << 20];
        extern "C" __global__ void touch() { ((volatile char *)ballast)[clock() % sizeof ballast] = 1; }"#;
    let rig = Rig::new().await;
    rig.twin("touch", |_| Ok(()));
    let other = rig.another_queue().await;
    let used = || match &rig.simulator {
        Some(simulator) => simulator.live_objects() << 24,
        None => {
            let (free, all) = device::DEVICE.context.mem_get_info().unwrap();
            all - free
        }
    };
    let one = async || {
        let touch = rig.gpu.compile(SOURCE).await?.kernel("touch")?;
        // SAFETY: it takes no arguments.
        let work = other.run(|s| unsafe { s.launch(&touch, kernels::one(), ()) });
        work.await
    };
    let all = async {
        let mut uses = Vec::new();
        for _ in 0..125 {
            try_join_all((0..8).map(|_| one())).await?;
            uses.push(used());
        }
        Ok(uses)
    };
    let uses: Result<Vec<_>> = tokio::select! {
        uses = all => uses,
        failed = keep_busy(&rig) => return failed,
    };
    let uses = uses?;
    let growth = uses.iter().max().unwrap() - uses[0];
    assert!(growth <= 32 << 24, "{} MiB", growth >> 20);
    Ok(())
}
