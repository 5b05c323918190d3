//! The driver's calls for stream captures, and the graphs that are made of them.

use crate::Result;
use crate::driver::{Capture, Extent, Graph, Node, StreamRef};

/// Captures a stream's commands, and replays them as a graph.
///
/// `end_capture` gives a [`Capture`], which only describes the commands. `instantiate` makes a
/// [`Graph`] of it, which can be launched.
pub(crate) trait GraphCalls {
    /// Starts to collect the stream's commands instead of running them. The capture is in relaxed
    /// mode, so it forbids no calls of other threads.
    fn begin_capture(&self, stream: StreamRef<'_>) -> Result<()>;

    /// Returns the node of the command that was captured last on `stream`.
    fn last_captured(&self, stream: StreamRef<'_>) -> Result<Node>;

    /// Ends the stream's capture, and returns what it collected. It fails if some call broke the
    /// capture.
    fn end_capture(&self, stream: StreamRef<'_>) -> Result<Capture>;

    /// Returns the host memory that a capture's copies and memsets use, whoever enqueued them.
    fn captured_host_memory(&self, capture: &Capture) -> Result<Vec<Extent>>;

    /// Returns how many nodes a capture has, or `None` if one of them allocates memory.
    fn count_nodes(&self, capture: &Capture) -> Result<Option<usize>>;

    /// Destroys a capture. Graphs that were made of it can still be launched.
    fn destroy_capture(&self, capture: Capture) -> Result<()>;

    /// Makes a graph of a capture, and uploads it so that its first launch does not have to.
    /// *Stalls* if the driver's store of graphs has to grow.
    fn instantiate(&self, capture: &Capture) -> Result<Graph>;

    /// Enqueues a graph on `stream`. It takes `&mut` because the driver forbids overlapping calls
    /// on one graph.
    ///
    /// # Safety
    ///
    /// The graph's memory and kernels must stay valid until the device has finished with them.
    unsafe fn launch_graph(&self, graph: &mut Graph, stream: StreamRef<'_>) -> Result<()>;

    /// Sets whether later launches of `graph` run a copy or a kernel.
    ///
    /// # Safety
    ///
    /// `node` must be of the graph's capture, and the capture must not have been destroyed.
    unsafe fn enable(&self, graph: &mut Graph, node: Node, is_enabled: bool) -> Result<()>;

    /// Destroys a graph.
    fn destroy_graph(&self, graph: Graph) -> Result<()>;
}
