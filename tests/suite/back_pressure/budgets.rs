//! Device memory as back-pressure.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use cuda_await::ErrorKind::{Faulted, Full, InvalidInput, OutOfMemory, Shutdown};
use cuda_await::{DeviceBuffer, Gpu, MemoryBudget, Queue, Result, Submission};
use fastrand::Rng;
use futures::poll;
use tokio::task::JoinSet;

use crate::rig::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Allocates without waiting for the queue, which may be held.
async fn allocate(queue: &Queue, bytes: usize) -> Result<DeviceBuffer<u8>> {
    let mut buffer = None;
    let allocated = queue.submit(|s| s.alloc_zeroed(bytes).map(|new| buffer = Some(new)));
    drop(allocated.await?);
    Ok(buffer.unwrap())
}

#[tokio::test]
async fn the_gpu_tells_its_memory_and_counts_what_is_cached_as_free() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.sim().set_memory(10 * MIB);
    let buffer = rig.queue.alloc_zeroed::<u8>(MIB).await?;
    let memory = rig.gpu.memory().await?;
    assert_eq!((memory.total, memory.free), (10 * MIB, 9 * MIB));
    drop(buffer);
    assert_eq!(rig.gpu.memory().await?.free, 10 * MIB);
    for bytes in [0, 10 * MIB + 1] {
        assert_error(
            rig.gpu.memory_budget(bytes),
            InvalidInput,
            "from 1 to 10485760",
        );
    }
    Ok(())
}

#[tokio::test]
async fn reservations_are_served_whole_and_in_order() -> Result<()> {
    let rig = Rig::new().await;
    let budget = rig.gpu.memory_budget(100)?;
    let first = budget.reserve(60).await?;
    assert_error(
        budget.reserve(101).await,
        InvalidInput,
        "101 bytes can never fit",
    );
    assert_error(
        budget.try_reserve(41),
        Full,
        "60 of the memory budget's 100",
    );

    let mut large = Box::pin(budget.reserve(100));
    let mut small = Box::pin(budget.reserve(10));
    assert_pending(&mut large);
    assert_pending(&mut small);
    assert_error(budget.try_reserve(101), InvalidInput, "never fit");
    assert_eq!(budget.try_reserve(0)?.bytes(), 0);
    let stats = budget.stats();
    assert_eq!((stats.used, stats.waiting), (60, 2));

    drop(first);
    let large = promptly(large).await?;
    assert_pending(&mut small);
    drop(large);
    drop(promptly(small).await?);
    let stats = budget.stats();
    assert_eq!((stats.used, stats.peak, stats.waiting), (0, 100, 0));
    Ok(())
}

#[tokio::test]
async fn a_waiter_that_is_dropped_or_forgotten_holds_up_nobody() -> Result<()> {
    let rig = Rig::new().await;
    let budget = rig.gpu.memory_budget(100)?;
    let _held = budget.reserve(60).await?;
    for is_forgotten in [false, true] {
        let mut large = Box::pin(budget.reserve(100));
        let mut small = Box::pin(budget.reserve(10));
        assert_pending(&mut large);
        assert_pending(&mut small);
        let _asleep = is_forgotten.then_some(large);
        let small = promptly(small).await?;
        assert_eq!(budget.stats().used, 60 + small.bytes());
    }
    Ok(())
}

