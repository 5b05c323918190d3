//! What every case starts with, and what it reports.

use cuda_await::{Gpu, Kernel, Queue, Result};
use workloads::bridge::PTX;

pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// The device memory that may stay cached, which is also the default.
pub const DEVICE_CACHE: usize = GIB;

pub struct Rig {
    pub gpu: Gpu,
    pub queue: Queue,
    pub spin: Kernel,
    pub store: Kernel,
    free_at_start: usize,
}

impl Rig {
    pub async fn new() -> Result<Self> {
        let gpu = Gpu::builder().device_cache(DEVICE_CACHE).open(0).await?;
        let module = gpu.load(PTX).await?;
        let queue = gpu.queue().await?;
        gpu.trim().await?;
        Ok(Self {
            spin: module.kernel("spin")?,
            store: module.kernel("store")?,
            free_at_start: free_memory(&gpu)?,
            gpu,
            queue,
        })
    }

    /// How many more bytes the card shows in use than when the case began.
    pub fn on_card(&self) -> Result<usize> {
        Ok(self.free_at_start.saturating_sub(free_memory(&self.gpu)?))
    }
}

fn free_memory(gpu: &Gpu) -> Result<usize> {
    Ok(gpu.context()?.mem_get_info()?.0)
}
