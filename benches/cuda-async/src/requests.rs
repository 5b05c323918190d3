//! Requests at cuda-async's fastest: plain driver calls on buffers that were made beforehand, which its
//! future then waits for.

use std::slice;
use std::sync::Arc;

use anyhow::Result;
use cuda_core::memory;
use workloads::requests::{BLOCK, Client, LONGEST, Request, Requests};

use crate::CudaAsync;

/// Its memory is never freed.
pub struct CudaAsyncClient {
    rival: Arc<CudaAsync>,
    stream: usize,
    job: Requests,
    host: &'static mut [f32],
    buffers: [u64; 2],
}

impl CudaAsyncClient {
    pub fn new(rival: &Arc<CudaAsync>, job: Requests, stream: usize) -> Result<Self> {
        let bytes = LONGEST * size_of::<f32>();
        rival.streams[stream].context().bind_to_thread()?;
        // SAFETY: the context is current, and the host memory is initialised before it is lent.
        let (host, buffers) = unsafe {
            let host = memory::malloc_host(bytes)?.cast::<f32>();
            host.write_bytes(0, LONGEST);
            let buffers = [memory::malloc_sync(bytes)?, memory::malloc_sync(bytes)?];
            (slice::from_raw_parts_mut(host, LONGEST), buffers)
        };
        Ok(Self {
            rival: Arc::clone(rival),
            stream,
            job,
            host,
            buffers,
        })
    }
}

impl Client for CudaAsyncClient {
    const BLOCKS: bool = false;

    async fn serve(&mut self, request: Request) -> Result<()> {
        let Self {
            rival,
            job,
            buffers,
            ..
        } = self;
        let host = &mut self.host[..request.len];
        request.fill(host);
        let bytes = size_of_val(host);
        // SAFETY: all buffers hold the longest request and are never freed, and these are the kernels'
        // arguments. The host memory is read only after the wait.
        let work = rival.run(self.stream, |stream| unsafe {
            let stream = stream.cu_stream();
            memory::memcpy_htod_async(buffers[0], host.as_ptr(), bytes, stream)?;
            for mut step in job.steps() {
                let [mut target, mut source] = [buffers[1 - step.source], buffers[step.source]];
                let (mut count, mut nanos) = (request.len as u32, job.nanos);
                let mut arguments = [
                    (&raw mut target).cast(),
                    (&raw mut source).cast(),
                    (&raw mut step.k).cast(),
                    (&raw mut count).cast(),
                    (&raw mut nanos).cast(),
                ];
                let function = rival.adders[step.kernel].cu_function();
                let grid = (request.blocks(), 1, 1);
                cuda_core::launch_kernel(function, grid, (BLOCK, 1, 1), 0, stream, &mut arguments)?;
            }
            memory::memcpy_dtoh_async(host.as_mut_ptr(), buffers[job.last()], bytes, stream)
        });
        work.await?;
        request.check(host)
    }
}
