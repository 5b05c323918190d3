//! The driver's calls for chains, the graphs that the crate builds and patches itself.

use crate::Result;
use crate::driver::{Chain, Command, GreenContext, StreamRef};

pub(crate) trait ChainCalls {
    /// Makes a chain whose nodes do nothing. *Stalls* if the driver's store of graphs has to grow.
    fn create_chain(&self, nodes: usize, green: Option<&GreenContext>) -> Result<Chain>;

    /// Sets what a node does in later launches: a command that `fits_in_node`, or nothing.
    fn patch(&self, chain: &mut Chain, node: usize, command: Option<Command<'_>>) -> Result<()>;

    /// Sets whether later launches run a node.
    fn enable_node(&self, chain: &mut Chain, node: usize, is_enabled: bool) -> Result<()>;

    unsafe fn launch_chain(&self, chain: &mut Chain, stream: StreamRef<'_>) -> Result<()>;

    fn destroy_chain(&self, chain: Chain) -> Result<()>;
}
