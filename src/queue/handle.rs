//! The `Queue` handle, and its basic ways to submit work.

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

/// A CUDA stream, on which work runs in the order in which it was submitted.
///
/// Make a queue with [`Gpu::queue`](crate::Gpu::queue), and give it a closure. The closure enqueues
/// commands through a [`Submission`], and returns a [payload](Deliver) that you receive once the
/// device has finished them. Work on different queues can overlap, and the buffers that the queues
/// share order it where needed.
///
/// Cloning is cheap, and gives another handle to the same stream. Dropping a queue never blocks,
/// and does not stop its work.
///
/// # Submitting work
///
/// The driver blocks a thread that launches into a full stream. To prevent that, the number of
/// commands in flight is limited, both [for each queue](crate::QueueBuilder::room) and [for the
/// device](crate::GpuBuilder::room). A queue *has room* while those limits allow another closure.
/// The ways to submit differ in what they wait for, and in where the closure runs:
///
/// | Call | First waits for | The closure runs | Gives |
/// |---|---|---|---|
/// | [`run`](Self::run) | room | on the calling task | the result |
/// | [`submit`](Self::submit) | room | on the calling task | a [`GpuFuture`] |
/// | [`try_submit`](Self::try_submit) | nothing | at once, or not at all | a [`GpuFuture`] |
/// | [`offload`](Self::offload) | room | on the queue's own thread | the result |
/// | [`exclusive`](Self::exclusive) | an idle device | on the queue's own thread | the result |
///
/// # Transfers
///
/// A *transfer* moves data of any size between the device and ordinary memory or a file. It needs
/// no closure, and goes through pinned staging memory a MiB at a time.
///
/// | The data on the host | To the device | From the device |
/// |---|---|---|
/// | is borrowed | [`upload`](Self::upload), [`upload_into`](Self::upload_into) | [`download`](Self::download), [`download_into`](Self::download_into) |
/// | is owned | [`upload_owned`](Self::upload_owned), [`upload_owned_into`](Self::upload_owned_into) | [`download_owned_into`](Self::download_owned_into) |
/// | is in a file | [`read_file`](Self::read_file) | [`write_file`](Self::write_file) |
///
/// Any transfer can fail with:
///
/// - [`Shutdown`](ErrorKind::Shutdown) or [`Faulted`](ErrorKind::Faulted) if the `Gpu` no longer
///   takes work, or gives the transfer up.
/// - The error of a failed collective, or of failed work on another `Gpu`, whose output it reads.
/// - [`OutOfMemory`](ErrorKind::OutOfMemory) if the staging memory cannot be pinned.
/// - [`Busy`](ErrorKind::Busy) if a [`Graph`](crate::Graph) that uses the buffer was replayed in
///   the middle of the transfer, and the device had no memory for the temporary copy that makes
///   this safe.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let queue = gpu.queue().await?;
/// let mut numbers = queue.upload(&[1, 2, 3]).await?;
/// queue.run(|s| s.fill(&mut numbers.slice_mut(1..)?, 0)).await?;
/// assert_eq!(queue.download(&numbers).await?, [1, 0, 0]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Queue(pub(crate) Arc<Inner>, Option<Grant>);

/// What all handles to a [`Queue`] share. The grant is not here, as each handle has its own.
pub(crate) struct Inner {
    name: String,
    /// The stream's work in flight. Queues that adopted the same stream share one timeline.
    timeline: Arc<Timeline>,
    /// The timeline's stream. For an adopted stream this is the handle that this queue was given,
    /// which may differ from that of the timeline's first queue.
    pub(crate) stream: Arc<SharedStream>,
    pub(crate) pools: Arc<Pools>,
    pub(crate) loader: Arc<Loader>,
    /// This queue's share of the pinned memory that transfers go through.
    pub(super) staging: Arc<Staging>,
    /// What this queue asks of the copy engines and multiprocessors, which decides how `High`
    /// queues make their copies.
    pub(crate) traffic: Arc<Traffic>,
    /// The thread that runs offloaded closures. `None` until it is first needed.
    pub(super) thread: Mutex<Option<Arc<Pool>>>,
    /// Counts this queue among the `Gpu`'s `High` queues for as long as it lives.
    _high_queue: Option<HighQueue>,
}

