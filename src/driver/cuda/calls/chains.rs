//! [`ChainCalls`] on CUDA.

use crate::Result;
use crate::driver::cuda::chain;
use crate::driver::cuda::context::Cuda;
use crate::driver::{Chain, ChainCalls, Command, GraphCalls, GreenContext, StreamRef};

impl ChainCalls for Cuda {
    fn create_chain(&self, nodes: usize, green: Option<&GreenContext>) -> Result<Chain> {
        chain::create(self, nodes, green)
    }

    fn patch(&self, chain: &mut Chain, node: usize, command: Option<Command<'_>>) -> Result<()> {
        chain::patch(self, chain, node, command)
    }

    fn enable_chain_node(&self, chain: &mut Chain, node: usize, is_enabled: bool) -> Result<()> {
        // SAFETY: the chain keeps its capture.
        unsafe { self.enable(&mut chain.graph, chain.nodes[node], is_enabled) }
    }

    unsafe fn launch_chain(&self, chain: &mut Chain, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { self.launch_graph(&mut chain.graph, stream) }
    }

    fn destroy_chain(&self, chain: Chain) -> Result<()> {
        let destroyed = self.destroy_graph(chain.graph);
        destroyed.and(self.destroy_capture(chain.capture))
    }
}
