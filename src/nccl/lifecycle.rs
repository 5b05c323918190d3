//! Joining and destroying a communicator: the steps in which NCCL waits for an idle device.
//!
//! NCCL loads its kernels at its first join in a context, grows the stack at their first launch,
//! and frees memory when a communicator is destroyed. Each of these steps blocks every thread's
//! launches until the device is idle, which is never if a running kernel is waiting for one of
//! those threads. So each step goes through the loader, which drains the device first.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{Either, select};

use super::shared::Shared;
use super::{Id, Number};
use crate::driver::Extent;
use crate::driver::nccl::{Exchange, Pattern};
use crate::encode::Encoder;
use crate::sync::{MILLISECOND, Nanos, nanos};
use crate::timeline::{Timeline, Trace};
use crate::{Error, ErrorKind, Result};

/// The longest that the queues are held for `ncclCommDestroy`. The call's own work takes up to half
/// a second, so beyond this it must be waiting for another rank.
const LONGEST_DESTROY: Nanos = 1000 * MILLISECOND;

impl Shared {
    /// Joins the communicator. Resolves once all ranks have joined and NCCL's kernels are loaded,
    /// so that no collective will stall the driver.
    pub(super) async fn join(self: &Arc<Self>, id: Id) -> Result<()> {
        let driver = self.engine().driver();
        let loader = &self.queue.0.loader;
        let is_loaded = &self.queue.0.pools.promises.kernels_are_loaded;
        driver.open_nccl()?;
        if !is_loaded.load(Relaxed) {
            let driver = Arc::clone(driver);
            loader.exclusive(move || driver.load_nccl()).await?;
        }
        let rank = driver.join(&id.for_nccl(), self.rank, self.ranks)?;
        *self.handle() = Some(rank);
        self.until_ready().await?;
        if !is_loaded.load(Relaxed) {
            let shared = Arc::clone(self);
            loader
                .exclusive(move || shared.launch_first_kernel())
                .await?;
            is_loaded.store(true, Relaxed);
        }
        Ok(())
    }

    /// Makes NCCL grow the stack now, by sending a byte from this rank to itself. That needs no
    /// peer, and runs the kernel with NCCL's largest frame.
    fn launch_first_kernel(&self) -> Result<()> {
        let on = self.queue.0.pools.device.service();
        let words = self.queue.0.pools.inline.take(2)?;
        let exchange = |pattern, offset, write| {
            let byte = Extent::new(words.address() + offset, 1, write);
            Exchange {
                pattern,
                element: u8::TYPE,
                count: 1,
                from: byte,
                to: byte,
            }
        };
        let group = [
            exchange(Pattern::Send(self.rank), 0, false),
            exchange(Pattern::Receive(self.rank), 1, true),
        ];
        let encoder = Encoder::foreign(&Timeline::follower(self.engine()), Trace::default())?;
        encoder.hold(&Arc::new(words));
        // SAFETY: the submission holds both bytes, or leaks them, and the pool keeps the stream.
        let issued = unsafe { self.issue(&group, on) };
        let ended = issued.and_then(|()| encoder.end_on(on));
        ended.inspect_err(|error| encoder.fail_and_leak(error.clone()))?;
        encoder.commit()?.own().hurry();
        Ok(())
    }

    /// Frees NCCL's memory in an exclusive section. If another rank keeps that call waiting, the
    /// section ends without it, and the wait is given up at the deadline.
    pub(super) async fn destroy(self: &Arc<Self>) -> Result<()> {
        let deadline = self.state.lock().deadline;
        let shared = Arc::clone(self);
        let begin = move || shared.begin_destroying(LONGEST_DESTROY.min(nanos(deadline)));
        let (began, destroyed) = match self.queue.0.loader.exclusive(begin.clone()).await {
            // During a shutdown the loader refuses calls. The shutdown drains the device itself, so
            // a pause is enough.
            Err(error) if error.kind() == ErrorKind::Shutdown => {
                self.queue.timeline().room().gate().paused(begin)
            }
            begun => begun,
        }?;

        let engine = self.engine();
        let (timer, passed) = oneshot::channel::<()>();
        let timer = crate::sync::Mutex::new(timer);
        let end = began + nanos(deadline);
        let weak = Arc::downgrade(engine);
        // This thread has no async timers, so the poller acts as one. At the deadline it drops the
        // sender, which resolves `passed`. It also stops once `passed` has been dropped.
        engine.watch(0, move || {
            let is_waiting = !timer.lock().is_canceled() && weak.upgrade()?.now() < end;
            is_waiting.then_some(10 * MILLISECOND)
        });
        match select(destroyed, passed).await {
            Either::Left((destroyed, _)) => destroyed.map_err(Error::other)?,
            Either::Right(_) => Err(Error::new(
                ErrorKind::Aborted,
                format!(
                    "closing has passed its deadline of {deadline:?}; another rank is stuck, or has not closed"
                ),
            )),
        }
    }

    /// Starts `ncclCommDestroy` on the abort thread, and blocks for up to `patience` while it runs.
    /// Returns the time at which it began, and a receiver for its outcome.
    fn begin_destroying(&self, patience: Nanos) -> Result<(Nanos, oneshot::Receiver<Result<()>>)> {
        let engine = self.engine();
        let began = engine.now();
        let rank = self.handle().take();
        let (answer, destroyed) = oneshot::channel();
        let (running, ended) = std::sync::mpsc::channel::<()>();
        engine.send(&self.aborter, move |_| {
            _ = answer.send(rank.map_or(Ok(()), |rank| rank.destroy()));
            drop(running);
        })?;
        // Wait in steps, because `patience` is measured on the engine's clock, which the simulator
        // can move forward.
        let step = Duration::from_millis(1);
        let is_running =
            || ended.recv_timeout(step) == Err(std::sync::mpsc::RecvTimeoutError::Timeout);
        while is_running() && engine.now() < began + patience {}
        Ok((began, destroyed))
    }
}
