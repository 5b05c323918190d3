//! This crate added to a cudarc program: cudarc launches, and `when` waits for its stream.

use std::sync::Arc;

use anyhow::Result;
use cuda_await::Gpu;
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use futures::executor::block_on;
use workloads::bridge::{Bridge, PTX, STREAMS, Spin, Spinner};

const ONE_THREAD: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (1, 1, 1),
    shared_mem_bytes: 0,
};

pub struct OursWhen {
    gpu: Gpu,
    streams: Vec<Arc<CudaStream>>,
    spin: CudaFunction,
    other_spin: CudaFunction,
}

impl OursWhen {
    pub fn open() -> Result<Self> {
        let context = CudaContext::new(0)?;
        let gpu = block_on(Gpu::adopt(Arc::clone(&context)))?;
        let module = context.load_module(PTX.into())?;
        let streams = (0..STREAMS).map(|_| context.new_stream());
        Ok(Self {
            gpu,
            streams: streams.collect::<Result<_, _>>()?,
            spin: module.load_function("spin")?,
            other_spin: module.load_function("other_spin")?,
        })
    }
}

impl Bridge for OursWhen {
    async fn spin(&self, stream: usize, spin: Spin) -> Result<()> {
        let stream = &self.streams[stream];
        let function = match spin.kernel {
            Spinner::Main => &self.spin,
            Spinner::Other => &self.other_spin,
        };
        // SAFETY: both kernels take one `u64` and touch no memory.
        unsafe {
            stream
                .launch_builder(function)
                .arg(&spin.nanos)
                .launch(ONE_THREAD)
        }?;
        Ok(self.gpu.when(stream, ()).await?)
    }
}
