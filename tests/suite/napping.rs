//! `WaitPolicy::Reactor`: a task naps on a timer in its own runtime, and the poller is its
//! backstop.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use cuda_await::{Gpu, GpuBuilder, GpuFuture, Owned, Result, Slot, WaitPolicy};
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::{Instant, timeout};

use crate::rig::*;

/// The most timers that a `Gpu` has.
const TIMERS: usize = 4;

fn reactor() -> GpuBuilder {
    Gpu::builder().wait_policy(WaitPolicy::Reactor)
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `body` outside the test's runtime, so that a hang fails the test.
async fn on_a_thread<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> T {
    let (end, ended) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || _ = end.send(body()));
    promptly(ended).await.unwrap()
}

/// The only work of its `Gpu`, which gives 7 once it is released.
struct Held {
    gpu: Gpu,
    future: GpuFuture<Slot<u32>>,
    hold: Hold,
}

impl Held {
    /// It is on a new queue, which has no forecast that could make its task spin.
    async fn new(rig: &Rig) -> Result<Self> {
        let queue = rig.another_queue().await;
        let hold = rig.hold(&queue).await;
        let future = queue.submit(|s| rig.kernels.echo(s, 7)).await?;
        let gpu = rig.gpu.clone();
        Ok(Self { gpu, future, hold })
    }

    /// Polls without a break until the task has given up checking, and sleeps.
    async fn fall_asleep(&mut self) {
        poll_fn(|cx| {
            while self.gpu.stats().oldest < Some(Duration::from_millis(1)) {
                assert!(self.future.poll_unpin(cx).is_pending());
            }
            assert!(self.future.poll_unpin(cx).is_pending());
            Poll::Ready(())
        })
        .await
    }