impl Queue {
    pub(crate) fn new(
        name: String,
        timeline: Arc<Timeline>,
        adopted: Option<Arc<SharedStream>>,
        pools: Arc<Pools>,
        loader: Arc<Loader>,
        scope: Scope,
        high_queue: Option<HighQueue>,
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
            _high_queue: high_queue,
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

    /// Returns the account of the grant that pays for this handle's allocations, if it has one.
    pub(super) fn account(&self) -> Option<&Arc<Account>> {
        self.1.as_ref().map(Grant::account)
    }

    /// Returns a handle to the same queue with no grant, which can be stored without keeping a
    /// budget's bytes reserved.
    pub(crate) fn uncharged(&self) -> Self {
        Self(Arc::clone(&self.0), None)
    }

    /// Returns a new wait for this queue's turn, which fails as soon as a shutdown begins.
    pub(super) fn admission(&self) -> Admission {
        Admission::new(Destination::Queue(self.clone()), Phase::Draining)
    }

    /// Returns the name that logs, errors and metrics use for this queue.
    ///
    /// [`QueueBuilder::name`](crate::QueueBuilder::name) sets it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Returns a handle to the same queue whose device allocations are paid for by `grant`.
    ///
    /// This covers allocations in closures, uploads and captures. An allocation that does not fit
    /// in what is left of the grant fails with [`OutOfMemory`](ErrorKind::OutOfMemory). A dropped
    /// buffer still counts until its work has ended, or until a later buffer of about its size
    /// reuses the memory.
    ///
    /// The call is cheap, so make a handle for each request. The handle keeps the grant alive, and
    /// other handles to the queue are not affected. See [`MemoryBudget`] for how budgets and grants
    /// work.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::ErrorKind;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let budget = gpu.memory_budget(1 << 20)?;
    /// let charged = queue.charged_to(&budget.reserve(4000).await?);
    /// let input = charged.upload(&[0.5_f32; 1000]).await?;
    ///
    /// let beyond_the_grant = charged.upload(&[0.5_f32; 1000]).await;
    /// assert_eq!(beyond_the_grant.unwrap_err().kind(), ErrorKind::OutOfMemory);
    /// # Ok(()) }
    /// ```
    #[must_use = "only the handle that is returned is charged"]
    pub fn charged_to(&self, grant: &Grant) -> Self {
        Self(Arc::clone(&self.0), Some(grant.clone()))
    }

    /// Reserves `bytes` of a memory budget with this queue's priority, waiting until they are free.
    ///
    /// On a normal queue this is the same as [`MemoryBudget::reserve`]. On a
    /// [`High`](Priority::High) queue, the request goes ahead of normal requests that are waiting.
    /// So that they do not starve, the oldest normal request is overtaken at most eight times.
    ///
    /// To allocate from the grant, pass it to [`charged_to`](Self::charged_to).
    ///
    /// # Errors
    ///
    /// Fails at once with [`InvalidInput`](ErrorKind::InvalidInput) if `bytes` is more than the
    /// whole budget. Fails with [`Shutdown`](ErrorKind::Shutdown) or
    /// [`Faulted`](ErrorKind::Faulted) if the `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing is reserved, and the next waiter moves up.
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
    /// assert_eq!(budget.stats().used, 4000);
    /// # Ok(()) }
    /// ```
    pub async fn reserve(&self, budget: &MemoryBudget, bytes: usize) -> Result<Grant> {
        budget.reserve_at(self.priority(), bytes).await
    }

    /// Runs a closure that enqueues work, and waits for the device to finish that work.
    ///
    /// The future first waits until the queue has room. It then calls `work` on the calling task,
    /// so the closure may borrow local variables. What the closure returns is its
    /// [payload](Deliver), and the future resolves to what the payload delivers.
    ///
    /// No other closure can use the queue while `work` runs, so it should only enqueue, and never
    /// block. For code that blocks, use [`offload`](Self::offload). If the closure fails or panics,
    /// the commands that it had enqueued still run, and their memory is kept until they are done.
    ///
    /// Nothing is submitted until the future is polled. Futures that wait for room together, as in
    /// a `join!`, may get it in any order. To fix the order, await each [`submit`](Self::submit) in
    /// turn.
    ///
    /// # Errors
    ///
    /// The future fails with:
    ///
    /// - The error that the closure returns.
    /// - [`Shutdown`](ErrorKind::Shutdown) or [`Faulted`](ErrorKind::Faulted) if the `Gpu` no
    ///   longer takes work, or gives this work up.
    /// - The driver's error, if the driver refuses one of the commands.
    /// - [`Stopped`](ErrorKind::Stopped) if the work, or work that it is
    ///   [chained](Submission::chain) to, was asked to stop.
    /// - The error of a failed collective, or of failed work on another `Gpu`, that this work
    ///   depends on.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if other code is capturing the queue's stream,
    ///   or [`Run::room`] was given more than 1,000.
    /// - [`Busy`](ErrorKind::Busy) inside an [`exclusive`](crate::Gpu::exclusive) closure of this
    ///   `Gpu`.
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

    /// Runs a closure that enqueues work, and returns a future for that work without waiting for
    /// it.
    ///
    /// This is [`run`](Self::run) in two steps. The first `.await` waits for room, calls `work` on
    /// the calling task, and gives a [`GpuFuture`]. Awaiting the `GpuFuture` waits for the device.
    /// In between you can submit more, so that the device never idles while your task wakes up.
    ///
    /// # Errors
    ///
    /// The first `.await` fails with the closure's error, or if the work cannot be submitted, as
    /// after a shutdown. Errors that arise on the device come from the `GpuFuture`.
    /// [`run`](Self::run) lists the kinds of both.
    ///
    /// # Cancel safety
    ///
    /// See [`Submit`].
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut x = queue.alloc_zeroed::<u32>(2).await?;
    /// let fill = queue.submit(|s| s.fill(&mut x, 7)).await?;
    /// // The download is enqueued behind the fill, which may still be running.
    /// let download = queue.submit(|s| s.download_vec(&x)).await?;
    ///
    /// fill.await?;
    /// assert_eq!(download.await?, [7, 7]);
    /// # Ok(()) }
    /// ```
    pub fn submit<F, D>(&self, work: F) -> Submit<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        Submit::new(self.admission(), work)
    }

