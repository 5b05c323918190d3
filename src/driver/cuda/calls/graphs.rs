//! [`GraphCalls`] on CUDA.

use std::ptr;

use cudarc::driver::sys;

use super::safe_call;
use crate::Result;
use crate::driver::cuda::context::Cuda;
use crate::driver::cuda::graph;
use crate::driver::cuda::status::call;
use crate::driver::{Capture, Extent, Graph, GraphCalls, Node, StreamRef};

impl GraphCalls for Cuda {
    fn begin_capture(&self, stream: StreamRef<'_>) -> Result<()> {
        let relaxed = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        safe_call!(cuStreamBeginCapture_v2(stream.0 as _, relaxed))
    }

    fn last_captured(&self, stream: StreamRef<'_>) -> Result<Node> {
        graph::last_captured(stream)
    }

    fn end_capture(&self, stream: StreamRef<'_>) -> Result<Capture> {
        let mut raw = ptr::null_mut();
        safe_call!(cuStreamEndCapture(stream.0 as _, &mut raw)).map(|()| Capture(raw as usize))
    }

    fn captured_host_memory(&self, capture: &Capture) -> Result<Vec<Extent>> {
        graph::host_memory(capture)
    }

    fn count_nodes(&self, capture: &Capture) -> Result<Option<usize>> {
        graph::count_nodes(capture)
    }

    fn destroy_capture(&self, capture: Capture) -> Result<()> {
        safe_call!(cuGraphDestroy(capture.0 as _))
    }

    fn instantiate(&self, capture: &Capture) -> Result<Graph> {
        graph::instantiate(capture, self.own().stream.borrow())
    }

    unsafe fn launch_graph(&self, graph: &mut Graph, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuGraphLaunch(graph.raw as _, stream.0 as _)) }
    }

    unsafe fn enable(&self, graph: &mut Graph, node: Node, is_enabled: bool) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe {
            call!(cuGraphNodeSetEnabled(
                graph.raw as _,
                node.0 as _,
                is_enabled.into()
            ))
        }
    }

    fn destroy_graph(&self, graph: Graph) -> Result<()> {
        safe_call!(cuGraphExecDestroy(graph.raw as _))
    }
}