    async fn finish(mut self) -> Result<()> {
        self.fall_asleep().await;
        let (mut future, mut hold) = (self.future, Some(self.hold));
        let output = poll_fn(|cx| {
            let poll = future.poll_unpin(cx);
            drop(hold.take());
            poll
        });
        output.await.map(|value| assert_eq!(value, 7))
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn owned_and_borrowed_results_arrive_on_more_queues_than_timers() -> Result<()> {
    let rig = Rig::with(reactor()).await;
    let queues = try_join_all((0..3 * TIMERS).map(|_| rig.gpu.queue())).await?;
    let tasks = queues.into_iter().zip(0..).map(|(queue, start)| {
        let (gpu, kernels) = (rig.gpu.clone(), rig.kernels.clone());
        tokio::spawn(async move {
            let (mut x, mut host) = (queue.upload(&[start]).await?, gpu.host_buffer(1).await?);
            for round in 1..=20 {
                let both = queue.run(|s| {
                    kernels.add(s, &mut x, 1, 1)?;
                    Ok((Owned::new(vec![round]), s.download(&x, &mut host)?))
                });
                assert_eq!(both.await?, (vec![round], &mut [start + round][..]));
            }
            Ok(())
        })
    });
    let outcomes = promptly(try_join_all(tasks)).await.unwrap();
    outcomes.into_iter().collect()
}

#[tokio::test]
async fn a_task_that_is_never_polled_again_is_finished_by_the_poller() -> Result<()> {
    let rig = Rig::with(reactor()).await;
    let mut held = Held::new(&rig).await?;
    held.fall_asleep().await;
    drop(held.hold);
    eventually(0, || rig.gpu.stats().in_flight).await;
    held.future.await.map(|value| assert_eq!(value, 7))
}

/// The task's timer fires, but its runtime's only thread never looks at the reactor.
#[tokio::test]
async fn a_block_on_inside_a_task_is_finished_by_the_poller() -> Result<()> {
    let rig = Rig::with(reactor()).await;
    for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        let held = Held::new(&rig).await?;
        let ended = on_a_thread(move || {
            let runtime = builder.worker_threads(1).enable_all().build().unwrap();
            let task = runtime.spawn(async { futures::executor::block_on(held.finish()) });
            runtime.block_on(task).unwrap()
        });
        ended.await?;
    }
    Ok(())
}

#[tokio::test]
async fn it_works_outside_any_runtime() -> Result<()> {
    let rig = Rig::with(reactor()).await;
    let held = Held::new(&rig).await?;
    on_a_thread(|| futures::executor::block_on(held.finish())).await
}

#[tokio::test]
async fn a_wait_moves_on_from_a_runtime_that_is_idle_or_dropped() -> Result<()> {
    let rig = Rig::with(reactor()).await;
    for keep_first in [true, false] {
        let mut held = Held::new(&rig).await?;
        let ended = on_a_thread(move || {
            let first = runtime();
            first.block_on(held.fall_asleep());
            let _first = keep_first.then_some(first);
            runtime().block_on(held.finish())
        });
        ended.await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_default_policy_needs_no_io_driver() -> Result<()> {
    let rig = Rig::new().await;
    let held = Held::new(&rig).await?;
    let bare = || Builder::new_current_thread().build().unwrap();
    on_a_thread(move || bare().block_on(held.finish())).await
}

#[tokio::test(start_paused = true)]
async fn durations_and_timeouts_follow_a_paused_clock() -> Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    let rig = Rig::simulated(reactor()).await;
    rig.sim().set_duration("store", 10 * SECOND);
    let work = || rig.queue.run(|s| rig.kernels.echo(s, 1));
    for _ in 0..10 {
        let start = Instant::now();
        assert!(timeout(5 * SECOND, work()).await.is_err());
        assert_eq!(timeout(60 * SECOND, work()).await.unwrap()?, 1);
        assert_eq!(timeout(60 * SECOND, work()).await.unwrap()?, 1);
        assert_eq!(start.elapsed(), 30 * SECOND);
    }
    let _hold = rig.sim().hold(&rig.queue);
    assert!(timeout(3600 * SECOND, work()).await.is_err());
    Ok(())
}

#[tokio::test]
async fn an_idle_gpu_makes_no_call_and_wakes_nobody() -> Result<()> {
    let rig = Rig::simulated(reactor()).await;
    promptly(Held::new(&rig).await?.finish()).await?;
    for _ in 0..3 {
        rig.settle().await;
    }
    let parks = || Handle::current().metrics().worker_park_count(0);
    let activity = || (rig.sim().calls(), rig.gpu.stats().wakeups, parks());
    let before = activity();
    // Doing nothing takes time to show.
    tokio::time::sleep(Duration::from_millis(50)).await;
    // The poller's last visit and the task's last nap may still have been to come, and Tokio parks
    // a few times for one sleep.
    let after = activity();
    assert!(
        after.0 == before.0 && after.1 <= before.1 + 1 && after.2 <= before.2 + 5,
        "{before:?}\n{after:?}"
    );
    Ok(())
}

/// Other systems have no timers.
#[cfg(target_os = "linux")]
mod timers {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::task::{Context, Wake, Waker};
    use std::thread::{self, ThreadId};

    use super::*;

    /// Passes wakes on, and notes any that comes from another thread.
    struct Witness {
        task: Waker,
        thread: ThreadId,
        helped: AtomicBool,
    }

    impl Wake for Witness {
        fn wake(self: Arc<Self>) {
            let helped = thread::current().id() != self.thread;
            self.helped.fetch_or(helped, SeqCst);
            self.task.wake_by_ref();
        }
    }

    /// Releases the work after ten wakes, which only naps can cause while it is held. Returns
    /// whether the task then found it done with no wake from another thread.
    async fn finish_after_naps(mut held: Held) -> Result<bool> {
        held.fall_asleep().await;
        let witness = Arc::new(Witness {
            task: poll_fn(|cx| Poll::Ready(cx.waker().clone())).await,
            thread: thread::current().id(),
            helped: false.into(),
        });
        let (waker, mut naps) = (Waker::from(Arc::clone(&witness)), 0);
        let (mut future, mut hold) = (held.future, Some(held.hold));
        let output = poll_fn(|_| {
            let poll = future.poll_unpin(&mut Context::from_waker(&waker));
            naps += 1;
            hold.take_if(|_| naps > 10);
            poll
        });
        assert_eq!(output.await?, 7);
        Ok(!witness.helped.load(SeqCst))
    }

    /// On a loaded machine the poller may rightly come first, so it is tried until it does not.
    #[tokio::test]
    async fn a_tasks_own_nap_finishes_its_work() -> Result<()> {
        let rig = Rig::with(reactor()).await;
        for _ in 0..200 {
            let held = Held::new(&rig).await?;
            if on_a_thread(|| runtime().block_on(finish_after_naps(held))).await? {
                return Ok(());
            }
        }
        panic!("the poller always had to help");
    }

    #[tokio::test]
    async fn each_new_runtime_gets_a_timer_whether_the_earlier_ones_live_or_not() -> Result<()> {
        let rig = Rig::with(reactor()).await;
        let mut kept = Vec::new();
        for round in 0..3 * TIMERS {
            let held = Held::new(&rig).await?;
            let ended = on_a_thread(move || {
                let runtime = runtime();
                let finished = runtime.block_on(finish_after_naps(held));
                // Unlike a runtime, this may be dropped inside another.
                let keep = |runtime| scopeguard::guard(runtime, Runtime::shutdown_background);
                finished.map(|_| (round >= TIMERS).then(|| keep(runtime)))
            });
            kept.push(ended.await?);
        }
        Ok(())
    }

    fn open_timers() -> usize {
        let files = std::fs::read_dir("/proc/self/fd").unwrap();
        let targets = files.filter_map(|file| file.ok()?.path().read_link().ok());
        let is_timer = |target: &std::path::PathBuf| target.to_string_lossy().contains("timerfd");
        targets.filter(is_timer).count()
    }

    #[tokio::test]
    async fn timers_grow_with_neither_futures_nor_queues() -> Result<()> {
        if child_role().is_none() {
            run_child(|| (), "timers");
            return Ok(());
        }
        let rig = Rig::simulated(reactor()).await;
        let queues = try_join_all((0..4 * TIMERS).map(|_| rig.gpu.queue())).await?;
        assert_eq!(open_timers(), 0);
        for (busy, depth, timers) in [(1, 1, 1), (1, 20, 1), (4 * TIMERS, 1, TIMERS)].repeat(2) {
            let (hold, before) = (rig.sim().hold_all(), open_timers());
            let work = |index: usize| queues[index % busy].try_submit(|s| rig.kernels.echo(s, 7));
            let mut futures: Vec<_> = (0..busy * depth).map(work).collect::<Result<_>>()?;
            let mut poll_all = || {
                futures.iter_mut().for_each(assert_pending);
                open_timers()
            };
            eventually(timers.max(before), &mut poll_all).await;
            assert!((0..100).all(|_| poll_all() == timers.max(before)));
            drop(hold);
            let values = promptly(try_join_all(futures)).await?;
            assert_eq!(values, vec![7; busy * depth]);
        }
        drop((rig, queues));
        eventually(0, open_timers).await;
        Ok(())
    }
}
