//! The handle to a queue.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::admission::{Admission, Admitted, Destination};
use super::{Run, Submission, Submit};
use crate::admission::Account;
use crate::encode::{Scope, Traffic};
use crate::kernel::Loader;
use crate::memory::{Pools, Staging};
use crate::runtime::{Engine, HighQueue, Phase, Pool};
use crate::sync::Mutex;
use crate::timeline::{Completion, Label, QueueStats, SharedStream, Timeline, Trace};
use crate::{
    Deliver, Error, ErrorKind, Fence, GpuFuture, Grant, HostBuffer, Lengths, MemoryBudget,
    Priority, Result,
};

/// One CUDA stream: work runs in the order in which it was submitted.
///
/// Work in flight is bounded by the queue's [room](crate::QueueBuilder::room) and the
/// [device's](crate::GpuBuilder::room). Cloning is cheap, and dropping never blocks or stops work.
///
/// | Call | Waits for room | The closure runs | Gives |
/// |---|---|---|---|
/// | [`run`](Self::run) | yes | on the calling task | the result |
/// | [`submit`](Self::submit) | yes | on the calling task | a [`GpuFuture`] |
/// | [`try_submit`](Self::try_submit) | no | at once | a [`GpuFuture`] |
/// | [`offload`](Self::offload) | yes | on the queue's own thread | the result |
/// | [`exclusive`](Self::exclusive) | for an idle device | on the queue's own thread | the result |
#[derive(Clone)]
pub struct Queue(pub(crate) Arc<Inner>, Option<Grant>);

pub(crate) struct Inner {
    name: String,
    /// Queues that adopted one stream share it.
    timeline: Arc<Timeline>,
    /// The timeline's stream, as this queue was given it.
    pub(crate) stream: Arc<SharedStream>,
    pub(crate) pools: Arc<Pools>,
    pub(crate) loader: Arc<Loader>,
    pub(super) staging: Arc<Staging>,
    pub(crate) traffic: Arc<Traffic>,
    /// Started by the first `offload`.
    pub(super) thread: Mutex<Option<Arc<Pool>>>,
    _counted: Option<HighQueue>,
}

