//! A stream that several queues, or a queue and other code, use at once.

use std::sync::mpsc;

use cuda_await::ErrorKind::{Full, InvalidInput};
use cuda_await::{Gpu, Queue, Result};
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

use crate::rig::*;

fn adopt_twice(rig: &Rig, stream: &Stream) -> Result<(Queue, Queue)> {
    Ok((stream.adopt(&rig.gpu)?, stream.adopt(&rig.gpu)?))
}

#[tokio::test]
async fn two_queues_of_one_stream_share_a_turn_and_keep_their_names() -> Result<()> {
    let rig = Rig::new().await;
    let (first, second) = adopt_twice(&rig, &rig.stream())?;
    assert_ne!(first.name(), second.name());
    let outer = first.try_submit(|_| {
        assert_error(second.try_submit(|_| Ok(())), Full, second.name());
        Ok(())
    });
    outer?.await?;
    drop(first);
    assert_eq!(second.run(|s| rig.kernels.echo(s, 1)).await?, 1);
    Ok(())
}

#[tokio::test]
async fn two_queues_of_one_stream_share_a_timeline() -> Result<()> {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let (first, second) = adopt_twice(&rig, &stream)?;
    let hold = stream.hold();
    drop(first.try_submit(|s| rig.kernels.empty(s))?);
    let mut end = second.fence();
    rig.settle().await;
    assert_pending(&mut end);
    drop(hold);
    promptly(end).await
}

#[tokio::test]
async fn a_capture_takes_nothing_from_another_queue_of_its_stream() -> Result<()> {
    let rig = Rig::new().await;
    let (first, second) = adopt_twice(&rig, &rig.stream())?;
    let mut host = rig.gpu.host_buffer(1).await?;
    let mut x = first.upload(&[0]).await?;
    let (report, reported) = mpsc::channel();
    let (filling, filled) = mpsc::channel::<()>();
    let began = report.clone();
    let kernels = &rig.kernels;
    let target = &mut x;
    let mut capture = Box::pin(second.capture(move |s| {
        began.send(()).unwrap();
        filled.recv().unwrap_err();
        kernels.add(s, target, 1, 1)
    }));

    // The fill comes once the capture has either begun, and is still open, or been told to wait.
    let fill = first.try_submit(|s| {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let _polled = scopeguard::guard((), |()| report.send(()).unwrap());
                assert_pending(&mut capture);
            });
            reported.recv().unwrap();
            let result = s.fill(&mut host, 7_u32);
            drop(filling);
            result
        })
    });
    fill?.await?;
    assert_eq!(host.try_read()?, [7]);

    let graph = promptly(capture).await?;
    host.try_write()?.fill(0);
    second.run(|s| s.replay(&graph)).await?;
    assert_eq!(host.try_read()?, [0]);
    assert_eq!(first.download(&x).await?, [1]);
    Ok(())
}

#[tokio::test]
async fn a_foreign_capture_that_begins_inside_a_closure_leaks_what_it_held() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let stream = rig.stream();
    let queue = stream.adopt(&rig.gpu)?;
    let mut x = rig.queue.upload(&[0]).await?;
    let interrupted = queue.try_submit(|s| {
        s.keep(drops.token());
        s.fill(&mut x, 1_u32)?;
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED);
        s.fill(&mut x, 2)
    });
    assert_error(interrupted, InvalidInput, "captur");
    drop(x);
    // Their graph may write the buffer at any time from now on.
    stream.end_capture_and_replay();

    assert_eq!(promptly(queue.run(|s| rig.kernels.echo(s, 1))).await?, 1);
    rig.settle().await;
    let stats = rig.gpu.stats();
    assert_eq!(
        (drops.count(), stats.leaked_values, stats.leaked_bytes),
        (0, 1, 4)
    );
    Ok(())
}

#[tokio::test]
async fn a_long_foreign_capture_is_no_fault() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let stream = rig.stream();
    let queue = stream.adopt(&rig.gpu)?;
    let interrupted = queue.try_submit(|_| {
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED);
        Ok(())
    });
    assert_error(interrupted, InvalidInput, "captur");
    // Each round is a try to record the closure's event, which cannot be done during the capture.
    for _ in 0..300 {
        rig.settle().await;
    }
    stream.end_capture_and_replay();
    promptly(queue.run(|_| Ok(()))).await
}
