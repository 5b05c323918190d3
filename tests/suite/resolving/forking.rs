//! The child of a `fork` has neither the crate's threads nor the context, so all use fails there.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_await::Result;
use futures::executor::block_on;

use crate::rig::kernels::PTX;
use crate::rig::*;

#[track_caller]
fn assert_refused<T>(future: impl Future<Output = Result<T>>) {
    let error = block_on(future).err().expect("it succeeded");
    assert!(error.to_string().contains("fork"), "{error}");
}

/// Runs `checks` in the child of a fork, and fails if they panic or hang there.
fn in_a_fork(checks: impl FnOnce()) {
    let mut status = 0;
    // SAFETY: the child runs only the checks, and exits with no destructor or exit handler.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(PATIENCE.as_secs() as u32);
            libc::_exit(catch_unwind(AssertUnwindSafe(checks)).is_err().into());
        }
        assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child);
    }
    assert!(!libc::WIFSIGNALED(status), "it hung or crashed: {status}");
    assert_eq!(libc::WEXITSTATUS(status), 0, "a check failed");
}

#[tokio::test]
async fn everything_fails_in_the_child_and_the_parent_goes_on() -> Result<()> {
    // The child would inherit any lock that another test's thread holds.
    if child_role().is_none() {
        run_child(|| (), "forking");
        return Ok(());
    }
    let rig = Rig::new().await;
    let gpu = &rig.gpu;
    let full = rig.queue_with_room(1).await;
    let mut host = gpu.host_buffer(1).await?;
    let hold = rig.hold(&full).await;
    let mut in_flight = full.try_submit(|s| s.fill(&mut host, 1_u32))?;
    let mut fence = in_flight.fence();
    let mut for_room = full.run(|_| Ok(()));
    assert_pending(&mut in_flight);
    assert_pending(&mut for_room);

    in_a_fork(|| {
        assert_refused(async { rig.queue.try_submit(|_| Ok(())) });
        assert_refused(rig.queue.run(|_| Ok(())));
        assert_refused(gpu.run(|_| Ok(())));
        assert_refused(rig.queue.offload(|_| Ok(())));
        assert_refused(rig.queue.upload(&[1]));
        assert_refused(gpu.queue());
        assert_refused(gpu.load(PTX));
        assert_refused(gpu.host_buffer::<u8>(1));
        assert_refused(gpu.check_health());
        assert_refused(&mut in_flight);
        assert_refused(&mut fence);
        assert_refused(&mut for_room);
        assert_refused(host.read());
    });

    drop(hold);
    promptly(async { tokio::try_join!(in_flight, fence, for_room) }).await?;
    assert_eq!(host.try_read()?, [1]);
    Ok(())
}
