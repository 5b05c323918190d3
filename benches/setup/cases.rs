//! Each thing that is set up, on both sides.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;
use cuda_await::Gpu;
use cudarc::driver::CudaContext;
use cudarc::nvrtc::compile_ptx;
use futures::future::try_join_all;
use rustix::mm::{MlockAllFlags, mlockall};
use serde::{Deserialize, Serialize};

use crate::modules::one_line_kernels;
use crate::nccl;

const SMALL: &str = r#"extern "C" __global__ void small(float *x) { *x += 1; }"#;
const LARGE_FRAME: &str = r#"
    extern "C" __global__ void small(float *x) { *x += 1; }
    extern "C" __global__ void unused(int *x) {
        volatile int frame[16384];
        for (int i = 0; i < x[0]; i++) frame[i] = i;
        x[0] = frame[x[1]];
    }"#;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Side {
    Ours,
    Cudarc,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Case {
    Open,
    /// A first compile, with its load.
    Compile,
    /// `mlockall`, opening, and four compiles at once.
    Locked,
    /// Loading 1,000 kernels that the compiler's cache has, and finding one.
    ManyKernels,
    /// Compiling a module in which an unused kernel has a frame of 64 KiB.
    UnusedFrame,
    Pin256Mib,
    Streams32,
    NcclJoin,
    /// One rank sends 4 KiB to itself. The time is the median of one call.
    NcclSend,
}

/// What a case added to its process.
#[derive(Serialize, Deserialize)]
pub struct Cost {
    pub millis: f64,
    pub host_mib: i64,
    pub device_mib: i64,
    pub threads: i64,
}

fn status(field: &str) -> Result<i64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    Ok(value
        .context("no such field")?
        .trim()
        .trim_end_matches(" kB")
        .parse()?)
}

/// The host's peak, the device's memory and the threads.
fn in_use(context: Option<&Arc<CudaContext>>) -> Result<[i64; 3]> {
    let (free, all) = context.map_or(Ok((0, 0)), |context| context.mem_get_info())?;
    Ok([
        status("VmHWM:")? >> 10,
        (all - free) as i64 >> 20,
        status("Threads:")?,
    ])
}

async fn open(side: Side) -> Result<(Arc<CudaContext>, Option<Gpu>)> {
    if side == Side::Cudarc {
        return Ok((CudaContext::new(0)?, None));
    }
    let gpu = Gpu::open(0).await?;
    Ok((Arc::clone(gpu.context()?), Some(gpu)))
}

/// Whatever a case has made, which is kept until it has been measured.
type Made = Box<dyn std::any::Any>;

async fn compile(
    context: &Arc<CudaContext>,
    gpu: Option<&Gpu>,
    source: &'static str,
) -> Result<Made> {
    if let Some(gpu) = gpu {
        return Ok(Box::new(gpu.compile(source).await?.kernel("small")?));
    }
    let ptx = tokio::task::spawn_blocking(move || compile_ptx(source)).await??;
    Ok(Box::new(context.load_module(ptx)?.load_function("small")?))
}

impl Case {
    pub async fn measure(self, side: Side) -> Result<Cost> {
        if self == Self::Locked {
            mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE)?;
        }
        let mut before = in_use(None)?;
        let mut start = Instant::now();
        let (context, gpu) = open(side).await?;
        let gpu = gpu.as_ref();
        if self == Self::ManyKernels {
            context.load_module(one_line_kernels(1000).into())?;
        }
        if !matches!(self, Self::Open | Self::Locked) {
            (before, start) = (in_use(Some(&context))?, Instant::now());
        }
        let mut each_call = None;
        let _made: Made = match (self, gpu) {
            (Self::Open, _) => Box::new(()),
            (Self::Compile, _) => compile(&context, gpu, SMALL).await?,
            (Self::Locked, _) => Box::new(
                try_join_all([SMALL; 4].map(|source| compile(&context, gpu, source))).await?,
            ),
            (Self::UnusedFrame, _) => compile(&context, gpu, LARGE_FRAME).await?,
            (Self::ManyKernels, Some(gpu)) => {
                Box::new(gpu.load(one_line_kernels(1000)).await?.kernel("k0")?)
            }
            (Self::ManyKernels, None) => Box::new(
                context
                    .load_module(one_line_kernels(1000).into())?
                    .load_function("k0")?,
            ),
            (Self::Pin256Mib, Some(gpu)) => Box::new(gpu.host_buffer::<u8>(256 << 20).await?),
            // SAFETY: the memory is never read.
            (Self::Pin256Mib, None) => Box::new(unsafe { context.alloc_pinned::<u8>(256 << 20) }?),
            (Self::Streams32, Some(gpu)) => {
                Box::new(try_join_all((0..32).map(|_| gpu.queue())).await?)
            }
            (Self::Streams32, None) => Box::new(
                (0..32)
                    .map(|_| context.new_stream())
                    .collect::<Result<Vec<_>, _>>()?,
            ),
            (Self::NcclJoin | Self::NcclSend, _) => {
                let calls = if self == Self::NcclJoin { 1 } else { 2000 };
                let (mut times, world) = match gpu {
                    Some(gpu) => nccl::ours(gpu, calls).await?,
                    None => (nccl::plain(&context, calls)?, Box::new(()) as Made),
                };
                times.sort();
                each_call = (calls > 1).then(|| times[calls / 2]);
                world
            }
        };
        let time = each_call.unwrap_or_else(|| start.elapsed());
        let after = in_use(Some(&context))?;
        Ok(Cost {
            millis: time.as_secs_f64() * 1e3,
            host_mib: after[0] - before[0],
            device_mib: after[1] - before[1],
            threads: after[2] - before[2],
        })
    }
}
