//! [`ChainCalls`] on the simulated device.

use crate::Result;
use crate::driver::sim::context::Simulated;
use crate::driver::sim::issue::{ChainState, NodeState};
use crate::driver::{self, Capture, Chain, ChainCalls, Graph, GreenContext, StreamRef};

// These calls are counted under names of their own, so that a test can tell them from the calls on
// a user's graphs.
impl ChainCalls for Simulated {
    fn create_chain(&self, nodes: usize, green: Option<&GreenContext>) -> Result<Chain> {
        self.call("cuGraphAddKernelNode", |state| {
            let raw = state.new_handle();
            let blank = NodeState {
                command: None,
                is_enabled: true,
            };
            let chain = ChainState {
                nodes: vec![blank; nodes],
                green: green.map(|it| it.raw),
                patched: 0,
            };
            state.code.chains.insert(raw, chain);
            Ok(Chain {
                capture: Capture(raw),
                graph: Graph {
                    raw,
                    nodes,
                    kernels: nodes,
                },
                nodes: Vec::new(),
                context: 0,
            })
        })
    }

    fn patch(
        &self,
        chain: &mut Chain,
        node: usize,
        command: Option<driver::Command<'_>>,
    ) -> Result<()> {
        self.call("cuGraphExecKernelNodeSetParams", |state| {
            state.patch(chain, node, command)
        })
    }

    fn enable_chain_node(&self, chain: &mut Chain, node: usize, is_enabled: bool) -> Result<()> {
        self.call("cuGraphNodeSetEnabled of a chain", |state| {
            state
                .chain(chain)
                .map(|chain| chain.nodes[node].is_enabled = is_enabled)
        })
    }

    unsafe fn launch_chain(&self, chain: &mut Chain, stream: StreamRef<'_>) -> Result<()> {
        self.on_stream("cuGraphLaunch of a chain", stream, |state, index| {
            state.launch_chain(chain, index)
        })
    }

    fn destroy_chain(&self, chain: Chain) -> Result<()> {
        // The chain is removed even if the call then fails, as nobody would try again.
        let gone = self.device.0.lock().code.chains.remove(&chain.graph.raw);
        self.call("cuGraphExecDestroy of a chain", |state| {
            gone.map(drop)
                .ok_or_else(|| state.rules.violation("use after free of a chain"))
        })
    }
}
