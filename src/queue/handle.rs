//! The handle to a queue, and making one.

use std::fmt;
use std::sync::Arc;

use super::admission::{Admission, Destination};
use super::{Run, Submission, Submit};
use crate::driver::{Bound, SharedStream, Stream};
use crate::memory::Pools;
use crate::poller::{Engine, Lane, LaneStream, Origin, Point, Thread, Turn, Worker};
use crate::sync::Mutex;
use crate::{Deliver, Error, ErrorKind, Fence, ForeignStream, GpuFuture, Result};

pub(super) const DEFAULT_ROOM: usize = 128;
/// With one closure's commands on top, this stays under what the driver holds for a stream.
const MOST_ROOM: usize = 512;

/// One CUDA stream: work runs in the order in which it was submitted.
///
/// Work in flight is bounded by the queue's [room](QueueBuilder::room) and the
/// [device's](crate::GpuBuilder::room). Cloning is cheap, and dropping never blocks or stops work.
///
/// | Call | Waits for room | The closure runs | Gives |
/// |---|---|---|---|
/// | [`run`](Self::run) | yes | on the calling task | the result |
/// | [`submit`](Self::submit) | yes | on the calling task | a [`GpuFuture`] |
/// | [`try_submit`](Self::try_submit) | no | at once | a [`GpuFuture`] |
/// | [`offload`](Self::offload) | yes | on the queue's own thread | the result |
#[derive(Clone)]
pub struct Queue(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) lane: Arc<Lane>,
    pub(super) pools: Arc<Pools>,
    /// Started by the first `offload`.
    pub(super) worker: Mutex<Option<Arc<Worker>>>,
}

impl Queue {
    pub(super) fn new(lane: Arc<Lane>, pools: Arc<Pools>) -> Self {
        let worker = Mutex::new(None);
        Self(Arc::new(Shared {
            lane,
            pools,
            worker,
        }))
    }

    pub(crate) fn lane(&self) -> &Arc<Lane> {
        &self.0.lane
    }

    pub(super) fn admission(&self) -> Admission {
        Admission::new(Destination::Queue(self.clone()))
    }

    /// Returns the name that logs and errors use.
    pub fn name(&self) -> &str {
        self.0.lane.name()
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
    /// Fails with [`Full`](ErrorKind::Full), and does not run the closure, if there is no room or
    /// another closure has the queue just now.
    pub fn try_submit<F, D>(&self, work: F) -> Result<GpuFuture<D>>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        let full = || {
            let message = format!("queue {:?} has no room just now", self.name());
            Error::new(ErrorKind::Full, message)
        };
        let turn = Turn::try_take(self.lane())?.ok_or_else(full)?;
        let origin = Origin::new(self.lane(), "");
        origin.admitted(self.lane());
        Submission::run(self.clone(), turn, origin, false, work)
    }

    /// Returns a fence for the end of all work that has been submitted to this queue.
    ///
    /// For what other code launched on an adopted stream, use [`Gpu::when`](crate::Gpu::when).
    pub fn fence(&self) -> Fence {
        Fence::new(Ok(Point::end_of(self.lane())))
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.name()).finish()
    }
}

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
    engine: Arc<Engine>,
    pools: Arc<Pools>,
    name: String,
    priority: Priority,
    room: usize,
}

impl QueueBuilder {
    pub(crate) fn new(engine: &Arc<Engine>, pools: &Arc<Pools>, name: String) -> Self {
        Self {
            engine: Arc::clone(engine),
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
    /// A launch, copy, fill or allocation is one command. A closure is admitted while there is any
    /// room, and may then go over.
    pub fn room(mut self, commands: usize) -> Self {
        self.room = commands;
        self
    }

    /// Creates a stream.
    ///
    /// For about one stream in forty, the driver first waits for the device to be idle, and holds
    /// up other threads' launches meanwhile. So make queues at start-up.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the stream is destroyed.
    pub async fn create(self) -> Result<Queue> {
        self.check()?;
        let high = self.priority == Priority::High;
        let create = move |engine: &Arc<Engine>| Lane::create(engine, self.name, high, self.room);
        let lane = self.engine.call(Thread::Loader, create).await?;
        Ok(Queue::new(lane, self.pools))
    }

    /// Makes a queue of a stream that other code created, and may go on using.
    ///
    /// Only work that is submitted through the queue counts against its room.
    ///
    /// # Errors
    ///
    /// Refuses a stream of another context, one that is being captured, and the per-thread stream.
    pub fn adopt(self, stream: impl ForeignStream + Send + Sync + 'static) -> Result<Queue> {
        self.check()?;
        let (driver, foreign) = (self.engine.driver(), stream.describe());
        let raw = foreign.stream_in(driver)?;
        if raw == Stream::PER_THREAD {
            return Err(Error::invalid(
                "the per-thread stream is another stream on each thread, so it cannot be a queue; \
                 pass it to `Gpu::when` or `Submission::join` on the thread that launched",
            ));
        }
        let _bound = Bound::new(driver)?;
        // SAFETY: we own what keeps the stream alive.
        unsafe { driver.refuse_capturing(raw) }?;
        let (cudarc, owner) = match stream.cudarc(&foreign) {
            Some(shared) => (Some(shared), None),
            None => {
                let context = driver.real().ok().map(|real| real.cudarc());
                // SAFETY: the lane keeps the stream's owner for as long as this view lives.
                let view = context.map(|it| unsafe { it.wrap_borrowed_stream(raw.0 as _) });
                (view, Some(Box::new(stream) as _))
            }
        };
        let stream = LaneStream::Adopted(SharedStream { raw, cudarc }, owner);
        let lane = Lane::new(&self.engine, self.name, stream, self.room);
        Ok(Queue::new(lane, self.pools))
    }

    fn check(&self) -> Result<()> {
        Error::require_at_most("a queue's room", self.room, MOST_ROOM)?;
        self.engine.admitting()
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
