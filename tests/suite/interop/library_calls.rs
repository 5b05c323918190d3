//! `Submission::call`: the library on a GPU, and its twin on the simulator.

use std::time::Duration;

use cuda_await::ErrorKind::{Faulted, InvalidInput, Other};
use cuda_await::{DeviceBuffer, Error, Gpu, LaunchConfig, Result, Submission};
use tokio::time::Instant;

use crate::rig::*;

/// cudarc stands for the library.
fn copy_first(
    s: &Submission,
    from: &DeviceBuffer<u32>,
    to: &mut DeviceBuffer<u32>,
    len: usize,
) -> Result<()> {
    use cudarc::driver::{DevicePtr, DevicePtrMut, result::memcpy_dtod_async};
    assert!(len <= from.len().min(to.len()));
    // SAFETY: both have `len` elements.
    unsafe {
        s.call("copy_first", (from, to, len), |(from, mut to, len)| {
            let stream = s.stream()?;
            let from = from.device_ptr(stream);
            let to = to.device_ptr_mut(stream);
            memcpy_dtod_async(to.0, from.0, 4 * len, stream.cu_stream()).map_err(Error::from)
        })
    }
}

async fn rig_with_twin() -> Rig {
    let rig = Rig::new().await;
    rig.twin("copy_first", |call| {
        let len = call.value::<usize>(2)?;
        call.slice_mut::<u32>(1)?[..len].copy_from_slice(&call.slice(0)?[..len]);
        Ok(())
    });
    rig
}

#[tokio::test]
async fn a_call_is_ordered_by_its_operands_and_keeps_them() -> Result<()> {
    let rig = rig_with_twin().await;
    let queue = &rig.queue;
    let writer = rig.another_queue().await;
    let mut from = queue.upload(&[0; 3]).await?;
    let mut to = queue.upload(&[1; 3]).await?;
    let hold = rig.hold(&writer).await;
    drop(writer.try_submit(|s| s.fill(&mut from, 7))?);
    drop(queue.try_submit(|s| copy_first(s, &from, &mut to, 2))?);
    drop(from);
    let total = writer.try_submit(|s| rig.kernels.sum(s, &to, 3))?;
    rig.settle().await;
    drop(hold);
    assert_eq!(total.await?, 15);
    Ok(())
}

#[tokio::test]
async fn a_call_is_one_command_and_can_be_captured() -> Result<()> {
    let rig = rig_with_twin().await;
    let queue = &rig.queue;
    let mut from = queue.upload(&[1]).await?;
    let mut to = queue.upload(&[0]).await?;
    let mut calls = |s: &_, count| (0..count).try_for_each(|_| copy_first(s, &from, &mut to, 1));
    queue.run(|s| calls(s, 872)).await?;
    assert_error(
        queue.run(|s| calls(s, 873)).await,
        InvalidInput,
        "872 commands",
    );
    let graph = queue.capture(|s| calls(s, 1)).await?;
    for round in 2..5 {
        queue
            .run(|s| s.fill(&mut from, round).and(s.replay(&graph)))
            .await?;
        assert_eq!(queue.download(&to).await?, [round]);
    }
    Ok(())
}

#[tokio::test]
async fn a_failing_library_or_a_missing_twin_gives_an_error() -> Result<()> {
    let rig = Rig::new().await;
    // SAFETY: it does nothing.
    let called = rig
        .queue
        .run(|s| unsafe { s.call("gemm", (), |()| Err("no such shape")) });
    match on_gpu() {
        true => assert_error(called.await, Other, "no such shape"),
        false => assert_error(called.await, InvalidInput, "gemm"),
    }
    rig.assert_usable().await
}

#[tokio::test(start_paused = true)]
async fn a_twins_duration_may_depend_on_its_launch() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.twin("sleep", |_| Ok(()));
    rig.sim()
        .set_duration_with("sleep", |call| call.value(0).map(Duration::from_secs))
        .set_duration_with("empty", |launch| {
            Ok(Duration::from_secs(launch.config().grid.x.into()))
        });
    for (seconds, blocks) in [(5_u64, 1), (1, 30), (0, 2)] {
        let start = Instant::now();
        // SAFETY: neither touches memory.
        let both = rig.queue.run(|s| unsafe {
            s.call("sleep", (seconds,), |_| Err("it never runs here"))?;
            s.launch(&rig.kernels.empty, LaunchConfig::new(blocks, 1), ())
        });
        both.await?;
        assert_eq!(start.elapsed().as_secs(), seconds + u64::from(blocks));
    }
    // SAFETY: as above.
    let mistyped = rig
        .queue
        .run(|s| unsafe { s.call("sleep", (1_u8,), |_| Err("")) });
    assert_error(mistyped.await, Faulted, "duration");
    Ok(())
}
