//! A compile has a thread of its own.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use cuda_await::{Gpu, Result};
use futures::FutureExt;

use crate::rig::*;

const SOURCE: &str = r#"extern "C" __global__ void empty() {}"#;

/// The simulator cannot hold a compile. But one wakes its task before it gives up its thread, so
/// this waker keeps that thread, until the sender is dropped.
struct Trap(Mutex<Option<Receiver<()>>>);

impl Wake for Trap {
    fn wake(self: Arc<Self>) {
        if std::thread::current().name() == Some("gpu-compiler") {
            let released = self.0.lock().unwrap().take();
            _ = released.map(|released| released.recv());
        }
    }
}

#[tokio::test]
async fn a_compile_holds_up_no_queue_capture_or_other_compile() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let (release, released) = channel();
    let trap = Arc::new(Trap(Mutex::new(Some(released))));
    let (waker, mut compiles) = (Waker::from(Arc::clone(&trap)), Vec::new());
    // One that ends before its waker is stored escapes, so it is tried until one is caught.
    eventually(true, || {
        let caught = trap.0.lock().unwrap().is_none();
        if !caught {
            let mut compile = rig.gpu.compile(SOURCE).boxed();
            let poll = compile.poll_unpin(&mut Context::from_waker(&waker));
            compiles.extend(poll.is_pending().then_some(compile));
        }
        caught
    })
    .await;

    let queue = promptly(rig.gpu.queue()).await?;
    promptly(queue.capture(|s| rig.kernels.empty(s))).await?;
    // There is a thread for each core.
    if std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1) {
        promptly(rig.gpu.compile(SOURCE)).await?.kernel("empty")?;
    }
    drop(release);
    for module in promptly(futures::future::try_join_all(compiles)).await? {
        module.kernel("empty")?;
    }
    Ok(())
}
