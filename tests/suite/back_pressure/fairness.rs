//! No task, submission or slow runtime keeps another from its turn.

use std::pin::pin;
use std::time::Duration;

use cuda_await::{Gpu, Result};
use futures::FutureExt;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::rig::*;

/// Polls `late` only every 40 ms, as a busy runtime would. Just after each poll a rival gives up
/// what `take` gave it, and asks for it again.
async fn served_though_late<T, R>(
    late: impl Future<Output = Result<T>>,
    take: impl AsyncFn() -> Result<R>,
) -> Result<T> {
    const STEP: Duration = Duration::from_millis(40);
    let mut late = pin!(late);
    let mut taken = Some(take().await?);
    assert_pending(&mut late);
    loop {
        drop(taken);
        let (again, ()) = tokio::join!(timeout(STEP, take()), sleep(STEP));
        taken = again.ok().transpose()?;
        if let Some(served) = late.as_mut().now_or_never() {
            return served;
        }
    }
}

#[tokio::test]
async fn a_waiter_for_pinned_memory_that_keeps_coming_back_late_is_served() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_limit(8 << 10)).await;
    let rival = async || rig.gpu.host_buffer::<u8>(4 << 10).await;
    let late = rig.gpu.host_buffer::<u8>(6 << 10);
    promptly(served_though_late(late, rival)).await.map(drop)
}

/// The rival takes the only room there is, with work that lasts as long as its hold.
#[tokio::test]
async fn a_waiter_for_a_queues_room_that_keeps_coming_back_late_is_served() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.queue_with_room(1).await;
    let stream = rig.stream();
    let rival = async || {
        let mut hold = None;
        let work = queue.submit(|s| {
            hold = Some(stream.hold());
            stream.join(s)
        });
        work.await.map(|_| hold)
    };
    let late = queue.submit(|s| rig.kernels.echo(s, 1));
    assert_eq!(promptly(served_though_late(late, rival)).await?.await?, 1);
    Ok(())
}

#[tokio::test]
async fn one_offloaded_closure_takes_at_most_a_quarter_of_the_devices_room() -> Result<()> {
    let rig = Rig::with(Gpu::builder().room(400)).await;
    let other = rig.queue_with_room(512).await;
    let kernels = rig.kernels.clone();
    let stream = rig.stream();
    let (send, sent) = oneshot::channel();
    // The hold comes last, as the driver would not take this many launches behind it.
    let flood = tokio::spawn(rig.queue.offload(move |s| {
        (0..2100).try_for_each(|_| kernels.empty(s))?;
        let hold = stream.hold();
        stream.join(s)?;
        assert!(send.send((hold, stream)).is_ok());
        Ok(())
    }));
    let (long_one, _stream) = promptly(sent).await.unwrap();
    rig.settle().await;
    assert_eq!(other.try_submit(|s| rig.kernels.echo(s, 1))?.await?, 1);

    let hold = rig.hold(&other).await;
    for _ in 0..300 {
        drop(other.try_submit(|_| Ok(()))?);
    }
    assert!(!flood.is_finished());
    drop((hold, long_one));
    promptly(flood).await.unwrap()
}

#[tokio::test]
async fn a_task_that_always_finds_pinned_memory_lets_others_run() -> Result<()> {
    let rig = Rig::new().await;
    for (count, bytes) in [(256, 1 << 20), (4096, 64 << 10)] {
        // The pool grows here, so that nothing in the loop has to wait.
        drop(rig.gpu.host_buffer::<u8>(bytes).await?);
        let bystander = tokio::spawn(async {});
        for _ in 0..count {
            drop(rig.gpu.host_buffer::<u8>(bytes).await?);
        }
        assert!(bystander.is_finished(), "{count} of {bytes} bytes");
    }
    Ok(())
}
