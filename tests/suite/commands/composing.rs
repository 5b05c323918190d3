//! Ordering work on the device, with no round trip to the host.

use std::collections::HashSet;

use cuda_await::{ErrorKind, Gpu, Priority, Result};
use futures::future::try_join_all;

use crate::rig::*;

#[tokio::test]
async fn a_chain_across_three_queues_is_enqueued_while_the_first_is_held() -> Result<()> {
    let rig = Rig::new().await;
    let second = rig.another_queue().await;
    let third = rig.another_queue().await;
    let kernels = &rig.kernels;
    let hold = rig.hold(&rig.queue).await;
    let made = rig
        .queue
        .try_submit(|s| Ok((s.alloc_zeroed::<u32>(4)?, s.own(vec![1]).1)))?;
    let added = second.try_submit(|s| {
        let (mut x, mut notes) = s.chain(made)?;
        // SAFETY: the device does not use the vector.
        unsafe { s.get_mut(&mut notes) }?.push(2);
        kernels.add(s, &mut x, 4, 5)?;
        Ok((x, notes))
    })?;
    let mut summed = third.try_submit(|s| {
        let (x, notes) = s.chain(added)?;
        Ok((kernels.sum(s, &x, 4)?, notes))
    })?;
    rig.settle().await;
    assert_pending(&mut summed);
    assert_eq!(
        (rig.gpu.stats().in_flight, rig.gpu.stats().cancelled),
        (3, 0)
    );
    drop(hold);
    assert_eq!(summed.await?, (20, vec![1, 2]));
    Ok(())
}

#[tokio::test]
async fn fences_fan_out_and_in_also_to_another_gpu() -> Result<()> {
    let rig = Rig::new().await;
    let other_gpu = rig.another_gpu().await;
    let branch = rig.another_queue().await;
    let far = other_gpu.queue().await?;
    let last = rig.another_queue().await;
    let hold = rig.hold(&rig.queue).await;
    let root = rig.queue.try_submit(|_| Ok(()))?.fence();
    let mut branches = [
        branch.try_submit(|s| s.after(&root))?,
        far.try_submit(|s| s.after(&root))?,
    ];
    let mut end = last.try_submit(|s| s.after(&far.fence()))?;
    rig.settle().await;
    branches.iter_mut().for_each(assert_pending);
    assert_pending(&mut end);
    drop(hold);
    end.await?;
    try_join_all(branches).await?;
    root.await?;
    other_gpu.shutdown(std::time::Duration::MAX).await;
    Ok(())
}

#[tokio::test]
async fn buffers_order_their_own_use_across_queues() -> Result<()> {
    let rig = Rig::new().await;
    let held = &rig.queue;
    let free = rig.another_queue().await;
    let kernels = &rig.kernels;
    let mut x = held.upload(&[1, 1]).await?;

    let hold = rig.hold(held).await;
    let before = held.try_submit(|s| kernels.sum(s, &x, 2))?;
    // Reads do not wait for reads.
    assert_eq!(promptly(free.run(|s| kernels.sum(s, &x, 2))).await?, 2);
    let mut write = free.try_submit(|s| kernels.add(s, &mut x, 2, 10))?;
    rig.settle().await;
    assert_pending(&mut write);
    drop(hold);
    assert_eq!((before.await?, write.await?), (2, ()));

    let hold = rig.hold(held).await;
    drop(held.try_submit(|s| kernels.add(s, &mut x, 2, 100))?);
    let mut after = free.try_submit(|s| kernels.sum(s, &x, 2))?;
    rig.settle().await;
    assert_pending(&mut after);
    drop(hold);
    assert_eq!(after.await?, 222);
    Ok(())
}

