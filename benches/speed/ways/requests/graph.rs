//! Requests as graphs that are made by hand. The two copies are kernels, which is faster, and a
//! request of a new length patches every node.

use std::ptr::null_mut;

use anyhow::Result;
use cudarc::driver::sys;
use workloads::requests::{BLOCK, Client, LONGEST, Request, Requests};

use super::blocking::{BlockingClient, Launch};
use crate::ways::driver::Driver;

/// A lone ragged request is cut into graphs of this many kernels, so that the device can start while
/// the rest is patched.
const PART: usize = 16;

/// It is never destroyed.
pub struct Graph {
    exec: sys::CUgraphExec,
    /// In the order of their capture.
    nodes: Vec<sys::CUgraphNode>,
}

// SAFETY: a graph may be used from any thread, by one at a time.
unsafe impl Send for Graph {}

impl Graph {
    pub fn capture(stream: sys::CUstream, enqueue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (mut graph, mut exec, mut count) = (null_mut(), null_mut(), 0);
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: each handle comes from the call before, and the list has room for all nodes.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream, mode).result()?;
            enqueue()?;
            sys::cuStreamEndCapture(stream, &mut graph).result()?;
            sys::cuGraphInstantiateWithFlags(&mut exec, graph, 0).result()?;
            sys::cuGraphGetNodes(graph, null_mut(), &mut count).result()?;
            let mut nodes = vec![null_mut(); count];
            sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count).result()?;
            Ok(Self { exec, nodes })
        }
    }

    /// # Safety
    ///
    /// All memory that its nodes use stays valid until the stream is done.
    pub unsafe fn launch(&mut self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { sys::cuGraphLaunch(self.exec, stream) }.result()?)
    }

    fn patch(&mut self, node: usize, mut launch: Launch) -> Result<()> {
        let (func, blocks) = (launch.function, launch.count.div_ceil(BLOCK));
        let mut arguments = launch.arguments();
        let params = sys::CUDA_KERNEL_NODE_PARAMS {
            func,
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: BLOCK,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            kernelParams: arguments.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        // SAFETY: the node is a kernel of this graph, and the driver copies the arguments.
        Ok(
            unsafe { sys::cuGraphExecKernelNodeSetParams_v2(self.exec, self.nodes[node], &params) }
                .result()?,
        )
    }
}

pub struct GraphClient {
    plain: BlockingClient,
    graphs: Vec<Graph>,
    /// The length that the nodes are set for.
    len: usize,
}

impl GraphClient {
    pub fn new(driver: &'static Driver, job: Requests, stream: usize) -> Result<Self> {
        let plain = BlockingClient::new(driver, job, stream)?;
        let client = Self {
            plain,
            graphs: Vec::new(),
            len: LONGEST,
        };
        if job.has_products {
            // The first product loads a kernel.
            job.steps()
                .try_for_each(|step| client.plain.multiply_before(step))?;
            driver.synchronize(stream)?;
        }
        Ok(client)
    }

    /// The upload, the steps and the download.
    fn launches(&mut self, len: usize) -> Vec<Launch> {
        let host = self.plain.floats(len).as_mut_ptr() as sys::CUdeviceptr;
        let plain = &self.plain;
        let copy = |target, source| Launch {
            function: plain.driver.adders[0],
            target,
            source,
            k: 0.0,
            count: len as u32,
            nanos: 0,
        };
        let steps = plain.job.steps().map(|step| plain.launch(step, len));
        let upload = copy(plain.buffers[0].address, host);
        let download = copy(host, plain.buffers[plain.job.last()].address);
        [upload]
            .into_iter()
            .chain(steps)
            .chain([download])
            .collect()
    }

    fn capture(&mut self, len: usize, stream: sys::CUstream) -> Result<()> {
        let job = self.plain.job;
        let part = if job.is_ragged && job.tasks == 1 {
            PART
        } else {
            usize::MAX
        };
        let steps = [None]
            .into_iter()
            .chain(job.steps().map(Some))
            .chain([None]);
        let mut launches = self.launches(len).into_iter().zip(steps).peekable();
        while launches.peek().is_some() {
            self.graphs.push(Graph::capture(stream, || {
                for (launch, step) in launches.by_ref().take(part) {
                    step.map_or(Ok(()), |step| self.plain.multiply_before(step))?;
                    // SAFETY: all buffers hold the longest request, and outlive the graph's use.
                    unsafe { launch.enqueue(stream) }?;
                }
                Ok(())
            })?);
        }
        self.len = len;
        Ok(())
    }
}

impl Client for GraphClient {
    const BLOCKS: bool = true;

    async fn serve(&mut self, request: Request) -> Result<()> {
        let stream = self.plain.driver.stream(self.plain.stream)?;
        if self.graphs.is_empty() {
            self.capture(request.len, stream)?;
        }
        request.fill(self.plain.floats(request.len));
        let has_changed = std::mem::replace(&mut self.len, request.len) != request.len;
        let patches = if has_changed {
            self.launches(request.len)
        } else {
            Vec::new()
        };
        let mut patches = patches.into_iter();
        for graph in &mut self.graphs {
            for (node, launch) in patches.by_ref().take(graph.nodes.len()).enumerate() {
                graph.patch(node, launch)?;
            }
            // SAFETY: all buffers outlive the wait.
            unsafe { graph.launch(stream) }?;
        }
        self.plain.driver.synchronize(self.plain.stream)?;
        request.check(self.plain.floats(request.len))
    }
}
