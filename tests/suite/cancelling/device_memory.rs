//! Reusing the memory of dropped buffers, and returning it to the system.

use std::time::Duration;

use cuda_await::ErrorKind::Faulted;
use cuda_await::{DeviceBuffer, Gpu, Queue, Result, Submission};

use crate::rig::*;

/// The smallest buffer that is reused before its work ends.
const SCRATCH: usize = 64 << 10;
const TRIM: &str = "cuMemPoolTrimTo";

/// Checks that a temporary is zeroed, dirties it, and drops it.
fn temporary(rig: &Rig, s: &Submission, bytes: usize) -> Result<cuda_await::Slot<u32>> {
    let mut x = s.alloc_zeroed::<u32>(bytes / 4)?;
    let total = rig.kernels.sum(s, &x.slice(..16)?, 16)?;
    s.fill(&mut x, 7).map(|()| total)
}

#[tokio::test]
async fn sixteen_temporaries_in_one_closure_take_the_memory_of_one() -> Result<()> {
    let rig = Rig::new().await;
    let totals = rig.queue.run(|s| {
        let totals = (0..16).map(|_| temporary(&rig, s, SCRATCH));
        let totals = totals.collect::<Result<Vec<_>>>()?;
        assert_eq!(rig.gpu.stats().device_bytes, SCRATCH);
        Ok(totals)
    });
    assert_eq!(totals.await?, [0; 16]);
    eventually(0, || rig.gpu.stats().device_bytes).await;
    Ok(())
}

#[tokio::test]
async fn sixteen_submissions_on_a_busy_queue_take_the_memory_of_one() -> Result<()> {
    let rig = Rig::new().await;
    let hold = rig.hold(&rig.queue).await;
    let mut kept = Vec::new();
    for index in 0..16 {
        let future = rig.queue.try_submit(|s| temporary(&rig, s, SCRATCH))?;
        match index % 3 {
            0 => kept.push(future),
            1 => drop(future),
            _ => std::mem::forget(future),
        }
        assert_eq!(rig.gpu.stats().device_bytes, SCRATCH);
    }
    drop(hold);
    assert_eq!(futures::future::try_join_all(kept).await?, [0; 6]);
    eventually(0, || rig.gpu.stats().device_bytes).await;
    Ok(())
}

#[tokio::test]
async fn reused_memory_outlives_its_first_users_work() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let hold = rig.hold(&rig.queue).await;
    let mut second = None;
    let first = rig.queue.try_submit(|s| temporary(&rig, s, SCRATCH))?;
    let reuse = |s: &Submission| s.alloc_zeroed::<u8>(SCRATCH).map(|x| second = Some(x));
    drop(rig.queue.try_submit(reuse)?);
    let mut second = second.unwrap();
    let filled = other.try_submit(|s| s.fill(&mut second, 1))?;
    drop(hold);
    futures::try_join!(first, filled)?;

    rig.queue.run(|s| temporary(&rig, s, SCRATCH)).await?;
    assert!(other.download(&second).await? == [1; SCRATCH]);
    eventually(SCRATCH, || rig.gpu.stats().device_bytes).await;
    Ok(())
}

/// Lets `before` have a buffer of `SCRATCH * 2` bytes that a held queue is filling, drops it, and
/// says whether that queue's next allocation of `bytes` takes its memory.
async fn is_reused<T>(
    rig: &Rig,
    bytes: usize,
    before: impl AsyncFnOnce(&mut DeviceBuffer<u8>, &Queue) -> Result<T>,
) -> Result<bool> {
    let other = rig.another_queue().await;
    let mut x = rig.queue.alloc_zeroed(SCRATCH * 2).await?;
    let holds = (rig.hold(&rig.queue).await, rig.hold(&other).await);
    drop(rig.queue.try_submit(|s| s.fill(&mut x, 1))?);
    let kept = before(&mut x, &other).await?;
    drop(x);
    let next = rig.queue.try_submit(|s| s.alloc_zeroed::<u8>(bytes))?;
    let reused = rig.gpu.stats().device_bytes == bytes;
    drop((holds, kept, next));
    eventually(0, || rig.gpu.stats().device_bytes).await;
    Ok(reused)
}

#[tokio::test]
async fn a_dropped_buffer_serves_requests_down_to_a_quarter_of_its_size() -> Result<()> {
    let rig = Rig::new().await;
    for (bytes, expected) in [
        (SCRATCH / 2, true),
        (SCRATCH * 2, true),
        (SCRATCH / 2 - 1, false),
        (SCRATCH * 2 + 1, false),
    ] {
        let reused = is_reused(&rig, bytes, async |_, _| Ok(())).await?;
        assert_eq!(reused, expected, "{bytes}");
    }
    Ok(())
}

