//! Channels and stop tokens. No kernel here waits for its receiver, as a load may be waiting for
//! that kernel.

use anyhow::{Result, ensure};
use cuda_await::ErrorKind::Stopped;
use futures::TryStreamExt;

use crate::held::step::Step;
use crate::rig::running::{Batch, GLANCERS, Item};

pub async fn channel(step: Step) -> Result<()> {
    let count = step.size(200, 0.1) as u32;
    let (sender, receiver) = step.gpu.channel::<Item>(count as usize).await?;
    let running = &step.demanding.running;
    let batch = Batch::of(1, count).trying_for(0);
    let work = step.submit(|s| running.send_last(s, sender, batch)).await?;
    if step.one_in(4) {
        return Ok(());
    }
    let items = (0..count).map(|index| Item::new(0, index));
    // One task has both, as the counts differ if the receiver alone is cancelled.
    let both = futures::future::try_join(receiver.try_collect::<Vec<_>>(), work);
    step.expect(both, (items.collect(), [count, 0]));
    Ok(())
}

pub async fn recv_many(step: Step) -> Result<()> {
    let (sender, mut receiver) = step.queue.channel::<Item>(1).await?;
    let running = &step.demanding.running;
    let batch = Batch::of(1, 1).trying_for(0);
    let work = step.submit(|s| running.send_last(s, sender, batch)).await?;
    let mut items = Vec::new();
    receiver.recv_many(&mut items, 2).await?;
    ensure!(items == [Item::new(0, 0)], "found {items:?}");
    step.expect(work, [1, 0]);
    Ok(())
}

pub async fn stop(step: Step) -> Result<()> {
    let running = &step.demanding.running;
    let work = step.submit(|s| {
        let mut count = s.alloc_zeroed(1)?;
        let mut slot = s.slot()?;
        running.glance(s, &mut count)?;
        s.copy(&count, &mut slot).map(|()| slot)
    });
    let work = work.await?;
    work.stop_handle().stop();
    match work.await {
        // Not every queue is held, so the work may have ended first.
        Ok(count) => ensure!(count == GLANCERS, "stopped work passed for complete"),
        Err(error) => ensure!(error.kind() == Stopped, error),
    }
    Ok(())
}
