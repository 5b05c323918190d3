//! Requests by cudarc's safe calls, on plain slices. Each allocates all that it uses.

use std::sync::Arc;

use anyhow::Result;
use cudarc::cublas::CudaBlas;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, LaunchConfig,
    PushKernelArg, sys,
};
use cudarc::nvrtc::Ptx;
use workloads::bridge::{PTX, STREAMS};
use workloads::requests::{BLOCK, Client, KERNELS, Request, Requests};

use super::product::{MATRIX_LEN, multiply};

/// cudarc at its fastest: it tracks no events, and the pool keeps its memory.
pub struct Cudarc {
    pub context: Arc<CudaContext>,
    pub spin: CudaFunction,
    streams: Vec<Arc<CudaStream>>,
    adders: Vec<CudaFunction>,
}

impl Cudarc {
    pub fn open() -> Result<Self> {
        let context = CudaContext::new(0)?;
        let (mut pool, mut keep) = (std::ptr::null_mut(), u64::MAX);
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: no buffer is used on two streams, and the attribute is a `u64`.
        unsafe {
            context.disable_event_tracking();
            sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result()?;
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast()).result()?;
        }
        let module = context.load_module(Ptx::from_src(PTX))?;
        let adders = KERNELS.iter().map(|name| module.load_function(name));
        Ok(Self {
            streams: (0..STREAMS)
                .map(|_| context.new_stream())
                .collect::<Result<_, _>>()?,
            adders: adders.collect::<Result<_, _>>()?,
            spin: module.load_function("spin")?,
            context,
        })
    }
}

pub struct CudarcClient {
    stream: Arc<CudaStream>,
    adders: Vec<CudaFunction>,
    job: Requests,
    products: Option<(CudaBlas, CudaSlice<u16>)>,
}

impl CudarcClient {
    pub fn new(cudarc: &Cudarc, job: Requests, stream: usize) -> Result<Self> {
        let stream = Arc::clone(&cudarc.streams[stream]);
        let products = || {
            anyhow::Ok((
                CudaBlas::new(stream.clone())?,
                stream.alloc_zeros(MATRIX_LEN)?,
            ))
        };
        Ok(Self {
            products: job.has_products.then(products).transpose()?,
            adders: cudarc.adders.clone(),
            job,
            stream,
        })
    }
}

impl Client for CudarcClient {
    const BLOCKS: bool = true;

    async fn serve(&mut self, request: Request) -> Result<()> {
        let stream = &self.stream;
        let mut input = vec![0.0; request.len];
        request.fill(&mut input);
        let mut source = stream.clone_htod(&input)?;
        // SAFETY: the first kernel writes all of it.
        let mut target = unsafe { stream.alloc::<f32>(request.len) }?;
        let config = LaunchConfig {
            grid_dim: (request.blocks(), 1, 1),
            block_dim: (BLOCK, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: nothing reads what the products do not write.
        let matrix = self
            .products
            .as_ref()
            .map(|_| unsafe { stream.alloc::<u16>(MATRIX_LEN) });
        let mut matrix = matrix.transpose()?;
        let count = request.len as u32;
        for step in self.job.steps() {
            if let (Some((blas, weights)), Some(output)) = (&self.products, &mut matrix) {
                for _ in 0..step.products_before {
                    let (weights, _reading) = weights.device_ptr(stream);
                    let (output, _writing) = output.device_ptr_mut(stream);
                    // SAFETY: both matrices are freed in the order of the handle's stream.
                    unsafe { multiply(*blas.handle(), weights, output) }?;
                }
            }
            let mut launch = stream.launch_builder(&self.adders[step.kernel]);
            launch
                .arg(&mut target)
                .arg(&source)
                .arg(&step.k)
                .arg(&count)
                .arg(&self.job.nanos);
            // SAFETY: the kernel takes these, and both buffers have that many floats.
            unsafe { launch.launch(config) }?;
            std::mem::swap(&mut source, &mut target);
        }
        request.check(&stream.clone_dtoh(&source)?)
    }
}
