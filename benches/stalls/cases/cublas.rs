//! cuBLAS's f16 products in `run`. It loads a kernel when a shape first needs it, and that load
//! waits for the device and stalls every thread.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::Result;
use cuda_await::{DeviceBuffer, Error, Owned, Submission};
use cudarc::cublas::CudaBlas;
use cudarc::driver::{DevicePtr, DevicePtrMut};
use futures::future::try_join_all;

use crate::rig::Rig;

/// `m`, `n` and `k`.
type Shape = [i32; 3];

const LONGEST_SIDE: i32 = 4096;

const WARM_UP: [Shape; 1] = [[256, 256, 256]];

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

pub async fn after_one_call(rig: &Rig) -> Result<()> {
    let products = Products::warmed(rig, &WARM_UP).await?;
    for shape in COLD_SHAPES {
        let product = rig.queue.run(|s| products.enqueue(s, shape));
        rig.while_spinning_for(SHORT_SPIN, product).await??;
    }
    products.close(rig).await
}

pub async fn after_every_shape(rig: &Rig) -> Result<()> {
    let products = Products::warmed(rig, &WARMED_SHAPES).await?;
    let lent = &products;
    let runs = WARMED_SHAPES.map(|shape| rig.queue.run(move |s| lent.enqueue(s, shape)));
    rig.while_spinning(try_join_all(runs)).await??;
    products.close(rig).await
}

/// A handle on the rig's queue, with matrices of f16 zeros that are large enough for any shape.
struct Products {
    blas: CudaBlas,
    input: DeviceBuffer<u16>,
    output: RefCell<DeviceBuffer<u16>>,
}

impl Products {
    async fn warmed(rig: &Rig, shapes: &'static [Shape]) -> Result<Self> {
        let len = LONGEST_SIDE.pow(2) as usize;
        let warmed = rig.queue.offload(move |s| {
            let products = Self {
                blas: CudaBlas::new(s.stream()?.clone()).map_err(Error::other)?,
                input: s.alloc_zeroed(len)?,
                output: RefCell::new(s.alloc_zeroed(len)?),
            };
            for &shape in shapes {
                products.enqueue(s, shape)?;
            }
            Ok(Owned::new(products))
        });
        Ok(warmed.await?)
    }

    /// Makes the call that cudarc's `Gemm<f16>` makes, which needs a feature that is off here.
    fn enqueue(&self, s: &Submission, [m, n, k]: Shape) -> cuda_await::Result<()> {
        assert!(m.max(n).max(k) <= LONGEST_SIDE);
        let stream = s.stream()?;
        let mut output = self.output.borrow_mut();
        let input = s.device_ref(&self.input)?;
        let mut output = s.device_mut(&mut *output)?;
        let (input, _reading) = input.device_ptr(stream);
        let (output, _writing) = output.device_ptr_mut(stream);

        // SAFETY: each buffer holds a square of the longest side, and the submission holds both.
        // The handle is on this queue's stream.
        let product =
            unsafe { benches::product::multiply(*self.blas.handle(), [m, n, k], input, output) };
        product.map_err(Error::other)
    }

    /// Dropping a handle stalls every thread, so it must be over before the next case begins.
    async fn close(self, rig: &Rig) -> Result<()> {
        let closed = rig.queue.offload(|_| {
            drop(self);
            Ok(())
        });
        Ok(closed.await?)
    }
}
