//! What every case starts with, and what it reports.

use std::fmt;
use std::time::Duration;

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

pub struct Figure {
    what: String,
    value: f64,
    decimals: usize,
    bound: Option<f64>,
}

impl Figure {
    pub fn count(what: impl Into<String>, count: usize) -> Self {
        Self {
            what: what.into(),
            value: count as f64,
            decimals: 0,
            bound: None,
        }
    }

    pub fn mib(what: &str, bytes: usize) -> Self {
        Self::count(format!("{what}, MiB"), bytes.div_ceil(MIB))
    }

    pub fn millis(what: &str, time: Duration) -> Self {
        Self {
            what: format!("{what}, ms"),
            value: time.as_secs_f64() * 1e3,
            decimals: 2,
            bound: None,
        }
    }

    /// Sets a bound, in the figure's unit.
    pub fn at_most(self, bound: f64) -> Self {
        let bound = Some(bound);
        Self { bound, ..self }
    }

    pub fn is_over(&self) -> bool {
        self.bound.is_some_and(|bound| self.value > bound)
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:44}{:>9.*}", self.what, self.decimals, self.value)?;
        if let Some(bound) = self.bound {
            let verdict = if self.is_over() { "  OVER" } else { "" };
            write!(f, "{bound:>9}{verdict}")?;
        }
        Ok(())
    }
}
