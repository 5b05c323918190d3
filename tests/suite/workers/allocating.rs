//! Large allocations on the device, and those that cannot fit.

use cuda_await::ErrorKind::{InvalidInput, OutOfMemory};
use cuda_await::{Gpu, Result};
use futures::FutureExt;

use crate::rig::*;

const ALLOCATE: &str = "cuMemAllocFromPoolAsync";

#[tokio::test]
async fn a_queue_allocates_zeroed_memory() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    for len in [0, 1, 1000, 8 << 20] {
        // The pool may hand out this memory again.
        drop(rig.queue.upload(&vec![7_u32; len]).await?);
        let zeros = rig.queue.alloc_zeroed::<u32>(len).await?;
        assert!(other.download(&zeros).await? == vec![0; len], "{len}");
    }
    let overflowing = rig.queue.alloc_zeroed::<u32>(usize::MAX);
    assert_error(overflowing.await, InvalidInput, "");
    Ok(())
}

#[tokio::test]
async fn a_cancelled_allocation_is_freed() -> Result<()> {
    let rig = Rig::new().await;
    let hold = rig.hold(&rig.queue).await;
    let mut zeros = Box::pin(rig.queue.alloc_zeroed::<u8>(1 << 20));
    eventually(true, || {
        zeros.as_mut().now_or_never().is_some() || rig.gpu.stats().device_bytes > 0
    })
    .await;
    drop((zeros, hold));
    eventually(0, || rig.gpu.stats().device_bytes).await;
    Ok(())
}

/// The driver takes hundreds of milliseconds to refuse, so it is not asked.
async fn assert_refused_at_once(rig: &Rig, bytes: usize) {
    let before = rig.calls(ALLOCATE);
    assert_error(rig.queue.alloc_zeroed::<u8>(bytes).await, OutOfMemory, "");
    let in_a_closure = rig.queue.run(|s| s.alloc_zeroed::<u8>(bytes));
    assert_error(in_a_closure.await, OutOfMemory, "");
    assert_eq!(rig.calls(ALLOCATE), before);
}

#[tokio::test]
async fn more_than_the_device_has_is_refused_at_once() -> Result<()> {
    let rig = Rig::new().await;
    assert_refused_at_once(&rig, 1 << 40).await;
    rig.queue.alloc_zeroed::<u8>(1).await.map(drop)
}

#[tokio::test]
async fn more_than_is_left_is_refused_at_once_and_fits_after_a_drop() -> Result<()> {
    const LARGE: usize = 32 << 20;
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.sim().set_memory(LARGE + LARGE / 2);
    let first = rig.queue.alloc_zeroed::<u8>(LARGE).await?;
    assert_refused_at_once(&rig, LARGE).await;
    drop(first);
    drop(rig.queue.run(|s| s.alloc_zeroed::<u8>(LARGE)).await?);
    rig.queue.alloc_zeroed::<u8>(LARGE).await.map(drop)
}

#[tokio::test]
async fn an_awaited_allocation_waits_for_dropped_buffers_that_work_still_uses() -> Result<()> {
    const PART: usize = 3 << 20;
    for way in ["alloc_zeroed", "upload", "upload_owned", "parts"] {
        let rig = Rig::simulated(Gpu::builder()).await;
        rig.sim().set_memory(10 << 20);
        let queue = &rig.queue;
        let other = rig.another_queue().await;
        let mut first = queue.alloc_zeroed::<u8>(PART).await?;
        let mut second = queue.alloc_zeroed::<u8>(PART).await?;
        if way == "parts" {
            drop((first.split_off(1)?, second.split_off(1)?));
        }
        let hold = rig.hold(queue).await;
        drop(queue.try_submit(|s| s.fill(&mut first, 1).and(s.fill(&mut second, 1)))?);
        drop((first, second));
        assert_error(other.alloc_zeroed::<u8>(11 << 20).await, OutOfMemory, "");
        let mut large = Box::pin(async {
            match way {
                "upload" => other.upload(&vec![0_u8; 2 * PART]).await,
                "upload_owned" => Ok(other.upload_owned(vec![0; 2 * PART]).await?.0),
                _ => other.alloc_zeroed(2 * PART).await,
            }
        });
        for _ in 0..3 {
            assert_pending(&mut large);
            rig.settle().await;
        }
        drop(hold);
        assert_eq!(promptly(large).await?.len(), 2 * PART);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn most_of_the_card_can_be_had_while_dropped_buffers_are_in_use() -> Result<()> {
    let rig = Rig::real().await;
    let tenth = rig.gpu.context()?.mem_get_info()?.0 / 10;
    let other = rig.another_queue().await;
    let mut first = rig.queue.alloc_zeroed::<u8>(3 * tenth).await?;
    let mut second = rig.queue.alloc_zeroed::<u8>(3 * tenth).await?;
    let hold = rig.hold(&rig.queue).await;
    drop(
        rig.queue
            .try_submit(|s| s.fill(&mut first, 1).and(s.fill(&mut second, 1)))?,
    );
    drop((first, second));
    let large = tokio::spawn(async move { other.alloc_zeroed::<u8>(6 * tenth).await });
    rig.settle().await;
    drop(hold);
    large.await.unwrap().map(drop)
}

#[tokio::test]
async fn the_driver_decides_where_it_cannot_tell_what_is_free() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.keep_failing("cuMemGetInfo", 9, 801);
    rig.queue.alloc_zeroed::<u8>(32 << 20).await.map(drop)
}

#[tokio::test]
async fn the_pool_grows_and_shrinks_a_step_at_a_time() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    // The zeroing is refused, so that the simulator never touches the memory.
    let allocations = async || {
        let before = rig.calls(ALLOCATE).unwrap();
        rig.sim().fail_call("cuMemsetAsync", 0, 1);
        assert_error(
            rig.queue.alloc_zeroed::<u8>(2 << 30).await,
            InvalidInput,
            "",
        );
        rig.settle().await;
        rig.calls(ALLOCATE).unwrap() - before
    };
    assert_eq!(allocations().await, 8 + 1);
    rig.gpu.trim().await?;
    assert!(rig.calls("cuMemPoolTrimTo") >= Some(8));
    Ok(())
}
