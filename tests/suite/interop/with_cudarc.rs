//! cudarc's slices, functions and streams, with its event tracking on and off.

use std::sync::Arc;

use cuda_await::ErrorKind::InvalidInput;
use cuda_await::{Gpu, LaunchConfig, Owned, RawEvent, RawStream, Result};
use cudarc::driver::{DevicePtr, result, sys};

use crate::rig::device::{DEVICE, context};
use crate::rig::kernels::one;
use crate::rig::*;

#[tokio::test]
#[ignore = "needs a GPU"]
async fn cudarc_slices_and_functions_work_with_our_launches() -> Result<()> {
    let rig = Rig::real().await;
    let add = rig
        .gpu
        .adopt_function(DEVICE.module.load_function("add")?)
        .await?;
    for tracking in [true, false] {
        let stream = context(tracking).new_stream()?;
        let ten = stream.clone_htod(&[10_u32])?;
        let mut slice = stream.alloc_zeros::<u32>(1)?;
        let theirs = DEVICE.hold(&stream);
        let ours = rig.hold(&rig.queue).await;
        stream.memcpy_dtod(&ten, &mut slice)?;
        // An error that an earlier drop stored is neither lost nor taken for ours.
        let stored = Err(result::DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE));
        stream.context().record_err::<()>(stored);
        // SAFETY: the arguments are those of kernels.cu.
        drop(
            rig.queue
                .try_submit(|s| unsafe { s.launch(&add, one(), (&mut slice, 5_u32, 1_u32)) })?,
        );
        assert_eq!(stream.context().check_err(), stored);
        let copy = Arc::new(stream.clone_dtod(&slice)?);
        drop(slice);
        let (first, second): (Hold, Hold) = if tracking {
            (Box::new(theirs), ours)
        } else {
            (ours, Box::new(theirs))
        };
        drop(first);
        rig.settle().await;
        drop(second);
        assert_eq!(rig.another_queue().await.download(&copy).await?, [15]);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn occupancy_is_what_the_driver_would_answer() -> Result<()> {
    let rig = Rig::real().await;
    let mut rng = fastrand::Rng::with_seed(1);
    for name in ["empty", "evaluate", "reverse"] {
        let load = || DEVICE.module.load_function(name);
        let ours = rig.gpu.adopt_function(load()?).await?;
        let theirs = load()?;
        for _ in 0..20_000 {
            let most_threads = ours.max_threads() >> rng.u32(..5);
            let threads = rng.u32(1..=most_threads);
            let bytes = rng.u32(..=ours.max_shared_memory());
            assert_eq!(
                ours.occupancy(LaunchConfig::new(1, threads).with_shared_memory(bytes))?,
                theirs.occupancy_max_active_blocks_per_multiprocessor(threads, bytes as _, None)?,
                "{name} with {threads} threads and {bytes} bytes"
            );
        }
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_shared_slice_outlives_a_cancelled_copy() -> Result<()> {
    let rig = Rig::real().await;
    let slice = Arc::new(DEVICE.context.default_stream().clone_htod(&[4_u32])?);
    let mut host = rig.gpu.host_buffer(1).await?;
    let weak = Arc::downgrade(&slice);
    let hold = rig.hold(&rig.queue).await;
    drop(rig.queue.try_submit(|s| s.download(&slice, &mut host))?);
    drop(slice);
    rig.settle().await;
    assert_eq!(weak.strong_count(), 1);
    drop(hold);
    assert_eq!(host.read().await?, [4]);
    eventually(0, || weak.strong_count()).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_slice_converts_to_a_buffer_and_back_without_a_copy() -> Result<()> {
    let rig = Rig::real().await;
    for tracking in [true, false] {
        let stream = context(tracking).new_stream()?;
        let seven = stream.clone_htod(&[7_u32])?;
        let mut slice = stream.alloc_zeros::<u32>(1)?;
        let address = slice.device_ptr(&stream).0;
        let hold = DEVICE.hold(&stream);
        stream.memcpy_dtod(&seven, &mut slice)?;
        let mut buffer = rig.gpu.adopt_slice(slice)?;
        drop(
            rig.queue
                .try_submit(|s| rig.kernels.add(s, &mut buffer, 1, 1))?,
        );
        rig.settle().await;
        drop(hold);
        let hold = rig.hold(&rig.queue).await;
        drop(
            rig.queue
                .try_submit(|s| rig.kernels.add(s, &mut buffer, 1, 1))?,
        );
        let slice = buffer.into_cudarc(&stream)?;
        let copy = stream.clone_dtod(&slice)?;
        rig.settle().await;
        drop(hold);
        assert_eq!(
            (slice.device_ptr(&stream).0, stream.clone_dtoh(&copy)?),
            (address, vec![9])
        );
        assert_eq!(rig.gpu.stats().device_bytes, 0);

        let mut ours = rig.queue.upload(&[3_u32]).await?;
        let graph = rig.queue.capture(|s| s.fill(&mut ours, 1)).await?;
        let ours = ours.into_cudarc(&stream).unwrap_err().value;
        drop(graph);
        assert_eq!(stream.clone_dtoh(&ours.into_cudarc(&stream)?)?, [3]);
        drop(rig.gpu.adopt_slice(slice)?);
    }
    let elsewhere = Gpu::simulated(&Default::default()).await?;
    let refused = elsewhere.adopt_slice(DEVICE.context.default_stream().alloc_zeros::<u8>(2)?);
    assert_eq!(refused.unwrap_err().value.len(), 2);
    rig.settle().await;
    assert!(rig.errors().is_empty(), "{:?}", rig.errors());
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "needs a GPU"]
async fn the_per_thread_stream_is_that_of_the_thread_that_launched() -> Result<()> {
    let rig = Rig::real().await;
    let stream = DEVICE.context.per_thread_stream();
    assert_error(
        rig.gpu.adopt_stream(stream.clone()),
        InvalidInput,
        "another stream on each thread",
    );
    let slice = Arc::new(stream.alloc_zeros::<u8>(1)?);
    assert_error(
        rig.queue.download(&slice).await,
        InvalidInput,
        "adopt_slice",
    );
    let gpu = rig.gpu.clone();
    let task = tokio::spawn(async move {
        let mut moves = 0;
        while moves < 5 {
            let thread = std::thread::current().id();
            let hold = DEVICE.hold(&stream);
            let mut when = gpu.when(&stream, ());
            let mut joined = gpu.submit(|s| s.join(&stream)).await?;
            // The worker is handed over, so the task goes on elsewhere.
            tokio::task::block_in_place(|| std::thread::sleep(std::time::Duration::from_millis(2)));
            tokio::task::yield_now().await;
            moves += usize::from(std::thread::current().id() != thread);
            assert_pending(&mut when);
            assert_pending(&mut joined);
            drop(hold);
            futures::try_join!(when, joined)?;
        }
        Ok(())
    });
    promptly(task).await.unwrap()
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn the_legacy_stream_is_awaited_and_adopted() -> Result<()> {
    let rig = Rig::real().await;
    let stream = DEVICE.context.default_stream();
    let queue = rig.gpu.adopt_stream(stream.clone())?;
    let zeros = stream.alloc_zeros::<u8>(3)?;
    let hold = DEVICE.hold(&stream);
    let mut when = rig.gpu.when(&stream, Owned::new(zeros));
    let mut work = queue.try_submit(|s| rig.kernels.echo(s, 1))?;
    rig.settle().await;
    assert_pending(&mut when);
    assert_pending(&mut work);
    drop(hold);
    assert_eq!((when.await?.len(), work.await?), (3, 1));
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn raw_handles_are_used_and_never_destroyed() -> Result<()> {
    let _rig = Rig::real().await;
    let stream = DEVICE.context.new_stream()?;
    // SAFETY: the context is never destroyed, and the stream and the event outlive their uses.
    unsafe {
        let gpu = Gpu::builder().adopt_raw(DEVICE.context.cu_ctx()).await?;
        let queue = gpu.adopt_stream(RawStream::new(stream.cu_stream()))?;
        let hold = DEVICE.hold(&stream);
        let event = stream.record_event(None)?;
        let mut waits = [
            gpu.when(RawEvent::new(event.cu_event()), ()),
            gpu.when(RawStream::new(stream.cu_stream()), ()),
            queue.try_submit(|s| s.stream().map(drop))?,
        ];
        waits.iter_mut().for_each(assert_pending);
        drop(hold);
        futures::future::try_join_all(waits).await?;
        gpu.shutdown(std::time::Duration::MAX).await;
    }
    _rig.settle().await;
    assert_eq!(stream.clone_dtoh(&stream.clone_htod(&[1_u8])?)?, [1]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn the_threads_context_and_capture_mode_are_left_as_found() -> Result<()> {
    use sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as LOCAL;
    let rig = Rig::real().await;
    let stream = DEVICE.context.new_stream()?;
    let mut mode = LOCAL;
    // SAFETY: a thread may have no context, and the mode is one of the driver's.
    unsafe {
        result::ctx::set_current(std::ptr::null_mut())?;
        sys::cuThreadExchangeStreamCaptureMode(&mut mode).result()?;
    }
    let (mut x, _) = (
        rig.queue.upload(&[1]).await?,
        rig.kernels.module.kernel("add")?,
    );
    rig.gpu
        .run(|s| Ok((s.time()?, rig.kernels.sum(s, &x, 1)?)))
        .await?;
    rig.queue
        .run(|s| Ok(stream.memset_zeros(&mut s.device_mut(&mut x)?)?))
        .await?;
    rig.gpu.when(&stream, ()).await?;
    rig.queue.fence().order_before(&stream)?;
    drop(x);
    // SAFETY: as above.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result()?;
    assert_eq!((result::ctx::get_current()?, mode), (None, LOCAL));
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn an_adopted_stream_outlives_every_view_of_it() -> Result<()> {
    let rig = Rig::real().await;
    for keep_view in [false, true] {
        let context = context(true);
        let stream = Arc::into_inner(context.new_stream()?).unwrap();
        let queue = rig.gpu.adopt_stream(stream)?;
        let view = Some(stream_of(&queue).await).filter(|_| keep_view);
        drop(queue);
        rig.settle().await;
        // A stream holds its context.
        eventually(1 + usize::from(keep_view), || Arc::strong_count(&context)).await;
        if let Some(view) = view {
            assert_eq!(view.clone_dtoh(&view.clone_htod(&[1_u8])?)?, [1]);
        }
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_host_buffer_is_busy_until_cudarcs_copy_of_it_ends() -> Result<()> {
    use cuda_await::ErrorKind::Busy;
    let rig = Rig::real().await;
    for tracking in [true, false] {
        let stream = context(tracking).new_stream()?;
        let mut slice = stream.clone_htod(&[1_u32, 2])?;
        let mut host = rig.gpu.host_buffer::<u32>(2).await?;

        let hold = DEVICE.hold(&stream);
        stream.memcpy_dtoh(&slice, &mut host)?;
        rig.settle().await;
        assert_error(host.try_read(), Busy, "");
        let sum = rig.queue.try_submit(|s| rig.kernels.sum(s, &host, 2))?;
        drop(hold);
        assert_eq!((sum.await?, host.read().await?), (3, &[1, 2][..]));

        let hold = rig.hold(&rig.queue).await;
        drop(rig.queue.try_submit(|s| s.fill(&mut host, 7))?);
        stream.memcpy_htod(&host, &mut slice)?;
        drop(host);
        rig.settle().await;
        assert!(rig.gpu.stats().pinned_bytes > 0);
        drop(hold);
        assert_eq!(stream.clone_dtoh(&slice)?, [7, 7]);
        eventually(0, || rig.gpu.stats().pinned_bytes).await;
    }
    Ok(())
}
