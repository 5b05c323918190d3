//! Transfers of plain slices, which go through staging a piece at a time.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cuda_await::{DeviceBuffer, ErrorKind, Graph, Queue, Result};
use futures::future::join_all;

use crate::rig::*;

/// The `u32`s in 32 MiB.
const LEN: usize = 8 << 20;
/// Where the graph of `counters` counts its replays.
const COUNTERS: [usize; 4] = [0, LEN / 3, LEN / 2, LEN - 1];

/// A zeroed buffer, and a graph that adds 1 at places far apart in it.
async fn counters(rig: &Rig) -> Result<(DeviceBuffer<u32>, Graph)> {
    let mut buffer = rig.queue.upload(&vec![0; LEN]).await?;
    let graph = rig.queue.capture(|s| {
        let count = |at| rig.kernels.add(s, &mut buffer.slice_mut(at..=at)?, 1, 1);
        COUNTERS.into_iter().try_for_each(count)
    });
    let graph = graph.await?;
    Ok((buffer, graph))
}

/// Submits a replay whenever `transfer` is pending, if the queue takes one.
async fn amid_replays<T>(queue: &Queue, graph: &Graph, transfer: impl Future<Output = T>) -> T {
    let mut transfer = pin!(transfer);
    let interleaved = poll_fn(|cx| {
        let poll = transfer.as_mut().poll(cx);
        if poll.is_pending()
            && let Err(error) = queue.try_submit(|s| s.replay(graph))
        {
            assert_eq!(error.kind(), ErrorKind::Full, "{error}");
        }
        poll
    });
    promptly(interleaved).await
}

#[track_caller]
fn assert_one_generation(values: &[u32]) -> u32 {
    let counts = COUNTERS.map(|at| values[at]);
    assert_eq!(counts, [counts[0]; 4]);
    counts[0]
}

#[tokio::test]
async fn a_download_amid_replays_sees_one_generation() -> Result<()> {
    let rig = Rig::new().await;
    let (buffer, graph) = counters(&rig).await?;
    for replayer in [&rig.queue, &rig.another_queue().await] {
        let mut values = amid_replays(replayer, &graph, rig.queue.download(&buffer)).await?;
        let first = assert_one_generation(&values);
        let again = rig.queue.download_into(&buffer, &mut values);
        amid_replays(replayer, &graph, again).await?;
        assert!(assert_one_generation(&values) >= first);
    }
    Ok(())
}

#[tokio::test]
async fn an_upload_amid_replays_leaves_one_generation() -> Result<()> {
    let rig = Rig::new().await;
    let (mut buffer, graph) = counters(&rig).await?;
    for (replayer, value) in [(&rig.queue, 1 << 20), (&rig.another_queue().await, 2 << 20)] {
        let sent = vec![value; LEN];
        amid_replays(replayer, &graph, rig.queue.upload_into(&sent, &mut buffer)).await?;
        let values = rig.queue.download(&buffer).await?;
        assert!(assert_one_generation(&values) >= value);
        assert_eq!(values[1], value);
    }
    Ok(())
}

#[tokio::test]
async fn transfers_behind_a_held_queue_stop_no_small_one_on_another() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let sent = Arc::new(vec![7_u8; 4 << 20]);
    let mut small = other.upload(&[0_u32]).await?;
    for (upwards, value) in [(true, 1), (false, 2)] {
        let mut buffers = Vec::new();
        for _ in 0..8 {
            buffers.push(rig.queue.upload(&sent).await?);
        }
        let hold = rig.hold(&rig.queue).await;
        let held = rig.queue.try_submit(|_| Ok(()))?.fence();
        let stuck = buffers.into_iter().map(|mut buffer| {
            let queue = rig.queue.clone();
            let sent = Arc::clone(&sent);
            tokio::spawn(async move {
                if upwards {
                    queue.upload_into(&sent, &mut buffer).await?;
                }
                queue.download(&buffer).await
            })
        });
        let stuck: Vec<_> = stuck.collect();
        // They take all the staging that they can get.
        for _ in 0..64 {
            tokio::task::yield_now().await;
        }

        promptly(other.upload_into(&[value], &mut small)).await?;
        assert_eq!(promptly(other.download(&small)).await?, [value]);
        assert!(!held.is_done()?);
        drop(hold);
        for received in promptly(join_all(stuck)).await {
            assert!(received.unwrap()? == *sent);
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_large_downloads_at_once_each_get_their_own_bytes() -> Result<()> {
    const SLICE: usize = 2 << 20;
    let rig = Rig::new().await;
    let sent = Arc::new(Vec::from_iter(0..SLICE as u32 + 32));
    let buffer = Arc::new(rig.queue.upload(&sent).await?);
    let queues = join_all((0..4).map(|_| rig.another_queue())).await;
    let tasks = (0..32).map(|start| {
        let queue = queues[start % 4].clone();
        let buffer = buffer.clone();
        let sent = sent.clone();
        tokio::spawn(async move {
            let received = queue.download(&buffer.slice(start..start + SLICE)?).await?;
            assert!(received == sent[start..start + SLICE], "task {start}");
            Ok(())
        })
    });
    let outcomes = promptly(join_all(tasks)).await;
    outcomes.into_iter().try_for_each(Result::unwrap)
}

#[tokio::test]
async fn a_shutdown_drains_a_transfer_that_has_begun() -> Result<()> {
    let sent = vec![7_u32; LEN];
    for kind in ["download", "upload_into", "upload"] {
        let rig = Rig::new().await;
        let queue = &rig.queue;
        let mut buffer = rig.queue.upload(&sent).await?;
        let hold = rig.hold(queue).await;
        let mut transfer = Box::pin(async {
            match kind {
                "download" => queue
                    .download(&buffer)
                    .await
                    .map(|all| assert!(all == sent)),
                "upload_into" => queue.upload_into(&sent, &mut buffer).await,
                _ => queue.upload(&sent).await.map(drop),
            }
        });
        eventually(true, || {
            assert_pending(&mut transfer);
            rig.gpu.stats().in_flight > 0
        })
        .await;

        let mut shutdown = Box::pin(rig.gpu.shutdown(Duration::MAX));
        assert_pending(&mut shutdown);
        assert_error(queue.upload(&[1]).await, ErrorKind::Shutdown, "");
        drop(hold);
        let (outcome, report) = promptly(async { tokio::join!(transfer, shutdown) }).await;
        assert!(outcome.is_ok(), "{kind}: {outcome:?}");
        assert_eq!((report.unfinished, report.leaked_bytes), (0, 0), "{kind}");
    }
    Ok(())
}