    /// Runs a closure that enqueues work if the queue can take it right now, and otherwise fails.
    ///
    /// This is [`submit`](Self::submit) without the wait for room. Use it to submit from code that
    /// is not async, or to shed load on a queue that one task feeds. Where several tasks do, it also
    /// fails when two meet, so give `submit` a timeout instead.
    ///
    /// # Errors
    ///
    /// Fails with [`Full`](ErrorKind::Full), without running the closure, if:
    ///
    /// - the queue or the device has no room;
    /// - another closure is using the queue, or an earlier collective has yet to be issued on it;
    /// - the queue is paused for an [exclusive section](crate::Gpu::exclusive); or
    /// - the queue has work in flight, and must wait so that a hardware queue stays free for a
    ///   [`High`](Priority::High) queue.
    ///
    /// Otherwise it fails as [`submit`](Self::submit) does.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::ErrorKind;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut x = queue.alloc_zeroed::<u8>(4).await?;
    /// let status = match queue.try_submit(|s| s.fill(&mut x, 1)) {
    ///     Ok(work) => work.await.map(|()| 200)?,
    ///     Err(error) if error.kind() == ErrorKind::Full => 503,
    ///     Err(error) => return Err(error),
    /// };
    /// assert_eq!(status, 200);
    /// # Ok(()) }
    /// ```
    pub fn try_submit<F, D>(&self, work: F) -> Result<GpuFuture<D>>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        let full = || {
            let name = self.name();
            let message = if self.timeline().room().is_refused_by_gate() {
                format!("queue {name:?} has no room just now")
            } else {
                format!(
                    "queue {name:?} has no room just now for a second closure, as another has its turn"
                )
            };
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

    /// Takes a [`HostBuffer`] of `len` zeroed elements from the pinned pool, with this queue's
    /// priority.
    ///
    /// On a normal queue this is the same as [`Gpu::host_buffer`](crate::Gpu::host_buffer). The
    /// buffer is not tied to this queue: any queue may use it.
    ///
    /// If a [`High`](Priority::High) queue's request would have to wait, it is served from a
    /// reserve for such requests. The reserve comes on top of the [pinned
    /// limit](crate::GpuBuilder::pinned_limit), and is an eighth of the limit, up to 16 MiB.
    /// Long-lived buffers could use it up, so take those from the `Gpu` instead.
    ///
    /// If the reserve is not enough, the request goes ahead of normal requests that are waiting. So
    /// that they do not starve, the oldest normal request is overtaken at most eight times.
    ///
    /// # Errors
    ///
    /// Fails at once with [`InvalidInput`](ErrorKind::InvalidInput) if the buffer alone is larger
    /// than the limit, and with [`OutOfMemory`](ErrorKind::OutOfMemory) if the system cannot pin
    /// more memory. Fails with [`Shutdown`](ErrorKind::Shutdown) or [`Faulted`](ErrorKind::Faulted)
    /// if the `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, it takes no memory, and the next waiter moves up.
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
    /// assert_eq!(urgent.download(&on_device).await?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    pub async fn host_buffer<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        self.0.pools.host(self.priority()).buffer(len).await
    }

