//! Capturing a closure once, and replaying it.

use std::panic::AssertUnwindSafe;

use cuda_await::ErrorKind::{InvalidInput, Other};
use cuda_await::{Error, Gpu, Graph, Result, Submission};
use futures::FutureExt;
use futures::future::{join_all, try_join_all};

use crate::rig::kernels::{Kernels, PTX};
use crate::rig::*;

#[tokio::test]
async fn new_input_goes_in_and_output_comes_out_between_replays() -> Result<()> {
    let rig = Rig::new().await;
    let queue = &rig.queue;
    let other = rig.another_queue().await;
    let mut input = queue.upload(&[0, 0]).await?;
    let mut output = queue.upload(&[0, 0]).await?;
    let graph = queue.capture(|s| {
        s.copy(&input, &mut output)?;
        (0..300).try_for_each(|_| rig.kernels.add(s, &mut output, 2, 1))
    });
    let graph = graph.await?;
    assert_eq!(queue.download(&output).await?, [0, 0]);
    for round in 0..3 {
        other.upload_into(&[round, 10], &mut input).await?;
        let hold = rig.hold(queue).await;
        drop(queue.try_submit(|s| s.replay(&graph))?);
        // Both must wait for the replay, on the device.
        drop(other.try_submit(|s| s.fill(&mut input, 999))?);
        let total = other.try_submit(|s| rig.kernels.sum(s, &output, 2))?;
        rig.settle().await;
        drop(hold);
        assert_eq!(total.await?, round + 610);
    }
    Ok(())
}

#[tokio::test]
async fn a_graph_keeps_its_buffers_kernels_and_values_alive() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let kernels = Kernels::of(rig.gpu.load(PTX).await?)?;
    let mut hidden = rig.queue.upload(&[1]).await?;
    let mut output = rig.queue.upload(&[0]).await?;
    let graph = rig.queue.capture(|s| {
        s.keep(drops.token());
        kernels.add(s, &mut hidden, 1, 1)?;
        s.copy(&hidden, &mut output)
    });
    let graph = graph.await?;
    drop((hidden, kernels));
    rig.settle().await;

    let hold = rig.hold(&rig.queue).await;
    let replay = rig
        .queue
        .try_submit(|s| s.replay(&graph).and(s.replay(&graph)))?;
    drop(graph);
    rig.settle().await;
    assert_eq!((rig.gpu.stats().device_bytes, drops.count()), (8, 0));
    drop(hold);
    replay.await?;
    assert_eq!(rig.queue.download(&output).await?, [3]);
    eventually((4, 1), || (rig.gpu.stats().device_bytes, drops.count())).await;
    Ok(())
}

#[tokio::test]
async fn a_capture_refuses_what_a_replay_could_not_repeat() -> Result<()> {
    let rig = Rig::new().await;
    let queue = &rig.queue;
    let stream = rig.stream();
    let empty = queue.capture(|_| Ok(())).await?;
    let refused = async |words, work: &mut dyn FnMut(&Submission) -> Result<()>| {
        assert_error(queue.capture(work).await, InvalidInput, words);
    };
    refused("slot", &mut |s| s.slot::<u8>().map(drop)).await;
    refused("timing", &mut |s| s.time().map(drop)).await;
    refused("wait for other work", &mut |s| s.after(&queue.fence())).await;
    refused("another stream", &mut |s| stream.join(s)).await;
    refused("another graph", &mut |s| s.replay(&empty)).await;
    assert_error(
        queue.capture(|_| Err(Error::other("mine"))).await,
        Other,
        "mine",
    );
    assert!(
        AssertUnwindSafe(queue.capture(|_| panic!("halfway")))
            .catch_unwind()
            .await
            .is_err()
    );

    let mut owned = None;
    let graph = queue.capture(|s| {
        owned = Some(s.own(1).1);
        Ok(())
    });
    let _graph = graph.await?;
    assert_error(queue.run(|_| Ok(owned)).await, InvalidInput, "a payload");
    queue.run(|s| s.replay(&empty)).await?;
    assert_eq!(queue.run(|s| rig.kernels.echo(s, 1)).await?, 1);
    Ok(())
}

/// The driver forbids calls on one graph to overlap, and the simulator refuses them.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn several_threads_may_replay_one_graph() -> Result<()> {
    let rig = Rig::new().await;
    let graph = rig.queue.capture(|s| rig.kernels.empty(s)).await?;
    let queues = join_all((0..4).map(|_| rig.another_queue())).await;
    let tasks = queues.into_iter().map(|queue| {
        let graph = graph.clone();
        tokio::spawn(async move {
            for _ in 0..250 {
                drop(queue.submit(|s| s.replay(&graph)).await?);
            }
            queue.fence().await
        })
    });
    let outcomes = promptly(join_all(tasks)).await;
    outcomes.into_iter().try_for_each(Result::unwrap)?;
    assert!(rig.calls("cuGraphLaunch").is_none_or(|calls| calls == 1000));
    Ok(())
}

