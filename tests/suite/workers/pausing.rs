//! While a call of the crate's holds the driver's lock, tasks wait outside the driver.

use std::cell::Cell;

use cuda_await::{ErrorKind, Gpu, Queue, Result};
use futures::FutureExt;

use crate::rig::kernels::PTX;
use crate::rig::*;

const SOURCE: &str = r#"extern "C" __global__ void empty() {}"#;

/// Whether a launch is refused although there is room for it.
fn is_paused(rig: &Rig, queue: &Queue) -> bool {
    let launch = || queue.try_submit(|s| rig.kernels.empty(s));
    rig.gpu.stats().in_flight < 32 && launch().is_err_and(|error| error.kind() == ErrorKind::Full)
}

/// Polls a load until its section has begun, and it waits inside the driver for other code's work.
async fn until_inside_the_driver(rig: &Rig, load: &mut (impl Future + Unpin)) {
    promptly(async {
        while !is_paused(rig, &rig.queue) {
            assert_pending(load);
            rig.settle().await;
        }
    })
    .await;
    rig.settle().await;
}

#[tokio::test]
async fn a_load_that_waits_for_other_codes_work_blocks_no_bystander() -> Result<()> {
    let rig = Rig::new().await;
    let stream = rig.stream();
    // Unloading waits for the device too, so no module is dropped before the last hold has ended.
    let mut modules = Vec::new();
    for mut load in [rig.gpu.load(PTX).boxed(), rig.gpu.compile(SOURCE).boxed()] {
        let hold = stream.hold();
        until_inside_the_driver(&rig, &mut load).await;

        let ran = Cell::new(false);
        let mut bystander = rig.queue.run(|s| {
            ran.set(true);
            rig.kernels.echo(s, 1)
        });
        assert_pending(&mut bystander);
        assert_pending(&mut load);
        assert!(!ran.get());
        drop(hold);
        let (module, echoed) = promptly(futures::future::try_join(load, bystander)).await?;
        assert_eq!(echoed, 1);
        modules.push(module);
    }
    Ok(())
}

/// An unload that waits for the device blocks other threads' driver calls, so none may begin then.
#[tokio::test]
async fn a_dropped_module_is_unloaded_only_once_no_work_is_in_flight() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let module = rig.gpu.load(PTX).await?;
    let hold = rig.hold_watched(&rig.queue).await;
    drop(module);
    rig.settle().await;
    assert_eq!(rig.calls("cuModuleUnload").unwrap_or(0), 0);
    let bystander = other.run(|s| {
        s.stop_token()?;
        rig.kernels.echo(s, 1)
    });
    assert_eq!(promptly(bystander).await?, 1);
    rig.release(hold).await;
    eventually(1, || rig.calls("cuModuleUnload").unwrap_or(1)).await;
    Ok(())
}

/// The simulator cannot hold such a call, so it is repeated until a launch has met one.
async fn assert_pauses(call: impl AsyncFn(&Rig) -> Result<()>) -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let other = rig.another_queue().await;
    let mut met = false;
    let until_met = async {
        while !met {
            let mut call = Box::pin(call(&rig));
            while (&mut call).now_or_never().transpose()?.is_none() {
                met |= is_paused(&rig, &other);
                tokio::task::yield_now().await;
            }
            tokio::task::yield_now().await;
        }
        other.run(|s| rig.kernels.empty(s)).await
    };
    promptly(until_met).await
}

#[tokio::test]
async fn loading_pauses_admission() -> Result<()> {
    assert_pauses(async |rig| rig.gpu.load(PTX).await.map(drop)).await?;
    assert_pauses(async |rig| rig.gpu.compile(SOURCE).await.map(drop)).await
}

#[tokio::test]
async fn a_load_that_fails_or_is_cancelled_leaves_admission_open() -> Result<()> {
    let rig = Rig::new().await;
    assert!(rig.gpu.load("not PTX").await.is_err());
    rig.queue.try_submit(|s| rig.kernels.empty(s))?.await?;
    drop(rig.gpu.load(PTX).now_or_never());
    // Loads take turns, so the cancelled one has ended when this one has.
    promptly(rig.gpu.load(PTX)).await?;
    promptly(rig.queue.run(|s| rig.kernels.empty(s))).await
}

/// The simulator keeps the clock still while the crate's timers matter, and this one never ends.
#[tokio::test(start_paused = true)]
async fn a_dropped_module_does_not_make_a_paused_clock_wait_for_real_time() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let other = rig.another_queue().await;
    let module = rig.gpu.load(kernels::PTX).await?;
    let hold = rig.hold_watched(&rig.queue).await;
    drop(module);
    let before = rig.gpu.stats().queries;
    for _ in 0..20 {
        other.run(|s| rig.kernels.empty(s)).await?;
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
    // The poller asks about the held work every 2 ms of real time, or more often.
    let queries = rig.gpu.stats().queries - before;
    assert!(queries < 1000, "{queries}");
    rig.release(hold).await;
    Ok(())
}

/// On a GPU, a kernel's code would reach the device only behind that work, and every launch would wait for it.
#[tokio::test]
async fn a_load_is_whole_before_the_queues_that_it_held_go_on() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    for _ in 0..20 {
        let stream = rig.stream();
        let foreign = stream.hold();
        let mut load = Box::pin(rig.gpu.load(PTX));
        until_inside_the_driver(&rig, &mut load).await;

        let before = rig.calls("cuFuncLoad");
        drop(foreign);
        rig.queue.run(|_| Ok(())).await?;
        assert!(rig.calls("cuFuncLoad") > before);
        promptly(load).await?;
    }
    Ok(())
}