#[tokio::test]
async fn a_fault_or_a_shutdown_wakes_every_waiter() -> Result<()> {
    for kind in [Faulted, Shutdown] {
        let rig = Rig::simulated(Gpu::builder()).await;
        let budget = rig.gpu.memory_budget(100)?;
        let idle = rig.gpu.memory_budget(100)?;
        let _all = budget.reserve(100).await?;
        let mut waiters = JoinSet::new();
        for budget in vec![budget.clone(); 50] {
            waiters.spawn(async move { budget.reserve(7).await.map(drop) });
        }
        waiters.spawn(async move { idle.wanted().await.map(drop) });
        eventually(50, || budget.stats().waiting).await;
        if kind == Faulted {
            rig.fault();
            rig.gpu.check_health().await.unwrap_err();
        } else {
            rig.gpu.shutdown(Duration::ZERO).await;
        }
        for outcome in promptly(waiters.join_all()).await {
            assert_error(outcome, kind, "");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_grant_pays_by_every_route_and_each_buffer_returns_its_own() -> Result<()> {
    let rig = Rig::new().await;
    let budget = rig.gpu.memory_budget(MIB)?;
    let host = rig.gpu.host_buffer::<u8>(2).await?;
    let grant = budget.reserve(64).await?;
    let queue = rig.queue.charged_to(&grant);
    let buffers = [
        queue.run(|s| s.alloc_zeroed(1)).await?,
        queue.run(|s| s.upload(&host)).await?,
        queue.upload(&[0; 3]).await?,
        queue.upload_owned(vec![0; 4]).await?.0,
        queue.alloc_zeroed(5).await?,
        queue.offload(|s| s.alloc_zeroed(6)).await?,
    ];
    let graph = queue.capture(|s| s.alloc_zeroed::<u8>(7).map(drop)).await?;
    // These are the crate's own, or not on the device.
    queue.run(|s| s.stop_token().and(s.slot::<u64>())).await?;
    let _unpaid = rig.queue.alloc_zeroed::<u8>(100).await?;

    let sizes = "allocating 37 bytes on the device: only 36 of the grant's 64 bytes are left";
    assert_error(queue.alloc_zeroed::<u8>(37).await, OutOfMemory, sizes);
    assert_error(queue.upload(&[0_u8; 37]).await, OutOfMemory, sizes);
    let too_much = queue.capture(|s| s.alloc_zeroed::<u8>(37).map(drop));
    assert_error(too_much.await, OutOfMemory, sizes);
    assert_eq!(budget.stats().used, 64);

    drop(grant);
    assert_eq!(budget.stats().used, 64, "the queue keeps the grant");
    drop(queue);
    let mut left = 28;
    for buffer in buffers {
        eventually(left, || budget.stats().used).await;
        left -= buffer.len();
    }
    drop(graph);
    eventually(0, || budget.stats().used).await;
    rig.assert_usable().await
}

#[tokio::test]
async fn bytes_return_only_when_the_device_is_done_with_them() -> Result<()> {
    let rig = Rig::new().await;
    let budget = rig.gpu.memory_budget(100)?;
    let hold = rig.hold(&rig.queue).await;
    let mut front = allocate(&rig.queue.charged_to(&budget.reserve(70).await?), 50).await?;
    let back = front.split_off(10)?;
    let foreign = budget.reserve(30).await?;
    drop(rig.queue.submit(|s| Ok(_ = s.keep(foreign))).await?);
    drop(front);

    let mut next = Box::pin(budget.reserve(21));
    assert_pending(&mut next);
    rig.settle().await;
    assert_pending(&mut next);
    assert_eq!(budget.stats().used, 80);
    drop(hold);
    drop(promptly(next).await?);
    eventually(50, || budget.stats().used).await;
    drop(back);
    eventually(0, || budget.stats().used).await;
    Ok(())
}

#[tokio::test]
async fn scratch_is_charged_once_and_stays_with_its_grant() -> Result<()> {
    const SIZE: usize = 64 * KIB;
    let rig = Rig::new().await;
    let budget = rig.gpu.memory_budget(MIB)?;
    let other = rig.gpu.memory_budget(MIB)?;
    let queue = rig.queue.charged_to(&budget.reserve(SIZE).await?);
    let scratch = |s: &Submission| (0..10).try_for_each(|_| s.alloc_zeroed::<u8>(SIZE).map(drop));
    drop(queue.capture(scratch).await?);
    rig.settle().await;

    let hold = rig.hold(&rig.queue).await;
    drop(queue.submit(scratch).await?);
    drop(queue.submit(scratch).await?);
    drop(queue);
    let unpaid = allocate(&rig.queue, SIZE).await?;
    let theirs = allocate(&rig.queue.charged_to(&other.reserve(SIZE).await?), SIZE).await?;
    assert_eq!(budget.stats().used, SIZE);
    drop(hold);
    eventually(0, || budget.stats().used).await;
    assert_eq!(other.stats().used, SIZE);
    drop((unpaid, theirs));
    Ok(())
}

#[tokio::test]
async fn an_awaited_allocation_waits_for_its_grants_dropped_buffers() -> Result<()> {
    let rig = Rig::new().await;
    let grant = rig.gpu.memory_budget(MIB)?.reserve(100).await?;
    let other = rig.another_queue().await.charged_to(&grant);
    let hold = rig.hold(&rig.queue).await;
    drop(allocate(&rig.queue.charged_to(&grant), 80).await?);
    drop(allocate(&rig.queue, MIB).await?);
    assert_error(
        promptly(other.upload(&[0_u8; 101])).await,
        OutOfMemory,
        "grant",
    );
    let mut upload = Box::pin(other.upload(&[0_u8; 100]));
    assert_pending(&mut upload);
    drop(hold);
    promptly(upload).await.map(drop)
}

#[tokio::test]
async fn a_leak_shrinks_the_budget_so_that_nobody_waits_for_it() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let foreign = rig.sim().stream(&rig.another_gpu().await)?;
    let budget = rig.gpu.memory_budget(100)?;
    let queue = rig.queue.charged_to(&budget.reserve(30).await?);
    let mut all = Box::pin(budget.reserve(100));
    assert_pending(&mut all);
    let leaking = queue.run(|s| s.alloc_zeroed::<u8>(30).and(s.join(&foreign)));
    assert_error(leaking.await, InvalidInput, "another context");
    drop(queue);
    assert_error(promptly(all).await, InvalidInput, "a memory budget of 70");
    assert_eq!(budget.reserve(70).await?.bytes(), 70);
    Ok(())
}

#[tokio::test]
async fn a_grant_of_another_gpu_is_refused() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let grant = rig.another_gpu().await.memory_budget(9)?.try_reserve(9)?;
    let refused = rig.queue.charged_to(&grant).alloc_zeroed::<u8>(1).await;
    assert_error(refused, InvalidInput, "the grant belongs to another Gpu");
    Ok(())
}

#[tokio::test]
async fn a_cache_learns_what_is_lacking_for_each_waiter_in_turn() -> Result<()> {
    let rig = Rig::new().await;
    let budget = rig.gpu.memory_budget(100)?;
    let mut cache = Vec::new();
    for _ in 0..3 {
        let queue = rig.queue.charged_to(&budget.reserve(40).await?);
        cache.push(queue.alloc_zeroed::<u8>(30).await?);
    }
    let reserve = |bytes| {
        let budget = budget.clone();
        tokio::spawn(async move { budget.reserve(bytes).await })
    };
    let mut wanted = pin!(budget.wanted());
    assert!(poll!(&mut wanted).is_pending());
    let waiters = [reserve(35), reserve(50)];
    assert_eq!(promptly(wanted).await?, 25);
    for lacking in [Some(45), Some(15), None] {
        cache.pop();
        if let Some(lacking) = lacking {
            assert_eq!(promptly(budget.wanted()).await?, lacking);
        }
    }
    for waiter in waiters {
        drop(promptly(waiter).await.unwrap()?);
    }
    assert_pending(&mut Box::pin(budget.wanted()));
    Ok(())
}

#[tokio::test]
async fn a_cache_hears_of_the_next_waiter_after_evicting_for_one_that_was_being_probed()
-> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let budget = rig.gpu.memory_budget(1000)?;
    let mut cache = vec![budget.reserve(400).await?, budget.reserve(400).await?];
    let mut waiters = [500, 450, 100].map(|bytes| Box::pin(budget.reserve(bytes)));
    let woken = Arc::new(Flag::default());
    let waker = Waker::from(Arc::clone(&woken));
    assert!(
        waiters[0]
            .as_mut()
            .poll(&mut Context::from_waker(&waker))
            .is_pending()
    );
    waiters[1..].iter_mut().for_each(assert_pending);
    while !woken.0.load(SeqCst) {
        std::hint::spin_loop();
    }
    cache.pop();
    let watcher = budget.clone();
    let mut wanted = Box::pin(async move { watcher.wanted().await });
    let told = Arc::new(Flag::default());
    let early = wanted
        .as_mut()
        .poll(&mut Context::from_waker(&Arc::clone(&told).into()));
    let [first, second, _third] = &mut waiters;
    let _first = first.await?;
    // If this thread was slow, the offer has already passed on.
    if early.is_pending() {
        let is_told = || {
            assert_pending(second);
            told.0.load(SeqCst)
        };
        eventually(true, is_told).await;
    }
    Ok(())
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

#[tokio::test]
async fn a_full_card_says_where_its_memory_is() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.sim().set_memory(10_000);
    let _ours = rig.queue.alloc_zeroed::<u8>(4096).await?;
    let other = rig.another_gpu().await;
    let _theirs = other.run(|s| s.alloc_zeroed::<u8>(2048)).await?;
    drop(rig.queue.alloc_zeroed::<u8>(1024).await?);
    let words = "of the device's 10000 bytes, 4096 are in this Gpu's buffers, 1024 in its cache and \
                 2048 elsewhere, and 2832 are free; to have requests wait for memory, use \
                 `Gpu::memory_budget`";
    assert_error(rig.queue.alloc_zeroed::<u8>(3857).await, OutOfMemory, words);
    Ok(())
}

