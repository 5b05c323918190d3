//! Channels from running kernels: what arrives, when the stream ends, and what waiting costs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use cuda_await::ErrorKind::{Faulted, InvalidInput, Shutdown};
use cuda_await::WaitPolicy::{Adaptive, Reactor, Sleep, Spin};
use cuda_await::{Gpu, Receiver, Result, WaitPolicy};
use futures::stream::FusedStream;
use futures::{StreamExt, TryStreamExt};
use tokio::time::{Instant, timeout};

use crate::rig::kernels::one;
use crate::rig::running::{Batch, Item, Running, STARTED, STILL_CLOCKS};
use crate::rig::*;

const POLICIES: [WaitPolicy; 4] = [Adaptive, Reactor, Sleep, Spin];

async fn set_up(policy: WaitPolicy) -> Result<(Rig, Running)> {
    let rig = Rig::with(Gpu::builder().wait_policy(policy)).await;
    let running = Running::load(&rig).await?;
    Ok((rig, running))
}

/// How many items have come from each thread.
struct Tally(Vec<u32>);

impl Tally {
    fn of(threads: u32) -> Self {
        Self(vec![0; threads as usize])
    }

    /// Fails unless the item is whole, and its thread's next.
    fn add(&mut self, item: Item) {
        let next = &mut self.0[item.thread as usize];
        assert_eq!(item, Item::new(item.thread, *next));
        *next += 1;
    }

    async fn take(&mut self, receiver: &mut Receiver<Item>, count: usize) -> Result<()> {
        for _ in 0..count {
            self.add(promptly(receiver.try_next()).await?.expect("it ended"));
        }
        Ok(())
    }

    async fn take_rest(mut self, receiver: Receiver<Item>) -> Result<Vec<u32>> {
        let items: Vec<_> = promptly(receiver.try_collect()).await?;
        items.into_iter().for_each(|item| self.add(item));
        Ok(self.0)
    }
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Wakes {
    /// Leaves a new waker with a receiver that has nothing to give.
    fn of<T: bytemuck::Pod>(receiver: &mut Receiver<T>) -> Arc<Self> {
        let wakes = Arc::<Self>::default();
        let waker = Waker::from(Arc::clone(&wakes));
        let poll = receiver.poll_next_unpin(&mut Context::from_waker(&waker));
        assert!(poll.is_pending());
        wakes
    }

    fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

#[tokio::test]
async fn all_items_arrive_through_a_small_ring_and_the_stream_ends() -> Result<()> {
    for (policy, capacity) in POLICIES.into_iter().zip([1, 7, 64, 100]) {
        let (rig, running) = set_up(policy).await?;
        let (sender, receiver) = rig.gpu.channel(capacity).await?;
        let batch = Batch::of(64, 5);
        let work = (rig.queue).try_submit(|s| running.send_last(s, sender, batch))?;
        assert_eq!(Tally::of(64).take_rest(receiver).await?, [5; 64]);
        assert_eq!(work.await?, [320, 0]);
    }
    Ok(())
}

#[tokio::test]
async fn an_item_arrives_while_its_kernel_runs() -> Result<()> {
    for policy in POLICIES {
        let (rig, running) = set_up(policy).await?;
        let (sender, mut news) = rig.gpu.channel(2).await?;
        let hold = rig.hold(&rig.queue).await;
        let mut work = rig.queue.try_submit(|s| running.until_stopped(s, sender))?;
        let wakes = Wakes::of(&mut news);
        drop(hold);
        eventually(true, || wakes.count() > 0).await;
        assert_eq!(promptly(news.try_next()).await?, Some(STARTED));
        assert_pending(&mut work);
    }
    Ok(())
}

#[tokio::test]
async fn recv_many_appends_up_to_its_limit() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, mut receiver) = rig.gpu.channel::<Item>(16).await?;
    (rig.queue
        .run(|s| running.send_last(s, sender, Batch::of(1, 10))))
    .await?;
    let mut items = Vec::new();
    assert_error(
        receiver.recv_many(&mut items, 0).await,
        InvalidInput,
        "limit",
    );
    for (limit, count) in [(4, 4), (usize::MAX, 6), (1, 0), (1, 0)] {
        assert_eq!(receiver.recv_many(&mut items, limit).await?, count);
    }
    assert!(items.into_iter().eq((0..10).map(|it| Item::new(0, it))));
    assert!(receiver.is_terminated());
    Ok(())
}

