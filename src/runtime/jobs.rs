//! Sending what may block to the engine's own threads.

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

/// Separate threads, so that a destructor or a load that takes its time delays no allocation.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// Users' destructors and the error handler.
    Cleanup,
    /// Growing pools and freeing.
    Memory,
    /// Modules, graphs and new streams.
    Loader,
    /// As many compiles as there are cores.
    Compiler,
    /// Copies to and from staging.
    Copier,
    /// The same for `High` queues, as a normal transfer's source may stall all of its threads.
    HighCopier,
}

impl Engine {
    /// Only a pool that is not resident can fail.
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

    /// Starts a job, and returns a future for its result. A job that has not
    /// started is dropped with that future, so what it holds does not wait behind other jobs.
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

    /// Runs a job that nobody awaits.
    pub(crate) fn defer(
        self: &Arc<Self>,
        role: Role,
        job: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) {
        _ = self.send(&self.pools[role as usize], |engine| {
            // Once the context is dead, every clean-up fails for the reason already given.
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

    /// Hands an error that nobody awaits to the handler. A fault is reported only once.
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

    /// Lets `time` pass at once, and blocks until our threads have acted on all that has happened.
    /// It is for the simulator's tests, where a thread may be `blocked` until the test goes on.
    pub(crate) fn catch_up(&self, time: Duration, blocked: impl Fn() -> bool) {
        self.schedule.skip(nanos(time));
        loop {
            if (!self.has_jobs() || blocked()) && !self.schedule.is_awaited() {
                // A timer may have been waiting for what a later one did.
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
