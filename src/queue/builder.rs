//! A queue's settings, and making a queue from a new or an adopted stream.

use std::fmt;
use std::sync::Arc;

use super::Queue;
use crate::encode::Scope;
use crate::kernel::Loader;
use crate::memory::Pools;
use crate::runtime::{HighQueue, Role};
use crate::timeline::{SharedGreen, SharedStream, Timeline};
use crate::{Error, ForeignStream, Priority, Result};

const DEFAULT_ROOM: usize = 128;
/// The largest value that [`QueueBuilder::room`] takes. The driver blocks a launch at about 1,000
/// pending commands on a stream, and the last closure to be admitted needs the rest of those.
pub(crate) const MOST_QUEUE_ROOM: usize = 512;

/// Settings for a [`Queue`], from [`Gpu::queue_builder`](crate::Gpu::queue_builder).
///
/// # Examples
///
/// ```
/// use cuda_await::Priority;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let builder = gpu.queue_builder().name("decode").priority(Priority::High);
/// let queue = builder.room(16).create().await?;
/// assert_eq!(queue.name(), "decode");
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a builder does nothing until `create` or `adopt` is called"]
pub struct QueueBuilder {
    loader: Arc<Loader>,
    pools: Arc<Pools>,
    name: String,
    priority: Priority,
    room: usize,
    /// The green context of the partition that the queue is in, if any.
    green: Option<Arc<SharedGreen>>,
    scope: Scope,
}

impl QueueBuilder {
    pub(crate) fn new(loader: &Arc<Loader>, pools: &Arc<Pools>, name: String) -> Self {
        Self {
            loader: Arc::clone(loader),
            pools: Arc::clone(pools),
            name,
            priority: Priority::Normal,
            room: DEFAULT_ROOM,
            green: None,
            scope: Scope::default(),
        }
    }

    /// Makes the queue run its kernels only in the partition with this green context and scope.
    pub(crate) fn within(mut self, green: &Arc<SharedGreen>, scope: &Scope) -> Self {
        self.green = Some(Arc::clone(green));
        self.scope = scope.clone();
        self
    }

    /// Sets the name that logs, errors and metrics use for the queue.
    ///
    /// The default is `queue-` followed by a number.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Sets the queue's [`Priority`]. The default is `Normal`.
    ///
    /// An adopted stream keeps the priority on the device that it was created with. This setting
    /// then applies to everything else, such as waiting for room and for pinned memory.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Sets how many commands may be in flight on this queue before new submissions wait.
    ///
    /// The range is 1 to 512, and the default is 128. A closure is admitted while there is any room
    /// at all, and may then go over the limit.
    ///
    /// A launch, copy, fill, allocation or graph replay counts as one command, with these
    /// exceptions:
    ///
    /// - A launch with over 1.7 KiB of arguments, a copy of over 10,000 ranges, and a graph with
    ///   thousands of nodes or with a library's memsets each count as several.
    /// - A [chain](crate::GpuBuilder::chains) counts as one, plus one for every five nodes that
    ///   changed since its last launch.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::ErrorKind;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let queue = gpu.queue_builder().room(1).create().await?;
    /// # let _hold = simulator.hold(&queue);
    /// let running = queue.submit(|s| s.alloc_zeroed::<u8>(1)).await?;
    /// // Until the device has finished that, the queue is full.
    /// assert_eq!(queue.try_submit(|_| Ok(())).unwrap_err().kind(), ErrorKind::Full);
    /// # Ok(()) }
    /// ```
    pub fn room(mut self, commands: usize) -> Self {
        self.room = commands;
        self
    }

