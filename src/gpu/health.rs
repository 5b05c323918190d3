//! Faults, and shutting down.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures::future::select;

use super::Gpu;
use crate::runtime::{Coop, Engine, Phase, Role};
use crate::sync::{MILLISECOND, Nanos, nanos};
use crate::{Error, ErrorKind, Result};

/// How often a shutdown looks at its deadline. Short steps let its timer end soon after it does.
const SHUTDOWN_STEP: Nanos = 10 * MILLISECOND;
/// A shutdown stops waiting for transfers that have submitted nothing for this long, as their
/// futures may never be polled again.
const TRANSFER_PATIENCE: Nanos = 1000 * MILLISECOND;

/// What [`Gpu::shutdown`] left behind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Submissions and transfers that did not finish during the shutdown. Their waiters got an
    /// error.
    pub unfinished: usize,
    /// Bytes of buffers that can never be freed, since the `Gpu` was opened.
    pub leaked_bytes: usize,
    /// Payloads and kept values that can never be dropped, since the `Gpu` was opened.
    pub leaked_values: usize,
}

impl Gpu {
    /// Resolves when the `Gpu` stops taking work, and says why.
    ///
    /// The kind is [`Faulted`](ErrorKind::Faulted) or [`Shutdown`](ErrorKind::Shutdown). An idle
    /// `Gpu` makes no driver call, so only [`check_health`](Self::check_health) or new work finds a
    /// fault that other code caused.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn faulted(&self) -> Error {
        let health = &self.engine().health;
        health.until(|| health.admitting().err()).await
    }

    /// Asks the device whether the context still works, without waiting for any queue.
    ///
    /// A fault is latched: from then on this fails, and so does all new work. It also fails after a
    /// shutdown.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn check_health(&self) -> Result<()> {
        Coop::proceed().await;
        self.engine().health.admitting()?;
        self.engine().probe()
    }

    /// Stops admission, waits up to `deadline` for work in flight, and frees the pools.
    ///
    /// Those waiting for room or memory get [`Shutdown`](ErrorKind::Shutdown) at once. Those whose
    /// work is still running at the deadline get it then, its stop tokens are raised, and what
    /// it uses is leaked. The deadline is in real time, also under a paused Tokio clock.
    ///
    /// An upload or download that has begun goes on to its end, unless its future is not polled
    /// for a second. So do collectives that have been called, and those that are stuck are aborted.
    ///
    /// # Cancel safety
    ///
    /// Once polled, admission stays closed and the deadline holds even if the future is dropped.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let report = gpu.shutdown(std::time::Duration::from_secs(10)).await;
    /// assert_eq!(report.unfinished, 0);
    /// # Ok(()) }
    /// ```
    pub async fn shutdown(&self, deadline: Duration) -> ShutdownReport {
        let engine = self.engine();
        let health = &self.engine().health;
        let failed_before = engine.counters.failed.load(Relaxed);
        engine.close(Phase::Draining);
        let deadline = Deadline::set(engine, deadline);
        let passed = || deadline.over.load(Acquire) || engine.health.is_forked();
        let closed = || health.require_before(Phase::Closed).is_err();
        let transfers_over = || (health.transfers() == 0 || closed()).then(|| health.transfers());
        let abandoned = health.until(transfers_over).await;
        engine.close(Phase::Closed);
        let drained = || (health.in_flight() == 0 || passed()).then_some(());
        health.until(drained).await;
        self.0.queues.clear();
        if health.failure().is_none() {
            let freed = pin!(self.free_all());
            select(freed, pin!(health.until(|| passed().then_some(())))).await;
        }
        deadline.over.store(true, Release);
        let stats = self.stats();
        ShutdownReport {
            unfinished: abandoned.max(stats.in_flight + (stats.failed - failed_before) as usize),
            leaked_bytes: stats.leaked_bytes,
            leaked_values: stats.leaked_values,
        }
    }

    /// Users' values go first, as they may hold buffers.
    async fn free_all(&self) {
        let engine = self.engine();
        let destructors = engine.call(Role::Cleanup, |_| Ok(())).await;
        if let Err(error) = destructors.and(self.trim().await) {
            engine.report(error);
        }
    }
}

struct Deadline {
    due: Nanos,
    /// It has passed, or no longer matters.
    over: AtomicBool,
    /// How many submissions were completed at the last look, and when something last moved.
    completed: AtomicU64,
    moved: AtomicU64,
}

impl Deadline {
    fn set(engine: &Arc<Engine>, after: Duration) -> Arc<Self> {
        let deadline = Arc::new(Self {
            due: engine.now() + nanos(after),
            over: false.into(),
            completed: 0.into(),
            moved: engine.now().into(),
        });
        let timer = Arc::clone(&deadline);
        let weak = Arc::downgrade(engine);
        engine.repeat(0, move || timer.tick(&weak.upgrade()?));
        deadline
    }

    fn tick(&self, engine: &Arc<Engine>) -> Option<Nanos> {
        if self.over.load(Acquire) {
            return None;
        }
        let now = engine.now();
        let health = &engine.health;
        let completed = engine.counters.completed.load(Relaxed);
        let is_working = health.in_flight() > 0 || engine.has_jobs();
        if self.completed.swap(completed, Relaxed) != completed || is_working {
            self.moved.store(now, Relaxed);
        }
        if now >= self.due.min(self.moved.load(Relaxed) + TRANSFER_PATIENCE) {
            engine.close(Phase::Closed);
        }
        if now < self.due {
            return Some(SHUTDOWN_STEP.min(self.due - now));
        }
        health.tell_listeners();
        if health.in_flight() > 0 {
            let message = "the Gpu was shut down before this work finished";
            engine.fail(Error::new(ErrorKind::Shutdown, message));
            health.tell_listeners();
        }
        self.over.store(true, Release);
        health.announce();
        None
    }
}
