//! Stop tokens: what raises one, and what stopped work then says.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, mpsc};
use std::time::Duration;

use cuda_await::ErrorKind::{InvalidInput, Other, Shutdown, Stopped};
use cuda_await::{
    DeviceBuffer, Error, Gpu, GpuFuture, Owned, Receiver, Result, StopHandle, Submission,
};
use futures::{StreamExt, TryStreamExt};

use crate::rig::kernels::one;
use crate::rig::running::{GLANCERS, Running, STARTED, STILL_CLOCKS, STOPPED};
use crate::rig::*;

/// A rig, its kernels, and a counter for `glance`.
async fn set_up() -> Result<(Rig, Running, DeviceBuffer<u32>)> {
    let rig = Rig::new().await;
    let running = Running::load(&rig).await?;
    let ran = rig.queue.upload(&[0]).await?;
    Ok((rig, running, ran))
}

/// Returns once a kernel is running that only its token ends.
async fn start(rig: &Rig, running: &Running) -> Result<(GpuFuture<()>, Receiver<u32>)> {
    let (sender, mut news) = rig.gpu.channel(2).await?;
    let work = rig.queue.try_submit(|s| running.until_stopped(s, sender))?;
    assert_eq!(promptly(news.try_next()).await?, Some(STARTED));
    Ok((work, news))
}

async fn rest(news: Receiver<u32>) -> Result<Vec<u32>> {
    promptly(news.try_collect()).await
}

#[tokio::test]
async fn dropping_the_future_stops_a_running_kernel() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    let (mut work, news) = start(&rig, &running).await?;
    rig.settle().await;
    assert_pending(&mut work);
    let fence = work.fence();
    drop(work);
    assert_eq!(rest(news).await?, [STOPPED]);
    promptly(fence).await?;
    rig.settle().await;
    assert!(rig.errors().is_empty());
    Ok(())
}

#[tokio::test]
async fn dropping_a_run_or_an_offload_stops_its_kernel() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    for offloaded in [false, true] {
        let running = running.clone();
        let (sender, mut news) = rig.gpu.channel(2).await?;
        let launch = move |s: &_| running.until_stopped(s, sender);
        let work = async {
            match offloaded {
                true => rig.queue.offload(launch).await,
                false => rig.queue.run(launch).await,
            }
        };
        tokio::select! {
            ended = work => panic!("it ended by itself: {ended:?}"),
            first = promptly(news.try_next()) => assert_eq!(first?, Some(STARTED)),
        }
        assert_eq!(rest(news).await?, [STOPPED]);
    }
    Ok(())
}

#[tokio::test]
async fn work_that_is_stopped_through_its_future_says_so() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    let (work, news) = start(&rig, &running).await?;
    work.stop();
    work.stop();
    assert_error(promptly(work).await, Stopped, "asked to stop");
    assert_eq!(rest(news).await?, [STOPPED]);
    rig.gpu.check_health().await
}

#[tokio::test]
async fn a_handle_stops_awaited_work_from_another_thread() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    let (mut work, news) = start(&rig, &running).await?;
    drop(work.stop_handle());
    rig.settle().await;
    assert_pending(&mut work);
    let handle = work.stop_handle();
    std::thread::spawn(move || handle.stop());
    assert_error(promptly(work).await, Stopped, "");
    assert_eq!(rest(news).await?, [STOPPED]);
    Ok(())
}

#[tokio::test]
async fn a_forgotten_future_stops_nothing_and_its_handle_still_works() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    let (work, news) = start(&rig, &running).await?;
    let handle = work.stop_handle();
    let fence = work.fence();
    std::mem::forget(work);
    rig.settle().await;
    assert!(!fence.is_done()?);
    handle.stop();
    assert_eq!(rest(news).await?, [STOPPED]);
    Ok(())
}

