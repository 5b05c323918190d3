//! Running a closure that may block on the queue's own thread.
//!
//! An [`Offload`] goes through these stages:
//!
//! 1. `Unpolled`. The caller's first poll takes a place in the queue's line, and spawns a task on
//!    the queue's thread.
//! 2. `OnThread`. The spawned task waits for the turn, runs the closure, and sends the work's
//!    `GpuFuture` back through a oneshot channel. Since the waiting happens on the queue's thread,
//!    the next offloaded closure starts as soon as one ends, and no worker has to wake to pass the
//!    turn on.
//! 3. `InFlight`. The caller awaits the `GpuFuture` as usual.
//!
//! The caller may drop the future in any stage. In stage 2 that cancels the spawned task, which
//! leaves the line. It also closes the channel, which a task that is just being polled checks
//! before it runs the closure. If the closure has already started, its stop flags are not yet in
//! any future, so the drop raises them through an [`EarlyStop`] that both sides share. An error
//! that can no longer be sent goes to the `Gpu`'s error handler.

use std::borrow::Cow;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytemuck::Pod;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, FusedFuture};
use pin_project::pin_project;

use super::admission::{Admitted, LATE_LABEL};
use super::{Queue, Submission};
use crate::future::EarlyStop;
use crate::memory::IfShort;
use crate::runtime::Pool;
use crate::timeline::Label;
use crate::track::byte_size;
use crate::{Deliver, DeviceBuffer, GpuFuture, Result};

/// A future that runs a closure on its queue's own thread, and waits for the closure's work.
///
/// [`Queue::offload`] returns it, and has an example. It is `Unpin`, and does not borrow the queue.
///
/// # Cancel safety
///
/// Once the future has been polled, the closure runs when its turn comes, whether or not the future
/// is polled again. If the future is dropped before the closure has started, the closure never
/// runs. A closure that has started runs to its end. Dropping the future then raises the work's
/// stop token at once, and is otherwise like dropping a [`GpuFuture`].
#[must_use = "nothing is submitted until this is awaited"]
#[pin_project]
pub struct Offload<D> {
    stage: Stage<D>,
}

/// A user's closure, boxed to be sent to the queue's thread.
pub(super) type Closure<D> = Box<dyn FnOnce(&Submission) -> Result<D> + Send>;

enum Stage<D> {
    Unpolled(Queue, Label, Closure<D>),
    OnThread(Submitted<D>),
    InFlight(GpuFuture<D>),
    /// The future has resolved with an error before any work was in flight, or a poll panicked.
    Failed,
}

impl Queue {
    /// Runs a closure that may block on this queue's own thread, and waits for the work that it
    /// enqueues.
    ///
    /// This is [`run`](Self::run) for code that must stay off the executor's threads, because it
    /// synchronizes, copies pageable memory or launches without bound, as candle's does. The
    /// closure may enqueue any number of commands, and no other closure can use the queue
    /// meanwhile. As it moves to another thread, it must own what it uses.
    ///
    /// # Errors
    ///
    /// The future fails in the same cases as that of [`run`](Self::run), and with
    /// [`Other`](crate::ErrorKind::Other) if the queue's thread cannot be started.
    ///
    /// # Panics
    ///
    /// If the closure panics, the panic resumes in the task that awaits the future.
    ///
    /// # Cancel safety
    ///
    /// See [`Offload`].
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let tables = queue.offload(|s| {
    ///     let table = |_| s.alloc_zeroed::<u32>(8);
    ///     (0..1000).map(table).collect::<Result<Vec<_>, _>>()
    /// });
    /// assert_eq!(tables.await?.len(), 1000);
    /// # Ok(()) }
    /// ```
    pub fn offload<F, D>(&self, work: F) -> Offload<D>
    where
        F: FnOnce(&Submission) -> Result<D> + Send + 'static,
        D: Deliver + Send + 'static,
    {
        Offload {
            stage: Stage::Unpolled(self.clone(), Label::default(), Box::new(work)),
        }
    }

    /// Allocates a [`DeviceBuffer`] of `len` zeroed elements, without blocking the calling thread.
    ///
    /// Growing device memory takes about a millisecond for each GiB, which this spends on the
    /// queue's own thread. For small buffers, [`Submission::alloc_zeroed`] is quicker.
    ///
    /// If memory is short, but the buffer would fit in that of dropped buffers which work still
    /// uses, this waits for that work.
    ///
    /// # Errors
    ///
    /// Fails with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the device or the queue's
    /// [grant](Self::charged_to) has too little left. Fails with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the size in bytes overflows, or `T` is
    /// aligned to more than 256 bytes. Fails with [`Shutdown`](crate::ErrorKind::Shutdown) or
    /// [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future frees the buffer.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let cache = queue.alloc_zeroed::<u16>(1 << 20).await?;
    /// assert_eq!(queue.download(&cache.slice(..2)?).await?, [0, 0]);
    /// # Ok(()) }
    /// ```
    pub async fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let bytes = byte_size::<T>(len)?;
        let allocate = || {
            self.offload(move |s| s.zeroed(s.allocate::<u8>(bytes, IfShort::Wait)?))
                .label("alloc_zeroed")
        };
        let zeroed = self
            .0
            .pools
            .device
            .until_it_fits(bytes, self.account(), allocate)
            .await?;
        Ok(DeviceBuffer::new(zeroed.region, len))
    }

    /// Returns the queue's own thread, and starts it if this is the first use.
    pub(crate) fn thread(&self) -> Result<Arc<Pool>> {
        let mut thread = self.0.thread.lock();
        let start = || Pool::resident("offload", self.engine().driver());
        let started = thread.take().map_or_else(|| start().map(Arc::new), Ok)?;
        Ok(Arc::clone(thread.insert(started)))
    }
}

impl<D> Offload<D> {
    /// Names the work in traces, profiles and warnings. The name may be a literal or a `String`.
    ///
    /// # Panics
    ///
    /// Panics if the future has already been polled, as its tracing span is made at the first poll.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let work = queue.offload(|s| s.alloc_zeroed::<f32>(8)).label("forward pass");
    /// assert_eq!(work.await?.len(), 8);
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn label(mut self, label: impl Into<Cow<'static, str>>) -> Self {
        let Stage::Unpolled(_, own, _) = &mut self.stage else {
            panic!("{LATE_LABEL}");
        };
        *own = label.into();
        self
    }
}

/// Raises an offloaded closure's stop flags if the caller's future is dropped before the closure
/// has returned. After that, the `GpuFuture` has the flags, and this guard is disarmed.
struct StopOnDrop(Option<Arc<EarlyStop>>);

impl StopOnDrop {
    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|early| early.stop());
    }
}

