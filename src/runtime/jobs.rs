//! Sending calls that may block to the engine's own threads.
//!
//! A *job* is a closure that runs on one of the pools, with the context bound. `call` awaits a
//! job's result, `call_unless_dropped` also cancels a job that has not started, and `defer` hands a
//! job's error to the user's handler.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::time::Duration;

// Tokio's channel would spend the task's budget, and so hang a `block_on` inside a task.
use futures::channel::oneshot;
use futures::future::{Either, select};

use super::engine::Engine;
use super::health::Phase;
use super::pool::Pool;
use crate::sync::{Mutex, contain, nanos};
use crate::{Error, ErrorKind, Result};

/// Which pool runs a job. The pools are separate so that, for example, a slow destructor or load
/// delays no allocation.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// Runs users' destructors and the error handler.
    Cleanup,
    /// Grows memory pools, and frees.
    Memory,
    /// Loads modules, and makes graphs and streams.
    Loader,
    /// Compiles source code, on up to as many threads as there are cores.
    Compiler,
    /// Copies between plain slices and pinned staging memory.
    Copier,
    /// Makes those copies for `High` queues. A normal transfer's source may be slow to read, and so
    /// could occupy every `Copier` thread.
    HighCopier,
}

impl Engine {
    /// Queues `job` on `pool`. Fails only if the pool has no thread and none can be started, which
    /// cannot happen to a resident pool.
    ///
    /// In a forked child no thread would run the job, and dropping it might call the driver, so it
    /// is leaked.
    pub(crate) fn send(
        self: &Arc<Self>,
        pool: &Pool,
        job: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> Result<()> {
        /// Counts the job until it has run or been dropped.
        struct Counted(Arc<Engine>);
        impl Drop for Counted {
            fn drop(&mut self) {
                self.0.unfinished_jobs.fetch_sub(1, AcqRel);
            }
        }

        if self.health.is_forked() {
            std::mem::forget(job);
            return Ok(());
        }
        self.unfinished_jobs.fetch_add(1, AcqRel);
        let counted = Counted(Arc::clone(self));
        pool.send(Box::new(move || {
            let counted = counted;
            contain(|| job(&counted.0));
        }))?;
        self.driver().handed_off();
        Ok(())
    }

    /// Queues a job, and returns a future for its result.
    ///
    /// Dropping the future drops the job too, unless it has started. What the job holds is then
    /// freed at once, and not after the jobs ahead of it.
    pub(crate) fn call_unless_dropped<T, F>(
        self: &Arc<Self>,
        role: Role,
        job: F,
    ) -> Result<impl Future<Output = Result<T>> + use<T, F>>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    {
        struct Unstarted<F>(Arc<Mutex<Option<F>>>);
        impl<F> Unstarted<F> {
            fn take(&self) -> Option<F> {
                self.0.lock().take()
            }
        }
        impl<F> Drop for Unstarted<F> {
            fn drop(&mut self) {
                drop(self.take());
            }
        }

        self.health.require_before(Phase::Failed)?;
        let (sender, receiver) = oneshot::channel();
        let ours = Unstarted(Arc::new(Mutex::new(Some(job))));
        let theirs = Unstarted(Arc::clone(&ours.0));
        self.send(&self.pools[role as usize], move |engine| {
            if let Some(job) = theirs.take() {
                _ = sender.send(job(engine));
            }
        })?;
        let engine = Arc::clone(self);
        Ok(async move {
            let _ours = ours;
            engine.receive(receiver).await?
        })
    }

    /// Queues a job that nobody awaits. If the job fails, the error handler is told.
    pub(crate) fn defer(
        self: &Arc<Self>,
        role: Role,
        job: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) {
        _ = self.send(&self.pools[role as usize], |engine| {
            // Once the `Gpu` has failed, every clean-up fails for the same reason, which is not
            // worth reporting again.
            if let (Err(error), None) = (job(engine), engine.health.failure()) {
                engine.report(engine.observe(error));
            }
        });
    }

    /// Runs a job and awaits it. The job starts at once, and runs even if the future is dropped.
    pub(crate) fn call<T, F>(
        self: &Arc<Self>,
        role: Role,
        job: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        _ = self.send(&self.pools[role as usize], |engine| {
            _ = sender.send(job(engine).map_err(|error| engine.observe(error)));
        });
        let engine = Arc::clone(self);
        async move { engine.receive(receiver).await? }
    }

    /// Awaits a job's answer, unless the `Gpu` fails first.
    pub(crate) async fn receive<T>(&self, answer: oneshot::Receiver<T>) -> Result<T> {
        self.health.refuse_exclusive()?;
        let failure = pin!(self.health.until(|| self.health.failure().cloned()));
        match select(answer, failure).await {
            Either::Left((Ok(answer), _)) => Ok(answer),
            Either::Left(_) => Err(Error::other("a background job panicked")),
            Either::Right((failure, _)) => Err(failure),
        }
    }

    /// Hands an error that nobody awaits to the user's handler, on the cleanup thread. A fault is
    /// reported only once, and a shutdown not at all.
    pub(crate) fn report(self: &Arc<Self>, error: Error) {
        let repeated =
            || error.kind() == ErrorKind::Faulted && self.fault_reported.swap(true, Relaxed);
        if error.kind() != ErrorKind::Shutdown && !repeated() {
            let handler = Arc::clone(&self.config.handler);
            _ = self.send(&self.pools[Role::Cleanup as usize], move |_| handler(error));
        }
    }

    /// Whether one of our threads has something to do.
    pub(crate) fn has_jobs(&self) -> bool {
        self.unfinished_jobs.load(Acquire) > 0
    }

    /// Moves the clock forward by `time`, and blocks until our threads have acted on all that has
    /// happened.
    ///
    /// It is for the simulator. There a job may be held until the test goes on, so jobs are not
    /// waited for while `blocked` returns true.
    pub(crate) fn catch_up(&self, time: Duration, blocked: impl Fn() -> bool) {
        self.schedule.skip(nanos(time));
        loop {
            if (!self.has_jobs() || blocked()) && !self.schedule.is_awaited() {
                // Sweep twice, because a timer may depend on what a later timer did in the first
                // sweep.
                self.schedule.sweep_all();
                self.schedule.sweep_all();
                if !self.has_jobs() || blocked() {
                    return;
                }
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
