//! Finding faults, and shutting down.
//!
//! A shutdown moves the engine through its [`Phase`]s, which never go back:
//!
//! 1. `Draining`, at the first poll. New work is refused, but transfers and collectives that have
//!    begun may submit the rest of their parts.
//! 2. `Closed`, once those are over, have stopped making progress, or the deadline has passed.
//!    Nothing more is admitted.
//! 3. `Failed`, only if work is still in flight at the deadline. That work is given up: its waiters
//!    get an error, and what it uses is leaked.
//!
//! Both the `shutdown` future and a [`Deadline`] timer on the poller thread move the phase on. The
//! timer does not depend on the future, so the deadline holds even if the future is dropped. The
//! future waits for each step with `Health::until`, and frees the pools if no work was given up.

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

/// How often the deadline's timer runs. The step is short so that the timer ends soon after the
/// shutdown does.
const SHUTDOWN_STEP: Nanos = 10 * MILLISECOND;
/// A shutdown stops waiting for transfers that have submitted nothing for this long, as their
/// futures may never be polled again.
const TRANSFER_PATIENCE: Nanos = 1000 * MILLISECOND;

/// What [`Gpu::shutdown`] could not finish or free.
///
/// All fields are zero after a clean shutdown of a `Gpu` that never leaked. See [`Gpu::shutdown`]
/// for an example.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Submissions and transfers that did not finish during the shutdown. Their waiters got an
    /// error.
    pub unfinished: usize,
    /// Bytes of buffers that can never be freed, counted since the `Gpu` was opened.
    pub leaked_bytes: usize,
    /// Payloads and kept values that can never be dropped, counted since the `Gpu` was opened.
    pub leaked_values: usize,
}

impl Gpu {
    /// Waits until the `Gpu` stops taking work, and returns the reason.
    ///
    /// The error's kind is [`Faulted`](ErrorKind::Faulted) or [`Shutdown`](ErrorKind::Shutdown).
    /// Only a new process can use the device after a fault, so a service usually races this future
    /// against its main loop, and exits when it resolves.
    ///
    /// An idle `Gpu` makes no driver call. So a fault that other code caused is found only by new
    /// work, or by [`check_health`](Self::check_health).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::ErrorKind;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// simulator.fault();
    /// assert!(gpu.run(|s| s.alloc_zeroed::<u8>(1)).await.is_err());
    /// assert_eq!(gpu.faulted().await.kind(), ErrorKind::Faulted);
    /// # Ok(()) }
    /// ```
    pub async fn faulted(&self) -> Error {
        let health = &self.engine().health;
        health.until(|| health.admitting().err()).await
    }

    /// Asks the driver whether the context still works, without waiting for any queue.
    ///
    /// Use it for a service's liveness probe.
    ///
    /// # Errors
    ///
    /// Fails with [`Faulted`](ErrorKind::Faulted) if the context is dead. A fault is permanent:
    /// from then on this call fails, and so does all new work. Fails with
    /// [`Shutdown`](ErrorKind::Shutdown) once a shutdown has begun.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::ErrorKind;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// gpu.check_health().await?;
    /// simulator.fault();
    /// assert_eq!(gpu.check_health().await.unwrap_err().kind(), ErrorKind::Faulted);
    /// # Ok(()) }
    /// ```
    pub async fn check_health(&self) -> Result<()> {
        Coop::proceed().await;
        self.engine().health.admitting()?;
        self.engine().probe()
    }

    /// Refuses new work, waits up to `deadline` for the work in flight, and frees the memory pools.
    ///
    /// Futures that are still waiting for room or memory fail with
    /// [`Shutdown`](ErrorKind::Shutdown) at once. So does the next closure of a request that is
    /// between two closures, so let requests finish first.
    ///
    /// An upload or download that has begun goes on to its end, unless its future is not polled for
    /// a second. Collectives that have been called go on too, and any that are stuck are aborted.
    ///
    /// Work that is still running at the deadline is given up. Its futures fail with `Shutdown`,
    /// its stop tokens are raised, and the memory that it uses is leaked. The
    /// [report](ShutdownReport) counts such work. The deadline is in real time, even under a paused
    /// Tokio clock.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, new work stays refused and the deadline holds, even if the
    /// future is dropped.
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

    /// Frees the pools' memory.
    ///
    /// The empty job waits for the destructors that are queued on the cleanup thread. They must run
    /// first, as users' values may own buffers.
    async fn free_all(&self) {
        let engine = self.engine();
        let destructors = engine.call(Role::Cleanup, |_| Ok(())).await;
        if let Err(error) = destructors.and(self.trim().await) {
            engine.report(error);
        }
    }
}

/// A shutdown's deadline, shared by the `shutdown` future and the timer that enforces it.
struct Deadline {
    /// When work in flight is given up, on the engine's clock.
    due: Nanos,
    /// Set by the timer once the deadline has passed, or by the future once the shutdown is
    /// complete.
    over: AtomicBool,
    /// How many submissions had completed at the timer's last tick.
    completed: AtomicU64,
    /// When the timer last saw work that was running or had newly completed.
    last_progress: AtomicU64,
}

impl Deadline {
    /// Starts the timer for a deadline that is `after` from now.
    fn set(engine: &Arc<Engine>, after: Duration) -> Arc<Self> {
        let deadline = Arc::new(Self {
            due: engine.now() + nanos(after),
            over: false.into(),
            completed: 0.into(),
            last_progress: engine.now().into(),
        });
        let timer = Arc::clone(&deadline);
        let weak = Arc::downgrade(engine);
        engine.repeat(0, move || timer.tick(&weak.upgrade()?));
        deadline
    }

    /// Closes admission and gives up work when their times have come. Returns the delay until the
    /// next tick, or `None` to end the timer.
    fn tick(&self, engine: &Arc<Engine>) -> Option<Nanos> {
        if self.over.load(Acquire) {
            return None;
        }
        let now = engine.now();
        let health = &engine.health;
        let completed = engine.counters.completed.load(Relaxed);
        let is_working = health.in_flight() > 0 || engine.has_jobs();
        if self.completed.swap(completed, Relaxed) != completed || is_working {
            self.last_progress.store(now, Relaxed);
        }
        let patience_ends = self.last_progress.load(Relaxed) + TRANSFER_PATIENCE;
        if now >= self.due.min(patience_ends) {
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
