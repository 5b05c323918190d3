//! Joining and destroying: the steps in which NCCL waits for an idle device.
//!
//! NCCL loads its kernels at its first join in a context, grows the stack at their first launch, and
//! frees memory when a communicator is destroyed. Each of those stops every thread's launches until
//! the device is idle, which is for ever if a kernel waits for one of those threads. So each is made
//! through the loader, which empties the device first.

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

/// The longest that the queues are held for `ncclCommDestroy`. By itself it takes up to half a
/// second, and beyond that it is waiting for another rank.
const LONGEST_DESTROY: Nanos = 1000 * MILLISECOND;

impl Shared {
    /// Resolves once all ranks have joined, and no collective has anything left to load.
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

    /// Sends a byte to this rank itself, which needs no peer. That kernel has NCCL's largest frame.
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
        ended.inspect_err(|error| encoder.uncover(error.clone()))?;
        encoder.commit()?.own().hurry();
        Ok(())
    }

    /// Frees NCCL's memory. If another rank keeps that waiting, the queues go on without it, and it
    /// is given up at the deadline.
    pub(super) async fn destroy(self: &Arc<Self>) -> Result<()> {
        let deadline = self.state.lock().deadline;
        let shared = Arc::clone(self);
        let begin = move || shared.begin_destroying(LONGEST_DESTROY.min(nanos(deadline)));
        let (began, destroyed) = match self.queue.0.loader.exclusive(begin.clone()).await {
            // A shutdown refuses loads, and empties the device itself.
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
        // The timer ends by dropping the sender, and also when nobody waits for it any more.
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

    /// Destroys the rank on another thread, and waits for that for up to `patience`. Returns when it
    /// began, and its outcome.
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
        let step = Duration::from_millis(1);
        let is_running =
            || ended.recv_timeout(step) == Err(std::sync::mpsc::RecvTimeoutError::Timeout);
        while is_running() && engine.now() < began + patience {}
        Ok((began, destroyed))
    }
}
