//! CUDA graphs: a closure that is captured once and replayed many times.
//!
//! A capture takes the queue's turn like any submission, but puts the stream in capture mode, so
//! that the closure's commands are recorded and not run. The encoder collects the resources that
//! they use, and the graph keeps those alive. The loader thread then instantiates the graph. Each
//! replay is one command of an ordinary submission, which orders itself on all of the graph's
//! resources.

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

/// A recorded sequence of commands that can be launched again and again as one command.
///
/// [`Queue::capture`] makes a graph, and [`Submission::replay`] launches it. Closures of plain
/// launches and copies become graphs [by themselves](crate::GpuBuilder::chains). So capture by hand
/// only a closure that calls a library such as cuBLAS, or one with more commands than a closure may
/// have.
///
/// A graph always works on the buffers that it was captured with, and keeps them and its kernels
/// alive. It does not borrow the buffers: between replays you can write new input to them and read
/// the output, from any queue. Cloning is cheap.
///
/// See [`Queue::capture`] for an example.
#[derive(Clone)]
pub struct Graph {
    replayable: Arc<Replayable>,
    /// Device memory through which the graph's kernels find their stop flag. Each replay points it
    /// at the replaying submission's flag. `None` if the capture took no stop token.
    stop_state: Option<Arc<Region>>,
}

impl Queue {
    /// Records the commands that `work` enqueues as a [`Graph`], without running them.
    ///
    /// A graph can hold launches, copies, fills, other libraries' calls on [`Submission::stream`],
    /// and values given to [`Submission::keep`]. A buffer that the closure allocates is allocated
    /// once, and serves all replays. A graph that uses host buffers must be replayed with
    /// [`Submission::replay_with`].
    ///
    /// The graph does not keep the operands of another library's call alive, unless they are this
    /// crate's buffers or are given to `keep`.
    ///
    /// This may be called while other queues are serving. The `Gpu` sets aside driver memory for
    /// about 2,000 graph nodes in all, and a graph that fits there is made without waiting for the
    /// device. A graph that does not fit is made in an [exclusive section](crate::Gpu::exclusive).
    ///
    /// # Errors
    ///
    /// Fails with the error that the closure returns. Fails with
    /// [`Shutdown`](crate::ErrorKind::Shutdown) or [`Faulted`](crate::ErrorKind::Faulted) if the
    /// `Gpu` no longer takes work.
    ///
    /// These cannot be captured, and fail with [`InvalidInput`](crate::ErrorKind::InvalidInput):
    ///
    /// - waits for other work or other streams, which belong around the replay instead;
    /// - slots, timings, copies of plain slices or `Vec`s, buffers of another `Gpu`, and replays of
    ///   other graphs;
    /// - another library's copy of host memory that the graph does not hold, as a replay could
    ///   outlive that memory.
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
        // The submission is tied to this thread and has the queue's turn, so it must be gone before
        // the next `.await`.
        let ((capture, captured), stop_state) = {
            let encoder = Encoder::live(self.timeline(), admitted.turn, admitted.trace)?;
            let submission = Submission::new(admitted.queue, encoder.begin_capture()?);
            work(&submission)?;
            let stop_state = submission.stopping.state.into_inner();
            (submission.encoder.end_capture()?, stop_state)
        };
        let capture = Uninstantiated::new(self.engine(), capture, captured);
        let timelines = Arc::clone(&self.0.loader.timelines);
        // Instantiating stalls every launch if the driver's store of graphs has to grow. With a
        // reservation it need not grow. Without one, the capture comes back as the inner `Err`, to
        // be instantiated in an exclusive section.
        let instantiate_if_it_fits = move |_: &_| match capture.reserve(&timelines)? {
            Some(reservation) => capture.instantiate(Some(reservation)).map(Ok),
            None => Ok(Err(capture)),
        };
        let attempt = self.engine().call(Role::Loader, instantiate_if_it_fits);
        let replayable = Arc::new(match attempt.await? {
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
    /// Launches a [`Graph`], as one command.
    ///
    /// Any queue of the graph's `Gpu` can replay it, provided that the queue is in the same
    /// [partition](crate::Partition) as the queue that captured it, or that neither is in one. The
    /// graph's buffers are in use until this submission is done.
    ///
    /// A graph does not borrow its buffers, so a closure on another thread may be using one of them
    /// at this very moment. The two closures then take turns.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the graph belongs to another
    /// `Gpu` or partition, if it uses host buffers, which need [`replay_with`](Self::replay_with),
    /// or inside a capture. A graph with a stop token can also fail as
    /// [`stop_token`](Self::stop_token) does. The [errors of any command](Self#errors) also apply.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut x = queue.upload(&[1, 2]).await?;
    /// let clear = queue.capture(|s| s.fill(&mut x, 0)).await?;
    /// assert_eq!(queue.download(&x).await?, [1, 2]); // Capturing ran nothing.
    ///
    /// queue.run(|s| s.replay(&clear)).await?;
    /// assert_eq!(queue.download(&x).await?, [0, 0]);
    /// # Ok(()) }
    /// ```
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.launch_graph(graph, &[])
    }

    /// Launches a [`Graph`] that uses host buffers, borrowing those buffers.
    ///
    /// `host_buffers` is a tuple of all the host buffers that the graph was captured with: `&mut`
    /// for each that the graph writes, and `&` for the others. The borrows prove that the host has
    /// no slice of them that the replay could race with. The buffers are then in use until this
    /// submission is done.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if one of the graph's host
    /// buffers is missing, or is passed as `&` although the graph writes it. Otherwise it fails as
    /// [`replay`](Self::replay) does.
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
                let lent = all.params.list().iter().filter_map(|param| param.memory);
                self.launch_graph(graph, &lent.collect::<SmallVec<[_; 8]>>())
            },
        )
    }

    /// Replays `graph`. `lent` has the address ranges of the buffers that the caller has borrowed
    /// for it.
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