#[tokio::test]
async fn a_closure_that_fails_or_panics_stops_what_it_launched() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    let (sender, news) = rig.gpu.channel(4).await?;
    let failed = rig.queue.try_submit(|s| {
        running.until_stopped(s, sender.clone())?;
        Err::<(), _>(Error::other("on purpose"))
    });
    assert_error(failed, Other, "on purpose");
    let panicking = || {
        rig.queue.try_submit::<_, ()>(|s| {
            running.until_stopped(s, sender)?;
            panic!("on purpose")
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
    assert_eq!(rest(news).await?, [STARTED, STOPPED, STARTED, STOPPED]);
    Ok(())
}

#[tokio::test]
async fn a_shutdowns_deadline_raises_the_token() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    // The `Gpu` will give the work up, so only the device can then say when it has ended.
    let (stream, hold) = match on_gpu() {
        true => (Some(stream_of(&rig.queue).await), None),
        false => (None, Some(rig.sim().hold(&rig.queue))),
    };
    hold.iter().for_each(|hold| hold.step());
    let (work, mut news) = start(&rig, &running).await?;
    let report = promptly(rig.gpu.shutdown(Duration::from_millis(1))).await;
    assert_eq!(report.unfinished, 1);
    hold.iter().for_each(|hold| hold.step());
    stream.iter().try_for_each(|stream| stream.synchronize())?;
    rig.settle().await;
    assert_eq!(news.try_next().await?, Some(STOPPED));
    assert_error(work.await, Shutdown, "before this work finished");
    Ok(())
}

#[tokio::test]
async fn a_kernel_that_has_not_started_does_nothing() -> Result<()> {
    let (rig, running, mut ran) = set_up().await?;
    let hold = rig.hold(&rig.queue).await;
    let mut glance = || rig.queue.try_submit(|s| running.glance(s, &mut ran));
    let dropped = glance()?;
    let kept = glance()?;
    let stopped = glance()?;
    drop(dropped);
    stopped.stop();
    drop(hold);
    promptly(kept).await?;
    assert_error(promptly(stopped).await, Stopped, "");
    assert_eq!(rig.queue.download(&ran).await?, [GLANCERS]);
    Ok(())
}

#[tokio::test]
async fn stopped_work_resolves_only_at_its_end_and_delivers_nothing() -> Result<()> {
    let (rig, _loaded, _) = set_up().await?;
    let drops = Drops::default();
    let hold = rig.hold(&rig.queue).await;
    // The kernel never looks at the token, and does all its work.
    let mut work = rig.queue.try_submit(|s| {
        s.stop_token()?;
        Ok((rig.kernels.echo(s, 7)?, Owned::new(drops.token())))
    })?;
    work.stop();
    rig.settle().await;
    assert_pending(&mut work);
    assert_eq!(drops.count(), 0);
    drop(hold);
    assert_error(promptly(work).await, Stopped, "");
    eventually(1, || drops.count()).await;
    Ok(())
}

#[tokio::test]
async fn work_that_is_chained_to_stopped_work_says_so() -> Result<()> {
    let (rig, running, mut ran) = set_up().await?;
    let other = rig.another_queue().await;
    for (offloaded, ended_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let hold = rig.hold(&rig.queue).await;
        let first = rig.queue.try_submit(|s| running.glance(s, &mut ran))?;
        first.stop();
        let mut hold = Some(hold);
        if ended_first {
            hold = None;
            promptly(first.fence()).await?;
        }
        let second = other.try_submit(|s| s.chain(first))?;
        drop(hold);
        let third = match offloaded {
            true => promptly(rig.queue.offload(|s| s.chain(second))).await,
            false => promptly(rig.queue.run(|s| s.chain(second))).await,
        };
        assert_error(third, Stopped, "");
    }
    Ok(())
}

#[tokio::test]
async fn chaining_stops_nothing_and_stopping_the_last_stops_the_first() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    for dropped in [false, true] {
        let (first, news) = start(&rig, &running).await?;
        let mut last = rig.queue.try_submit(|s| s.chain(first))?;
        rig.settle().await;
        assert_pending(&mut last);
        if dropped {
            drop(last);
        } else {
            last.stop();
            assert_error(promptly(last).await, Stopped, "");
        }
        assert_eq!(rest(news).await?, [STOPPED]);
    }
    Ok(())
}

