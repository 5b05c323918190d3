//! By default a task naps on a timer in its own runtime, and the poller is its backstop.

use std::future::poll_fn;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cuda_await::sim::Simulator;
use cuda_await::{Gpu, GpuFuture, Owned, Result, Slot, WaitPolicy};
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, timeout};

use crate::rig::running::{Running, STOPPED};
use crate::rig::*;

/// The most timers that a `Gpu` has.
const TIMERS: usize = 4;

const POLICIES: [WaitPolicy; 4] = [
    WaitPolicy::Reactor,
    WaitPolicy::Adaptive,
    WaitPolicy::Spin,
    WaitPolicy::Sleep,
];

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
    simulator: Option<Simulator>,
    future: GpuFuture<Slot<u32>>,
    hold: Hold,
}

impl Held {
    /// It is on a new queue, which has no forecast that could make its task spin.
    async fn new(rig: &Rig) -> Result<Self> {
        let queue = rig.another_queue().await;
        let hold = rig.hold(&queue).await;
        let future = queue.submit(|s| rig.kernels.echo(s, 7)).await?;
        Ok(Self {
            gpu: rig.gpu.clone(),
            simulator: rig.simulator.clone(),
            future,
            hold,
        })
    }

    /// Polls until the task has given up checking, and sleeps.
    async fn fall_asleep(&mut self) {
        // A GPU's clock cannot be stepped.
        if let Some(simulator) = &self.simulator {
            simulator.advance(Duration::from_millis(1)).await;
        }
        while self.gpu.stats().oldest < Some(Duration::from_millis(1)) {}
        assert!(futures::poll!(&mut self.future).is_pending());
    }

    async fn finish(mut self) -> Result<()> {
        self.fall_asleep().await;
        let mut future = self.future;
        let mut hold = Some(self.hold);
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
    let rig = Rig::new().await;
    let queues = try_join_all((0..3 * TIMERS).map(|_| rig.gpu.queue())).await?;
    let tasks = queues.into_iter().zip(0..).map(|(queue, start)| {
        let gpu = rig.gpu.clone();
        let kernels = rig.kernels.clone();
        tokio::spawn(async move {
            let mut x = queue.upload(&[start]).await?;
            let mut host = gpu.host_buffer(1).await?;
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
    let rig = Rig::new().await;
    let mut held = Held::new(&rig).await?;
    held.fall_asleep().await;
    drop(held.hold);
    eventually(0, || rig.gpu.stats().in_flight).await;
    held.future.await.map(|value| assert_eq!(value, 7))
}

/// The task's timer fires, but its runtime's only thread never looks at the reactor.
#[tokio::test]
async fn a_block_on_inside_a_task_is_finished_by_the_poller() -> Result<()> {
    let rig = Rig::new().await;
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
async fn every_policy_works_on_another_executor() -> Result<()> {
    for policy in POLICIES {
        let rig = Rig::with(Gpu::builder().wait_policy(policy)).await;
        let held = Held::new(&rig).await?;
        on_a_thread(|| futures::executor::block_on(held.finish())).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_wait_moves_on_from_a_runtime_that_is_idle_or_dropped() -> Result<()> {
    let rig = Rig::new().await;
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

/// The panic hook is the process's, so this runs in a child.
#[tokio::test]
async fn every_policy_works_with_no_io_driver_and_only_reactor_runs_the_panic_hook() -> Result<()> {
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    if child_role().is_none() {
        run_child(|| (), "hook");
        return Ok(());
    }
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, SeqCst);
        report(panic);
    }));
    assert_eq!(WaitPolicy::default(), WaitPolicy::Reactor);
    for policy in POLICIES {
        let rig = Rig::with(Gpu::builder().wait_policy(policy)).await;
        let running = Running::load(&rig).await?;
        let all = [Held::new(&rig).await?, Held::new(&rig).await?];
        let (sender, mut news) = rig.gpu.channel(2).await?;
        let work = rig.queue.try_submit(|s| running.until_stopped(s, sender))?;
        let wait = async move {
            for held in all {
                held.finish().await?;
            }
            news.try_next().await?;
            assert_pending(&mut news.next());
            drop(work);
            news.try_next().await
        };
        let bare = || Builder::new_current_thread().build().unwrap();
        assert_eq!(
            on_a_thread(move || bare().block_on(wait)).await?,
            Some(STOPPED)
        );
        for _ in 0..3 {
            let held = Held::new(&rig).await?;
            on_a_thread(move || bare().block_on(held.finish())).await?;
        }
        let expected = policy == WaitPolicy::Reactor && cfg!(target_os = "linux");
        assert_eq!(PANICS.swap(0, SeqCst), usize::from(expected), "{policy:?}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn every_policy_follows_a_paused_clock() -> Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    for policy in POLICIES {
        let rig = Rig::simulated(Gpu::builder().wait_policy(policy)).await;
        rig.sim().set_duration("store", 10 * SECOND);
        let work = || rig.queue.run(|s| rig.kernels.echo(s, 1));
        for _ in 0..10 {
            let start = Instant::now();
            assert!(timeout(5 * SECOND, work()).await.is_err());
            assert_eq!(timeout(60 * SECOND, work()).await.unwrap()?, 1);
            assert_eq!(timeout(60 * SECOND, work()).await.unwrap()?, 1);
            assert_eq!(start.elapsed(), 30 * SECOND, "{policy:?}");
        }
        let _hold = rig.sim().hold(&rig.queue);
        assert!(timeout(3600 * SECOND, work()).await.is_err());
    }
    Ok(())
}

#[tokio::test]
async fn a_gpu_is_idle_after_a_nap() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    promptly(Held::new(&rig).await?.finish()).await?;
    rig.assert_idle().await;
    Ok(())
}

/// Other systems have no timers.
#[cfg(target_os = "linux")]
mod timers {
    use std::sync::Arc;
    use std::sync::atomic::AtomicBool;
    use std::task::{Context, Poll, Wake, Waker};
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
        let waker = Waker::from(Arc::clone(&witness));
        let mut naps = 0;
        let mut future = held.future;
        let mut hold = Some(held.hold);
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
        let rig = Rig::new().await;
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
        let rig = Rig::new().await;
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
        let rig = Rig::simulated(Gpu::builder()).await;
        let queues = try_join_all((0..4 * TIMERS).map(|_| rig.gpu.queue())).await?;
        assert_eq!(open_timers(), 0);
        for (busy, depth, timers) in [(1, 1, 1), (1, 20, 1), (4 * TIMERS, 1, TIMERS)].repeat(2) {
            let hold = rig.sim().hold_all();
            let before = open_timers();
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
