//! Requests as the guide writes them. Each allocates all that it uses.

use std::sync::Arc;

use anyhow::Result;
use cuda_await::{DeviceBuffer, Error, LaunchConfig, Owned, Queue, Submission};
use cudarc::cublas::CudaBlas;
use cudarc::driver::{DevicePtr, DevicePtrMut};
use workloads::requests::{BLOCK, Client, Form, Request, Requests};

use super::product::{MATRIX_LEN, multiply};
use crate::ways::ours::Ours;

pub struct OursClient {
    ours: Arc<Ours>,
    queue: Queue,
    job: Requests,
    products: Option<Products>,
}

struct Products {
    blas: CudaBlas,
    weights: DeviceBuffer<u16>,
}

impl OursClient {
    pub async fn new(ours: &Arc<Ours>, job: Requests, stream: usize) -> Result<Self> {
        let mut queue = ours.queues[stream].clone();
        let mut products = None;
        if job.has_products {
            // A queue that has lent its stream to a library stays as that leaves it, which later
            // workloads must not inherit.
            queue = ours.gpu.queue().await?;
            products = Some(queue.offload(|s| Products::new(s).map(Owned::new)).await?);
        }
        Ok(Self {
            ours: Arc::clone(ours),
            queue,
            job,
            products,
        })
    }

    /// Runs the steps on `input`, and returns the buffer that has the result.
    fn steps(
        &self,
        s: &Submission,
        request: Request,
        input: DeviceBuffer<f32>,
    ) -> cuda_await::Result<DeviceBuffer<f32>> {
        let mut source = input;
        let mut target = match self.job.form {
            Form::PlainClosure => s.alloc_zeroed::<f32>(request.len)?,
            // SAFETY: the first kernel writes all of it.
            _ => unsafe { s.alloc_uninit(request.len) }?,
        };
        let config = LaunchConfig::new(request.blocks(), BLOCK);
        // SAFETY: nothing reads what the products do not write.
        let matrix = self
            .products
            .as_ref()
            .map(|_| unsafe { s.alloc_uninit(MATRIX_LEN) });
        let mut matrix = matrix.transpose()?;
        for step in self.job.steps() {
            if let (Some(products), Some(output)) = (&self.products, &mut matrix) {
                (0..step.products_before).try_for_each(|_| products.enqueue(s, output))?;
            }
            let args = (
                &mut target,
                &source,
                step.k,
                request.len as u32,
                self.job.nanos,
            );
            // SAFETY: the kernel takes these, and both buffers have that many floats.
            unsafe { s.launch(&self.ours.adders[step.kernel], config, args) }?;
            std::mem::swap(&mut source, &mut target);
        }
        Ok(source)
    }
}

impl Client for OursClient {
    const BLOCKS: bool = false;

    async fn serve(&mut self, request: Request) -> Result<()> {
        let queue = &self.queue;
        if self.job.form == Form::HostBuffer {
            let mut host = queue.host_buffer::<f32>(request.len).await?;
            request.fill(host.write().await?);
            let output = queue.run(|s| {
                let output = self.steps(s, request, s.upload(&host)?)?;
                s.download(&output, &mut host)
            });
            return request.check(output.await?);
        }
        let mut input = vec![0.0; request.len];
        request.fill(&mut input);
        let output = if self.job.form == Form::PlainClosure {
            queue
                .run(|s| s.download_vec(&self.steps(s, request, s.upload(&input)?)?))
                .await?
        } else {
            let input = queue.upload(&input).await?;
            let output = queue.run(|s| self.steps(s, request, input)).await?;
            queue.download(&output).await?
        };
        request.check(&output)
    }
}

impl Products {
    /// It is offloaded, as the first product loads a kernel.
    fn new(s: &Submission) -> cuda_await::Result<Self> {
        let products = Self {
            blas: CudaBlas::new(s.stream()?.clone()).map_err(Error::other)?,
            weights: s.alloc_zeroed(MATRIX_LEN)?,
        };
        products
            .enqueue(s, &mut s.alloc_zeroed(MATRIX_LEN)?)
            .map(|()| products)
    }

    fn enqueue(&self, s: &Submission, output: &mut DeviceBuffer<u16>) -> cuda_await::Result<()> {
        let stream = s.stream()?;
        let weights = s.device_ref(&self.weights)?;
        let mut output = s.device_mut(output)?;
        let (weights, _reading) = weights.device_ptr(stream);
        let (output, _writing) = output.device_ptr_mut(stream);
        // SAFETY: the submission holds both matrices, and the handle is on its stream.
        unsafe { multiply(*self.blas.handle(), weights, output) }.map_err(Error::other)
    }
}
