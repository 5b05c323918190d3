//! Streams and events that belong to other code.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::{Bound, Context, Driver, EventRef, Stream, StreamRef};
use crate::{Error, Result};

/// An event or a stream that [`Gpu::when`](crate::Gpu::when) can wait for.
///
/// This trait is sealed. It covers cudarc's `CudaEvent` and `CudaStream`,
/// [`RawEvent`](crate::RawEvent), [`RawStream`](crate::RawStream), the simulator's events and
/// streams, and references and `Arc`s of all these.
pub trait Signal {
    #[doc(hidden)]
    fn describe(&self) -> Foreign<'_>;

    /// Gives up a value that is the only handle to its event. Any other is given back.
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

/// A stream that belongs to other code: every [`Signal`] that is not an event.
///
/// This trait is sealed.
pub trait ForeignStream: Signal {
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
    pub(crate) family: usize,
    /// Unknown for a raw handle.
    pub(crate) context: Option<Context>,
    pub(crate) handle: Handle<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Handle<'a> {
    Stream(StreamRef<'a>),
    Event(EventRef<'a>),
}

impl<'a> Foreign<'a> {
    /// The handle, if `driver` can wait for it. An event may be of any context.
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

    /// The stream, if it is of `driver`'s context.
    pub(crate) fn stream_in(&self, driver: &dyn Driver) -> Result<StreamRef<'a>> {
        match self.handle_for(driver)? {
            Handle::Stream(stream) => Ok(stream),
            Handle::Event(_) => Err(Error::invalid("a stream is needed here, not an event")),
        }
    }
}

impl dyn Driver {
    /// Keeps a stream of this context, and returns it with its id.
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
            adopted.cudarc = context.map(|it| unsafe { it.wrap_borrowed_stream(raw as _) });
            adopted.owner = Some(Box::new(owner));
        }
        Ok((adopted, id))
    }
}
