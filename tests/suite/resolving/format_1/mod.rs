//! Kernels that were built with format 1 of the device header still run.
//!
//! running.ptx was built once, with the first header of that format, and `.ci/run` checks that it never
//! changes. The simulator would run twins in its place, which shows nothing, so these need a GPU.

use cuda_await::ErrorKind::Stopped;
use cuda_await::Result;
use futures::TryStreamExt;

use crate::rig::running::{Batch, GLANCERS, Item, Running, STARTED, STOPPED};
use crate::rig::*;

async fn set_up() -> Result<(Rig, Running)> {
    let rig = Rig::real().await;
    let running = Running::of(&rig.gpu.load(include_str!("running.ptx")).await?)?;
    Ok((rig, running))
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn its_stop_token_is_lowered_at_first_and_can_be_raised() -> Result<()> {
    let (rig, running) = set_up().await?;
    let mut ran = rig.queue.upload(&[0]).await?;
    rig.queue.run(|s| running.glance(s, &mut ran)).await?;
    assert_eq!(rig.queue.download(&ran).await?, [GLANCERS]);

    let (sender, mut news) = rig.gpu.channel(2).await?;
    let work = rig.queue.try_submit(|s| running.until_stopped(s, sender))?;
    assert_eq!(promptly(news.try_next()).await?, Some(STARTED));
    work.stop();
    assert_eq!(promptly(news.try_next()).await?, Some(STOPPED));
    assert_error(work.await, Stopped, "asked to stop");
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn its_items_arrive_whole_and_in_order_through_many_laps_of_the_ring() -> Result<()> {
    const THREADS: u32 = 64;
    const EACH: u32 = 200;
    let (rig, running) = set_up().await?;
    let (sender, receiver) = rig.gpu.channel::<Item>(256).await?;
    let sent = rig
        .queue
        .run(|s| running.send_last(s, sender, Batch::of(THREADS, EACH)));
    let (counts, items): (_, Vec<_>) =
        promptly(futures::future::try_join(sent, receiver.try_collect())).await?;
    assert_eq!(counts, [THREADS * EACH, 0]);
    let mut next = [0; THREADS as usize];
    for item in items {
        let index = &mut next[item.thread as usize];
        assert_eq!(item, Item::new(item.thread, *index));
        *index += 1;
    }
    assert_eq!(next, [EACH; THREADS as usize]);
    Ok(())
}
