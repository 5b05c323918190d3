//! Failure travels with the data: what was made from another `Gpu`'s failed work fails too.

use std::time::Duration;

use cuda_await::ErrorKind::Shutdown;
use cuda_await::{DeviceBuffer, Gpu, Queue, Result};
use futures::TryStreamExt;

use crate::rig::running::{Batch, Item, Running};
use crate::rig::*;

/// Another `Gpu`, with a buffer that held work is about to write.
struct Doomed {
    gpu: Gpu,
    buffer: DeviceBuffer<u32>,
    hold: Option<Hold>,
    _queue: Queue,
}

impl Doomed {
    async fn new(rig: &Rig, len: usize) -> Result<Self> {
        let gpu = rig.another_gpu().await;
        let queue = gpu.queue().await?;
        let mut buffer = queue.alloc_zeroed(len).await?;
        let hold = rig.hold(&rig.queue).await;
        let gate = rig.queue.try_submit(|_| Ok(()))?.fence();
        drop(queue.try_submit(|s| s.after(&gate).and(s.fill(&mut buffer, 2)))?);
        Ok(Self {
            gpu,
            buffer,
            hold: Some(hold),
            _queue: queue,
        })
    }

    /// The work then runs after all, so every event of the healthy `Gpu` says "done".
    async fn fail(&mut self) {
        promptly(self.gpu.shutdown(Duration::ZERO)).await;
        self.hold = None;
    }
}

#[track_caller]
fn assert_failed<T>(result: Result<T>) {
    assert_error(result, Shutdown, "before this work finished");
}

#[tokio::test]
async fn the_fence_and_all_that_follows_from_a_failed_copy_fail() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.another_queue().await;
    let other = rig.another_queue().await;
    let mut to = queue.upload(&[0]).await?;
    let mut onward = queue.upload(&[0]).await?;
    let mut host = rig.gpu.host_buffer(1).await?;
    let mut doomed = Doomed::new(&rig, 1).await?;

    let copy = queue.try_submit(|s| s.copy(&doomed.buffer, &mut to))?;
    let fences = [copy.fence(), queue.fence()];
    let after = other.try_submit(|s| s.after(&fences[0]))?;
    let chained = other.try_submit(|s| s.chain(copy))?;
    let reader = queue.try_submit(|s| s.copy(&to, &mut onward))?;
    drop(other.try_submit(|s| s.copy(&onward, &mut host))?);
    let unrelated = queue.try_submit(|s| rig.kernels.echo(s, 1))?;
    doomed.fail().await;

    assert_eq!(promptly(unrelated).await?, 1);
    for work in [after, chained, reader] {
        assert_failed(promptly(work).await);
    }
    for fence in fences {
        assert_failed(fence.is_done());
        assert_failed(other.run(|s| s.after(&fence)).await);
        assert_failed(fence.await);
    }
    assert_failed(queue.download(&to).await);
    assert_failed(queue.download(&onward).await);
    assert_failed(queue.run(|s| rig.kernels.add(s, &mut to, 1, 1)).await);
    assert_failed(promptly(host.read()).await);
    host.write().await?[0] = 4;
    assert_eq!(host.read().await?, [4]);
    queue.fence().await?;
    rig.gpu.check_health().await
}

#[tokio::test]
async fn a_buffer_stays_failed_until_all_of_it_is_written_anew() -> Result<()> {
    const LEN: usize = 300_000;
    let rig = Rig::new().await;
    let queue = rig.another_queue().await;
    let good = queue.upload(&vec![9_u32; LEN]).await?;
    let mut targets = Vec::new();
    for _ in 0..5 {
        targets.push(queue.alloc_zeroed::<u32>(LEN).await?);
    }
    let refill = queue.capture(|s| s.fill(&mut targets[4], 9)).await?;
    let mut doomed = Doomed::new(&rig, LEN).await?;
    for to in &mut targets {
        drop(queue.try_submit(|s| s.copy(&doomed.buffer, to))?);
    }
    doomed.fail().await;

    for (way, to) in targets.iter_mut().enumerate() {
        queue.run(|s| s.fill(&mut to.slice_mut(1..)?, 9)).await?;
        assert_failed(queue.download(to).await);
        match way {
            0 => queue.run(|s| s.fill(to, 9)).await?,
            1 => queue.run(|s| s.copy(&good, to)).await?,
            2 => queue.upload_into(&vec![9; LEN], to).await?,
            3 => _ = queue.upload_owned_into(vec![9; LEN], to).await?,
            _ => queue.run(|s| s.replay(&refill)).await?,
        }
        assert!(queue.download(to).await? == vec![9; LEN], "{way}");
    }
    Ok(())
}

#[tokio::test]
async fn failure_passes_through_parts_graphs_and_channels() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.another_queue().await;
    let running = Running::load(&rig).await?;
    let mut input = queue.upload(&[0, 0]).await?;
    let mut output = queue.upload(&[0, 0]).await?;
    let mut split = queue.upload(&[0, 0]).await?;
    let graph = queue
        .capture(|s| s.copy(&s.upload(&input)?, &mut output))
        .await?;
    let (sender, items) = rig.gpu.channel::<Item>(4).await?;
    let mut doomed = Doomed::new(&rig, 2).await?;
    drop(queue.try_submit(|s| {
        s.copy(&doomed.buffer, &mut input)?;
        s.copy(&doomed.buffer, &mut split)?;
        running.send_last(s, sender, Batch::of(1, 1))
    })?);
    let replay = queue.try_submit(|s| s.replay(&graph))?;
    doomed.fail().await;

    assert_failed(promptly(replay).await);
    assert_failed(queue.download(&output).await);
    assert_failed(queue.download(&split.split_off(1)?).await);
    assert_failed(promptly(items.try_collect::<Vec<_>>()).await);
    assert_failed(queue.run(|s| s.replay(&graph)).await);

    queue.upload_into(&[3, 4], &mut input).await?;
    queue.run(|s| s.replay(&graph)).await?;
    assert_eq!(queue.download(&output).await?, [3, 4]);
    Ok(())
}
