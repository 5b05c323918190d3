//! Running a closure on the queue's own thread, in an exclusive section.
//!
//! The closure needs both the section and the queue's turn. The section comes first, as it may take long
//! to get, and the queue must go on serving meanwhile. The turn is then free, unless the drain has
//! stopped waiting for a long closure of this very queue. In that case the section is given up, the turn
//! is awaited like any other, and it is kept through a second drain.

use std::future::poll_fn;
use std::panic::resume_unwind;
use std::sync::{Arc, mpsc};
use std::thread;

use super::admission::Admitted;
use super::offload::Closure;
use super::{Queue, Submission};
use crate::admission::Turn;
use crate::timeline::Trace;
use crate::{Deliver, Error, GpuFuture, Result};

/// What became of one exclusive section.
enum Attempt<D> {
    Ran(thread::Result<Result<GpuFuture<D>>>),
    /// Another closure had the queue's turn.
    Occupied(Closure<D>),
}

impl Queue {
    /// Like [`offload`](Self::offload), but the closure runs while the device is idle and no other
    /// closure can open.
    ///
    /// It is for work whose first run loads kernels, such as a cuBLAS product of a new shape. The driver
    /// makes such a load wait for the device, and stops every thread that launches meanwhile. Here the wait
    /// comes first, and holds nobody: this queue too goes on serving. Then all queues are held, as for
    /// [`Gpu::exclusive`](crate::Gpu::exclusive), until the closure returns. Its work goes on after that.
    ///
    /// Beside a kernel that never ends it waits for ever, so give it a timeout.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run). Inside the closure, all that would wait for this `Gpu` fails with
    /// [`Busy`](crate::ErrorKind::Busy).
    ///
    /// # Panics
    ///
    /// If the closure panics, so does the task that awaits it.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped while it waits, the closure never runs. After that it is like dropping a
    /// [`GpuFuture`].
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

    async fn wait_for_turn(&self) -> Result<Turn> {
        let mut admission = self.admission();
        let mut admitted = poll_fn(|cx| admission.poll(cx)).await?;
        admitted.turn.offload();
        Ok(admitted.turn)
    }

    /// Runs on the loader thread, and blocks until the queue's thread has run `work`.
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
