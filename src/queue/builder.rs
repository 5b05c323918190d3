//! Making a queue.

use std::fmt;
use std::sync::Arc;

use super::Queue;
use crate::memory::Pools;
use crate::runtime::Role;
use crate::timeline::Timelines;
use crate::{Error, ForeignStream, Result};

const DEFAULT_ROOM: usize = 128;
/// With one closure's commands on top, this stays under what the driver holds for a stream.
pub(crate) const MOST_QUEUE_ROOM: usize = 512;

/// Which queue's kernels the device starts first. A block that is running is not interrupted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// That of an ordinary CUDA stream.
    #[default]
    Normal,
    /// The device's highest.
    High,
}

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
    timelines: Arc<Timelines>,
    pools: Arc<Pools>,
    name: String,
    priority: Priority,
    room: usize,
}

impl QueueBuilder {
    pub(crate) fn new(timelines: &Arc<Timelines>, pools: &Arc<Pools>, name: String) -> Self {
        Self {
            timelines: Arc::clone(timelines),
            pools: Arc::clone(pools),
            name,
            priority: Priority::Normal,
            room: DEFAULT_ROOM,
        }
    }

    /// Names the queue in logs and errors.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Sets the priority of a new stream. An adopted stream keeps its own.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Sets how many driver commands may be in flight before submitters wait: 1 to 512, and by
    /// default 128.
    ///
    /// A launch, copy, fill, allocation or replay is one command. A launch with over 1.7 KiB of
    /// arguments, a copy of over 10,000 ranges, or a graph with thousands of nodes or with a
    /// library's memsets, counts as several. A closure is admitted while there is any room, and may then go over.
    pub fn room(mut self, commands: usize) -> Self {
        self.room = commands;
        self
    }

    /// Creates a stream.
    ///
    /// For about one stream in thirty, the driver first waits for the device to be idle. Other
    /// tasks' submissions wait meanwhile, so make queues at start-up.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the stream is destroyed.
    pub async fn create(self) -> Result<Queue> {
        self.check()?;
        let engine = Arc::clone(self.timelines.engine());
        engine.call(Role::Loader, |_| self.create_here()).await
    }

    /// Blocks.
    pub(crate) fn create_here(self) -> Result<Queue> {
        let high = self.priority == Priority::High;
        let timeline = self.timelines.create(self.name.clone(), high, self.room)?;
        Ok(Queue::new(self.name, timeline, None, self.pools))
    }

    /// Makes a queue of a stream that other code created, and may go on using.
    ///
    /// Only work that is submitted through the queue counts against its room. Queues of one
    /// stream take turns, and share the room of the first.
    ///
    /// # Errors
    ///
    /// Refuses a stream of another context, one that is being captured, and the per-thread stream.
    pub fn adopt(self, stream: impl ForeignStream + Send + Sync + 'static) -> Result<Queue> {
        self.check()?;
        let (timeline, stream) = self.timelines.adopt(self.name.clone(), stream, self.room)?;
        Ok(Queue::new(self.name, timeline, Some(stream), self.pools))
    }

    fn check(&self) -> Result<()> {
        Error::require_at_most("a queue's room", self.room, MOST_QUEUE_ROOM)?;
        self.timelines.engine().health.admitting()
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
