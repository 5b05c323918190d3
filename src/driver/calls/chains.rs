//! The driver's calls for chains, the graphs that the crate builds and patches itself.

use crate::Result;
use crate::driver::{Chain, Command, GreenContext, StreamRef};

/// Builds and launches chains: graphs of kernels in a straight line.
///
/// Launching a graph costs the host less than launching its kernels one by one. So the crate keeps
/// chains, changes the nodes that differ from the last launch, and launches them again.
pub(crate) trait ChainCalls {
    /// Makes a chain of `nodes` kernels that do nothing, for the streams of `green` or else of the
    /// whole device. *Stalls* if the driver's store of graphs has to grow.
    fn create_chain(&self, nodes: usize, green: Option<&GreenContext>) -> Result<Chain>;

    /// Sets what a node does in later launches: a command for which [`Command::fits_in_node`]
    /// holds, or nothing.
    fn patch(&self, chain: &mut Chain, node: usize, command: Option<Command<'_>>) -> Result<()>;

    /// Sets whether later launches run a node.
    fn enable_chain_node(&self, chain: &mut Chain, node: usize, is_enabled: bool) -> Result<()>;

    /// Enqueues the chain's enabled nodes on `stream`.
    ///
    /// # Safety
    ///
    /// The memory and kernels of those nodes must stay valid until the device has finished with
    /// them.
    unsafe fn launch_chain(&self, chain: &mut Chain, stream: StreamRef<'_>) -> Result<()>;

    /// Destroys a chain.
    fn destroy_chain(&self, chain: Chain) -> Result<()>;
}
