//! Our buffers and streams in cudarc's hands.

use cuda_await::ErrorKind::InvalidInput;
use cuda_await::Result;
use cudarc::driver::PushKernelArg;

use crate::rig::device::{DEVICE, ONE, context};
use crate::rig::*;

#[tokio::test]
#[ignore = "needs a GPU"]
async fn our_buffers_work_with_the_launch_builder() -> Result<()> {
    let rig = Rig::real().await;
    let sum = DEVICE.module.load_function("sum")?;
    let x = rig.queue.upload(&[1_u32, 2, 3]).await?;
    let total = rig.queue.run(|s| {
        let mut total = s.slot::<u32>()?;
        let part = x.slice(1..)?;
        let values = s.device_ref(&part)?;
        let mut target = s.device_mut(&mut total)?;
        let mut launch = s.stream()?.launch_builder(&sum);
        // SAFETY: the arguments are those of kernels.cu.
        unsafe { launch.arg(&values).arg(&2_u32).arg(&mut target).launch(ONE) }?;
        Ok(total)
    });
    assert_eq!(total.await?, 5);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_guard_given_to_another_stream_is_ordered_both_ways() -> Result<()> {
    let rig = Rig::real().await;
    for tracking in [true, false] {
        let stream = context(tracking).new_stream()?;
        let mut x = rig.queue.upload(&[1_u32]).await?;
        let mut y = rig.queue.upload(&[0_u32]).await?;
        let ours = rig.hold(&rig.queue).await;
        let theirs = DEVICE.hold(&stream);
        let mut total = rig.queue.try_submit(|s| {
            rig.kernels.add(s, &mut x, 1, 1)?;
            Ok(stream.memcpy_dtod(&s.device_ref(&x)?, &mut s.device_mut(&mut y)?)?)
        })?;
        // With tracking, free the foreign stream first. Without, free ours first.
        let (first, second): (Hold, Hold) = if tracking {
            (Box::new(theirs), ours)
        } else {
            (ours, Box::new(theirs))
        };
        drop(first);
        rig.settle().await;
        assert_pending(&mut total);
        drop(second);
        total.await?;
        assert_eq!(rig.queue.download(&y).await?, [2]);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn what_follows_in_the_closure_waits_for_a_use_on_another_stream() -> Result<()> {
    let rig = Rig::real().await;
    let first = context(true).new_stream()?;
    let second = context(false).new_stream()?;
    let add = DEVICE.module.load_function("add")?;
    let nested = rig.another_queue().await;
    let seven = first.clone_htod(&[7_u32])?;
    for next in [
        "our copy",
        "another stream",
        "our stream",
        "a launch",
        "another queue",
    ] {
        let mut x = rig.queue.upload(&[0_u32]).await?;
        let mut y = rig.queue.upload(&[0]).await?;
        let hold = DEVICE.hold(&first);
        let work = rig.queue.try_submit(|s| {
            let mut from = s.device_mut(&mut x)?;
            let mut to = s.device_mut(&mut y)?;
            first.memcpy_dtod(&seven, &mut from)?;
            match next {
                "our copy" => s.copy(&x, &mut y),
                "another stream" => Ok(second.memcpy_dtod(&from, &mut to)?),
                "our stream" => Ok(s.stream()?.memcpy_dtod(&from, &mut to)?),
                "a launch" => {
                    let mut launch = s.stream()?.launch_builder(&add);
                    // SAFETY: the arguments are those of kernels.cu.
                    unsafe { launch.arg(&mut from).arg(&1_u32).arg(&1_u32).launch(ONE) }?;
                    s.copy(&x, &mut y)
                }
                _ => nested.try_submit(|inner| inner.copy(&x, &mut y)).map(drop),
            }
        })?;
        rig.settle().await;
        drop(hold);
        work.await?;
        let expected = 7 + u32::from(next == "a launch");
        assert_eq!(rig.queue.download(&y).await?, [expected], "{next}");
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_guard_that_leaves_a_capture_fails_it_and_is_covered() -> Result<()> {
    let rig = Rig::real().await;
    let stream = DEVICE.context.new_stream()?;
    let mut x = rig.queue.upload(&[1_u32]).await?;
    let hold = DEVICE.hold(&stream);
    let graph = rig
        .queue
        .capture(|s| Ok(stream.memset_zeros(&mut s.device_mut(&mut x)?)?));
    assert_error(graph.await, InvalidInput, "another stream");

    // cudarc's call went ahead outside the graph, so the next use waits for it.
    let mut total = rig.queue.try_submit(|s| rig.kernels.sum(s, &x, 1))?;
    rig.settle().await;
    assert_pending(&mut total);
    drop(hold);
    assert_eq!(total.await?, 0);
    assert_eq!(rig.gpu.stats().leaked_bytes, 0);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_buffer_read_outside_a_capture_stays_usable() -> Result<()> {
    let rig = Rig::real().await;
    let stream = DEVICE.context.new_stream()?;
    let mut weights = rig.queue.upload(&[1_u32]).await?;
    let mut theirs = stream.alloc_zeros::<u32>(1)?;
    let hold = DEVICE.hold(&stream);
    let graph = rig
        .queue
        .capture(|s| Ok(stream.memcpy_dtod(&s.device_ref(&weights)?, &mut theirs)?));
    assert_error(graph.await, InvalidInput, "another stream");

    // cudarc's copy went ahead outside the graph, so a write waits for it.
    let mut overwritten = rig.queue.try_submit(|s| s.fill(&mut weights, 2))?;
    rig.settle().await;
    assert_pending(&mut overwritten);
    drop(hold);
    overwritten.await?;
    assert_eq!(stream.clone_dtoh(&theirs)?, [1]);
    assert_eq!(rig.queue.download(&weights).await?, [2]);
    let stats = rig.gpu.stats();
    assert_eq!((stats.leaked_bytes, stats.leaked_values), (0, 0));
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_guard_that_another_context_copies_is_leaked() -> Result<()> {
    let rig = Rig::real().await;
    let elsewhere = rig.another_gpu().await;
    let stream = elsewhere.context()?.new_stream()?;
    let x = rig.queue.upload(&[1_u32]).await?;
    let mut slice = stream.alloc_zeros::<u32>(1)?;
    let copied = rig.queue.run(|s| {
        // Whether the driver takes the copy makes no difference.
        let _ = stream.memcpy_dtod(&s.device_ref(&x)?, &mut slice);
        Ok(())
    });
    assert_error(copied.await, InvalidInput, "another context");
    assert_eq!(rig.gpu.stats().leaked_bytes, 4);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_queue_whose_stream_other_code_captures_takes_no_work() -> Result<()> {
    use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    let rig = Rig::real().await;
    let stream = Stream::Real(stream_of(&rig.queue).await);
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED);
    assert_error(
        rig.queue.run(|_| Ok(())).await,
        InvalidInput,
        "being captured",
    );
    stream.end_capture_and_replay();
    assert_eq!(rig.queue.run(|s| rig.kernels.echo(s, 1)).await?, 1);
    Ok(())
}

/// NCCL enqueues a group's calls at the group's end. A hold in between stands for their duration.
#[tokio::test]
#[ignore = "needs a GPU"]
async fn the_closures_end_covers_nccl_calls_that_are_grouped_on_another_stream() -> Result<()> {
    use cudarc::nccl::{Comm, ReduceOp, group_end, group_start};
    let rig = Rig::real().await;
    for is_default in [true, false] {
        let stream = match is_default {
            true => context(false).default_stream(),
            false => context(false).new_stream()?,
        };
        let comm = Comm::from_devices(vec![stream.clone()]).unwrap().remove(0);
        let x = rig.queue.upload(&[1.0_f32, 2.0]).await?;
        let mut y = rig.queue.alloc_zeroed::<f32>(2).await?;
        let mut hold = None;
        let mut reduced = rig.queue.try_submit(|s| {
            let from = s.device_ref(&x)?;
            let mut to = s.device_mut(&mut y)?;
            group_start().unwrap();
            comm.all_reduce(&from, &mut to, &ReduceOp::Sum).unwrap();
            hold = Some(DEVICE.hold(&stream));
            group_end().unwrap();
            // cudarc lends any other stream only for the length of its call.
            if is_default { Ok(()) } else { s.join(&stream) }
        })?;
        rig.settle().await;
        assert_pending(&mut reduced);
        drop(hold);
        reduced.await?;
        assert_eq!(rig.queue.download(&y).await?, [1.0, 2.0]);
    }
    Ok(())
}
