//! A process may end at any moment, with work pending.

use std::sync::OnceLock;

use cuda_await::{Owned, Result};

use crate::rig::*;

static KEPT: OnceLock<Rig> = OnceLock::new();

/// `CUDA_AWAIT_TEST_EXITS` sets how many exits are tried.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn exits_with_work_pending_are_clean() -> Result<()> {
    let Some(role) = child_role() else {
        let _turn = Rig::new().await;
        let exits =
            std::env::var("CUDA_AWAIT_TEST_EXITS").map_or(6, |count| count.parse().unwrap());
        let roles: Vec<_> = ["return", "exit", "static"]
            .into_iter()
            .cycle()
            .take(exits)
            .collect();
        for batch in roles.chunks(10) {
            std::thread::scope(|scope| {
                for role in batch {
                    scope.spawn(|| {
                        assert_eq!(String::from_utf8_lossy(&run_child(|| (), role).stderr), "")
                    });
                }
            });
        }
        return Ok(());
    };

    let rig = Rig::new().await;
    let busy = rig.another_queue().await;
    std::mem::forget(rig.hold(&rig.queue).await);
    let host = rig.gpu.host_buffer::<u8>(1).await?;
    tokio::spawn(
        rig.queue
            .try_submit(|s| Ok((s.alloc_zeroed::<u8>(1)?, Owned::new(host))))?,
    );
    // The poller, the memory thread and the cleanup thread are all in and out of the driver.
    for _ in 0..100 {
        drop(
            busy.submit(|s| Ok(Owned::new(s.alloc_zeroed::<u8>(1 << 16)?)))
                .await?,
        );
    }
    match &*role {
        "exit" => std::process::exit(0),
        "static" => assert!(KEPT.set(rig).is_ok()),
        _ => rig.drop_without_shutdown(),
    }
    Ok(())
}