#[tokio::test]
async fn the_stream_ends_with_the_last_sender_or_work_whichever_is_later() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, mut receiver) = rig.gpu.channel::<Item>(4).await?;
    (rig.queue.run(|s| running.send(s, &sender, Batch::of(1, 0)))).await?;
    rig.settle().await;
    let wakes = Wakes::of(&mut receiver);
    drop(sender);
    assert_eq!(wakes.count(), 1);
    assert!(receiver.next().await.is_none());

    // Nobody awaits this work, and it sends nothing.
    let (sender, mut receiver) = rig.gpu.channel::<Item>(4).await?;
    let hold = rig.hold(&rig.queue).await;
    drop((rig.queue).try_submit(|s| running.send_last(s, sender, Batch::of(1, 0)))?);
    rig.settle().await;
    let wakes = Wakes::of(&mut receiver);
    drop(hold);
    eventually(true, || wakes.count() > 0).await;
    assert!(promptly(receiver.next()).await.is_none());
    Ok(())
}

#[tokio::test]
async fn senders_on_several_queues_do_not_wait_for_each_other() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let other = rig.another_queue().await;
    let (sender, mut receiver) = rig.gpu.channel(8).await?;
    let batch = Batch::of(32, 3);
    let mut tally = Tally::of(96);
    let hold = rig.hold_watched(&rig.queue).await;
    let held = (rig.queue).try_submit(|s| running.send_last(s, sender.clone(), batch))?;
    let free = other.try_submit(|s| running.send(s, &sender, batch.numbered_from(32)))?;
    tally.take(&mut receiver, 96).await?;
    promptly(free).await?;
    assert_pending(&mut receiver.next());

    // These two send at the same time.
    drop(other.try_submit(|s| running.send_last(s, sender, batch.numbered_from(64)))?);
    rig.release(hold).await;
    assert_eq!(tally.take_rest(receiver).await?, [3; 96]);
    held.await.map(drop)
}

#[tokio::test]
async fn each_replay_sends_and_the_stream_ends_with_the_graph() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, mut receiver) = rig.gpu.channel(5).await?;
    let send = |s: &_| running.send(s, &sender, Batch::of(4, 3)).map(drop);
    let graph = rig.queue.capture(send).await?;
    drop(sender);
    for _ in 0..3 {
        rig.settle().await;
        let wakes = Wakes::of(&mut receiver);
        let replay = rig.queue.submit(|s| s.replay(&graph)).await?;
        eventually(true, || wakes.count() > 0).await;
        Tally::of(4).take(&mut receiver, 12).await?;
        promptly(replay).await?;
    }
    drop(rig.queue.submit(|s| s.replay(&graph)).await?);
    drop(graph);
    assert_eq!(Tally::of(4).take_rest(receiver).await?, [3; 4]);
    Ok(())
}

#[tokio::test]
async fn a_full_ring_refuses_items_and_loses_none_that_it_accepted() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, mut receiver) = rig.gpu.channel(50).await?;
    let batch = Batch::of(256, 4).trying_for(0);
    for _ in 0..3 {
        let work = (rig.queue).run(|s| running.send_last(s, sender.clone(), batch));
        assert_eq!(promptly(work).await?, [50, 0]);
        Tally::of(256).take(&mut receiver, 50).await?;
        assert_pending(&mut receiver.next());
        // A GPU's copy of the count of received items may be some microseconds old.
        rig.settle().await;
    }
    Ok(())
}

#[tokio::test]
async fn a_kernel_can_tell_that_the_receiver_is_gone() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    for taken in [0, 20] {
        let (sender, mut receiver) = rig.gpu.channel(8).await?;
        let batch = Batch::of(64, 1000);
        let work = (rig.queue).try_submit(|s| running.send_last(s, sender, batch))?;
        Tally::of(64).take(&mut receiver, taken).await?;
        drop(receiver);
        let [accepted, saw_gone] = promptly(work).await?;
        assert!((taken..=taken + 8).contains(&(accepted as usize)));
        assert_eq!(saw_gone, 64);
    }
    eventually(0, || rig.gpu.stats().device_bytes).await;
    Ok(())
}