#[tokio::test]
async fn stopping_after_the_end_changes_nothing() -> Result<()> {
    let (rig, running, mut ran) = set_up().await?;
    let work = rig.queue.try_submit(|s| running.glance(s, &mut ran))?;
    let handle = work.stop_handle();
    promptly(work.fence()).await?;
    work.stop();
    work.await?;

    // Nor does an old handle reach the work that follows.
    let hold = rig.hold(&rig.queue).await;
    let next = rig.queue.try_submit(|s| running.glance(s, &mut ran))?;
    handle.stop();
    drop(hold);
    promptly(next).await?;
    assert_eq!(rig.queue.download(&ran).await?, [2 * GLANCERS]);
    Ok(())
}

#[tokio::test]
async fn work_without_a_token_is_not_stopped() -> Result<()> {
    let (rig, _loaded, mut values) = set_up().await?;
    let hold = rig.hold(&rig.queue).await;
    let mut add = || (rig.queue).try_submit(|s| rig.kernels.add(s, &mut values, 1, 1));
    let dropped = add()?;
    let asked = add()?;
    drop(dropped);
    asked.stop();
    asked.stop_handle().stop();
    drop(hold);
    promptly(asked).await?;
    assert_eq!(rig.queue.download(&values).await?, [2]);
    Ok(())
}

#[tokio::test]
async fn raising_makes_no_driver_call_and_work_without_a_token_makes_none_for_it() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let running = Running::load(&rig).await?;
    let mut ran = rig.queue.upload(&[0]).await?;
    // The poller asks about events all along, with the context bound.
    let commands = || {
        let mut calls = rig.sim().calls();
        calls.retain(|name, _| {
            let words = ["cuLaunch", "cuMem", "cuStreamW", "cuEventRecord"];
            words.iter().any(|word| name.starts_with(word))
        });
        calls.values().sum::<u64>()
    };
    let _hold = rig.hold(&rig.queue).await;
    let work = rig.queue.try_submit(|s| running.glance(s, &mut ran))?;
    rig.settle().await;
    let before = commands();
    work.stop();
    drop(work);
    assert_eq!(commands(), before);
    drop(rig.queue.try_submit(|s| rig.kernels.empty(s))?);
    assert_eq!(commands(), before + 2, "a launch and an event");
    Ok(())
}

#[tokio::test]
async fn all_tokens_of_one_closure_are_raised_together() -> Result<()> {
    let (rig, running, mut ran) = set_up().await?;
    let hold = rig.hold(&rig.queue).await;
    let thrice = |s: &_| (0..3).try_for_each(|_| running.glance(s, &mut ran));
    drop((rig.queue.try_submit(thrice)?, hold));
    assert_eq!(rig.queue.download(&ran).await?, [0]);
    Ok(())
}

