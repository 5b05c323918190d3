//! Running a closure on the queue's own thread, in an exclusive section.
//!
//! The closure needs two things: the section, in which the device is idle and no other closure may
//! open, and the queue's turn. It waits for the section first, because that can take long and the
//! queue should go on serving meanwhile. Three threads take part:
//!
//! 1. The calling task asks the loader for a section, and awaits the answer.
//! 2. The loader thread, once the section has begun, seizes the turn and sends the closure to the
//!    queue's thread. It blocks until the closure has run, which keeps the section open.
//! 3. The queue's thread runs the closure, and sends back the future of its work.
//!
//! The turn is normally free in step 2. But a section stops waiting for a closure that stays open
//! for long, and such a closure may have this queue's turn. The loader then ends the section and
//! gives the closure back. The task waits for the turn like any submission, and keeps it while it
//! asks for a second section, so the second attempt always has the turn.

use std::panic::resume_unwind;
use std::sync::{Arc, mpsc};
use std::thread;

use super::admission::Admitted;
use super::offload::Closure;
use super::{Queue, Submission};
use crate::admission::Turn;
use crate::timeline::Trace;
use crate::{Deliver, Error, GpuFuture, Result};

/// The outcome of one attempt to run the closure in an exclusive section.
enum Attempt<D> {
    /// The closure ran. The outer `Err` has its panic.
    Ran(thread::Result<Result<GpuFuture<D>>>),
    /// Another closure had the queue's turn, so this one is given back.
    Occupied(Closure<D>),
}

impl Queue {
    /// Runs a closure on this queue's own thread, while the device is idle and no other closure can
    /// start.
    ///
    /// Use it for work whose first run loads kernels, such as a cuBLAS product of a new shape. The
    /// driver makes such a load wait for an idle device, and blocks every thread that launches
    /// meanwhile.
    ///
    /// This is [`offload`](Self::offload) inside the exclusive section that
    /// [`Gpu::exclusive`](crate::Gpu::exclusive) describes. It first waits for the work in flight,
    /// while all queues, including this one, go on serving. All queues are then paused until the
    /// closure returns. They resume without waiting for the work that the closure enqueued.
    ///
    /// If a long `offload` has this queue just then, the closure waits for its turn behind that, and
    /// this queue then serves nothing else until the closure has run.
    ///
    /// If a kernel never ends, the closure never runs, so give this future a timeout.
    ///
    /// # Errors
    ///
    /// Fails in the same cases as [`run`](Self::run). Inside the closure, anything that would wait
    /// for this `Gpu` fails with [`Busy`](crate::ErrorKind::Busy).
    ///
    /// # Panics
    ///
    /// If the closure panics, the panic resumes in the task that awaits this future.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped while it waits for the section, the closure never runs. Dropping it
    /// later is like dropping a [`GpuFuture`].
    ///
    /// # Examples
    ///
    /// ```
    /// # fn multiply(_: &cuda_await::Submission, _: &mut cuda_await::DeviceBuffer<f32>) -> cuda_await::Result<()> { Ok(()) }
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let queue = cuda_await::Gpu::simulated(&Default::default()).await?.queue().await?;
    /// let rows = 48;
    /// // The first product of this shape loads its kernel. Later ones can go through `run`.
    /// queue.exclusive(move |s| multiply(s, &mut s.alloc_zeroed(rows * 256)?)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn exclusive<F, D>(&self, work: F) -> Result<D::Output>
    where
        F: FnOnce(&Submission) -> Result<D> + Send + 'static,
        D: Deliver + Send + 'static,
    {
        let mut work: Closure<D> = Box::new(work);
        // Collectives that were called earlier must be issued first, as for any closure.
        #[cfg(feature = "nccl")]
        if !self.promises().is_empty() {
            self.wait_for_turn().await?;
        }
        let mut turn = None;
        let submitted = loop {
            let queue = self.clone();
            let attempt = move || queue.run_in_section(turn, work);
            match self.0.loader.exclusive(attempt).await? {
                Attempt::Ran(outcome) => {
                    break outcome.unwrap_or_else(|panic| resume_unwind(panic));
                }
                Attempt::Occupied(unrun) => work = unrun,
            }
            turn = Some(self.wait_for_turn().await?);
        };
        submitted?.await
    }

    /// Waits for the queue's turn as an ordinary submission does, for a closure that will not run
    /// on a worker.
    async fn wait_for_turn(&self) -> Result<Turn> {
        Ok(self.admission().for_offload().await?.turn)
    }

    /// Has the queue's thread run `work`, and blocks until it has. This runs on the loader thread,
    /// inside the section. `turn` is `Some` on the second attempt.
    fn run_in_section<D: Deliver + Send + 'static>(
        self,
        turn: Option<Turn>,
        work: Closure<D>,
    ) -> Result<Attempt<D>> {
        let Some(mut turn) = turn.or_else(|| self.timeline().room().seize_turn()) else {
            return Ok(Attempt::Occupied(work));
        };
        turn.offload();
        let engine = Arc::clone(self.engine());
        let thread = self.thread()?;
        let trace = Trace::new(&engine, self.name(), "exclusive".into());
        let admitted = Admitted {
            queue: self,
            turn,
            trace,
        };
        let (answer, answered) = mpsc::channel();
        engine.send(&thread, move |engine| {
            let mut panic = None;
            let submitted = admitted.run(|s| {
                engine
                    .run_exclusively(|| work(s))
                    .unwrap_or_else(|payload| {
                        panic = Some(payload);
                        Err(Error::other("an exclusive closure panicked"))
                    })
            });
            _ = answer.send(panic.map_or(Ok(submitted), Err));
        })?;
        let outcome = answered
            .recv()
            .map_err(|_| Error::other("a background job panicked"))?;
        Ok(Attempt::Ran(outcome))
    }
}