#[tokio::test]
async fn the_ring_outlives_both_ends_until_the_work_is_done() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, receiver) = rig.gpu.channel::<Item>(1000).await?;
    let hold = rig.hold(&rig.queue).await;
    drop((rig.queue).try_submit(|s| running.send_last(s, sender, Batch::of(1, 1)))?);
    drop(receiver);
    rig.settle().await;
    assert!(rig.gpu.stats().pinned_bytes >= 16_000);
    drop(hold);
    eventually(0, || rig.gpu.stats().pinned_bytes).await;
    Ok(())
}

#[tokio::test]
async fn a_forgotten_sender_keeps_the_stream_open_until_a_shutdown() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, mut receiver) = rig.gpu.channel(4).await?;
    (rig.queue.run(|s| running.send(s, &sender, Batch::of(1, 2)))).await?;
    std::mem::forget(sender);
    Tally::of(1).take(&mut receiver, 2).await?;
    let wakes = Wakes::of(&mut receiver);
    assert_eq!(promptly(rig.gpu.shutdown(PATIENCE)).await.unfinished, 0);
    eventually(1, || wakes.count()).await;
    assert_error(receiver.try_next().await, Shutdown, "shut down");
    assert!(receiver.next().await.is_none());
    Ok(())
}

#[tokio::test]
async fn a_forgotten_receiver_keeps_its_ring_and_holds_up_nothing() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, mut receiver) = rig.gpu.channel::<Item>(4).await?;
    let hold = rig.hold(&rig.queue).await;
    let batch = Batch::of(1, 9).trying_for(0);
    let work = (rig.queue).try_submit(|s| running.send_last(s, sender, batch))?;
    assert_pending(&mut receiver.next());
    std::mem::forget(receiver);
    drop(hold);
    assert_eq!(promptly(work).await?, [4, 0]);
    assert_eq!(promptly(rig.gpu.shutdown(PATIENCE)).await.unfinished, 0);
    assert!(rig.gpu.stats().pinned_bytes > 0);
    Ok(())
}

#[tokio::test]
async fn after_a_fault_come_the_items_that_arrived_and_then_the_error() -> Result<()> {
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, mut receiver) = rig.gpu.channel(4).await?;
    let (_idle_sender, mut idle) = rig.gpu.channel::<u32>(4).await?;
    let (news_sender, mut news) = rig.gpu.channel(4).await?;
    (rig.queue.run(|s| running.send(s, &sender, Batch::of(1, 2)))).await?;
    let _work = rig.queue.try_submit(|s| {
        running.until_stopped(s, news_sender)?;
        running.send_last(s, sender, Batch::of(1, 1))
    })?;
    assert_eq!(promptly(news.try_next()).await?, Some(STARTED));
    let wakes = [Wakes::of(&mut idle), Wakes::of(&mut news)];

    rig.fault();
    eventually(true, || wakes.iter().all(|wakes| wakes.count() > 0)).await;
    assert_error(idle.try_next().await, Faulted, "");
    assert_error(news.try_next().await, Faulted, "");
    Tally::of(1).take(&mut receiver, 2).await?;
    assert_error(receiver.try_next().await, Faulted, "");
    assert!(receiver.next().await.is_none());
    assert_error(rig.gpu.channel::<u32>(1).await, Faulted, "");
    Ok(())
}

#[tokio::test]
async fn a_shutdown_lets_work_send_to_its_end() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, receiver) = rig.gpu.channel(4).await?;
    drop((rig.queue).try_submit(|s| running.send_last(s, sender, Batch::of(2, 20)))?);
    let mut shutdown = Box::pin(rig.gpu.shutdown(PATIENCE));
    assert_pending(&mut shutdown);
    assert_error(rig.gpu.channel::<u32>(1).await, Shutdown, "");
    assert_eq!(Tally::of(2).take_rest(receiver).await?, [20; 2]);
    assert_eq!(promptly(shutdown).await.unfinished, 0);
    Ok(())
}