/// Takes `bytes` in up to three buffers, by either route, and gives back a value that it wrote.
async fn request(budget: MemoryBudget, queue: Queue, bytes: usize, mut rng: Rng) -> Result<bool> {
    let queue = queue.charged_to(&budget.reserve(bytes).await?);
    let parts = rng.usize(1..=3);
    let value = rng.u8(..);
    let mut buffers = Vec::new();
    for _ in 0..parts {
        buffers.push(match rng.bool() {
            true => queue.alloc_zeroed::<u8>(bytes / parts).await?,
            false => allocate(&queue, bytes / parts).await?,
        });
    }
    let last = queue.run(|s| {
        let mut last = s.slot()?;
        buffers.iter_mut().try_for_each(|it| s.fill(it, value))?;
        s.copy(&buffers[0].slice(bytes / parts - 1..)?, &mut last)?;
        Ok(last)
    });
    Ok(last.await? == value)
}

/// Drops a future that is still pending after so many `polls`.
async fn cancel_after<T>(mut polls: u32, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    let limited = poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Pending if polls == 1 => Poll::Ready(None),
        polled => {
            polls -= 1;
            polled.map(Some)
        }
    });
    limited.await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn two_hundred_requests_for_up_to_a_quarter_of_the_card_all_get_their_memory() -> Result<()> {
    let rig = Rig::new().await;
    rig.simulator
        .iter()
        .for_each(|it| _ = it.set_memory(4 * MIB));
    let mut queues = Vec::new();
    for _ in 0..4 {
        queues.push(rig.another_queue().await);
    }
    for seed in 0..3 {
        let mut rng = Rng::with_seed(seed);
        let memory = rig.gpu.memory().await?;
        let budget = rig.gpu.memory_budget(memory.free / 10 * 9)?;
        let mut requests = JoinSet::new();
        for index in 0..200 {
            let bytes = rng.usize(3..memory.total / 4);
            let queue = queues[index % 4].clone();
            let request = request(budget.clone(), queue, bytes, rng.fork());
            let polls = if index % 3 == 0 {
                rng.u32(1..6)
            } else {
                u32::MAX
            };
            requests.spawn(cancel_after(polls, request));
        }
        for outcome in promptly(requests.join_all()).await.into_iter().flatten() {
            assert!(outcome?);
        }
        eventually(0, || budget.stats().used).await;
        let stats = budget.stats();
        assert!(
            (stats.limit / 4 * 3..=stats.limit).contains(&stats.peak),
            "{stats:?}"
        );
    }
    rig.assert_usable().await
}

