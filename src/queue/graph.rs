//! CUDA graphs: a closure that is captured once and replayed many times.

use std::fmt;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::admission::Admitted;
use super::{Queue, Submission};
use crate::poller::{Captured, Engine, Resource, Thread, Work};
use crate::{Result, driver};

/// Captured work that [`Submission::replay`] launches as one command, from [`Queue::capture`].
///
/// It keeps its buffers and kernels alive. The buffers stay yours: put new input in and read output
/// between replays, from any queue. Cloning is cheap.
#[derive(Clone)]
pub struct Graph(Arc<Instance>);

struct Instance {
    engine: Arc<Engine>,
    raw: driver::Graph,
    captured: Captured,
}

impl Resource for Instance {}

impl Drop for Instance {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: every replay held this, and the driver waits for any that was given up.
        let destroy = move |engine: &Arc<Engine>| unsafe { engine.driver().destroy_graph(raw) };
        self.engine.defer(Thread::Loader, destroy);
    }
}

impl Queue {
    /// Captures what `work` enqueues into a [`Graph`], without running any of it.
    ///
    /// A graph can hold launches, copies and fills on device buffers, foreign calls on
    /// [`Submission::stream`], and values given to [`Submission::keep`]. Allocate, wait for other
    /// work, and copy to or from the host outside it, around [`Submission::replay`]. The graph
    /// does not keep a foreign call's own operands alive.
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
        let (raw, captured) = capture(poll_fn(|cx| admission.poll(cx)).await?, work)?;
        let instantiate = move |engine: &Arc<Engine>| {
            Ok(Graph(Arc::new(Instance {
                // SAFETY: the capture is ours, and is not used again.
                raw: unsafe { engine.driver().instantiate(raw) }?,
                engine: Arc::clone(engine),
                captured,
            })))
        };
        self.lane().engine().call(Thread::Loader, instantiate).await
    }
}

fn capture(
    admitted: Admitted,
    closure: impl FnOnce(&Submission) -> Result<()>,
) -> Result<(driver::Graph, Captured)> {
    let mut work = Work::open(admitted.turn, false)?;
    if let Err(error) = work.begin_capture() {
        work.discard();
        return Err(error);
    }
    let engine = Arc::clone(work.engine());
    let submission = Submission::new(admitted.queue, work);
    let outcome = catch_unwind(AssertUnwindSafe(|| closure(&submission)));
    let covered = submission.excursions.end(&submission.work);
    let outcome = outcome.map(|result| result.and(covered));
    let ended = submission.work.end_capture();
    if let (Ok((raw, _)), false) = (&ended, matches!(outcome, Ok(Ok(())))) {
        let raw = *raw;
        // SAFETY: the capture is ours, and is not used again.
        let discard = move |engine: &Arc<Engine>| unsafe { engine.driver().discard_capture(raw) };
        engine.defer(Thread::Loader, discard);
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
    admitted.origin.finish("captured", 0);
    ended
}

impl Submission {
    /// Launches a graph, on any queue of its `Gpu`. Its buffers are busy until this work is done.
    ///
    /// A graph writes buffers that it does not borrow. If a closure on another thread uses one of
    /// them at this very moment, the two are not ordered, and the buffer's contents are unspecified.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let (work, raw) = (&self.work, graph.0.raw);
        work.refuse_foreign(&graph.0.engine, "graph")?;
        work.refuse_in_graph("another graph")?;
        for (resource, access) in graph.0.captured.uses() {
            work.touch(Arc::clone(resource), *access)?;
        }
        work.hold(Arc::clone(&graph.0) as _);
        // SAFETY: the work holds the graph, and all that the graph uses.
        work.enqueue(raw.0 as u64, |driver, stream| unsafe {
            driver.launch_graph(raw, stream)
        })
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").finish_non_exhaustive()
    }
}