#[tokio::test]
async fn at_a_shutdowns_deadline_the_stream_fails_and_the_ring_leaks() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, mut receiver) = rig.gpu.channel::<Item>(1000).await?;
    let _hold = rig.hold(&rig.queue).await;
    drop((rig.queue).try_submit(|s| running.send_last(s, sender, Batch::of(1, 1)))?);
    let shutdown = rig.gpu.shutdown(Duration::from_millis(1));
    let (first, report) = tokio::join!(promptly(receiver.try_next()), shutdown);
    assert_error(first, Shutdown, "before this work finished");
    assert!(report.leaked_bytes >= 16_000);
    Ok(())
}

#[tokio::test]
async fn bad_capacities_items_and_senders_are_refused() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_limit(1 << 20)).await;
    let running = Running::load(&rig).await?;
    let gpu = &rig.gpu;
    for capacity in [0, 1 << 20, u32::MAX as usize, usize::MAX] {
        let words = capacity.to_string();
        assert_error(gpu.channel::<u32>(capacity).await, InvalidInput, &words);
    }
    assert_error(gpu.channel::<()>(1).await, InvalidInput, "from 1 to 4096");
    assert_error(gpu.channel::<[u8; 4097]>(1).await, InvalidInput, "4097");
    drop(gpu.channel::<[u8; 4096]>(1).await?);

    let other = rig.another_gpu().await;
    let (foreign, mut receiver) = other.channel::<Item>(1).await?;
    let work = (rig.queue).run(|s| running.send_last(s, foreign, Batch::of(1, 1)));
    assert_error(work.await, InvalidInput, "sender belongs to another Gpu");
    assert!(promptly(receiver.next()).await.is_none());
    promptly(other.shutdown(PATIENCE)).await;
    Ok(())
}

