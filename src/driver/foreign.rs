//! Streams and events that belong to other code.

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, sys};

use super::{Context, Driver, Event, Stream};
use crate::{Error, Result};

/// An event or a stream that [`Gpu::when`](crate::Gpu::when) can wait for.
///
/// This trait is sealed. It covers cudarc's `CudaEvent` and `CudaStream`, [`RawEvent`],
/// [`RawStream`], the simulator's events and streams, and references and `Arc`s of all these.
pub trait Signal {
    #[doc(hidden)]
    fn describe(&self) -> Foreign;
}

/// A stream that belongs to other code: every [`Signal`] that is not an event.
///
/// This trait is sealed.
pub trait ForeignStream: Signal {
    #[doc(hidden)]
    fn cudarc(&self, _: &Foreign) -> Option<Arc<CudaStream>> {
        None
    }
}

/// What is known of a foreign handle. It is live while what described it is borrowed.
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Foreign {
    pub(crate) family: usize,
    pub(crate) context: Option<Context>,
    pub(crate) handle: Handle,
}

#[derive(Clone, Copy)]
pub(crate) enum Handle {
    Stream(Stream),
    Event(Event),
}

impl Foreign {
    fn real(context: Option<sys::CUcontext>, handle: Handle) -> Self {
        Self {
            family: 0,
            context: context.map(|context| Context(context as usize)),
            handle,
        }
    }

    /// The handle, if `driver` can wait for it. An event may be of any context.
    pub(crate) fn handle_for(&self, driver: &dyn Driver) -> Result<Handle> {
        if self.family != driver.family() {
            return Err(Error::invalid(
                "work cannot be ordered between a simulator and anything outside it",
            ));
        }
        let elsewhere = self.context.is_some_and(|its| its != driver.context());
        if elsewhere && matches!(self.handle, Handle::Stream(_)) {
            return Err(Error::invalid(
                "the stream belongs to another context; use that context's `Gpu`, or an event",
            ));
        }
        Ok(self.handle)
    }

    /// The stream, if it is of `driver`'s context.
    pub(crate) fn stream_in(&self, driver: &dyn Driver) -> Result<Stream> {
        match self.handle_for(driver)? {
            Handle::Stream(stream) => Ok(stream),
            Handle::Event(_) => Err(Error::invalid("a stream is needed here, not an event")),
        }
    }
}

/// A raw `CUevent`, as a [`Signal`].
#[derive(Debug)]
pub struct RawEvent(usize);

impl RawEvent {
    /// Wraps an event, without taking ownership of it.
    ///
    /// # Safety
    ///
    /// The event must be live whenever this value is used.
    pub unsafe fn new(event: sys::CUevent) -> Self {
        Self(event as usize)
    }
}

/// A raw `CUstream`, as a [`ForeignStream`]. The legacy and per-thread handles are allowed.
#[derive(Debug)]
pub struct RawStream(usize);

impl RawStream {
    /// Wraps a stream, without taking ownership of it.
    ///
    /// # Safety
    ///
    /// The stream must belong to the context of the `Gpu` that it is used with, and be live
    /// whenever this value is used. An adopted stream must stay live until this crate drops the
    /// value: after its queue, its futures and all buffers used on it are gone. It must also
    /// outlive every clone of [`Submission::stream`](crate::Submission::stream).
    pub unsafe fn new(stream: sys::CUstream) -> Self {
        Self(stream as usize)
    }
}

impl Signal for RawEvent {
    fn describe(&self) -> Foreign {
        Foreign::real(None, Handle::Event(Event(self.0)))
    }
}

impl Signal for RawStream {
    fn describe(&self) -> Foreign {
        Foreign::real(None, Handle::Stream(Stream(self.0)))
    }
}

impl Signal for CudaEvent {
    fn describe(&self) -> Foreign {
        let event = Event(self.cu_event() as usize);
        Foreign::real(Some(self.context().cu_ctx()), Handle::Event(event))
    }
}

impl Signal for CudaStream {
    fn describe(&self) -> Foreign {
        let stream = Stream(self.cu_stream() as usize);
        Foreign::real(Some(self.context().cu_ctx()), Handle::Stream(stream))
    }
}

impl<S: Signal> Signal for &S {
    fn describe(&self) -> Foreign {
        S::describe(self)
    }
}

impl<S: Signal> Signal for Arc<S> {
    fn describe(&self) -> Foreign {
        S::describe(self)
    }
}

impl ForeignStream for RawStream {}
impl ForeignStream for CudaStream {}

impl ForeignStream for Arc<CudaStream> {
    fn cudarc(&self, _: &Foreign) -> Option<Arc<CudaStream>> {
        Some(Arc::clone(self))
    }
}

impl<S: ForeignStream> ForeignStream for &S {
    fn cudarc(&self, seal: &Foreign) -> Option<Arc<CudaStream>> {
        S::cudarc(self, seal)
    }
}
