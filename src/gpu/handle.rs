//! The `Gpu` handle: what it owns, opening it, and making its queues.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::GpuBuilder;
use super::foreign::ForeignWaits;
use crate::admission::GpuGate;
use crate::encode::Scope;
use crate::kernel::Loader;
use crate::memory::{Limits, Pools};
use crate::queue::{MOST_QUEUE_ROOM, SharedQueues};
use crate::runtime::Engine;
use crate::timeline::Timelines;
use crate::{
    Deliver, ForeignStream, Priority, Queue, QueueBuilder, Result, Run, Submission, Submit,
};

/// A handle to one CUDA context, with the threads and memory pools that serve it.
///
/// A program usually [opens](Self::open) one `Gpu` for each device, [loads](Self::load) or
/// [compiles](Self::compile) its kernels, and then submits work to a [`Queue`]. Tests use
/// [`simulated`](Self::simulated) in place of `open`, and need no device.
///
/// Cloning is cheap, and gives another handle to the same context. Queues, buffers, kernels and
/// futures keep the context alive too. When the last of them is dropped, work in flight still
/// finishes, and then everything is freed in the background. To wait for work in flight before the
/// process exits, call [`shutdown`](Self::shutdown).
///
/// # Examples
///
/// ```
/// use cuda_await::{Gpu, sim::Simulator};
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// let gpu = Gpu::simulated(&Simulator::new()).await?; // Or `Gpu::open(0)`.
/// let queue = gpu.queue().await?;
/// let numbers = queue.upload(&[1.0_f32, 2.0]).await?;
/// assert_eq!(queue.download(&numbers).await?, [1.0, 2.0]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Gpu(pub(crate) Arc<Inner>);

/// What all clones of a [`Gpu`] share.
pub(crate) struct Inner {
    /// The work in flight on every stream. The engine is reached through this too.
    pub(crate) timelines: Arc<Timelines>,
    pub(crate) pools: Arc<Pools>,
    /// The queues behind [`Gpu::run`] and [`Gpu::submit`].
    pub(super) queues: Arc<SharedQueues>,
    /// The crate's own queue, which zeroes the device-side state of new channels. Work of any
    /// priority may be waiting for a channel, so this queue is `High`.
    pub(super) service: Queue,
    /// Tracks other code's streams and events for [`Gpu::when`].
    pub(crate) foreign: ForeignWaits,
    /// Makes the driver calls that need an idle device, such as loading a module.
    pub(crate) loader: Arc<Loader>,
    /// The number in the next default queue name.
    queues_made: AtomicUsize,
    /// The queue statistics that `publish_metrics` saw last time.
    #[cfg(feature = "metrics")]
    pub(super) published: std::sync::Mutex<super::metrics::Published>,
}

impl Gpu {
    /// Creates the pools and streams that a `Gpu` starts with. This blocks in the driver, so it
    /// must not run on a worker.
    pub(super) fn new(gate: Arc<GpuGate>, limits: Limits) -> Result<Self> {
        let timelines = Timelines::new(gate);
        let pools = Arc::new(Pools::open(&timelines, limits)?);
        let service = timelines.create("service".into(), Priority::High, MOST_QUEUE_ROOM, None)?;
        service.room().make_service();
        let loader = Loader::new(&timelines);
        timelines.spare_streams.refill()?;
        Ok(Self(Arc::new(Inner {
            queues: SharedQueues::open(&loader, &pools)?,
            service: Queue::new(
                "service".into(),
                service,
                None,
                Arc::clone(&pools),
                Arc::clone(&loader),
                Scope::default(),
                None,
            ),
            foreign: ForeignWaits::open(&timelines)?,
            loader,
            queues_made: 0.into(),
            #[cfg(feature = "metrics")]
            published: Default::default(),
            timelines,
            pools,
        })))
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        self.0.timelines.engine()
    }

    /// Returns a builder with the default settings, for opening a `Gpu` with others.
    ///
    /// See [`GpuBuilder`] for an example.
    pub fn builder() -> GpuBuilder {
        GpuBuilder::default()
    }

