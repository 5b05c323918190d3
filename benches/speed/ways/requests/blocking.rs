//! Requests by plain driver calls, with every buffer made beforehand.

use std::ffi::c_void;

use anyhow::Result;
use cudarc::cublas::{self, sys::cublasHandle_t};
use cudarc::driver::{result, sys};
use workloads::requests::{BLOCK, Client, LONGEST, Request, Requests, Step};

use super::product::{MATRIX_LEN, multiply};
use crate::ways::driver::Driver;
use crate::ways::raw_transfers::{DeviceMemory, PinnedMemory};

pub struct BlockingClient {
    pub driver: &'static Driver,
    pub stream: usize,
    pub job: Requests,
    host: PinnedMemory,
    pub buffers: [DeviceMemory; 2],
    products: Option<Products>,
}

/// The handle is never destroyed.
struct Products {
    handle: cublasHandle_t,
    matrices: [DeviceMemory; 2],
}

// SAFETY: a handle may be used from any thread, by one at a time.
unsafe impl Send for Products {}

/// One launch of a kernel of `KERNELS`.
pub struct Launch {
    pub function: sys::CUfunction,
    pub target: sys::CUdeviceptr,
    pub source: sys::CUdeviceptr,
    pub k: f32,
    pub count: u32,
    pub nanos: u64,
}

impl Launch {
    pub fn arguments(&mut self) -> [*mut c_void; 5] {
        [
            (&raw mut self.target).cast(),
            (&raw mut self.source).cast(),
            (&raw mut self.k).cast(),
            (&raw mut self.count).cast(),
            (&raw mut self.nanos).cast(),
        ]
    }

    /// # Safety
    ///
    /// Both buffers hold `count` floats until the stream is done.
    pub unsafe fn enqueue(mut self, stream: sys::CUstream) -> Result<()> {
        let (function, grid) = (self.function, (self.count.div_ceil(BLOCK), 1, 1));
        // SAFETY: the caller's promise, and these are the kernel's arguments.
        Ok(unsafe {
            result::launch_kernel(
                function,
                grid,
                (BLOCK, 1, 1),
                0,
                stream,
                &mut self.arguments(),
            )
        }?)
    }
}

impl BlockingClient {
    pub fn new(driver: &'static Driver, job: Requests, stream: usize) -> Result<Self> {
        let bytes = LONGEST * size_of::<f32>();
        let pair = |bytes| {
            anyhow::Ok([
                DeviceMemory::new(driver, bytes)?,
                DeviceMemory::new(driver, bytes)?,
            ])
        };
        let products = || {
            let matrices = pair(MATRIX_LEN * 2)?;
            let handle = cublas::result::create_handle()?;
            // SAFETY: neither the handle nor the stream is ever destroyed.
            unsafe { cublas::result::set_stream(handle, driver.stream(stream)?.cast()) }?;
            anyhow::Ok(Products { handle, matrices })
        };
        Ok(Self {
            driver,
            stream,
            job,
            host: PinnedMemory::new(driver, bytes)?,
            buffers: pair(bytes)?,
            products: job.has_products.then(products).transpose()?,
        })
    }

    pub fn floats(&mut self, len: usize) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(self.host.bytes())[..len]
    }

    pub fn launch(&self, step: Step, len: usize) -> Launch {
        Launch {
            function: self.driver.adders[step.kernel],
            target: self.buffers[1 - step.source].address,
            source: self.buffers[step.source].address,
            k: step.k,
            count: len as u32,
            nanos: self.job.nanos,
        }
    }

    /// Enqueues the products that come before `step`.
    pub fn multiply_before(&self, step: Step) -> Result<()> {
        for products in std::iter::repeat_n(&self.products, step.products_before).flatten() {
            let [weights, output] = products.matrices.each_ref().map(|it| it.address);
            // SAFETY: the matrices have that size, and every request is waited for.
            unsafe { multiply(products.handle, weights, output) }?;
        }
        Ok(())
    }
}

impl Client for BlockingClient {
    const BLOCKS: bool = true;

    async fn serve(&mut self, request: Request) -> Result<()> {
        let stream = self.driver.stream(self.stream)?;
        let [input, output] = [0, self.job.last()].map(|index| self.buffers[index].address);
        request.fill(self.floats(request.len));
        // SAFETY: all buffers hold the longest request, and outlive the wait.
        unsafe {
            result::memcpy_htod_async(input, self.floats(request.len), stream)?;
            for step in self.job.steps() {
                self.multiply_before(step)?;
                self.launch(step, request.len).enqueue(stream)?;
            }
            result::memcpy_dtoh_async(self.floats(request.len), output, stream)?;
        }
        self.driver.synchronize(self.stream)?;
        request.check(self.floats(request.len))
    }
}
