//! The handle, and what it makes.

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

/// One CUDA context, with the threads and pools that serve it.
///
/// Cloning is cheap. Queues, buffers, kernels and futures keep it alive. When the last of them is
/// dropped, work in flight still finishes, and then all is freed in the background.
///
/// # Examples
///
/// ```no_run
/// # async fn open() -> cuda_await::Result<()> {
/// let gpu = cuda_await::Gpu::open(0).await?;
/// let queue = gpu.queue().await?;
/// let numbers = queue.upload(&[1.0_f32, 2.0]).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Gpu(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) timelines: Arc<Timelines>,
    pub(crate) pools: Arc<Pools>,
    pub(super) queues: Arc<SharedQueues>,
    /// It zeroes channels' state. Work of any priority may need that, so it has the highest.
    pub(super) service: Queue,
    pub(crate) foreign: ForeignWaits,
    pub(crate) loader: Arc<Loader>,
    queues_made: AtomicUsize,
    #[cfg(feature = "metrics")]
    pub(super) published: std::sync::Mutex<super::metrics::Published>,
}

impl Gpu {
    /// Blocks.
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

    /// Returns the default settings, to change before opening.
    pub fn builder() -> GpuBuilder {
        GpuBuilder::default()
    }

    /// [Opens a device](GpuBuilder::open) with the default settings.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the device is closed again.
    pub async fn open(ordinal: usize) -> Result<Self> {
        Self::builder().open(ordinal).await
    }

    /// Returns the name from the builder, or else the device's.
    pub fn name(&self) -> &str {
        self.engine().name()
    }

    /// [Creates a queue](QueueBuilder::create) with the default settings.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the queue is destroyed.
    pub async fn queue(&self) -> Result<Queue> {
        self.queue_builder().create().await
    }

    /// [Adopts a stream](QueueBuilder::adopt) with the default settings.
    pub fn adopt_stream(
        &self,
        stream: impl ForeignStream + Send + Sync + 'static,
    ) -> Result<Queue> {
        self.queue_builder().adopt(stream)
    }

    /// Returns the default settings for a queue, to change before making it.
    pub fn queue_builder(&self) -> QueueBuilder {
        let name = format!("queue-{}", self.0.queues_made.fetch_add(1, Relaxed));
        QueueBuilder::new(&self.0.loader, &self.0.pools, name)
    }

    /// [`Queue::run`] on the least loaded of four shared queues.
    ///
    /// Two calls are ordered only by the buffers and fences that they share.
    ///
    /// # Cancel safety
    ///
    /// See [`Run`].
    pub fn run<F, D>(&self, work: F) -> Run<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        self.0.queues.run(work)
    }

    /// [`Queue::submit`] on the least loaded of four shared queues.
    ///
    /// # Cancel safety
    ///
    /// See [`Submit`].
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
