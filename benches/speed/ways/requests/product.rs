//! The cuBLAS call of `request-blas`.

use cudarc::cublas::result::CublasError;
use cudarc::cublas::sys::cublasHandle_t;
use cudarc::driver::sys::CUdeviceptr;
use workloads::requests::PRODUCT;

/// The `f16`s that are enough for any of the three matrices.
pub const MATRIX_LEN: usize = PRODUCT[0] * PRODUCT[2];

/// Squares `weights` into `output`.
///
/// # Safety
///
/// The handle is live, and both matrices have `MATRIX_LEN` elements until its stream is done.
pub unsafe fn multiply(
    handle: cublasHandle_t,
    weights: CUdeviceptr,
    output: CUdeviceptr,
) -> Result<(), CublasError> {
    // SAFETY: the caller's promise.
    unsafe { benches::product::multiply(handle, PRODUCT.map(|side| side as i32), weights, output) }
}