#[tokio::test]
async fn a_tenant_that_floods_its_budget_neither_delays_nor_fails_another() -> Result<()> {
    let rig = Rig::new().await;
    rig.simulator
        .iter()
        .for_each(|it| _ = it.set_memory(4 * MIB));
    let share = rig.gpu.memory().await?.free / 20 * 9;
    let [greedy, modest] = [(); 2].map(|()| rig.gpu.memory_budget(share).unwrap());
    let queue = rig.another_queue().await;
    let hold = rig.hold_watched(&rig.queue).await;
    let mut flood = JoinSet::new();
    for seed in 0..50 {
        flood.spawn(request(
            greedy.clone(),
            rig.queue.clone(),
            share / 2,
            Rng::with_seed(seed),
        ));
    }
    eventually(48, || greedy.stats().waiting).await;
    for seed in 0..5 {
        drop(modest.try_reserve(share)?);
        let request = request(modest.clone(), queue.clone(), share, Rng::with_seed(seed));
        assert!(promptly(request).await?);
    }
    rig.release(hold).await;
    for outcome in promptly(flood.join_all()).await {
        assert!(outcome?);
    }
    Ok(())
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn a_budget_publishes_its_numbers() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let budget = rig.gpu.memory_budget(100)?;
    drop(budget.reserve(90).await?);
    let _grant = budget.reserve(60).await?;
    let mut waiter = Box::pin(budget.reserve(50));
    assert_pending(&mut waiter);
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || budget.publish_metrics("se\"arch"));
    let page = recorder.handle().render();
    let values = [
        ("limit_bytes", 100),
        ("used_bytes", 60),
        ("peak_bytes", 90),
        ("waiting", 1),
    ];
    for (name, value) in values {
        let line =
            format!(r#"cuda_await_budget_{name}{{gpu="simulator",budget="se\"arch"}} {value}"#);
        assert!(page.lines().any(|it| it == line), "{page}");
    }
    Ok(())
}
