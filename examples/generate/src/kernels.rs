//! The kernels of kernels.cu, and cuBLAS's matrix product.

use cuda_await::{DeviceBuffer, Gpu, Kernel, LaunchConfig, Library, Result, Submission};
use cudarc::cublas::sys::{self, cublasOperation_t::*, cudaDataType_t::*};
use cudarc::cublas::{CudaBlas, result};
#[cfg(not(feature = "untracked"))]
use cudarc::driver::{DevicePtr, DevicePtrMut};
use half::f16;

/// The size of every kernel's blocks.
pub const THREADS: u32 = 256;

/// What cuBLAS's documentation recommends for the largest GPUs.
const WORKSPACE_BYTES: usize = 32 << 20;

pub struct Kernels {
    pub convert: Kernel,
    pub embed: Kernel,
    pub add_norm: Kernel,
    pub store: Kernel,
    pub attend: Kernel,
    pub gelu: Kernel,
    pub choose: Kernel,
}

impl Kernels {
    pub async fn compile(gpu: &Gpu) -> Result<Self> {
        let module = gpu.compile(include_str!("kernels.cu")).await?;
        Ok(Self {
            convert: module.kernel("convert")?,
            embed: module.kernel("embed")?,
            add_norm: module.kernel("add_norm")?,
            store: module.kernel("store")?,
            attend: module.kernel("attend")?,
            gelu: module.kernel("gelu")?,
            choose: module.kernel("choose")?,
        })
    }
}

/// A block for each of `rows`.
pub fn by_row(rows: usize) -> LaunchConfig {
    LaunchConfig::new(rows as u32, THREADS)
}

/// cuBLAS, for one queue.
pub struct Blas {
    handle: Library<CudaBlas>,
    /// Without one, cuBLAS would allocate in every replay of a graph.
    workspace: DeviceBuffer<u8>,
}

impl Blas {
    pub async fn new(queue: &cuda_await::Queue) -> Result<Self> {
        let handle = queue.library(CudaBlas::new).await?;
        let workspace = queue.alloc_zeroed(WORKSPACE_BYTES).await?;
        Ok(Self { handle, workspace })
    }

    /// Multiplies `rows` of `input` by `weights`, which has a row of `len` for each output.
    ///
    /// The first call for each shape loads a kernel, so it belongs in `Queue::exclusive`.
    pub fn multiply(
        &mut self,
        s: &Submission,
        [rows, len]: [usize; 2],
        input: &DeviceBuffer<f16>,
        weights: &DeviceBuffer<f16>,
        output: &mut DeviceBuffer<f32>,
    ) -> Result<()> {
        let outputs = weights.len() / len;
        let input = input.slice(..rows * len)?;
        let mut output = output.slice_mut(..rows * outputs)?;
        let m = outputs as i32;
        let n = rows as i32;
        let k = len as i32;
        let blas = s.library(&self.handle)?;
        let operands = (&input, weights, &mut output, &mut self.workspace, k);
        #[cfg(feature = "untracked")]
        let s = &crate::untracked::Untracked(s);
        // SAFETY: the slices above have the sizes that `m`, `n` and `k` say.
        unsafe {
            s.call("gemm", operands, |(b, a, mut c, mut workspace, _)| {
                let stream = s.stream()?;
                let handle = *blas.handle();
                let a = a.device_ptr(stream).0 as _;
                let b = b.device_ptr(stream).0 as _;
                let c = c.device_ptr_mut(stream).0;
                let workspace = workspace.device_ptr_mut(stream).0;
                sys::cublasSetWorkspace_v2(handle, workspace as _, WORKSPACE_BYTES).result()?;
                let one = &1_f32 as *const f32 as _;
                let zero = &0_f32 as *const f32 as _;
                #[rustfmt::skip]
                result::gemm_ex(
                    handle, CUBLAS_OP_T, CUBLAS_OP_N, m, n, k,
                    one, a, CUDA_R_16F, k, b, CUDA_R_16F, k,
                    zero, c as _, CUDA_R_32F, m,
                    sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                    sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )?;
                anyhow::Ok(())
            })
        }
    }
}