#[tokio::test]
async fn use_on_one_queue_costs_no_wait() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let mut x = rig.queue.upload(&[1]).await?;
    let _hold = rig.hold(&rig.queue).await;
    for _ in 0..3 {
        let work = rig.queue.try_submit(|s| rig.kernels.add(s, &mut x, 1, 1))?;
        drop(rig.queue.try_submit(|s| s.chain(work))?);
    }
    assert_eq!(rig.sim().calls().get("cuStreamWaitEvent"), None);
    Ok(())
}

#[tokio::test]
async fn many_uses_of_one_pending_buffer_cost_one_wait() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let mut x = other.upload(&[0]).await?;
    let mut y = other.upload(&[0]).await?;
    let hold = rig.hold(&rig.queue).await;
    drop(rig.queue.try_submit(|s| s.fill(&mut x, 7))?);
    let before = rig.calls("cuStreamWaitEvent");
    let copies = other.try_submit(|s| (0..150).try_for_each(|_| s.copy(&x, &mut y)))?;
    assert_eq!(
        rig.calls("cuStreamWaitEvent"),
        before.map(|calls| calls + 1)
    );
    drop(hold);
    copies.await?;
    assert_eq!(other.download(&y).await?, [7]);
    Ok(())
}

#[tokio::test]
async fn waits_for_buffers_do_not_count_against_a_closures_commands() -> Result<()> {
    let rig = Rig::new().await;
    let producer = rig.queue_with_room(512).await;
    let mut parts = Vec::new();
    for _ in 0..256 {
        parts.push(producer.upload(&[0_u32]).await?);
    }
    let mut whole = rig.queue.upload(&[0; 256]).await?;
    let hold = rig.hold(&producer).await;
    // Each is written later than the one before, so no wait makes the next one needless.
    for (part, index) in parts.iter_mut().zip(0..) {
        drop(producer.try_submit(|s| s.fill(part, index))?);
    }
    let gathered = rig.queue.try_submit(|s| {
        (0..256).try_for_each(|index| s.copy(&parts[index], &mut whole.slice_mut(index..=index)?))
    })?;
    drop(hold);
    gathered.await?;
    assert_eq!(rig.queue.download(&whole).await?, Vec::from_iter(0..256));
    Ok(())
}

#[tokio::test]
async fn the_pool_picks_its_least_loaded_queue() -> Result<()> {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let hold = stream.hold();
    let mut used = Vec::new();
    for _ in 0..8 {
        let work = rig.gpu.submit(|s| {
            used.push(format!("{s:?}"));
            stream.join(s)
        });
        drop(work.await?);
    }
    assert_eq!(used.iter().collect::<HashSet<_>>().len(), 4);
    assert_eq!(used[..4], used[4..]);
    drop(hold);
    Ok(())
}

#[tokio::test]
async fn a_resolved_future_cannot_be_chained() -> Result<()> {
    let rig = Rig::new().await;
    let mut first = rig.queue.try_submit(|_| Ok(()))?;
    (&mut first).await?;
    assert_error(
        rig.queue.run(|s| s.chain(first)).await,
        ErrorKind::InvalidInput,
        "already",
    );
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_queue_can_have_a_priority() -> Result<()> {
    let rig = Rig::real().await;
    let urgent = rig
        .gpu
        .queue_builder()
        .priority(Priority::High)
        .create()
        .await?;
    let mut priorities = [0, 0];
    for (queue, priority) in [&urgent, &rig.queue].into_iter().zip(&mut priorities) {
        let stream = stream_of(queue).await;
        // SAFETY: the stream is live.
        unsafe { cudarc::driver::sys::cuStreamGetPriority(stream.cu_stream(), priority) }
            .result()?;
    }
    assert!(priorities[0] < priorities[1]);
    Ok(())
}

#[tokio::test]
async fn a_timing_covers_its_own_work() -> Result<()> {
    let rig = Rig::new().await;
    let timed = rig.queue.run(|s| {
        let whole = s.time()?;
        s.alloc_zeroed::<u8>(32 << 20)?;
        Ok((whole, s.time()?))
    });
    let (whole, end) = timed.await?;
    assert!(whole > end);
    Ok(())
}
