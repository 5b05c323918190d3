//! CUDA graphs: a closure that is captured once and replayed many times.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Queue, Submission};
use crate::driver::{Extent, Params};
use crate::encode::{Encoder, Replayable, Uninstantiated};
use crate::kernel::ArgList;
use crate::runtime::Role;
use crate::track::Region;
use crate::{Args, Result};

/// Captured work that [`Submission::replay`] launches as one command, from [`Queue::capture`].
///
/// It keeps its buffers and kernels alive. The buffers stay yours: put new input in and read output
/// between replays, from any queue. Cloning is cheap.
#[derive(Clone)]
pub struct Graph {
    replayable: Arc<Replayable>,
    /// That of its stop token, if it has one.
    stop_state: Option<Arc<Region>>,
}

impl Queue {
    /// Captures what `work` enqueues into a [`Graph`], without running any of it.
    ///
    /// A graph can hold launches, copies and fills, foreign calls on [`Submission::stream`], and
    /// values given to [`Submission::keep`]. What it allocates is allocated once, and kept for all
    /// replays. If it uses host buffers, replay it with [`Submission::replay_with`]. Wait for other
    /// work outside it. The graph does not keep a foreign call's own operands alive, so a capture in
    /// which one copies other host memory is refused.
    ///
    /// It may be called while serving. Room for about 2,000 nodes in all is set aside, and a graph that
    /// fits there waits for nothing. Any other is made in an [exclusive](crate::Gpu::exclusive) section.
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
    /// let mut input = queue.upload(&[0]).await?;
    /// let mut output = queue.upload(&[0]).await?;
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
        admission.label = "capture".into();
        let admitted = poll_fn(|cx| admission.poll(cx)).await?;
        let ((capture, captured), stop_state) = {
            let encoder = Encoder::live(self.timeline(), admitted.turn, admitted.trace)?;
            let submission = Submission::new(admitted.queue, encoder.begin_capture()?);
            work(&submission)?;
            let stop_state = submission.stopping.state.into_inner();
            (submission.encoder.end_capture()?, stop_state)
        };
        let capture = Uninstantiated::new(self.engine(), capture, captured);
        let timelines = Arc::clone(&self.0.loader.timelines);
        let at_once = move |_: &_| match capture.borrow_room(&timelines)? {
            Some(reservation) => capture.instantiate(Some(reservation)).map(Ok),
            None => Ok(Err(capture)),
        };
        let replayable = Arc::new(match self.engine().call(Role::Loader, at_once).await? {
            Ok(replayable) => replayable,
            Err(capture) => {
                self.0
                    .loader
                    .exclusive(|| capture.instantiate(None))
                    .await?
            }
        });
        Ok(Graph {
            replayable,
            stop_state,
        })
    }
}

impl Submission {
    /// Launches a graph, on any queue of its `Gpu` that is in the same [partition](crate::Partition), or
    /// like it in none. Its buffers are busy until this work is done.
    ///
    /// A graph uses buffers that it does not borrow. If a closure on another thread is using one of
    /// them at this very moment, one of the two runs after the other.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.launch_graph(graph, &[])
    }

    /// Like [`replay`](Self::replay), for a graph that uses host buffers.
    ///
    /// Pass each of those in a tuple, as `&mut` if the graph writes it, and otherwise as `&`. The
    /// borrow proves that the host is not looking at it. They are then busy like any other.
    ///
    /// # Errors
    ///
    /// Fails if one is missing, as does `replay`.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let mut input = gpu.host_buffer::<u32>(1).await?;
    /// let mut output = gpu.host_buffer(1).await?;
    /// let graph = queue.capture(|s| s.copy(&s.upload(&input)?, &mut output)).await?;
    ///
    /// input.write().await?[0] = 7;
    /// queue.run(|s| s.replay_with(&graph, (&input, &mut output))).await?;
    /// assert_eq!(output.read().await?, [7]);
    /// # Ok(()) }
    /// ```
    pub fn replay_with(&self, graph: &Graph, host_buffers: impl Args) -> Result<()> {
        let params = &mut Params::new();
        host_buffers.lend(
            &mut ArgList::new(&self.encoder, params),
            |all: &mut ArgList<'_>| {
                let lent = all.params.list().iter().filter_map(|it| it.memory);
                self.launch_graph(graph, &lent.collect::<SmallVec<[_; 8]>>())
            },
        )
    }

    fn launch_graph(&self, graph: &Graph, lent: &[Extent]) -> Result<()> {
        self.encoder.require_replayable(&graph.replayable, lent)?;
        let traffic = &self.queue.0.traffic;
        let Some(state) = &graph.stop_state else {
            return self.encoder.replay(&graph.replayable, None, traffic);
        };
        let initial = self.initial_stop_state()?;
        let stop_state = (&**state, bytemuck::bytes_of(&initial));
        self.encoder
            .replay(&graph.replayable, Some(stop_state), traffic)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").finish_non_exhaustive()
    }
}
