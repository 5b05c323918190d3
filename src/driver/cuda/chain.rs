//! Making a chain, and changing its nodes.
//!
//! A chain is built from kernel nodes directly, with no capture. Each node starts as the crate's
//! kernel that does nothing, and `patch` later swaps in the kernel and arguments of a command.

use std::ptr;

use cudarc::driver::sys;

use super::abi::NodeParams;
use super::context::Cuda;
use super::launch::KernelCall;
use super::status::{call, check};
use crate::driver::{
    Capture, Chain, Command, Context, ContextCalls, Dim, Graph, GreenContext, Node,
};
use crate::error::code::NOT_SUPPORTED;
use crate::{Error, Result};

impl NodeParams {
    /// The result points to the arguments of `call`, so it must be used while those are alive.
    fn new(call: KernelCall<'_>, context: usize) -> Self {
        let sides = |Dim { x, y, z }| [x, y, z];
        Self {
            function: call.function,
            grid: sides(call.config.grid),
            block: sides(call.config.block),
            shared_memory: call.config.shared_memory,
            arguments: call.arguments.as_mut_ptr(),
            extra: 0,
            kernel: 0,
            context,
        }
    }
}

/// Runs `calls` with `context` current, unless that is zero.
///
/// A node runs on the multiprocessors of the context that was current when the node was set,
/// whichever stream launches it. So a partition's chains are made and patched in its green context.
fn in_context<T>(cuda: &Cuda, context: usize, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    if context == 0 {
        return calls();
    }
    let before = cuda.swap_context(Context(context))?;
    let called = calls();
    cuda.swap_context(before).and(called)
}

/// Makes a chain of `nodes` kernels that do nothing.
pub(super) fn create(cuda: &Cuda, nodes: usize, green: Option<&GreenContext>) -> Result<Chain> {
    let mut context = 0;
    if let Some(green) = green {
        // SAFETY: the green context is borrowed.
        let code = cuda
            .optional
            .context_of_green
            .map(|context_of| unsafe { context_of(&mut context, green.raw) });
        check("cuCtxFromGreenCtx", code.unwrap_or(NOT_SUPPORTED))?;
    }
    in_context(cuda, context, || {
        let (mut capture, mut graph) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the capture is live from the first call on, and is destroyed only if it is not
        // returned.
        unsafe {
            call!(cuGraphCreate(&mut capture, 0))?;
            let added = add_nodes(cuda, &Capture(capture as usize), nodes, context);
            let made = added.and_then(|all| {
                call!(cuGraphInstantiateWithFlags(&mut graph, capture, 0)).map(|()| all)
            });
            Ok(Chain {
                nodes: made.inspect_err(|_| _ = sys::cuGraphDestroy(capture))?,
                capture: Capture(capture as usize),
                graph: Graph {
                    raw: graph as usize,
                    nodes,
                    kernels: nodes,
                },
                context,
            })
        }
    })
}

/// Adds `count` kernels that do nothing to `capture`, each depending on the one before.
fn add_nodes(cuda: &Cuda, capture: &Capture, count: usize, context: usize) -> Result<Vec<Node>> {
    cuda.kernels().map_err(Error::clone)?.nothing(|nothing| {
        let params = NodeParams::new(nothing, context);
        let mut last = 0;
        let add = |index: usize| {
            let before = last;
            // SAFETY: the capture is borrowed, and the node before is one of its own.
            let code = cuda
                .optional
                .add_node
                .map(|add| unsafe { add(&mut last, capture.0, &before, index.min(1), &params) });
            check("cuGraphAddKernelNode", code.unwrap_or(NOT_SUPPORTED)).map(|()| Node(last))
        };
        (0..count).map(add).collect()
    })
}

/// Makes a node run `command`, or nothing, in later launches.
pub(super) fn patch(
    cuda: &Cuda,
    chain: &mut Chain,
    node: usize,
    command: Option<Command<'_>>,
) -> Result<()> {
    let set = |call: KernelCall<'_>| {
        let params = NodeParams::new(call, chain.context);
        // SAFETY: the node is one of the chain's, and the driver copies the arguments.
        let code = cuda
            .optional
            .patch_node
            .map(|patch| unsafe { patch(chain.graph.raw, chain.nodes[node].0, &params) });
        check(
            "cuGraphExecKernelNodeSetParams",
            code.unwrap_or(NOT_SUPPORTED),
        )
    };
    let kernels = cuda.kernels().map_err(Error::clone)?;
    in_context(cuda, chain.context, || match command {
        Some(command) => kernels.of(command, set),
        None => kernels.nothing(set),
    })
}
