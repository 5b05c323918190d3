//! The cuBLAS call that the benchmarks make.

use cudarc::cublas::result::{self, CublasError};
use cudarc::cublas::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
use cudarc::cublas::sys::cublasGemmAlgo_t;
use cudarc::cublas::sys::cublasHandle_t;
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::sys::cudaDataType_t::CUDA_R_16F;
use cudarc::driver::sys::CUdeviceptr;

/// Multiplies `weights` by themselves into `output`, by the call that cudarc's `Gemm<f16>` makes.
///
/// # Safety
///
/// The handle is live. Until its stream is done, `weights` has `m * k` and `k * n` elements, and `output`
/// has `m * n`.
pub unsafe fn multiply(
    handle: cublasHandle_t,
    [m, n, k]: [i32; 3],
    weights: CUdeviceptr,
    output: CUdeviceptr,
) -> Result<(), CublasError> {
    let (alpha, beta) = (1_f32, 0_f32);
    // SAFETY: the caller's promise, and the scalars have the compute type.
    unsafe {
        result::gemm_ex(
            handle,
            CUBLAS_OP_N,
            CUBLAS_OP_N,
            m,
            n,
            k,
            (&raw const alpha).cast(),
            weights as _,
            CUDA_R_16F,
            m,
            weights as _,
            CUDA_R_16F,
            k,
            (&raw const beta).cast(),
            output as _,
            CUDA_R_16F,
            m,
            CUBLAS_COMPUTE_32F,
            cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
}
