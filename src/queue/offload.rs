//! Running a closure that may block on the queue's own thread.

use std::borrow::Cow;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, FusedFuture};
use pin_project::pin_project;

use super::admission::{Admission, Admitted};
use super::{Queue, Submission};
use crate::future::EarlyStop;
use crate::memory::IfShort;
use crate::runtime::Pool;
use crate::track::byte_size;
use crate::{Deliver, DeviceBuffer, GpuFuture, Result};

/// The future of [`Queue::offload`]. It is `Unpin`, and borrows no queue.
///
/// # Cancel safety
///
/// If it is dropped before the closure has started, the closure never runs. After that, the
/// closure runs to its end, and the rest is like dropping a [`GpuFuture`]: its stop token is
/// raised at once.
#[must_use = "nothing is submitted until this is awaited"]
#[pin_project]
pub struct Offload<D> {
    admission: Admission,
    stage: Stage<D>,
}

type Closure<D> = Box<dyn FnOnce(&Submission) -> Result<D> + Send>;

enum Stage<D> {
    Waiting(Closure<D>),
    OnThread(BoxFuture<'static, Result<GpuFuture<D>>>),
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
            admission: self.admission(),
            stage: Stage::Waiting(Box::new(work)),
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
    pub fn label(mut self, label: impl Into<Cow<'static, str>>) -> Self {
        self.admission.label = label.into();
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

impl Admitted {
    /// Like `run`, on the queue's own thread.
    pub(super) fn offload<D: Deliver + Send + 'static>(
        mut self,
        work: Closure<D>,
    ) -> Result<BoxFuture<'static, Result<GpuFuture<D>>>> {
        let engine = Arc::clone(self.queue.engine());
        let thread = self.queue.thread()?;
        let (sender, answer) = oneshot::channel();
        let early = EarlyStop::new();
        let mut unless_answered = StopOnDrop(Some(Arc::clone(&early)));
        let work = move |s: &Submission| {
            s.stopping.offload.get_or_init(|| early);
            work(s)
        };
        self.turn.offload();
        engine.send(&thread, move |engine| {
            let run = || catch_unwind(AssertUnwindSafe(|| self.run(work)));
            if !sender.is_canceled()
                && let Err(Ok(Err(unawaited))) = sender.send(run())
            {
                engine.report(unawaited);
            }
        })?;
        let submitted = async move {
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
        let this = self.project();
        loop {
            match this.stage {
                Stage::Waiting(_) => {
                    let admitted = ready!(this.admission.poll(cx));
                    if let Stage::Waiting(work) = std::mem::replace(this.stage, Stage::Failed) {
                        *this.stage = Stage::OnThread(admitted?.offload(work)?);
                    }
                }
                Stage::OnThread(submitted) => {
                    let submitted = ready!(submitted.poll_unpin(cx));
                    *this.stage = Stage::Failed;
                    *this.stage = Stage::InFlight(submitted?);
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
            Stage::Waiting(_) | Stage::OnThread(_) => false,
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