    /// Opens the device with the given ordinal, counted from 0, with the default settings.
    ///
    /// This is short for `Gpu::builder().open(ordinal)`. See [`GpuBuilder::open`].
    ///
    /// # Errors
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) if there is no CUDA driver or no
    /// such device, and with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is too little
    /// memory for what a `Gpu` sets aside.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the device is closed again.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let gpu = cuda_await::Gpu::open(0).await?;
    /// println!("running on {}", gpu.name());
    /// # Ok(()) }
    /// ```
    pub async fn open(ordinal: usize) -> Result<Self> {
        Self::builder().open(ordinal).await
    }

    /// Returns the name that logs and metrics use for this `Gpu`.
    ///
    /// It is the device's name, unless [`GpuBuilder::name`] set another.
    pub fn name(&self) -> &str {
        self.engine().name()
    }

    /// Creates a [`Queue`], with a CUDA stream of its own and the default settings.
    ///
    /// For a name, a priority or another limit, use [`queue_builder`](Self::queue_builder).
    ///
    /// # Errors
    ///
    /// Fails with [`Shutdown`](crate::ErrorKind::Shutdown) or
    /// [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the queue is destroyed.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let zeros = queue.run(|s| s.alloc_zeroed::<f32>(16)).await?;
    /// assert_eq!(zeros.len(), 16);
    /// # Ok(()) }
    /// ```
    pub async fn queue(&self) -> Result<Queue> {
        self.queue_builder().create().await
    }

    /// Makes a [`Queue`] of a stream that other code created, with the default settings.
    ///
    /// The other code may go on using the stream. See [`QueueBuilder::adopt`] for how the two share
    /// it.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the stream belongs to another
    /// context, is being captured into a graph, or is the per-thread stream. Fails with
    /// [`Shutdown`](crate::ErrorKind::Shutdown) or [`Faulted`](crate::ErrorKind::Faulted) if the
    /// `Gpu` no longer takes work.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let stream = simulator.stream(&gpu)?; // On a GPU, one of cudarc's streams.
    /// let queue = gpu.adopt_stream(stream)?;
    /// let numbers = queue.upload(&[1, 2]).await?;
    /// assert_eq!(queue.download(&numbers).await?, [1, 2]);
    /// # Ok(()) }
    /// ```
    pub fn adopt_stream(
        &self,
        stream: impl ForeignStream + Send + Sync + 'static,
    ) -> Result<Queue> {
        self.queue_builder().adopt(stream)
    }

    /// Returns a builder for a queue with its own name, priority or limit.
    ///
    /// See [`QueueBuilder`] for an example.
    pub fn queue_builder(&self) -> QueueBuilder {
        let name = format!("queue-{}", self.0.queues_made.fetch_add(1, Relaxed));
        QueueBuilder::new(&self.0.loader, &self.0.pools, name)
    }

    /// Runs a closure on one of the `Gpu`'s shared queues, and waits for the work that it enqueues.
    ///
    /// This is [`Queue::run`] for independent jobs that need no queue of their own. There are four
    /// shared queues, and the future picks the least loaded when it is first polled. Two calls may
    /// land on different queues, so only the buffers and fences that they share order them.
    ///
    /// # Errors
    ///
    /// The future fails in the same cases as that of [`Queue::run`].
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
    /// let sevens = gpu.run(|s| {
    ///     let mut x = s.alloc_zeroed::<u32>(3)?;
    ///     s.fill(&mut x, 7)?;
    ///     s.download_vec(&x)
    /// });
    /// assert_eq!(sevens.await?, [7, 7, 7]);
    /// # Ok(()) }
    /// ```
    pub fn run<F, D>(&self, work: F) -> Run<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        self.0.queues.run(work)
    }

    /// Runs a closure on one of the `Gpu`'s shared queues, without waiting for the work that it
    /// enqueues.
    ///
    /// This is [`Queue::submit`] on the least loaded of the four queues that [`run`](Self::run)
    /// uses.
    ///
    /// # Errors
    ///
    /// The future fails in the same cases as that of [`Queue::submit`].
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
    /// let pending = gpu.submit(|s| s.alloc_zeroed::<u32>(3)).await?;
    /// // The work is on the device, and this task is free to do something else.
    /// assert_eq!(pending.await?.len(), 3);
    /// # Ok(()) }
    /// ```
    pub fn submit<F, D>(&self, work: F) -> Submit<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        self.0.queues.submit(work)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.name()).finish()
    }
}
