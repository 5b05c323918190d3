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