    /// Creates the queue, with a new CUDA stream.
    ///
    /// This may be called while other queues are serving. Creating a stream can stall the driver,
    /// so the `Gpu` keeps 24 spare streams, and a dropped queue leaves its stream as a spare. Only
    /// when none is left does this call wait for an [exclusive section](crate::Gpu::exclusive), to
    /// make more.
    ///
    /// See [`QueueBuilder`] for an example.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the [room](Self::room) is out
    /// of its range. Fails with [`Shutdown`](crate::ErrorKind::Shutdown) or
    /// [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the stream is destroyed.
    pub async fn create(self) -> Result<Queue> {
        self.check()?;
        let loader = Arc::clone(&self.loader);
        // Other callers may use up the new spares before this one gets any, hence the loop.
        loop {
            let builder = self.clone();
            let create = move |_: &_| {
                let has_room = builder.loader.timelines.spare_streams.make_room()?;
                has_room.then(|| builder.create_here()).transpose()
            };
            if let Some(queue) = loader.timelines.engine().call(Role::Loader, create).await? {
                return Ok(queue);
            }
            let spares = Arc::clone(&loader.timelines.spare_streams);
            loader.exclusive(move || spares.refill()).await?;
        }
    }

    /// Creates the queue on the calling thread. This can stall every launch in the context, unless
    /// a spare stream has just been destroyed to make room in the driver.
    pub(crate) fn create_here(self) -> Result<Queue> {
        let timeline = self.loader.timelines.create(
            self.name.clone(),
            self.priority,
            self.room,
            self.green.as_ref(),
        )?;
        let queue = self.finish(timeline, None);
        if queue.priority() == Priority::High {
            queue.0.pools.reserve_for_high();
        }
        Ok(queue)
    }

    /// Makes the queue from a stream that other code created, and may go on using.
    ///
    /// Only work that is submitted through the queue counts against its room. If a stream is
    /// adopted several times, its queues take turns, and share the room and the priority of the
    /// first.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if:
    ///
    /// - the stream belongs to another context, is being captured into a graph, or is the
    ///   per-thread stream;
    /// - this builder came from a [`Partition`](crate::Partition), as a stream cannot be moved into
    ///   one; or
    /// - the [room](Self::room) is out of its range.
    ///
    /// Fails with [`Shutdown`](crate::ErrorKind::Shutdown) or
    /// [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` no longer takes work.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let stream = simulator.stream(&gpu)?; // On a GPU, one of cudarc's streams.
    /// let queue = gpu.queue_builder().name("candle").adopt(stream)?;
    /// assert_eq!(queue.name(), "candle");
    /// # Ok(()) }
    /// ```
    pub fn adopt(self, stream: impl ForeignStream + Send + Sync + 'static) -> Result<Queue> {
        self.check()?;
        if self.green.is_some() {
            return Err(Error::invalid(
                "a stream cannot be moved into a partition; create a queue there",
            ));
        }
        let (timeline, stream) =
            self.loader
                .timelines
                .adopt(self.name.clone(), stream, self.priority, self.room)?;
        let queue = self.finish(timeline, Some(stream));
        if queue.priority() == Priority::High {
            // Pinning the reserve blocks, and this may be a worker.
            let pools = Arc::clone(&queue.0.pools);
            queue.engine().defer(Role::Loader, move |_| {
                pools.reserve_for_high();
                Ok(())
            });
        }
        Ok(queue)
    }

    fn finish(self, timeline: Arc<Timeline>, adopted: Option<Arc<SharedStream>>) -> Queue {
        let is_high = timeline.room().priority() == Priority::High;
        let high_queue = is_high.then(|| HighQueue::new(timeline.engine()));
        Queue::new(
            self.name,
            timeline,
            adopted,
            self.pools,
            self.loader,
            self.scope,
            high_queue,
        )
    }

    fn check(&self) -> Result<()> {
        Error::require_at_most("a queue's room", self.room, MOST_QUEUE_ROOM)?;
        self.loader.timelines.engine().health.admitting()
    }
}

impl fmt::Debug for QueueBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueueBuilder")
            .field("name", &self.name)
            .field("priority", &self.priority)
            .field("room", &self.room)
            .finish_non_exhaustive()
    }
}
