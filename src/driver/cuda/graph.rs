//! Making a graph of a capture.

use std::ptr;

use cudarc::driver::sys::{self, CUgraphNodeType as NodeType};

use super::library::find;
use super::{call, check};
use crate::driver::{Capture, Graph, Node, StreamRef};
use crate::error::code::NOT_SUPPORTED;
use crate::{Error, Result};

/// The node that the next command of `stream` would follow.
pub(super) fn last_captured(stream: StreamRef<'_>) -> Result<Node> {
    type GetInfo = unsafe extern "C" fn(
        usize,
        &mut u32,
        &mut u64,
        &mut usize,
        &mut *const usize,
        &mut usize,
    ) -> u32;
    const NAME: &str = "cuStreamGetCaptureInfo";
    let mut nodes = ptr::null();
    let mut count = 0;
    // SAFETY: that is the signature in CUDA 12.0, and the stream is live. The list stays valid
    // until the next call on the stream.
    unsafe {
        let code = find::<GetInfo>(c"cuStreamGetCaptureInfo", 12_000)
            .map_or(NOT_SUPPORTED, |get| {
                get(stream.0, &mut 0, &mut 0, &mut 0, &mut nodes, &mut count)
            });
        check(NAME, code)?;
        match count {
            1 => Ok(Node(*nodes)),
            _ => Err(Error::invalid("other code has changed the capture")),
        }
    }
}

/// Uploads the graph through `stream`. The first launch of a large graph would otherwise do that,
/// and wait for the work before it.
pub(super) fn instantiate(capture: &Capture, stream: StreamRef<'_>) -> Result<Graph> {
    let mut raw = ptr::null_mut();
    let captured = capture.0 as _;
    let stream = stream.0 as _;
    // SAFETY: the capture and the stream are live.
    unsafe {
        let (nodes, kernels) = count_nodes(captured)?;
        // What other code allocated in the capture, and kept, is allocated anew by each launch.
        const AUTO_FREE_ON_LAUNCH: u64 = 1;
        call!(cuGraphInstantiateWithFlags(
            &mut raw,
            captured,
            AUTO_FREE_ON_LAUNCH
        ))?;
        call!(cuGraphUpload(raw, stream))
            .and_then(|()| call!(cuStreamSynchronize(stream)))
            .inspect_err(|_| _ = sys::cuGraphExecDestroy(raw))?;
        let raw = raw as usize;
        Ok(Graph {
            raw,
            nodes,
            kernels,
        })
    }
}

/// Counts all nodes, and those that are kernels, through child graphs too.
unsafe fn count_nodes(graph: sys::CUgraph) -> Result<(usize, usize)> {
    let mut count = 0;
    let mut kernels = 0;
    // SAFETY: the graph is live, and the list has room for `count` nodes. The type is read as a
    // number, because the driver may know more types than the bindings.
    unsafe {
        call!(cuGraphGetNodes(graph, ptr::null_mut(), &mut count))?;
        let mut nodes = vec![ptr::null_mut(); count];
        if count > 0 {
            call!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count))?;
        }
        for node in nodes {
            let mut kind = 0_u32;
            let mut child = ptr::null_mut();
            call!(cuGraphNodeGetType(node, (&raw mut kind).cast()))?;
            kernels += usize::from(kind == NodeType::CU_GRAPH_NODE_TYPE_KERNEL as u32);
            if kind == NodeType::CU_GRAPH_NODE_TYPE_GRAPH as u32 {
                call!(cuGraphChildGraphNodeGetGraph(node, &mut child))?;
                let inner = count_nodes(child)?;
                (count, kernels) = (count + inner.0, kernels + inner.1);
            }
        }
    }
    Ok((count, kernels))
}
