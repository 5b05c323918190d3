//! Running a closure that may block on the queue's own thread.
//!
//! The caller's first poll takes a place in the queue's line. From then on the queue's thread does the
//! waiting, as a task of the crate's. So when one offloaded closure ends, the next starts on the same
//! thread, and no worker has to be woken to pass the turn on.

use std::borrow::Cow;
use std::fmt;
use std::future::poll_fn;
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

/// The future of [`Queue::offload`]. It is `Unpin`, and borrows no queue.
///
/// # Cancel safety
///
/// Once it has been polled, the closure runs when its turn comes, whether or not it is polled again.
/// If it is dropped before the closure has started, the closure never runs. After that, the
/// closure runs to its end, and the rest is like dropping a [`GpuFuture`]: its stop token is
/// raised at once.
#[must_use = "nothing is submitted until this is awaited"]
#[pin_project]
pub struct Offload<D> {
    stage: Stage<D>,
}

pub(super) type Closure<D> = Box<dyn FnOnce(&Submission) -> Result<D> + Send>;

enum Stage<D> {
    Unpolled(Queue, Label, Closure<D>),
    OnThread(Submitted<D>),
    InFlight(GpuFuture<D>),
    Failed,
}

impl Queue {
    /// Like [`run`](Self::run), but the closure runs on this queue's own thread, and may block.
    ///
    /// It is for code that synchronizes, copies pageable memory or launches without bound, such as
    /// candle's. The closure has the queue to itself, and no limit on its commands. If it panics,
    /// so does the task that awaits it.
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

    /// Allocates `len` zeroed elements on the device, off the workers.
    ///
    /// Growing device memory takes about a millisecond a GiB. For small buffers,
    /// [`Submission::alloc_zeroed`] is quicker.
    ///
    /// If it would fit in the memory of dropped buffers that work still uses, it waits for that.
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

    /// The queue's own thread, which starts when it is first needed.
    pub(crate) fn thread(&self) -> Result<Arc<Pool>> {
        let mut thread = self.0.thread.lock();
        let start = || Pool::resident("offload", self.engine().driver());
        let started = thread.take().map_or_else(|| start().map(Arc::new), Ok)?;
        Ok(Arc::clone(thread.insert(started)))
    }
}

impl<D> Offload<D> {
    /// Names the work in traces, profiles and warnings, with a literal or a `String`.
    ///
    /// # Panics
    ///
    /// Panics if the future has been polled, as its span has been made by then.
    #[track_caller]
    pub fn label(mut self, label: impl Into<Cow<'static, str>>) -> Self {
        let Stage::Unpolled(_, own, _) = &mut self.stage else {
            panic!("{LATE_LABEL}");
        };
        *own = label.into();
        self
    }
}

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

/// The future of a closure's work, once the queue's thread has run the closure.
type Submitted<D> = BoxFuture<'static, Result<GpuFuture<D>>>;

impl Admitted {
    /// Like `run`, on the queue's own thread.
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
    fn begin_offload<D: Deliver + Send + 'static>(
        &self,
        label: Label,
        work: Closure<D>,
    ) -> Result<Submitted<D>> {
        let mut admission = self.admission();
        admission.label = label;
        // The thread's first poll puts its own waker in place of this one.
        if let Poll::Ready(admitted) = admission.poll(&mut Context::from_waker(Waker::noop())) {
            return admitted?.offload(work);
        }
        let admitted = async move {
            let mut admitted = poll_fn(|cx| admission.poll(cx)).await?;
            admitted.turn.offload();
            Ok(admitted)
        };
        self.run_on_thread(admitted, work)
    }

    /// Has the queue's thread await `admitted`, and then run `work`.
    fn run_on_thread<D: Deliver + Send + 'static>(
        &self,
        admitted: impl Future<Output = Result<Admitted>> + Send + 'static,
        work: Closure<D>,
    ) -> Result<Submitted<D>> {
        let (sender, answer) = oneshot::channel();
        let early = EarlyStop::new();
        let mut unless_answered = StopOnDrop(Some(Arc::clone(&early)));
        let work = move |s: &Submission| {
            s.stopping.offload.get_or_init(|| early);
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
            unless_answered.disarm();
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
