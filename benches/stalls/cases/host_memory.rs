//! Pinned memory: copies within it, which the driver makes synchronously, and zeroing much of it.

use anyhow::{Result, ensure};
use cuda_await::HostBuffer;

use crate::rig::Rig;

const MIB: usize = 1 << 20;

pub async fn copy_to_buffer(rig: &Rig) -> Result<()> {
    let source = sevens(rig, MIB).await?;
    let mut target = rig.gpu.host_buffer(MIB).await?;
    let copy = rig.queue.run(|s| s.copy(&source, &mut target));
    rig.while_spinning(copy).await??;
    ensure!(target.try_read()? == source.try_read()?, "the copy differs");
    Ok(())
}

pub async fn copy_to_slot(rig: &Rig) -> Result<()> {
    let source = sevens(rig, 1).await?;
    let copy = rig.queue.run(|s| {
        let mut slot = s.slot()?;
        s.copy(&source, &mut slot)?;
        Ok(slot)
    });
    let copied = rig.while_spinning(copy).await??;
    ensure!(copied == 7, "the slot holds {copied}");
    Ok(())
}

/// No buffer has to be waited for, so the loop yields only if zeroing does.
pub async fn from_warm_pool(rig: &Rig) -> Result<()> {
    let take_all = async || {
        let mut buffers = Vec::new();
        for _ in 0..256 {
            buffers.push(rig.gpu.host_buffer::<u8>(MIB).await?);
        }
        anyhow::Ok(buffers)
    };
    drop(take_all().await?);
    rig.while_spinning(take_all()).await??;
    Ok(())
}

async fn sevens(rig: &Rig, len: usize) -> Result<HostBuffer<u8>> {
    let mut buffer = rig.gpu.host_buffer(len).await?;
    buffer.try_write()?.fill(7);
    Ok(buffer)
}
