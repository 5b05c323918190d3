//! Awaits a cuBLAS matrix product on this crate's buffers.
//!
//! It runs on the first GPU, where it needs cuBLAS, or on the simulator if there is none. Each use
//! of the library is a `Submission::call`, for which the simulator runs a twin.
//!
//! cuBLAS picks a kernel by shape, and loads it at first use. That load waits for the device, and
//! stalls every thread that launches meanwhile, even if it happens in `offload`. So pad sizes to a
//! few buckets, and warm each bucket before serving. After that, `run` will do.

use anyhow::Context;
use cuda_await::sim::Simulator;
use cuda_await::{DeviceBuffer, Error, ErrorKind, Gpu, Owned, Result, Submission};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};

/// The weights are N by N, and a batch has a column of N for each request.
const N: usize = 256;

/// The only numbers of columns that cuBLAS is ever given.
const BUCKETS: [usize; 3] = [16, 64, 256];

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let gpu = match Gpu::open(0).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            Gpu::simulated(&simulator()).await?
        }
        opened => opened?,
    };
    println!("Running on: {}", gpu.name());
    let queue = gpu.queue().await?;

    // Making a handle blocks, as does the first product of each shape. Warming goes through the
    // same function as serving, so that the types and layouts match too.
    let blas = queue.offload(|s| {
        let blas = Blas::new(s)?;
        let weights = s.alloc_zeroed(N * N)?;
        for columns in BUCKETS {
            blas.multiply(s, &weights, &s.alloc_zeroed(N * columns)?)?;
        }
        Ok(Owned::new(blas))
    });
    let blas = blas.await?;

    // Small whole numbers keep the sums exact. cuBLAS stores columns one after another, so padding
    // a batch only appends zeros.
    let matrix = |len, modulus| -> Vec<f32> { (0..len).map(|i| (i % modulus) as f32).collect() };
    let columns = 50;
    let left = matrix(N * N, 7);
    let mut right = matrix(N * columns, 11);
    let bucket = BUCKETS.into_iter().find(|&bucket| bucket >= columns);
    right.resize(N * bucket.context("the batch is too large")?, 0.0);
    let weights = queue.upload(&left).await?;
    let batch = queue.upload(&right).await?;
    let mut host = gpu.host_buffer::<f32>(N * columns).await?;

    let product = queue.run(|s| {
        let padded = blas.multiply(s, &weights, &batch)?;
        s.download(&padded.slice(..N * columns)?, &mut host)
    });
    for (index, &value) in product.await?.iter().enumerate() {
        let row = index % N;
        let column = index / N;
        let terms = (0..N).map(|k| left[row + k * N] * right[k + column * N]);
        assert_eq!(value, terms.sum::<f32>());
    }
    println!("The {N} x {columns} product matches the CPU.");

    // Dropping a handle waits for the device, and would stall every thread that launches meanwhile.
    gpu.exclusive(move || drop(blas)).await?;
    Ok(())
}

/// The handle is made inside a call and used only inside calls, so the simulator needs none.
struct Blas(Option<CudaBlas>);

impl Blas {
    fn new(s: &Submission) -> Result<Self> {
        let mut handle = None;
        let create = |()| -> Result<()> {
            handle = Some(CudaBlas::new(s.stream()?.clone()).map_err(Error::other)?);
            Ok(())
        };
        // SAFETY: it uses no buffer.
        unsafe { s.call("cublasCreate", (), create) }?;
        Ok(Self(handle))
    }

    /// Enqueues `weights` times `batch`.
    fn multiply(
        &self,
        s: &Submission,
        weights: &DeviceBuffer<f32>,
        batch: &DeviceBuffer<f32>,
    ) -> Result<DeviceBuffer<f32>> {
        assert_eq!(weights.len(), N * N);
        let config = GemmConfig {
            transa: CUBLAS_OP_N,
            transb: CUBLAS_OP_N,
            m: N as i32,
            n: (batch.len() / N) as i32,
            k: N as i32,
            alpha: 1.0,
            lda: N as i32,
            ldb: N as i32,
            beta: 0.0,
            ldc: N as i32,
        };
        let mut product = s.alloc_zeroed(batch.len())?;
        // SAFETY: the weights are N by N, and the batch and the product each have `n` columns of N.
        unsafe {
            s.call("sgemm", (weights, batch, &mut product), |(a, b, mut c)| {
                let handle = self
                    .0
                    .as_ref()
                    .expect("calls run on a GPU, so `new` made it");
                handle.gemm(config, &a, &b, &mut c)
            })
        }?;
        Ok(product)
    }
}

fn simulator() -> Simulator {
    let simulator = Simulator::new();
    simulator.kernel("cublasCreate", |_| Ok(()));
    simulator.kernel("sgemm", |call| {
        let weights = call.slice::<f32>(0)?;
        let batch = call.slice::<f32>(1)?;
        for (sums, column) in call.slice_mut::<f32>(2)?.chunks_mut(N).zip(batch.chunks(N)) {
            sums.fill(0.0);
            for (weights, factor) in weights.chunks(N).zip(column) {
                for (sum, weight) in sums.iter_mut().zip(weights) {
                    *sum += weight * factor;
                }
            }
        }
        Ok(())
    });
    simulator
}