#[tokio::test]
async fn each_replay_of_a_graph_has_its_own_token() -> Result<()> {
    let (rig, running, mut ran) = set_up().await?;
    let other = rig.another_queue().await;
    let graph = rig.queue.capture(|s| running.glance(s, &mut ran)).await?;
    let mut complete = 0;
    for second_queue in [&rig.queue, &other] {
        for stopped in [0, 1] {
            let hold = rig.hold(&rig.queue).await;
            let replay = |queue: &cuda_await::Queue| queue.try_submit(|s| s.replay(&graph));
            let mut both = vec![replay(&rig.queue)?, replay(second_queue)?];
            let stopped = both.remove(stopped);
            stopped.stop();
            drop(hold);
            assert_error(promptly(stopped).await, Stopped, "");
            promptly(both.remove(0)).await?;
            complete += GLANCERS;
            assert_eq!(rig.queue.download(&ran).await?, [complete]);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_running_replay_is_stopped_and_the_graph_runs_again() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    let (sender, mut news) = rig.gpu.channel(2).await?;
    let graph = rig.queue.capture(|s| running.until_stopped(s, sender));
    let graph = graph.await?;
    for _ in 0..2 {
        let mut replay = rig.queue.submit(|s| s.replay(&graph)).await?;
        assert_eq!(promptly(news.try_next()).await?, Some(STARTED));
        rig.settle().await;
        assert_pending(&mut replay);
        drop(replay);
        assert_eq!(promptly(news.try_next()).await?, Some(STOPPED));
    }
    Ok(())
}

#[tokio::test]
async fn replays_from_two_threads_at_once_keep_their_own_tokens() -> Result<()> {
    const REPLAYS: u32 = 24;
    let (rig, running, mut ran) = set_up().await?;
    let queues = [rig.another_queue().await, rig.another_queue().await];
    let graph = rig.queue.capture(|s| running.glance(s, &mut ran)).await?;
    for _ in 0..if on_gpu() { 10 } else { 100 } {
        let hold = rig.hold(&rig.queue).await;
        drop(rig.queue.try_submit(|s| s.fill(&mut ran, 0))?);
        let together = Barrier::new(2);
        let [kept, dropped] = std::thread::scope(|scope| {
            let replay = |queue: &cuda_await::Queue| {
                together.wait();
                queue.try_submit(|s| (0..REPLAYS).try_for_each(|_| s.replay(&graph)))
            };
            let threads = queues.each_ref().map(|it| scope.spawn(move || replay(it)));
            threads.map(|thread| thread.join().unwrap())
        });
        drop((dropped?, hold));
        promptly(kept?).await?;
        assert_eq!(rig.queue.download(&ran).await?, [REPLAYS * GLANCERS]);
        // Nothing else waits until the dropped work has given back its room.
        promptly(queues[1].fence()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_token_of_another_submission_is_refused() -> Result<()> {
    let (rig, running, mut ran) = set_up().await?;
    let other = rig.another_queue().await;
    let outer = rig.queue.run(|outer| {
        let args = (&mut ran, outer.stop_token()?);
        // SAFETY: it changes one `u32`.
        let inner = other.try_submit(|s| unsafe { s.launch(&running.glance, one(), args) });
        assert_error(inner, InvalidInput, "of another submission");
        Ok(())
    });
    outer.await
}

#[tokio::test]
async fn an_offload_that_is_dropped_while_its_closure_runs_is_stopped_when_that_returns()
-> Result<()> {
    let (rig, running, _) = set_up().await?;
    let (sender, mut news) = rig.gpu.channel(2).await?;
    let (go_on, told) = mpsc::channel::<()>();
    let mut work = rig.queue.offload(move |s| {
        running.until_stopped(s, sender)?;
        _ = told.recv();
        Ok(())
    });
    assert_pending(&mut work);
    assert_eq!(promptly(news.try_next()).await?, Some(STARTED));
    drop((work, go_on));
    assert_eq!(rest(news).await?, [STOPPED]);
    Ok(())
}

#[tokio::test]
async fn a_hold_steps_a_twin_until_it_sees_its_token() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let running = Running::load(&rig).await?;
    let (sender, mut news) = rig.gpu.channel(2).await?;
    let hold = rig.sim().hold(&rig.queue);
    let mut work = rig.queue.try_submit(|s| running.until_stopped(s, sender))?;
    hold.step();
    assert_eq!(promptly(news.try_next()).await?, Some(STARTED));
    hold.step();
    rig.settle().await;
    work.stop();
    rig.settle().await;
    assert_pending(&mut news.next());
    assert_pending(&mut work);
    hold.step();
    assert_eq!(rest(news).await?, [STOPPED]);
    assert_error(promptly(work).await, Stopped, "");
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn nvrtc_finds_the_header() -> Result<()> {
    let rig = Rig::real().await;
    let (work, news) = start(&rig, &Running::compile(&rig.gpu).await?).await?;
    drop(work);
    assert_eq!(rest(news).await?, [STOPPED]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_kernel_of_another_format_stops_at_once_and_its_work_fails() -> Result<()> {
    let rig = Rig::real().await;
    let running = Running::of_another_format(&rig.gpu).await?;
    let mut ran = rig.queue.upload(&[0]).await?;
    let work = rig.queue.run(|s| running.glance(s, &mut ran));
    assert_error(promptly(work).await, InvalidInput, "format 2");
    assert_eq!(rig.queue.download(&ran).await?, [0]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_stop_is_seen_though_the_devices_clock_stands_still() -> Result<()> {
    let rig = Rig::real().await;
    for bits in STILL_CLOCKS {
        let running = Running::with_clock_masked(&rig.gpu, bits).await?;
        let (work, news) = start(&rig, &running).await?;
        // Lets the kernel's first look pass.
        rig.settle().await;
        drop(work);
        assert_eq!(rest(news).await?, [STOPPED]);
    }
    Ok(())
}

#[tokio::test]
async fn handles_of_finished_work_take_no_slots() -> Result<()> {
    let rig = Rig::new().await;
    let slots = |s: &Submission| (0..1023).map(|_| s.slot::<[u8; 4096]>()).collect();
    let _nearly_all: GpuFuture<Vec<_>> = rig.queue.try_submit(slots)?;
    let mut handles = Vec::new();
    for _ in 0..200 {
        let work = rig.queue.submit(|s| s.stop_token().map(drop)).await?;
        handles.push(work.stop_handle());
        work.await?;
    }
    handles.iter().for_each(StopHandle::stop);
    rig.assert_usable().await
}

#[tokio::test]
async fn a_dropped_offload_stops_the_kernel_that_its_closure_waits_for() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    let (sender, mut news) = rig.gpu.channel(2).await?;
    let (stopped, is_stopped) = mpsc::channel();
    let (launched, is_launched) = tokio::sync::oneshot::channel();
    let offload = tokio::spawn(rig.queue.offload(move |s| {
        running.until_stopped(s, sender)?;
        launched.send(()).unwrap();
        is_stopped.recv().map_err(Error::other)
    }));
    is_launched.await.unwrap();
    assert_eq!(promptly(news.try_next()).await?, Some(STARTED));
    offload.abort();
    assert_eq!(promptly(news.try_next()).await?, Some(STOPPED));
    stopped.send(()).unwrap();
    rig.assert_usable().await
}

#[tokio::test]
async fn a_token_is_refused_while_launches_block() -> Result<()> {
    if child_role().is_none() {
        run_child(|| (), "CUDA_LAUNCH_BLOCKING");
        return Ok(());
    }
    let (rig, running, mut ran) = set_up().await?;
    let graph = rig.queue.capture(|s| running.glance(s, &mut ran)).await?;
    let launched = rig.queue.run(|s| running.glance(s, &mut ran)).await;
    assert_error(launched, InvalidInput, "CUDA_LAUNCH_BLOCKING");
    let replayed = rig.queue.run(|s| s.replay(&graph)).await;
    assert_error(replayed, InvalidInput, "CUDA_LAUNCH_BLOCKING");
    rig.assert_usable().await
}

#[tokio::test]
async fn turning_the_future_into_a_fence_lets_its_kernel_run_on() -> Result<()> {
    let (rig, running, _) = set_up().await?;
    let (work, news) = start(&rig, &running).await?;
    let handle = work.stop_handle();
    let mut fence = work.into_fence();
    for _ in 0..4 {
        rig.settle().await;
        assert_pending(&mut fence);
    }
    handle.stop();
    assert_eq!(rest(news).await?, [STOPPED]);
    promptly(fence).await
}
