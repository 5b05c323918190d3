//! Loading code and making streams, for which the driver takes its lock and waits for the device.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cuda_await::LaunchConfig;
use futures::future::{join, try_join_all};
use tokio::time::{sleep, timeout};
use workloads::bridge::PTX;

use super::USUAL_LIMIT;
use crate::rig::Rig;

/// Its `square` has a local array of 2 KiB, twice the stack that a context starts with.
const LARGE_PTX: &str = include_str!("../../../tests/suite/rig/large.ptx");

/// Unless loading has grown the stack, the first launch does.
pub async fn first_launch_with_large_stack(rig: &Rig) -> Result<()> {
    let square = rig.gpu.load(LARGE_PTX).await?.kernel("square")?;
    let launch = rig.queue.run(|s| {
        let mut slot = s.slot::<u32>()?;
        // SAFETY: it writes one `u32`, and the root is within its array of 512.
        unsafe { s.launch(&square, LaunchConfig::new(1, 1), (&mut slot, 9_u32)) }?;
        Ok(slot)
    });
    let squared = rig.while_spinning(launch).await??;
    ensure!(squared == 81, "the kernel gave {squared}");
    Ok(())
}

pub async fn compile(rig: &Rig) -> Result<()> {
    let source = |name| format!(r#"extern "C" __global__ void {name}() {{}}"#);
    // Starting NVRTC could outlast the spin, and the module would then load on an idle device.
    let _first = rig.gpu.compile(source("first")).await?;
    let compile = rig.gpu.compile(source("second"));
    rig.while_spinning(compile).await??.kernel("second")?;
    Ok(())
}

pub async fn load(rig: &Rig) -> Result<()> {
    let load = rig.gpu.load(PTX);
    rig.while_spinning(load).await??.kernel("spin")?;
    Ok(())
}

/// A load ends with a long kernel, and meanwhile holds no shallow queue, also if it is dropped.
pub async fn beside_long_kernel(rig: &Rig) -> Result<()> {
    const LONG: Duration = Duration::from_secs(3);
    let shallow = rig.gpu.queue().await?;
    for patience in [2 * LONG, LONG / 3] {
        let started = Instant::now();
        let load = async {
            let loaded = timeout(patience, rig.gpu.load(PTX)).await;
            (loaded.ok().transpose(), started.elapsed())
        };
        let probe = async {
            let mut longest = Duration::ZERO;
            while started.elapsed() < LONG + 5 * USUAL_LIMIT {
                let asked = Instant::now();
                shallow.run(|s| rig.launch(s)).await?;
                longest = longest.max(asked.elapsed());
                sleep(Duration::from_millis(1)).await;
            }
            anyhow::Ok(longest)
        };
        let ((loaded, took), longest) = rig.while_spinning_for(LONG, join(load, probe)).await?;
        let longest = longest?;
        let outcome = loaded?.map_or("was dropped", |_| "ended");
        println!("a load {outcome} after {took:.3?}, and a shallow queue waited {longest:.2?}");
        ensure!(
            longest < USUAL_LIMIT && took < LONG + 5 * USUAL_LIMIT,
            "that is too long"
        );
    }
    Ok(())
}

/// The driver waits for the device at about one new stream in thirty.
pub async fn queues(rig: &Rig) -> Result<()> {
    let queues = (0..40).map(|_| rig.gpu.queue());
    rig.while_spinning(try_join_all(queues)).await??;
    Ok(())
}