#[tokio::test]
async fn a_kernel_with_items_of_another_size_gives_an_error_and_no_item() -> Result<()> {
    async fn check<const WORDS: usize>(rig: &Rig, running: &Running) -> Result<()> {
        let (sender, mut receiver) = rig.gpu.channel::<[u32; WORDS]>(4).await?;
        let batch = Batch::of(64, 2);
        let work = (rig.queue).try_submit(|s| running.send_last(s, sender.clone(), batch))?;
        let words = format!("items of 16 bytes, and the channel's have {}", 4 * WORDS);
        assert_error(promptly(receiver.try_next()).await, InvalidInput, &words);
        assert!(receiver.next().await.is_none());
        assert_eq!(promptly(work).await?, [0, 64]);
        Ok(())
    }
    let (rig, running) = set_up(Adaptive).await?;
    check::<1>(&rig, &running).await?;
    check::<8>(&rig, &running).await
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_kernel_of_another_format_gives_an_error_and_no_item() -> Result<()> {
    let rig = Rig::real().await;
    let running = Running::of_another_format(&rig.gpu).await?;
    let (sender, mut receiver) = rig.gpu.channel::<Item>(4).await?;
    let work = (rig.queue).run(|s| running.send_last(s, sender, Batch::of(1, 1)));
    assert_eq!(promptly(work).await?, [0, 1]);
    assert_error(receiver.try_next().await, InvalidInput, "format 2");
    Ok(())
}

#[tokio::test]
async fn a_receiver_works_on_another_executor_inside_or_outside_tokio() -> Result<()> {
    for policy in [Adaptive, Reactor] {
        let (rig, running) = set_up(policy).await?;
        for inside in [false, true] {
            let (sender, receiver) = rig.gpu.channel::<Item>(100).await?;
            drop((rig.queue).try_submit(|s| running.send_last(s, sender, Batch::of(32, 20)))?);
            let (end, ended) = tokio::sync::oneshot::channel();
            std::thread::spawn(move || {
                let collect = || futures::executor::block_on(receiver.try_collect::<Vec<_>>());
                let mut runtime = tokio::runtime::Builder::new_current_thread();
                end.send(match inside {
                    true => (runtime.enable_all().build().unwrap()).block_on(async { collect() }),
                    false => collect(),
                })
            });
            assert_eq!(promptly(ended).await.unwrap()?.len(), 640);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_receiver_that_always_has_items_lets_other_tasks_run() -> Result<()> {
    let (rig, running) = set_up(Adaptive).await?;
    let (sender, receiver) = rig.gpu.channel::<Item>(2048).await?;
    (rig.queue
        .run(|s| running.send_last(s, sender, Batch::of(32, 64))))
    .await?;
    let other = tokio::spawn(async {});
    assert_eq!(receiver.count().await, 2048);
    assert!(other.is_finished());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn items_and_timeouts_follow_a_paused_clock() -> Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    for policy in POLICIES {
        let rig = Rig::simulated(Gpu::builder().wait_policy(policy)).await;
        rig.sim().set_duration("tick", 10 * SECOND);
        rig.sim().kernel("tick", |launch| {
            launch.try_send(0, launch.step())?;
            if launch.step() < 2 {
                launch.another_step();
            }
            Ok(())
        });
        let tick = rig
            .gpu
            .compile(r#"extern "C" __global__ void tick(Sender out) {}"#);
        let tick = tick.await?.kernel("tick")?;
        let start = Instant::now();
        let (sender, mut receiver) = rig.gpu.channel::<u64>(4).await?;
        // SAFETY: the twin takes a sender.
        drop((rig.queue).try_submit(|s| unsafe { s.launch(&tick, one(), (sender,)) })?);
        for step in 0..3 {
            assert!(timeout(5 * SECOND, receiver.next()).await.is_err());
            let item = timeout(60 * SECOND, receiver.try_next()).await.unwrap()?;
            assert_eq!(item, Some(step));
            assert_eq!(start.elapsed(), 10 * SECOND * (step as u32 + 1));
        }
        assert!(timeout(SECOND, receiver.next()).await.unwrap().is_none());
    }
    Ok(())
}

#[tokio::test]
async fn an_idle_receiver_causes_no_wake_up_and_no_call() -> Result<()> {
    for policy in POLICIES {
        let rig = Rig::simulated(Gpu::builder().wait_policy(policy)).await;
        let running = Running::load(&rig).await?;
        let (sender, mut receiver) = rig.gpu.channel(4).await?;
        let hold = rig.hold(&rig.queue).await;
        let work = (rig.queue).try_submit(|s| running.send(s, &sender, Batch::of(1, 1)))?;
        assert_pending(&mut receiver.next());
        drop(hold);
        Tally::of(1).take(&mut receiver, 1).await?;
        let _counts = work.await?;
        for _ in 0..3 {
            rig.settle().await;
        }

        // `settle` wakes the poller only if it has a timer.
        let wakes = Wakes::of(&mut receiver);
        let activity = || (rig.gpu.stats().wakeups, rig.sim().calls());
        let before = activity();
        for _ in 0..3 {
            rig.settle().await;
        }
        assert_eq!((activity(), wakes.count()), (before, 0));

        drop((rig.queue).try_submit(|s| running.send(s, &sender, Batch::of(1, 1)))?);
        eventually(1, || wakes.count()).await;
    }
    Ok(())
}

/// `CUDA_AWAIT_TEST_ITEMS` sets how many, for a slow tool such as compute-sanitizer.
#[tokio::test]
async fn a_flood_of_items_reaches_a_receiver_that_pauses_exactly_once() -> Result<()> {
    const THREADS: u32 = 8192;
    let default = if on_gpu() { 100_000_000 } else { 100_000 };
    let count = std::env::var("CUDA_AWAIT_TEST_ITEMS").map_or(default, |it| it.parse().unwrap());
    let batch = Batch::of(THREADS, u32::div_ceil(count, THREADS)).trying_for(40);
    // The ring goes round 100,000 times, and a nap in each would take most of the time.
    let (rig, running) = set_up(Spin).await?;
    let (sender, mut receiver) = rig.gpu.channel(1024).await?;
    let work = (rig.queue).try_submit(|s| running.send_last(s, sender, batch))?;

    let mut tally = Tally::of(THREADS);
    let mut items = Vec::new();
    let mut rng = fastrand::Rng::new();
    let receive = async {
        while receiver.recv_many(&mut items, rng.usize(1..2048)).await? > 0 {
            items.drain(..).for_each(|item| tally.add(item));
            if rng.u32(..200) == 0 {
                std::thread::sleep(Duration::from_micros(rng.u64(..300)));
            }
        }
        work.await
    };
    assert_eq!(promptly(receive).await?, [THREADS * batch.each, 0]);
    assert!(tally.0.iter().all(|&count| count == batch.each));
    Ok(())
}

#[tokio::test]
async fn making_a_channel_does_not_block_behind_a_load() -> Result<()> {
    let rig = Rig::new().await;
    // Grows the pinned pool, so that the next channel gets as far as its device memory.
    let _first = rig.gpu.channel::<u32>(4).await?;
    let other = rig.another_queue().await;
    // Only other code's work makes a load wait inside the driver.
    let stream = rig.stream();
    let hold = stream.hold();
    let mut load = Box::pin(rig.gpu.load(crate::rig::kernels::PTX));
    eventually(true, || {
        assert_pending(&mut load);
        rig.gpu.stats().in_flight < 32 && other.try_submit(|_| Ok(())).is_err()
    })
    .await;
    // By now it is inside the driver.
    rig.settle().await;
    let mut channel = Box::pin(futures::future::maybe_done(rig.gpu.channel::<u32>(4)));
    _ = futures::poll!(&mut channel);
    assert_pending(&mut load);
    drop(hold);
    promptly(load).await?;
    promptly(&mut channel).await;
    channel.as_mut().take_output().unwrap().map(drop)
}

#[tokio::test]
async fn a_receiver_that_is_dropped_while_it_waits_leaves_nothing_at_a_shutdown() -> Result<()> {
    for _ in 0..5 {
        // Under this policy the poller would come back to the channel only after milliseconds.
        let rig = Rig::simulated(Gpu::builder().wait_policy(Reactor)).await;
        let running = Running::load(&rig).await?;
        let (sender, mut receiver) = rig.gpu.channel::<Item>(4).await?;
        let hold = rig.hold(&rig.queue).await;
        let work = (rig.queue).try_submit(|s| running.send_last(s, sender, Batch::of(1, 0)))?;
        assert_pending(&mut receiver.next());
        drop((receiver, hold));
        work.await?;
        promptly(rig.gpu.shutdown(PATIENCE)).await;
        assert_eq!(rig.gpu.stats().pinned_bytes, 0);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_ring_goes_round_though_the_devices_clock_stands_still() -> Result<()> {
    let rig = Rig::real().await;
    for bits in STILL_CLOCKS {
        let running = Running::with_clock_masked(&rig.gpu, bits).await?;
        let (sender, mut receiver) = rig.gpu.channel(8).await?;
        let work = (rig.queue).try_submit(|s| running.send_last(s, sender, Batch::of(64, 4)))?;
        Tally::of(64).take(&mut receiver, 256).await?;
        assert_eq!(promptly(work).await?, [256, 0]);
    }
    Ok(())
}

/// No device is known to show the race, so this reads the code.
#[test]
fn a_cell_is_written_only_after_the_host_has_read_it() {
    let ptx = include_str!("../rig/running.ptx");
    let (_, send) = ptx.split_once(".entry send(").unwrap();
    let (before_tickets, _) = send.split_once("atom.global.add").unwrap();
    assert!(before_tickets.contains("ld.acquire.gpu"));
    // The host's word is fenced between its load, just after a look is claimed, and its store.
    for look in send.split(".cas.b64").skip(1) {
        let (before_store, _) = look.split_once("st.volatile").unwrap();
        assert!(before_store.contains("membar.sys"));
    }
}

#[tokio::test]
async fn making_channels_takes_room_like_other_work() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let hold = rig.sim().hold_all();
    let mut channels = Box::pin(async {
        for _ in 0..1200 {
            drop(rig.gpu.channel::<u32>(1).await?);
        }
        Ok(())
    });
    tokio::select! {
        _ = &mut channels => panic!("none waited"),
        () = eventually((true, 1), || (rig.gpu.stats().in_flight > 500, rig.gpu.stats().waiting)) => {}
    }
    assert!(rig.gpu.stats().in_flight <= 512);
    drop(hold);
    promptly(channels).await
}
