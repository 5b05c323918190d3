//! Copies between two `Gpu`s. On a real card they are two contexts of it.

use std::time::Duration;

use cuda_await::ErrorKind::{Faulted, InvalidInput, Shutdown};
use cuda_await::{Gpu, Result};

use crate::rig::*;

#[tokio::test]
async fn either_gpu_copies_in_either_direction() -> Result<()> {
    let rig = Rig::new().await;
    let sent = noise(100_003);
    let other = rig.another_gpu().await;
    let theirs = other.queue().await?;
    for (source, target) in [(&rig.queue, &theirs), (&theirs, &rig.queue)] {
        for copier in [source, target] {
            let from = source.upload(&sent).await?;
            let mut to = target.alloc_zeroed::<u8>(sent.len()).await?;
            copier
                .run(|s| s.copy(&from.slice(3..)?, &mut to.slice_mut(1..100_001)?))
                .await?;
            assert!(target.download(&to).await? == [&[0], &sent[3..], &[0; 2]].concat());
        }
    }
    other.shutdown(Duration::MAX).await;
    Ok(())
}

#[tokio::test]
async fn a_copy_waits_for_the_other_gpus_work() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_gpu().await;
    let theirs = other.queue().await?;
    let mut from = rig.queue.upload(&[1_u32]).await?;
    let mut to = theirs.upload(&[0_u32]).await?;
    let hold = rig.hold(&rig.queue).await;
    drop(rig.queue.try_submit(|s| s.fill(&mut from, 2))?);
    let mut copy = theirs.submit(|s| s.copy(&from, &mut to)).await?;
    drop(rig.queue.try_submit(|s| s.fill(&mut from, 3))?);
    rig.settle().await;
    assert_pending(&mut copy);
    drop(hold);
    promptly(copy).await?;
    assert_eq!(theirs.download(&to).await?, [2]);
    other.shutdown(Duration::MAX).await;
    Ok(())
}

#[tokio::test]
async fn the_other_gpu_waits_for_a_copy_and_keeps_its_buffer() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_gpu().await;
    let theirs = other.queue().await?;
    let mut ours = rig.queue.upload(&[0_u32]).await?;
    let mut changed = theirs.upload(&[1_u32]).await?;
    let dropped = theirs.upload(&[2_u32]).await?;
    let mut to = theirs.upload(&[0_u32]).await?;
    let hold = rig.hold(&rig.queue).await;
    let bytes = other.stats().device_bytes;
    drop(rig.queue.try_submit(|s| {
        s.copy(&changed, &mut ours)?;
        s.copy(&dropped, &mut to)
    })?);
    drop(dropped);
    let mut overwrite = theirs.submit(|s| s.fill(&mut changed, 9)).await?;
    rig.settle().await;
    assert_pending(&mut overwrite);
    assert_eq!(other.stats().device_bytes, bytes);
    drop(hold);
    promptly(overwrite).await?;
    assert_eq!(
        (
            rig.queue.download(&ours).await?,
            theirs.download(&to).await?
        ),
        (vec![1], vec![2])
    );
    eventually(true, || other.stats().device_bytes < bytes).await;
    other.shutdown(Duration::MAX).await;
    Ok(())
}

#[tokio::test]
async fn a_fault_or_shutdown_of_either_gpu_resolves_the_waiter() -> Result<()> {
    for (ends_copier, kind) in [
        (false, Shutdown),
        (true, Shutdown),
        (false, Faulted),
        (true, Faulted),
    ] {
        let rig = Rig::simulated(Gpu::builder()).await;
        let other = rig.another_gpu().await;
        let theirs = other.queue().await?;
        let spare = rig.another_queue().await;
        let (owner, copier) = if ends_copier {
            (&theirs, &rig.queue)
        } else {
            (&rig.queue, &theirs)
        };
        let mut from = owner.upload(&[1_u32]).await?;
        let mut to = copier.upload(&[0_u32]).await?;
        let _hold = rig.hold(owner).await;
        drop(owner.try_submit(|s| s.fill(&mut from, 2))?);
        let mut copy = copier.submit(|s| s.copy(&from, &mut to)).await?;
        assert_pending(&mut copy);
        match kind {
            Faulted => assert_error(spare.run(|s| rig.kernels.crash(s)).await, Faulted, ""),
            _ => _ = promptly(rig.gpu.shutdown(Duration::ZERO)).await,
        }
        assert_error(promptly(copy).await, kind, "");
        assert_error(
            promptly(copier.run(|s| s.copy(&from, &mut to))).await,
            kind,
            "",
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_buffer_outlives_its_gpus_shutdown_while_a_copy_reads_it() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let other = rig.another_gpu().await;
    let from = other.queue().await?.upload(&[5_u32]).await?;
    let mut to = rig.queue.upload(&[0_u32]).await?;
    let hold = rig.hold(&rig.queue).await;
    let copy = rig.queue.try_submit(|s| s.copy(&from, &mut to))?;
    drop(from);
    promptly(other.shutdown(Duration::ZERO)).await;
    drop((other, hold));
    promptly(copy).await?;
    assert_eq!(rig.queue.download(&to).await?, [5]);
    Ok(())
}

#[tokio::test]
async fn graphs_ranges_and_unrelated_devices_are_refused() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let other = rig.another_gpu().await;
    let unrelated = Gpu::simulated(&Default::default()).await?;
    let from = other.queue().await?.upload(&[1]).await?;
    let mut to = rig.queue.upload(&[0]).await?;
    let far = unrelated.queue().await?.upload(&[1]).await?;
    assert_error(
        rig.queue.capture(|s| s.copy(&from, &mut to)).await,
        InvalidInput,
        "another Gpu",
    );
    assert_error(
        rig.queue
            .run(|s| s.copy_ranges(&from, &mut to, [(0..1, 0)]))
            .await,
        InvalidInput,
        "another Gpu",
    );
    assert_error(
        rig.queue.run(|s| s.copy(&far, &mut to)).await,
        InvalidInput,
        "another Gpu",
    );
    assert_eq!(rig.queue.download(&to).await?, [0]);
    Ok(())
}

#[tokio::test]
async fn the_other_gpu_reads_a_target_only_after_the_copy() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_gpu().await;
    let theirs = other.queue().await?;
    let from = rig.queue.upload(&[1_u32]).await?;
    let mut to = theirs.upload(&[0_u32]).await?;
    let hold = rig.hold(&rig.queue).await;
    drop(rig.queue.try_submit(|s| s.copy(&from, &mut to))?);
    let mut download = Box::pin(theirs.download(&to));
    assert_pending(&mut download);
    rig.settle().await;
    assert_pending(&mut download);
    drop(hold);
    assert_eq!(promptly(download).await?, [1]);
    other.shutdown(Duration::MAX).await;
    Ok(())
}

#[tokio::test]
async fn direct_access_is_asked_for_at_the_first_copy_and_its_refusal_fails_nothing() -> Result<()>
{
    const GRANT: &str = "cuMemPoolSetAccess";
    let rig = Rig::simulated(Gpu::builder()).await;
    let other = rig.another_gpu().await;
    let from = other.queue().await?.upload(&[5]).await?;
    assert_eq!(rig.calls(GRANT), Some(0));
    rig.sim().fail_call(GRANT, 0, 801);
    for _ in 0..3 {
        let to = rig.queue.run(|s| s.upload(&from)).await?;
        assert_eq!(rig.queue.download(&to).await?, [5]);
        rig.settle().await;
    }
    assert_eq!(rig.calls(GRANT), Some(1));
    rig.assert_usable().await
}
