//! Making a queue.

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
/// With one closure's commands on top, this stays under what the driver holds for a stream.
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

    /// Keeps the queue to a partition.
    pub(crate) fn within(mut self, green: &Arc<SharedGreen>, scope: &Scope) -> Self {
        self.green = Some(Arc::clone(green));
        self.scope = scope.clone();
        self
    }

    /// Names the queue in logs and errors.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Sets the priority. An adopted stream keeps its own on the device, and has this one in all else.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Sets how many driver commands may be in flight before submitters wait: 1 to 512, and by
    /// default 128.
    ///
    /// A launch, copy, fill, allocation or replay is one command. A launch with over 1.7 KiB of
    /// arguments, a copy of over 10,000 ranges, or a graph with thousands of nodes or with a
    /// library's memsets, counts as several. A closure is admitted while there is any room, and
    /// may then go over. A [chain](crate::GpuBuilder::chains) counts as one, and one more for every five
    /// nodes that changed.
    pub fn room(mut self, commands: usize) -> Self {
        self.room = commands;
        self
    }

    /// Creates a stream.
    ///
    /// It may be called while serving. The `Gpu` has 24 streams made ahead, and a queue that is dropped
    /// leaves one. When none is left, more are made in an [exclusive](crate::Gpu::exclusive) section.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the stream is destroyed.
    pub async fn create(self) -> Result<Queue> {
        self.check()?;
        let loader = Arc::clone(&self.loader);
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

    /// *Stalls*, unless a spare stream has just made room.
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

    /// Makes a queue of a stream that other code created, and may go on using.
    ///
    /// Only work that is submitted through the queue counts against its room. Queues of one
    /// stream take turns, and share the room and the priority of the first.
    ///
    /// # Errors
    ///
    /// Refuses a stream of another context, one that is being captured, and the per-thread stream.
    /// A [partition](crate::Partition)'s builder refuses all.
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
        let counted = is_high.then(|| HighQueue::new(timeline.engine()));
        Queue::new(
            self.name,
            timeline,
            adopted,
            self.pools,
            self.loader,
            self.scope,
            counted,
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
