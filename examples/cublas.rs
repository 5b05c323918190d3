//! Awaits a cuBLAS matrix product on this crate's buffers. It needs a GPU and cuBLAS.

use cuda_await::{Error, Gpu, Owned};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};

const N: usize = 256;

const PRODUCT: GemmConfig<f32> = GemmConfig {
    transa: CUBLAS_OP_N,
    transb: CUBLAS_OP_N,
    m: N as i32,
    n: N as i32,
    k: N as i32,
    alpha: 1.0,
    lda: N as i32,
    ldb: N as i32,
    beta: 0.0,
    ldc: N as i32,
};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let gpu = Gpu::open(0).await?;
    let queue = gpu.queue().await?;

    // Making a handle blocks, as does its first product, which loads kernels.
    let blas = queue.offload(|s| {
        let blas = CudaBlas::new(s.stream()?.clone()).map_err(Error::other)?;
        let (zeros, mut c) = (s.alloc_zeroed::<f32>(N * N)?, s.alloc_zeroed(N * N)?);
        let zeros = s.device_ref(&zeros)?;
        // SAFETY: all three matrices are N by N.
        unsafe { blas.gemm(PRODUCT, &zeros, &zeros, &mut s.device_mut(&mut c)?) }
            .map_err(Error::other)?;
        Ok(Owned::new(blas))
    });
    let blas = blas.await?;

    // Small whole numbers keep the sums exact. cuBLAS stores columns one after another.
    let matrix = |modulus| -> Vec<f32> { (0..N * N).map(|i| (i % modulus) as f32).collect() };
    let (left, right) = (matrix(7), matrix(11));
    let (a, b) = (queue.upload(&left).await?, queue.upload(&right).await?);
    let mut host = gpu.host_buffer::<f32>(N * N).await?;

    let product = queue.run(|s| {
        let mut c = s.alloc_zeroed(N * N)?;
        let (a, b) = (s.device_ref(&a)?, s.device_ref(&b)?);
        // SAFETY: all three matrices are N by N.
        unsafe { blas.gemm(PRODUCT, &a, &b, &mut s.device_mut(&mut c)?) }.map_err(Error::other)?;
        s.download(&c, &mut host)
    });
    for (index, &value) in product.await?.iter().enumerate() {
        let (row, column) = (index % N, index / N);
        let terms = (0..N).map(|k| left[row + k * N] * right[k + column * N]);
        assert_eq!(value, terms.sum::<f32>());
    }
    println!("The {N} x {N} product matches the CPU.");

    // Dropping a handle blocks too, so it is left to the crate's cleanup thread.
    queue.run(|s| Ok(_ = s.keep(blas))).await?;
    Ok(())
}
