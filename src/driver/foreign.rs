//! Streams and events that belong to other code.
//!
//! cudarc's types, raw handles and the simulator's stand-ins all describe themselves as a
//! [`Foreign`], which is checked against a driver before its handle is used. Users cannot name that
//! type, which is what seals the public traits.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::{Bound, Context, Driver, EventRef, Stream, StreamRef};
use crate::{Error, Result};

/// An event or a stream that [`Gpu::when`](crate::Gpu::when) can wait for.
///
/// This trait is sealed. It covers cudarc's `CudaEvent` and `CudaStream`,
/// [`RawEvent`](crate::RawEvent), [`RawStream`](crate::RawStream), the simulator's events and
/// streams, and references and `Arc`s of all these.
///
/// # Examples
///
/// ```
/// use cuda_await::{Gpu, Owned, Result, Signal};
///
/// async fn finished(gpu: &Gpu, work: impl Signal) -> Result<&'static str> {
///     gpu.when(work, Owned::new("done")).await
/// }
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// let stream = simulator.stream(&gpu)?;
/// assert_eq!(finished(&gpu, stream.record_event()?).await?, "done");
/// assert_eq!(finished(&gpu, &stream).await?, "done");
/// # Ok(()) }
/// ```
pub trait Signal {
    #[doc(hidden)]
    fn describe(&self) -> Foreign<'_>;

    /// Gives up `self` if it is the only handle to its event, so that nobody can record the event
    /// again. Any other signal is given back as the error.
    #[doc(hidden)]
    fn into_owner(self) -> Result<EventKeeper, Self>
    where
        Self: Sized,
    {
        Err(self)
    }
}

/// A value that keeps an event alive.
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct EventKeeper(pub(crate) Box<dyn Signal + Send>);

/// A CUDA stream that belongs to other code.
///
/// This trait is sealed. It covers cudarc's `CudaStream` and `Arc<CudaStream>`,
/// [`RawStream`](crate::RawStream), the simulator's [`Stream`](crate::sim::Stream), and references
/// to these.
///
/// # Examples
///
/// ```
/// use cuda_await::{ForeignStream, Queue, Result};
///
/// /// Waits, in the order of `queue`, for the work that is now on `stream`.
/// async fn catch_up(queue: &Queue, stream: &impl ForeignStream) -> Result<()> {
///     queue.run(|s| s.join(stream)).await
/// }
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// let stream = simulator.stream(&gpu)?;
/// let (sender, receiver) = std::sync::mpsc::channel();
/// stream.launch(move || sender.send(7).unwrap())?;
/// catch_up(&queue, &stream).await?;
/// assert_eq!(receiver.try_recv(), Ok(7));
/// # Ok(()) }
/// ```
pub trait ForeignStream: Signal {
    /// Returns cudarc's own shared handle, if `self` is one. The parameter only seals the method.
    #[doc(hidden)]
    fn cudarc(&self, _: &Foreign<'_>) -> Option<Arc<CudaStream>> {
        None
    }
}

impl<S: Signal> Signal for &S {
    fn describe(&self) -> Foreign<'_> {
        S::describe(self)
    }
}

impl<S: Signal> Signal for Arc<S> {
    fn describe(&self) -> Foreign<'_> {
        S::describe(self)
    }
}

impl<S: ForeignStream> ForeignStream for &S {
    fn cudarc(&self, seal: &Foreign<'_>) -> Option<Arc<CudaStream>> {
        S::cudarc(self, seal)
    }
}

/// What is known of a foreign stream or event.
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Foreign<'a> {
    /// The family of the drivers that can wait for it. See `ContextCalls::family`.
    pub(crate) family: usize,
    /// The context that it belongs to, or `None` for a raw handle, which does not tell.
    pub(crate) context: Option<Context>,
    pub(crate) handle: Handle<'a>,
}

/// The borrowed handle of a foreign stream or event.
#[derive(Clone, Copy)]
pub(crate) enum Handle<'a> {
    Stream(StreamRef<'a>),
    Event(EventRef<'a>),
}

impl<'a> Foreign<'a> {
    /// Returns the handle, if `driver` can wait for it. A stream must be of the driver's context,
    /// while an event may be of any context of its family.
    pub(crate) fn handle_for(&self, driver: &dyn Driver) -> Result<Handle<'a>> {
        driver.require_family(self.family)?;
        let elsewhere = self.context.is_some_and(|its| its != driver.context());
        if elsewhere && matches!(self.handle, Handle::Stream(_)) {
            return Err(Error::invalid(
                "the stream belongs to another context; use that context's `Gpu`, or an event",
            ));
        }
        Ok(self.handle)
    }

    /// Returns the handle, if it is a stream of `driver`'s context.
    pub(crate) fn stream_in(&self, driver: &dyn Driver) -> Result<StreamRef<'a>> {
        match self.handle_for(driver)? {
            Handle::Stream(stream) => Ok(stream),
            Handle::Event(_) => Err(Error::invalid("a stream is needed here, not an event")),
        }
    }
}

impl dyn Driver {
    /// Takes over a foreign stream of this context, and returns it with its id. The result keeps
    /// `owner`, and so the stream, alive.
    pub(crate) fn adopt_stream(
        &self,
        owner: impl ForeignStream + Send + Sync + 'static,
    ) -> Result<(Stream, u64)> {
        let foreign = owner.describe();
        let stream = foreign.stream_in(self)?;
        if stream.is_per_thread() {
            return Err(Error::invalid(
                "the per-thread stream is another stream on each thread, so it cannot be a queue; \
                 pass it to `Gpu::when` or `Submission::join` on the thread that launched",
            ));
        }
        let _bound = Bound::new(self)?;
        self.refuse_capturing(stream)?;
        let raw = stream.raw();
        let id = self.stream_id(stream)?;
        let mut adopted = Stream::created(raw, owner.cudarc(&foreign));
        adopted.adopted = true;
        if adopted.cudarc.is_none() {
            let context = self.real().ok().map(|real| real.cudarc());
            // SAFETY: `Stream::release` keeps the owner for as long as this view lives.
            adopted.cudarc =
                context.map(|context| unsafe { context.wrap_borrowed_stream(raw as _) });
            adopted.owner = Some(Box::new(owner));
        }
        Ok((adopted, id))
    }
}