impl Queue {
    pub(crate) fn new(
        name: String,
        timeline: Arc<Timeline>,
        adopted: Option<Arc<SharedStream>>,
        pools: Arc<Pools>,
        loader: Arc<Loader>,
        scope: Scope,
        counted: Option<HighQueue>,
    ) -> Self {
        let inner = Inner {
            name,
            stream: adopted.unwrap_or_else(|| Arc::clone(timeline.shared_stream())),
            staging: Staging::new(pools.staging(timeline.room().priority())),
            traffic: Traffic::new(&pools.traffic_counts, scope),
            timeline,
            pools,
            loader,
            thread: Mutex::new(None),
            _counted: counted,
        };
        Self(Arc::new(inner), None)
    }

    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.0.timeline
    }

    pub(crate) fn priority(&self) -> Priority {
        self.0.timeline.room().priority()
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        self.0.timeline.engine()
    }

    /// What pays for allocations through this handle.
    pub(super) fn account(&self) -> Option<&Arc<Account>> {
        self.1.as_ref().map(Grant::account)
    }

    /// A handle to the same queue that keeps no grant alive.
    pub(crate) fn uncharged(&self) -> Self {
        Self(Arc::clone(&self.0), None)
    }

    pub(super) fn admission(&self) -> Admission {
        Admission::new(Destination::Queue(self.clone()), Phase::Draining)
    }

    /// Returns the name that logs and errors use.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Returns a handle to the same queue, through which `grant` pays for every allocation on the
    /// device: in a closure, an upload or a capture. It is cheap, and keeps the grant.
    ///
    /// An allocation that the grant cannot pay for fails with
    /// [`OutOfMemory`](ErrorKind::OutOfMemory). A dropped buffer counts until its work has ended, or until
    /// a later one of about its size takes its memory.
    /// [`MemoryBudget`](crate::MemoryBudget) has an example.
    #[must_use = "only the handle that is returned is charged"]
    pub fn charged_to(&self, grant: &Grant) -> Self {
        Self(Arc::clone(&self.0), Some(grant.clone()))
    }

    /// Like [`MemoryBudget::reserve`], with this queue's priority.
    ///
    /// A [`High`](Priority::High) reservation goes before normal ones. The oldest of those lets eight
    /// pass.
    ///
    /// # Errors
    ///
    /// As for `MemoryBudget::reserve`.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing was taken, and its place in line passes on.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::Priority;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let budget = gpu.memory_budget(1 << 20)?;
    /// let urgent = gpu.queue_builder().priority(Priority::High).create().await?;
    /// let grant = urgent.reserve(&budget, 4000).await?;
    /// let input = urgent.charged_to(&grant).upload(&[0.5_f32; 1000]).await?;
    /// # Ok(()) }
    /// ```
    pub async fn reserve(&self, budget: &MemoryBudget, bytes: usize) -> Result<Grant> {
        budget.reserve_at(self.priority(), bytes).await
    }

    /// Waits for room, runs `work` on this task, and waits for what it enqueued.
    ///
    /// The closure may borrow freely. It has the queue to itself, so it should only enqueue, and
    /// not block. If it fails or panics, what it had enqueued still runs, and is kept safe.
    ///
    /// Nothing is submitted before the future is polled, and futures that wait for room together
    /// may get it in any order. To fix the order, await each [`submit`](Self::submit) in turn.
    ///
    /// # Cancel safety
    ///
    /// See [`Run`].
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let numbers = queue.upload(&[1.5_f32, 2.5]).await?;
    /// let mut host = gpu.host_buffer(2).await?;
    /// let view = queue.run(|s| s.download(&numbers, &mut host)).await?;
    /// assert_eq!(view, [1.5, 2.5]);
    /// # Ok(()) }
    /// ```
    pub fn run<F, D>(&self, work: F) -> Run<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        Run::new(self.submit(work))
    }

    /// Waits for room and runs `work` on this task, but does not wait for what it enqueued.
    ///
    /// # Cancel safety
    ///
    /// See [`Submit`].
    pub fn submit<F, D>(&self, work: F) -> Submit<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        Submit::new(self.admission(), work)
    }

    /// Runs `work` at once.
    ///
    /// # Errors
    ///
    /// Fails with [`Full`](ErrorKind::Full), and does not run the closure, if there is no room,
    /// another closure or a collective has the queue just now, the queue is held for
    /// an [exclusive](crate::Gpu::exclusive) section, or it is busy and has to wait for a hardware queue
    /// beside a [`High`](Priority::High) one.
    pub fn try_submit<F, D>(&self, work: F) -> Result<GpuFuture<D>>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        let full = || {
            let message = format!("queue {:?} has no room just now", self.name());
            Error::new(ErrorKind::Full, message)
        };
        #[cfg(feature = "nccl")]
        if !self.promises().is_empty() {
            return Err(full());
        }
        let turn = self.timeline().room().try_turn()?.ok_or_else(full)?;
        let queue = self.clone();
        let trace = Trace::new(self.engine(), self.name(), Label::default());
        trace.waited(self.engine());
        Admitted { queue, turn, trace }.run(work)
    }

    /// Like [`Gpu::host_buffer`](crate::Gpu::host_buffer), with this queue's priority. Any queue
    /// may use the buffer.
    ///
    /// A [`High`](Priority::High) request that would have to wait is served from memory that is
    /// kept for such requests, on top of the [limit](crate::GpuBuilder::pinned_limit): an eighth of
    /// it, and at most 16 MiB. So take buffers that you keep for long from the `Gpu` instead.
    ///
    /// If that is not enough, it goes before normal requests. The oldest of those lets eight pass.
    ///
    /// # Errors
    ///
    /// A request above the limit fails at once.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, its place in line passes on.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::Priority;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let urgent = gpu.queue_builder().priority(Priority::High).create().await?;
    /// let mut request = urgent.host_buffer::<u32>(3).await?;
    /// request.write().await?.copy_from_slice(&[1, 2, 3]);
    /// let on_device = urgent.run(|s| s.upload(&request)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn host_buffer<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        self.0.pools.host(self.priority()).buffer(len).await
    }

    /// Like [`Gpu::host_buffers`](crate::Gpu::host_buffers), with this queue's
    /// [priority](Self::host_buffer).
    ///
    /// # Cancel safety
    ///
    /// As for [`host_buffer`](Self::host_buffer).
    pub async fn host_buffers<B>(&self, lengths: impl Lengths<B>) -> Result<B> {
        self.0.pools.host(self.priority()).buffers(lengths).await
    }

    /// Returns a snapshot of what the queue has used. It makes no driver call.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// queue.run(|s| s.alloc_zeroed::<f32>(1000)).await?;
    /// assert_eq!(queue.stats().completed, 1);
    /// # Ok(()) }
    /// ```
    pub fn stats(&self) -> QueueStats {
        self.timeline().stats()
    }

    /// Returns a fence for the end of all work that has been submitted to this queue.
    ///
    /// For what other code launched on an adopted stream, use [`Gpu::when`](crate::Gpu::when). A
    /// collective counts once it has been issued.
    pub fn fence(&self) -> Fence {
        Fence::new(Ok(Completion::of_all(self.timeline())))
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.name()).finish()
    }
}
