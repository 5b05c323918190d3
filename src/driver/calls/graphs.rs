//! The driver's calls for stream captures, and the graphs that are made of them.

use crate::Result;
use crate::driver::{Capture, Extent, Graph, Node, StreamRef};

pub(crate) trait GraphCalls {
    fn begin_capture(&self, stream: StreamRef<'_>) -> Result<()>;

    /// The command that was captured last on `stream`.
    fn last_captured(&self, stream: StreamRef<'_>) -> Result<Node>;

    fn end_capture(&self, stream: StreamRef<'_>) -> Result<Capture>;

    /// The host memory that a capture's copies and memsets use, whoever enqueued them.
    fn captured_host_memory(&self, capture: &Capture) -> Result<Vec<Extent>>;

    /// How many nodes it has, unless instantiating it also allocates memory for them.
    fn count_nodes(&self, capture: &Capture) -> Result<Option<usize>>;

    fn destroy_capture(&self, capture: Capture) -> Result<()>;

    /// Makes a graph, and sends it to the device so that its first launch need not. *Stalls* if the
    /// driver's store of graphs has to grow.
    fn instantiate(&self, capture: &Capture) -> Result<Graph>;

    /// The driver forbids calls on one graph that overlap, hence `&mut`.
    unsafe fn launch_graph(&self, graph: &mut Graph, stream: StreamRef<'_>) -> Result<()>;

    /// Sets whether later launches run a copy or a kernel. Its capture has not been destroyed.
    unsafe fn enable(&self, graph: &mut Graph, node: Node, is_enabled: bool) -> Result<()>;

    fn destroy_graph(&self, graph: Graph) -> Result<()>;
}
