//! NCCL in a process that has never used it, with one rank.

use cuda_await::ErrorKind::Unavailable;
use cuda_await::Result;
use cuda_await::nccl::{Communicator, Id, Reduce};
use futures::TryStreamExt;

use crate::rig::running::{Running, STARTED, STOPPED};
use crate::rig::*;

#[tokio::test]
async fn a_first_join_and_a_first_collective_hold_nobody_beside_a_kernel_that_waits_for_a_task()
-> Result<()> {
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let rig = Rig::new().await;
    let running = Running::load(&rig).await?;
    let streaming = rig.another_queue().await;
    let start = async || {
        let (sender, mut news) = rig.gpu.channel(2).await?;
        let work = streaming
            .submit(|s| running.until_stopped(s, sender))
            .await?;
        assert_eq!(promptly(news.try_next()).await?, Some(STARTED));
        Result::<_>::Ok((work, news))
    };
    let sent = rig.queue.upload(&[1_u32, 2]).await?;
    let mut received = rig.queue.alloc_zeroed::<u32>(2).await?;
    let id = Id::new(&rig.gpu).await?;

    let (work, _news) = start().await?;
    let mut join = Box::pin(Communicator::join(&rig.queue, id, 0, 1));
    for _ in 0..50 {
        assert_pending(&mut join);
        rig.settle().await;
        assert_eq!(
            promptly(rig.queue.run(|s| rig.kernels.echo(s, 1))).await?,
            1
        );
    }
    drop(work);
    let world = promptly(join).await?;

    let (work, mut news) = start().await?;
    let to_self = world.group(|group| {
        group.send(&sent, 0);
        group.recv(&mut received, 0);
    });
    promptly(to_self).await?;
    promptly(world.all_reduce(&mut received, Reduce::Average)).await?;
    assert_eq!(promptly(rig.queue.download(&received)).await?, [1, 2]);
    assert!(
        !work.fence().is_done()?,
        "the collective waited for the kernel"
    );
    drop(work);
    assert_eq!(promptly(news.try_next()).await?, Some(STOPPED));
    world.close().await
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn joining_is_refused_if_communicators_must_block() -> Result<()> {
    if child_role().is_none() {
        let _turn = TURN.lock().await;
        run_child(|| (), "NCCL_COMM_BLOCKING");
        return Ok(());
    }
    let rig = Rig::real().await;
    let joined = Communicator::join(&rig.queue, Id::new(&rig.gpu).await?, 0, 1).await;
    assert_error(joined, Unavailable, "NCCL_COMM_BLOCKING");
    rig.assert_usable().await
}
