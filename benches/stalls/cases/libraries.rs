//! cuBLAS and cuFFT, used as the manual says. Each loads kernels when a shape first needs them, and frees
//! memory when a handle is dropped. Both wait for the device, and stall every thread.

use std::time::Duration;

use anyhow::Result;
use cuda_await::{Error, Library, Submission};
use cudarc::cublas::CudaBlas;
use cudarc::cufft::CudaFft;
use cudarc::cufft::sys::cufftType::CUFFT_R2C;
use cudarc::driver::{DevicePtr, DevicePtrMut};
use futures::future::try_join_all;
use tokio::sync::oneshot;

use crate::rig::Rig;

/// `m`, `n` and `k`.
type Shape = [i32; 3];

const COLD_SHAPES: [Shape; 7] = [
    [4096, 1, 4096],
    [4096, 16, 4096],
    [64, 64, 64],
    [1024, 1024, 1024],
    [4096, 4096, 4096],
    [333, 777, 129],
    [128, 128, 4096],
];

/// They differ from the cold ones, so that those do not do the warming.
const WARMED_SHAPES: [Shape; 7] = [
    [2048, 2, 2048],
    [4096, 48, 1024],
    [32, 32, 512],
    [768, 512, 3072],
    [2048, 3072, 2048],
    [1001, 255, 514],
    [96, 4096, 96],
];

/// A stall lasts until its spin ends, so to be counted each shape needs a spin of its own.
const SHORT_SPIN: Duration = Duration::from_millis(120);

pub async fn warm_new_shapes(rig: &Rig) -> Result<()> {
    let blas = rig
        .while_spinning_for(SHORT_SPIN, rig.queue.library(CudaBlas::new))
        .await??;
    for shape in COLD_SHAPES {
        let blas = blas.clone();
        let product = rig.queue.exclusive(move |s| multiply(s, &blas, shape));
        rig.while_spinning_for(SHORT_SPIN, product).await??;
    }
    Ok(())
}

pub async fn run_warm_shapes(rig: &Rig) -> Result<()> {
    let blas = &rig.queue.library(CudaBlas::new).await?;
    let lent = blas.clone();
    let warm_up = move |s: &Submission| {
        WARMED_SHAPES
            .into_iter()
            .try_for_each(|shape| multiply(s, &lent, shape))
    };
    rig.queue.exclusive(warm_up).await?;
    let runs = WARMED_SHAPES.map(|shape| rig.queue.run(move |s| multiply(s, blas, shape)));
    rig.while_spinning(try_join_all(runs)).await??;
    Ok(())
}

pub async fn make_plans(rig: &Rig) -> Result<()> {
    let mut plans = Vec::new();
    for len in [1024, 1000, 4099, 1 << 20] {
        let plan = rig
            .queue
            .library(move |stream| CudaFft::plan_1d(len, CUFFT_R2C, 16, stream));
        plans.push(rig.while_spinning_for(SHORT_SPIN, plan).await??);
    }
    Ok(())
}

pub async fn drop_handle(rig: &Rig) -> Result<()> {
    // A tuple drops in order, so the receiver hears when the handle is gone.
    let (alive, gone) = oneshot::channel::<()>();
    let blas = rig
        .queue
        .library(|stream| CudaBlas::new(stream).map(|blas| (blas, alive)))
        .await?;
    let dropped = async {
        drop(blas);
        gone.await.ok()
    };
    rig.while_spinning(dropped).await.map(drop)
}

/// Multiplies f16 zeros, by the call that cudarc's `Gemm<f16>` makes. That needs a feature that is off here.
fn multiply(s: &Submission, blas: &Library<CudaBlas>, [m, n, k]: Shape) -> cuda_await::Result<()> {
    let (blas, stream) = (s.library(blas)?, s.stream()?);
    let input = s.alloc_zeroed::<u16>((m.max(n) * k) as usize)?;
    let mut output = s.alloc_zeroed::<u16>((m * n) as usize)?;
    let (input, mut output) = (s.device_ref(&input)?, s.device_mut(&mut output)?);
    let (input, _reading) = input.device_ptr(stream);
    let (output, _writing) = output.device_ptr_mut(stream);
    // SAFETY: the buffers have the shape's sizes, and the submission holds both.
    unsafe { benches::product::multiply(*blas.handle(), [m, n, k], input, output) }
        .map_err(Error::other)
}
