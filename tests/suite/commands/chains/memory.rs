//! The memory in chains, and making them.

use std::time::Duration;

use cuda_await::{Gpu, Result};

use super::*;

/// As the manual says.
const MOST_BYTES: usize = 36 << 20;

#[tokio::test]
async fn chains_go_back_with_trim_and_with_their_queue_and_keep_no_buffer() -> Result<()> {
    let rig = &Rig::new().await;
    let bytes = || rig.gpu.stats().chain_bytes;
    warm(rig, &rig.queue, 5).await?;
    let one = bytes();
    assert!(one > 0 && rig.gpu.stats().device_bytes == 0);

    let partitioned = rig.gpu.partition(8).await?.0.queue().await?;
    warm(rig, &partitioned, 5).await?;
    assert_eq!(bytes(), 2 * one);
    drop(partitioned);
    eventually(one, bytes).await;

    rig.gpu.trim().await?;
    assert_eq!(bytes(), 0);
    warm(rig, &rig.queue, 5).await?;
    rig.gpu.shutdown(PATIENCE).await;
    assert_eq!(bytes(), 0);
    Ok(())
}

#[tokio::test]
async fn a_chain_is_made_while_the_device_is_busy_and_holds_no_queue() -> Result<()> {
    let rig = &Rig::new().await;
    let busy = rig.another_queue().await;
    let hold = rig.hold_watched(&busy).await;
    for kernels in [3, 40, 300] {
        promptly(warm(rig, &rig.queue, kernels)).await?;
    }
    rig.release(hold).await;
    Ok(())
}

#[tokio::test]
async fn ten_thousand_kinds_of_closure_share_a_few_chains() -> Result<()> {
    let rig = &Rig::new().await;
    let mut x = rig.queue.upload(&[0_u32]).await?;
    let (mut total, mut commands) = (0, 0);
    for kind in 2..10_002_u32 {
        let bits = (0..=kind.ilog2()).map(|bit| kind >> bit & 1 == 1);
        let work = rig.queue.submit(|s| {
            bits.clone().try_for_each(|is_set| match is_set {
                true => rig.kernels.add(s, &mut x, 1, 1),
                false => rig.kernels.empty(s),
            })
        });
        drop(work.await?);
        total += kind.count_ones();
        commands += u64::from(kind.ilog2()) + 1;
    }
    assert_eq!(rig.queue.download(&x).await?, [total]);
    assert!(rig.queue.stats().chained > commands / 2);
    assert!(rig.gpu.stats().chain_bytes <= MOST_BYTES / 16);
    Ok(())
}

#[tokio::test]
async fn all_queues_together_are_bounded_and_idle_ones_make_way() -> Result<()> {
    let rig = &Rig::simulated(Gpu::builder()).await;
    let queues = join_all((0..8).map(|_| rig.another_queue())).await;
    let mut chained = Vec::new();
    for queue in &queues {
        for _ in 0..3 {
            queue.run(|s| empties(rig, s, 800)).await?;
            rig.settle().await;
        }
        chained.push(queue.stats().chained > 0);
        assert!(rig.gpu.stats().chain_bytes <= MOST_BYTES);
    }
    assert!(chained.starts_with(&[true; 5]));
    rig.sim().advance(Duration::from_secs(2)).await;
    until_chained(&rig.queue, async || {
        rig.queue.run(|s| empties(rig, s, 800)).await
    })
    .await?;
    assert!(rig.gpu.stats().chain_bytes <= MOST_BYTES);
    Ok(())
}
