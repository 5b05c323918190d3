//! Futures end under another executor that runs inside a Tokio task.
//!
//! Tokio puts off the wake of `yield_now`, and of a spent budget, until the task's poll returns.
//! Under `block_on` it never does.

use cuda_await::{Gpu, Queue, Result};
use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::rig::*;

/// The runtimes are on a thread of their own, so that a hang fails the test.
async fn assert_ends(
    work: impl AsyncFn(&Gpu, &Queue) -> Result<()> + Send + Copy + 'static,
) -> Result<()> {
    let rig = Rig::new().await;
    for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        let gpu = rig.gpu.clone();
        let queue = rig.queue.clone();
        let (end, ended) = oneshot::channel();
        let task = runtime.spawn(async move { futures::executor::block_on(work(&gpu, &queue)) });
        std::thread::spawn(move || end.send(runtime.block_on(task)));
        promptly(ended).await.unwrap().unwrap()?;
    }
    Ok(())
}

#[tokio::test]
async fn large_transfers_end_under_block_on() -> Result<()> {
    assert_ends(async |_, queue| {
        for mib in [3, 24] {
            let sent = vec![7_u8; mib << 20];
            let x = queue.upload(&sent).await?;
            assert!(queue.download(&x).await? == sent);
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn host_buffers_end_under_block_on() -> Result<()> {
    assert_ends(async |gpu, _| {
        gpu.host_buffer::<u8>(5 << 20).await?;
        for _ in 0..200 {
            gpu.host_buffer::<u8>(64 << 10).await?;
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn more_runs_than_a_tasks_budget_end_under_block_on() -> Result<()> {
    assert_ends(async |gpu, queue| {
        for _ in 0..200 {
            queue.run(|_| Ok(())).await?;
            gpu.run(|_| Ok(())).await?;
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn calls_on_the_crates_threads_end_under_block_on() -> Result<()> {
    assert_ends(async |gpu, queue| {
        for _ in 0..200 {
            queue.offload(|_| Ok(())).await?;
            gpu.check_health().await?;
        }
        // The budget is spent by now.
        queue.capture(|_| Ok(())).await?;
        gpu.queue().await?;
        gpu.trim().await
    })
    .await
}