    /// Takes two to four [`HostBuffer`]s in one step, with this queue's priority.
    ///
    /// [`Gpu::host_buffers`](crate::Gpu::host_buffers) explains why to take buffers together, and
    /// [`host_buffer`](Self::host_buffer) what the priority does.
    ///
    /// # Errors
    ///
    /// Fails at once with [`InvalidInput`](ErrorKind::InvalidInput) if the buffers together are
    /// larger than the limit, and otherwise as [`host_buffer`](Self::host_buffer) does.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, it takes no memory, and the next waiter moves up.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::HostBuffer;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let (tokens, logits): (HostBuffer<u32>, HostBuffer<f32>) =
    ///     queue.host_buffers((16, 512)).await?;
    /// assert_eq!((tokens.len(), logits.len()), (16, 512));
    /// # Ok(()) }
    /// ```
    pub async fn host_buffers<B>(&self, lengths: impl Lengths<B>) -> Result<B> {
        self.0.pools.host(self.priority()).buffers(lengths).await
    }

    /// Returns a snapshot of this queue's counters. It makes no driver call.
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

    /// Returns a [`Fence`] for the end of all work that has been submitted to this queue so far.
    ///
    /// Awaiting the fence takes the place of synchronizing the stream. It covers a collective only
    /// once that has been issued on the stream. To wait for work that other code launched on an
    /// adopted stream, use [`Gpu::when`](crate::Gpu::when).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut host = gpu.host_buffer::<u8>(2).await?;
    /// drop(queue.submit(|s| s.fill(&mut host, 1)).await?);
    /// queue.fence().await?;
    /// assert_eq!(host.try_read()?, [1, 1]);
    /// # Ok(()) }
    /// ```
    pub fn fence(&self) -> Fence {
        Fence::new(Ok(Completion::of_all(self.timeline())))
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.name()).finish()
    }
}
