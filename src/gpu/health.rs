//! Faults, and shutting down.

use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::select;

use super::Gpu;
use crate::poller::{Engine, Thread, Timer, Watcher};
use crate::sync::{MILLISECOND, Nanos, nanos};
use crate::{Error, ErrorKind, Result};

/// What [`Gpu::shutdown`] left behind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Submissions that did not finish during the shutdown. Their waiters got an error.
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
        let engine = self.engine();
        engine.until(|| engine.admitting().err()).await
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
        self.engine().admitting()?;
        Watcher::new(self.0.lookouts.probe()?).await
    }

    /// Stops admission, waits up to `deadline` for work in flight, and frees the pools.
    ///
    /// Those waiting for room or memory get [`Shutdown`](ErrorKind::Shutdown) at once. Those whose
    /// work is still running at the deadline get it then, and what that work uses is leaked. The
    /// deadline is in real time, also under a paused Tokio clock.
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
        let failed_before = engine.counters.failed.load(Relaxed);
        engine.close();
        let deadline = Deadline::set(engine, deadline);
        let passed = || deadline.over.load(Acquire);
        engine
            .until(|| (engine.in_flight() == 0 || passed()).then_some(()))
            .await;
        self.0.queues.clear();
        self.0.lookouts.clear();
        if engine.failure().is_none() {
            let freed = pin!(self.free_all());
            select(freed, pin!(engine.until(|| passed().then_some(())))).await;
        }
        deadline.over.store(true, Release);
        let stats = self.stats();
        ShutdownReport {
            unfinished: stats.in_flight + (stats.failed - failed_before) as usize,
            leaked_bytes: stats.leaked_bytes,
            leaked_values: stats.leaked_values,
        }
    }

    /// Users' values go first, as they may hold buffers.
    async fn free_all(&self) {
        let engine = self.engine();
        let destructors = engine.call(Thread::Cleanup, |_| Ok(())).await;
        if let Err(error) = destructors.and(self.trim().await) {
            engine.report(error);
        }
    }
}

struct Deadline {
    engine: Weak<Engine>,
    due: Nanos,
    /// It has passed, or no longer matters.
    over: AtomicBool,
}

impl Deadline {
    /// Short steps let the timer end soon after the shutdown does.
    const STEP: Nanos = 10 * MILLISECOND;

    fn set(engine: &Arc<Engine>, after: Duration) -> Arc<Self> {
        let deadline = Arc::new(Self {
            engine: Arc::downgrade(engine),
            due: engine.now() + nanos(after),
            over: false.into(),
        });
        engine.set_timer(0, Arc::clone(&deadline) as _);
        deadline
    }
}

impl Timer for Deadline {
    fn tick(self: Arc<Self>) -> Option<Nanos> {
        let engine = self.engine.upgrade().filter(|_| !self.over.load(Acquire))?;
        if let left @ 1.. = self.due.saturating_sub(engine.now()) {
            return Some(left.min(Self::STEP));
        }
        if engine.in_flight() > 0 {
            let message = "the Gpu was shut down before this work finished";
            engine.fail(Error::new(ErrorKind::Shutdown, message));
            engine.tell_listeners();
        }
        self.over.store(true, Release);
        engine.announce();
        None
    }
}
