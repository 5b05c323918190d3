//! CUDA graphs: a closure that is captured once and replayed many times.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;

use super::{Queue, Submission};
use crate::Result;
use crate::encode::{Encoder, Replayable};
use crate::runtime::Role;

/// Captured work that [`Submission::replay`] launches as one command, from [`Queue::capture`].
///
/// It keeps its buffers and kernels alive. The buffers stay yours: put new input in and read output
/// between replays, from any queue. Cloning is cheap.
#[derive(Clone)]
pub struct Graph(Arc<Replayable>);

impl Queue {
    /// Captures what `work` enqueues into a [`Graph`], without running any of it.
    ///
    /// A graph can hold launches, copies and fills on device buffers, foreign calls on
    /// [`Submission::stream`], and values given to [`Submission::keep`]. Allocate, wait for other
    /// work, and copy to or from the host outside it, around [`Submission::replay`]. The graph
    /// does not keep a foreign call's own operands alive.
    ///
    /// Making the graph may wait for the device, and other tasks' submissions wait meanwhile. So
    /// capture at start-up.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future discards the graph.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let (mut input, mut output) = (queue.upload(&[0]).await?, queue.upload(&[0]).await?);
    /// let graph = queue.capture(|s| s.copy(&input, &mut output)).await?;
    /// for step in 1..=3 {
    ///     queue.upload_into(&[step], &mut input).await?;
    ///     queue.run(|s| s.replay(&graph)).await?;
    ///     assert_eq!(queue.download(&output).await?, [step]);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn capture(&self, work: impl FnOnce(&Submission) -> Result<()>) -> Result<Graph> {
        let mut admission = self.admission();
        admission.label = "capture";
        let admitted = poll_fn(|cx| admission.poll(cx)).await?;
        let (capture, captured) = {
            let encoder = Encoder::live(self.timeline(), admitted.turn, admitted.trace)?;
            let submission = Submission::new(admitted.queue, encoder.begin_capture()?);
            work(&submission)?;
            submission.encoder.end_capture()?
        };
        let room = Arc::clone(self.timeline().room().device());
        let instantiate = move |_: &_| Replayable::new(&room, capture, captured);
        let replayable = self.engine().call(Role::Loader, instantiate).await?;
        Ok(Graph(Arc::new(replayable)))
    }
}

impl Submission {
    /// Launches a graph, on any queue of its `Gpu`. Its buffers are busy until this work is done.
    ///
    /// A graph writes buffers that it does not borrow. If a closure on another thread uses one of
    /// them at this very moment, the two are not ordered, and the buffer's contents are unspecified.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.encoder.replay(&graph.0)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").finish_non_exhaustive()
    }
}
