//! Inspecting a capture, and making a graph of it.
//!
//! Other code, such as cuBLAS, may have added nodes of any type to a capture, so these functions
//! ask the driver what is in it.

use std::mem::{self, MaybeUninit};
use std::ptr;

use cudarc::driver::sys::{self, CUgraphNodeType as NodeType};

use super::library::find;
use super::pointer::memory_type;
use super::status::{call, check};
use crate::driver::{Address, Capture, Extent, Graph, Node, StreamRef};
use crate::error::code::NOT_SUPPORTED;
use crate::{Error, Result};

// A node's type is read as a number, because the driver may know more types than the bindings.
const KERNEL: u32 = NodeType::CU_GRAPH_NODE_TYPE_KERNEL as u32;
const MEMCPY: u32 = NodeType::CU_GRAPH_NODE_TYPE_MEMCPY as u32;
const MEMSET: u32 = NodeType::CU_GRAPH_NODE_TYPE_MEMSET as u32;
const CHILD_GRAPH: u32 = NodeType::CU_GRAPH_NODE_TYPE_GRAPH as u32;
const EMPTY: u32 = NodeType::CU_GRAPH_NODE_TYPE_EMPTY as u32;
const ALLOCATE: u32 = NodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC as u32;
const FREE: u32 = NodeType::CU_GRAPH_NODE_TYPE_MEM_FREE as u32;

const ON_HOST: u32 = sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32;
const ON_DEVICE: u32 = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
const UNIFIED: u32 = sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED as u32;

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

/// Returns the number of nodes, or `None` if one of them allocates memory.
pub(super) fn count_nodes(capture: &Capture) -> Result<Option<usize>> {
    // SAFETY: the capture is borrowed.
    let nodes = unsafe { all_nodes(capture.0 as _) }?;
    Ok(nodes
        .iter()
        .all(|&(_, kind)| kind != ALLOCATE)
        .then_some(nodes.len()))
}

/// Makes a graph, and uploads it through `stream`. The first launch of a large graph would
/// otherwise do the upload, and wait for the work before it.
pub(super) fn instantiate(capture: &Capture, stream: StreamRef<'_>) -> Result<Graph> {
    let mut raw = ptr::null_mut();
    let captured = capture.0 as _;
    let stream = stream.0 as _;
    // SAFETY: the capture and the stream are live.
    unsafe {
        let nodes = all_nodes(captured)?;
        // What other code allocated in the capture, and kept, is allocated anew by each launch.
        const AUTO_FREE_ON_LAUNCH: u64 = 1;
        call!(cuGraphInstantiateWithFlags(
            &mut raw,
            captured,
            AUTO_FREE_ON_LAUNCH
        ))?;
        call!(cuGraphUpload(raw, stream))
            .and_then(|()| make_allocations(raw, &nodes, stream))
            .and_then(|()| call!(cuStreamSynchronize(stream)))
            .inspect_err(|_| _ = sys::cuGraphExecDestroy(raw))?;
        Ok(Graph {
            raw: raw as usize,
            nodes: nodes.len(),
            kernels: nodes.iter().filter(|(_, kind)| *kind == KERNEL).count(),
        })
    }
}

/// Makes what other code allocated in the capture, by launching the graph with all else disabled.
/// Until then the driver refuses to free such memory, which its owner may do before any replay.
///
/// # Safety
///
/// The graph and the stream are live, and the nodes are all those of the graph's capture.
unsafe fn make_allocations(
    graph: sys::CUgraphExec,
    nodes: &[(sys::CUgraphNode, u32)],
    stream: sys::CUstream,
) -> Result<()> {
    let can_disable = |kind| matches!(kind, KERNEL | MEMCPY | MEMSET);
    let is_harmless = |kind| can_disable(kind) || matches!(kind, EMPTY | ALLOCATE | FREE);
    let kinds = || nodes.iter().map(|&(_, kind)| kind);
    if !kinds().any(|kind| kind == ALLOCATE) || !kinds().all(is_harmless) {
        return Ok(());
    }
    let enable = |is_enabled: bool| {
        let mut work = nodes.iter().filter(|&&(_, kind)| can_disable(kind));
        // SAFETY: the caller's promise.
        work.try_for_each(|&(node, _)| unsafe {
            call!(cuGraphNodeSetEnabled(graph, node, is_enabled.into()))
        })
    };
    enable(false)?;
    // SAFETY: the caller's promise, and no node that touches memory runs.
    unsafe { call!(cuGraphLaunch(graph, stream)) }?;
    enable(true)
}