#[tokio::test]
async fn memory_that_anything_else_could_reach_is_not_reused() -> Result<()> {
    let rig = Rig::new().await;
    let read_elsewhere = is_reused(&rig, SCRATCH, async |x, other| {
        other.try_submit(|s| rig.kernels.sum(s, &x.slice(..4)?.cast()?, 1))
    });
    assert!(!read_elsewhere.await?);
    assert!(!is_reused(&rig, SCRATCH, async |x, _| Ok(x.address())).await?);
    assert!(!is_reused(&rig, SCRATCH, async |x, _| Ok(x.slice(1..)?.address())).await?);
    let unordered = is_reused(&rig, SCRATCH, async |x, _| {
        // SAFETY: the view is not used.
        Ok(unsafe { x.unordered() }.len())
    });
    assert!(!unordered.await?);
    assert!(!is_reused(&rig, SCRATCH, async |x, _| x.split_off(SCRATCH)).await?);
    Ok(())
}

#[tokio::test]
async fn neither_another_queue_nor_a_graphs_memory_is_given_as_scratch() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let mut x = rig.queue.alloc_zeroed::<u8>(SCRATCH).await?;
    let graph = rig.queue.capture(|s| s.fill(&mut x, 1)).await?;
    let hold = rig.hold(&rig.queue).await;
    drop(rig.queue.try_submit(|s| s.replay(&graph))?);
    drop(x);
    drop(rig.queue.try_submit(|s| temporary(&rig, s, SCRATCH))?);
    assert_eq!(rig.gpu.stats().device_bytes, 2 * SCRATCH);
    let zeros = other.try_submit(|s| s.alloc_zeroed::<u8>(SCRATCH))?;
    assert_eq!(rig.gpu.stats().device_bytes, 3 * SCRATCH);
    drop(hold);
    zeros.await.map(drop)
}

#[tokio::test]
async fn a_fault_leaks_reused_memory_once() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let _hold = rig.hold(&rig.queue).await;
    let zeros = |s: &Submission| s.alloc_zeroed::<u8>(SCRATCH).map(drop);
    let futures = [(); 3].map(|()| rig.queue.try_submit(zeros).unwrap());
    rig.fault();
    for future in futures {
        assert_error(promptly(future).await, Faulted, "");
    }
    rig.settle().await;
    let stats = rig.gpu.stats();
    assert_eq!((stats.device_bytes, stats.leaked_bytes), (SCRATCH, SCRATCH));
    Ok(())
}

/// A simulated `Gpu` that has just dropped a MiB, and caches this much.
async fn after_a_drop(cache: usize) -> Result<Rig> {
    let rig = Rig::simulated(Gpu::builder().device_cache(cache)).await;
    drop(rig.queue.alloc_zeroed::<u8>(1 << 20).await?);
    Ok(rig)
}

fn was_trimmed(rig: &Rig) -> bool {
    rig.calls(TRIM) > Some(0)
}

/// Lets the two seconds pass in which memory is returned, with `work` in between.
async fn for_two_seconds(rig: &Rig, work: impl AsyncFn() -> Result<()>) -> Result<()> {
    for _ in 0..20 {
        work().await?;
        rig.sim().advance(Duration::from_millis(100)).await;
    }
    Ok(())
}

#[tokio::test]
async fn an_idle_gpu_returns_the_excess_and_then_makes_no_call() -> Result<()> {
    let rig = after_a_drop(1 << 19).await?;
    for_two_seconds(&rig, async || Ok(())).await?;
    assert!(was_trimmed(&rig));
    rig.assert_idle().await;
    Ok(())
}

#[tokio::test]
async fn a_serving_gpu_returns_the_excess() -> Result<()> {
    let rig = after_a_drop(1 << 19).await?;
    let serve = async || rig.queue.alloc_zeroed::<u8>(1024).await.map(drop);
    for_two_seconds(&rig, serve).await?;
    assert!(was_trimmed(&rig));
    Ok(())
}

#[tokio::test]
async fn a_steady_load_and_the_set_amount_are_kept() -> Result<()> {
    let steady = after_a_drop(0).await?;
    for_two_seconds(&steady, async || {
        steady.queue.alloc_zeroed::<u8>(1 << 20).await.map(drop)
    })
    .await?;
    assert!(!was_trimmed(&steady));
    for cache in [1 << 20, usize::MAX] {
        let rig = after_a_drop(cache).await?;
        for_two_seconds(&rig, async || Ok(())).await?;
        assert!(!was_trimmed(&rig));
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_gpu_opens_with_too_few_addresses_for_a_pool() -> Result<()> {
    use rustix::process::{Resource, Rlimit, setrlimit};

    let Some(gibibytes) = child_role() else {
        for gibibytes in ["64", "256"] {
            run_child(|| (), gibibytes);
        }
        return Ok(());
    };
    let bytes = Some(gibibytes.parse::<u64>().unwrap() << 30);
    let limit = Rlimit {
        current: bytes,
        maximum: bytes,
    };
    setrlimit(Resource::As, limit).unwrap();
    let rig = Rig::real().await;
    let values = noise(3 << 20);
    let buffer = rig.queue.upload(&values).await?;
    assert!(rig.queue.download(&buffer).await? == values);
    rig.assert_usable().await
}
