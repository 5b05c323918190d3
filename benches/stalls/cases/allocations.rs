//! Large allocations on the device. The driver takes hundreds of milliseconds to refuse one.

use anyhow::{Context, Result, bail};
use cuda_await::{DeviceBuffer, ErrorKind};

use crate::rig::Rig;

const GIB: usize = 1 << 30;
const LARGE: usize = 12 * GIB;

/// More than the card has.
pub async fn over_total(rig: &Rig) -> Result<()> {
    refused_both_ways(rig, rig.gpu.context()?.total_mem()? + GIB).await
}

/// A little more than a nearly full card has left.
pub async fn over_free(rig: &Rig) -> Result<()> {
    let _ballast = take_all_but(rig, LARGE - GIB).await?;
    refused_both_ways(rig, LARGE).await
}

/// `Submission::alloc_zeroed` of most of what a nearly full card has left.
pub async fn fits_in_closure(rig: &Rig) -> Result<()> {
    let _ballast = take_all_but(rig, LARGE + GIB).await?;
    let allocate = rig.queue.run(|s| s.alloc_zeroed::<u8>(LARGE));
    rig.while_spinning(allocate).await??;
    Ok(())
}

/// The same through `Queue::alloc_zeroed`.
pub async fn fits_on_queue(rig: &Rig) -> Result<()> {
    let _ballast = take_all_but(rig, LARGE + GIB).await?;
    let allocate = rig.queue.alloc_zeroed::<u8>(LARGE);
    rig.while_spinning(allocate).await??;
    Ok(())
}

/// Asks in a closure, and then through the queue.
async fn refused_both_ways(rig: &Rig, bytes: usize) -> Result<()> {
    let attempts = rig.while_spinning(async {
        let in_closure = rig.queue.run(|s| s.alloc_zeroed::<u8>(bytes)).await;
        [in_closure, rig.queue.alloc_zeroed(bytes).await]
    });
    for attempt in attempts.await? {
        match attempt {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
            Err(error) => return Err(error.into()),
            Ok(_) => bail!("{bytes} bytes were allocated, which should not fit"),
        }
    }
    Ok(())
}

/// The pool has just been trimmed, so what the driver calls free is all that there is.
async fn take_all_but(rig: &Rig, left: usize) -> Result<DeviceBuffer<u8>> {
    let (free, _total) = rig.gpu.context()?.mem_get_info()?;
    let too_small = || format!("this needs {left} free bytes, and the card has {free}");
    let bytes = free.checked_sub(left).with_context(too_small)?;
    let ballast = rig.queue.alloc_zeroed(bytes).await;
    ballast.context("filling the card")
}