/// A future that resolves when the queue's thread has run the closure, with the future of the
/// closure's work.
type Submitted<D> = BoxFuture<'static, Result<GpuFuture<D>>>;

impl Admitted {
    /// Runs `work` on the queue's own thread, with the turn that this has already taken.
    pub(super) fn offload<D: Deliver + Send + 'static>(
        mut self,
        work: Closure<D>,
    ) -> Result<Submitted<D>> {
        self.turn.offload();
        self.queue
            .clone()
            .run_on_thread(std::future::ready(Ok(self)), work)
    }
}

impl Queue {
    /// Takes a place in the queue's line now, and has the queue's thread do the rest of the
    /// waiting.
    fn begin_offload<D: Deliver + Send + 'static>(
        &self,
        label: Label,
        work: Closure<D>,
    ) -> Result<Submitted<D>> {
        let mut admission = self.admission();
        admission.label = label;
        // Polling here fixes the order of offloaded closures. No wake-up is lost to the no-op
        // waker, as the queue's thread polls again at once, with its own waker.
        if let Poll::Ready(admitted) = admission.poll(&mut Context::from_waker(Waker::noop())) {
            return admitted?.offload(work);
        }
        self.run_on_thread(admission.for_offload(), work)
    }

    /// Has the queue's thread await `admitted`, and then run `work`.
    fn run_on_thread<D: Deliver + Send + 'static>(
        &self,
        admitted: impl Future<Output = Result<Admitted>> + Send + 'static,
        work: Closure<D>,
    ) -> Result<Submitted<D>> {
        let (sender, answer) = oneshot::channel();
        let early = EarlyStop::new();
        let mut stop_on_drop = StopOnDrop(Some(Arc::clone(&early)));
        let work = move |s: &Submission| {
            s.stopping.early_stop.get_or_init(|| early);
            work(s)
        };
        let engine = Arc::clone(self.engine());
        let task = self.engine().spawn_on(self.thread()?, async move {
            let admitted = admitted.await;
            let run = || catch_unwind(AssertUnwindSafe(|| admitted?.run(work)));
            if !sender.is_canceled()
                && let Err(Ok(Err(unawaited))) = sender.send(run())
            {
                engine.report(unawaited);
            }
        });
        let engine = Arc::clone(self.engine());
        let submitted = async move {
            let _task = task;
            let outcome = engine.receive(answer).await?;
            stop_on_drop.disarm();
            outcome.unwrap_or_else(|panic| resume_unwind(panic))
        };
        Ok(submitted.boxed())
    }
}

impl<D: Deliver + Send + 'static> Future for Offload<D> {
    type Output = Result<D::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let stage = self.project().stage;
        loop {
            match stage {
                Stage::Unpolled(..) => {
                    if let Stage::Unpolled(queue, label, work) =
                        std::mem::replace(stage, Stage::Failed)
                    {
                        *stage = Stage::OnThread(queue.begin_offload(label, work)?);
                    }
                }
                Stage::OnThread(submitted) => {
                    let submitted = ready!(submitted.poll_unpin(cx));
                    *stage = Stage::Failed;
                    *stage = Stage::InFlight(submitted?);
                }
                Stage::InFlight(future) => return future.poll_unpin(cx),
                Stage::Failed => panic!("`Offload` polled after completion"),
            }
        }
    }
}

impl<D: Deliver + Send + 'static> FusedFuture for Offload<D> {
    fn is_terminated(&self) -> bool {
        match &self.stage {
            Stage::Unpolled(..) | Stage::OnThread(_) => false,
            Stage::InFlight(future) => future.is_terminated(),
            Stage::Failed => true,
        }
    }
}

impl<D> fmt::Debug for Offload<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offload").finish_non_exhaustive()
    }
}