/// The host memory that the capture's copies and memsets use.
pub(super) fn host_memory(capture: &Capture) -> Result<Vec<Extent>> {
    // SAFETY: the capture is borrowed.
    let nodes = unsafe { all_nodes(capture.0 as _) }?;
    let mut sides = Vec::new();
    let mut allocated = Vec::new();
    for (node, kind) in nodes {
        // SAFETY: the capture keeps its nodes, and each is asked as what it is. Zero is a valid
        // value of each field that is read as a whole.
        unsafe {
            match kind {
                MEMCPY => sides.extend(sides_of_copy(node)?),
                MEMSET => {
                    let mut set: sys::CUDA_MEMSET_NODE_PARAMS = mem::zeroed();
                    call!(cuGraphMemsetNodeGetParams(node, &mut set))?;
                    let bytes = set.height.saturating_sub(1) * set.pitch
                        + set.width * set.elementSize as usize;
                    sides.push((ON_DEVICE, Extent::new(set.dst, bytes, true)));
                }
                ALLOCATE => {
                    let mut allocation = MaybeUninit::<sys::CUDA_MEM_ALLOC_NODE_PARAMS>::zeroed();
                    let allocation = allocation.as_mut_ptr();
                    call!(cuGraphMemAllocNodeGetParams(node, allocation))?;
                    allocated.push(
                        (*allocation).dptr..(*allocation).dptr + (*allocation).bytesize as Address,
                    );
                }
                _ => {}
            }
        }
    }
    let mut on_host = Vec::new();
    for (declared, extent) in sides {
        // The driver knows neither pageable memory nor what a graph has yet to allocate. For those
        // it answers zero, and the type that the node declares decides.
        let is_on_host = match memory_type(extent.start)? {
            0 if declared == UNIFIED => {
                !allocated.iter().any(|range| range.contains(&extent.start))
            }
            0 => declared == ON_HOST,
            found => found == ON_HOST,
        };
        on_host.extend(is_on_host.then_some(extent));
    }
    Ok(on_host)
}

/// The source and the target of a copy, each with the `CUmemorytype` that the copy gives it.
///
/// # Safety
///
/// The node is a live copy.
unsafe fn sides_of_copy(node: sys::CUgraphNode) -> Result<[(u32, Extent); 2]> {
    let mut copy = MaybeUninit::<sys::CUDA_MEMCPY3D>::zeroed();
    // SAFETY: the caller's promise. The driver writes both types of memory, and zero is a valid
    // value of every other field.
    let copy = unsafe {
        call!(cuGraphMemcpyNodeGetParams(node, copy.as_mut_ptr()))?;
        copy.assume_init()
    };
    let side =
        |kind: u32, [host, device]: [Address; 2], [x, y, z, pitch, height]: [usize; 5], write| {
            let offset = |layer: usize, row: usize| (layer * height + row) * pitch;
            let last_row = offset(copy.Depth.saturating_sub(1), copy.Height.saturating_sub(1));
            let base = if kind == ON_HOST { host } else { device };
            let start = base + (offset(z, y) + x) as Address;
            (
                kind,
                Extent::new(start, last_row + copy.WidthInBytes, write),
            )
        };
    let source = [
        copy.srcXInBytes,
        copy.srcY,
        copy.srcZ,
        copy.srcPitch,
        copy.srcHeight,
    ];
    let target = [
        copy.dstXInBytes,
        copy.dstY,
        copy.dstZ,
        copy.dstPitch,
        copy.dstHeight,
    ];
    Ok([
        side(
            copy.srcMemoryType as u32,
            [copy.srcHost as Address, copy.srcDevice],
            source,
            false,
        ),
        side(
            copy.dstMemoryType as u32,
            [copy.dstHost as Address, copy.dstDevice],
            target,
            true,
        ),
    ])
}

/// All nodes with their types, through child graphs too.
///
/// # Safety
///
/// The graph is live.
unsafe fn all_nodes(graph: sys::CUgraph) -> Result<Vec<(sys::CUgraphNode, u32)>> {
    let mut count = 0;
    let mut all = Vec::new();
    // SAFETY: the caller's promise, and the list has room for `count` nodes.
    unsafe {
        call!(cuGraphGetNodes(graph, ptr::null_mut(), &mut count))?;
        let mut nodes = vec![ptr::null_mut(); count];
        if count > 0 {
            call!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count))?;
        }
        for node in nodes {
            let mut kind = 0_u32;
            call!(cuGraphNodeGetType(node, (&raw mut kind).cast()))?;
            all.push((node, kind));
            if kind == CHILD_GRAPH {
                let mut child = ptr::null_mut();
                call!(cuGraphChildGraphNodeGetGraph(node, &mut child))?;
                all.extend(all_nodes(child)?);
            }
        }
    }
    Ok(all)
}