#[tokio::test]
async fn a_graph_over_300_buffers_replays_behind_itself_on_another_queue() -> Result<()> {
    let rig = Rig::new().await;
    let mut buffers = try_join_all((0..300).map(|_| rig.queue.upload(&[0_u32]))).await?;
    let graph = rig.queue.capture(|s| {
        let add = |buffer| rig.kernels.add(s, buffer, 1, 1);
        buffers.iter_mut().try_for_each(add)
    });
    let graph = graph.await?;
    let stream = rig.stream();
    let hold = stream.hold();
    let first = rig.gpu.submit(|s| stream.join(s).and(s.replay(&graph)));
    let first = first.await?;
    let second = promptly(rig.gpu.submit(|s| s.replay(&graph))).await?;
    drop(hold);
    try_join_all([first, second]).await?;
    for buffer in &buffers {
        assert_eq!(rig.queue.download(buffer).await?, [2]);
    }
    Ok(())
}

/// Each closure is two commands, and only their order on the device decides the result.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replay_and_a_closure_on_two_threads_run_one_after_the_other() -> Result<()> {
    const LEN: usize = 64;
    let rig = Rig::new().await;
    let mut x = rig.queue.upload(&[0_u32; LEN]).await?;
    let graph = rig
        .queue
        .capture(|s| rig.kernels.add(s, &mut x, LEN, 1))
        .await?;
    let other = rig.another_queue().await;
    let (done, mut is_done) = tokio::sync::oneshot::channel::<()>();
    let replays = tokio::spawn(async move {
        while is_done.try_recv().is_err() {
            drop(other.submit(|s| s.replay(&graph)).await?);
        }
        other.fence().await
    });
    for _ in 0..300 {
        let sum = rig.queue.run(|s| {
            s.fill(&mut x, 2)?;
            std::thread::yield_now();
            rig.kernels.sum(s, &x, LEN)
        });
        assert_eq!(sum.await?, 2 * LEN as u32);
    }
    done.send(()).unwrap();
    replays.await.unwrap()
}

#[tokio::test]
async fn a_replay_does_not_wait_for_an_offloaded_closure_to_end() -> Result<()> {
    let rig = Rig::new().await;
    let mut x = rig.queue.upload(&[0_u32]).await?;
    let graph = rig
        .queue
        .capture(|s| rig.kernels.add(s, &mut x, 1, 1))
        .await?;
    let (filled, is_filled) = tokio::sync::oneshot::channel();
    let (replayed, is_replayed) = std::sync::mpsc::channel();
    let offloaded = tokio::spawn(rig.another_queue().await.offload(move |s| {
        s.fill(&mut x, 10)?;
        filled.send(()).unwrap();
        is_replayed.recv().unwrap();
        Ok(x)
    }));
    is_filled.await.unwrap();
    rig.queue.run(|s| s.replay(&graph)).await?;
    replayed.send(()).unwrap();
    assert_eq!(rig.queue.download(&offloaded.await.unwrap()?).await?, [11]);
    Ok(())
}

/// Runs two closures on two threads. Each uses its own graph, waits until the other has, and then does `next`.
async fn meet(
    rig: &Rig,
    next: impl Fn(&Submission, usize, &[Graph; 2]) -> Result<()> + Sync,
) -> Result<([Result<()>; 2], [u32; 2])> {
    let mut values = [
        rig.queue.upload(&[0_u32]).await?,
        rig.queue.upload(&[0]).await?,
    ];
    let [x, y] = &mut values;
    let graphs = [
        rig.queue.capture(|s| rig.kernels.add(s, x, 1, 1)).await?,
        rig.queue.capture(|s| rig.kernels.add(s, y, 1, 1)).await?,
    ];
    let queues = [rig.another_queue().await, rig.another_queue().await];
    let barrier = std::sync::Barrier::new(2);
    let run = |side: usize| {
        let work = queues[side].try_submit(|s| {
            s.replay(&graphs[side])?;
            barrier.wait();
            next(s, side, &graphs)
        });
        work.map(drop)
    };
    let outcomes = std::thread::scope(|scope| {
        [0, 1]
            .map(|side| scope.spawn(move || run(side)))
            .map(|it| it.join().unwrap())
    });
    Ok((
        outcomes,
        [
            rig.queue.download(&values[0]).await?[0],
            rig.queue.download(&values[1]).await?[0],
        ],
    ))
}

#[tokio::test]
async fn a_closure_waits_for_another_that_has_its_graph_however_long_that_stalls() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let has_ended = std::sync::atomic::AtomicBool::new(false);
    let met = meet(&rig, |s, side, graphs| {
        if side == 1 {
            s.replay(&graphs[0])?;
            assert!(has_ended.load(std::sync::atomic::Ordering::SeqCst));
            return Ok(());
        }
        for _ in 0..20 {
            futures::executor::block_on(rig.sim().advance(std::time::Duration::from_secs(60)));
            std::thread::yield_now();
        }
        has_ended.store(true, std::sync::atomic::Ordering::SeqCst);
        Ok(())
    });
    let (outcomes, values) = met.await?;
    assert_eq!(values, [2, 1]);
    outcomes.into_iter().collect()
}

#[tokio::test]
async fn of_two_closures_that_would_wait_for_each_other_one_fails() -> Result<()> {
    let rig = Rig::new().await;
    let (outcomes, values) = meet(&rig, |s, side, graphs| s.replay(&graphs[1 - side])).await?;
    let [failed]: [_; 1] = outcomes
        .into_iter()
        .filter(Result::is_err)
        .collect::<Vec<_>>()
        .try_into()
        .unwrap();
    assert_error(failed, cuda_await::ErrorKind::Busy, "in the same order");
    assert_eq!(values.iter().sum::<u32>(), 3);
    Ok(())
}
