//! cudarc's streams and events, and raw ones, as things to wait for.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, sys};

use crate::driver::{Context, EventKeeper, EventRef, Foreign, Handle, StreamRef};
use crate::{ForeignStream, Signal};

/// A raw `CUevent` that other code owns, as a [`Signal`] to wait for.
///
/// # Examples
///
/// ```no_run
/// # fn start_decoding() -> cuda_await::cudarc::driver::sys::CUevent { unimplemented!() }
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::open(0).await?;
/// // SAFETY: the decoder never destroys its event.
/// let decoded = unsafe { cuda_await::RawEvent::new(start_decoding()) };
/// gpu.when(&decoded, ()).await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct RawEvent(usize);

impl RawEvent {
    /// Wraps an event, without taking ownership of it. See [`RawEvent`] for an example.
    ///
    /// # Safety
    ///
    /// The event must be live whenever this value is used.
    pub unsafe fn new(event: sys::CUevent) -> Self {
        Self(event as usize)
    }
}

/// A raw `CUstream` that other code owns, as a [`ForeignStream`].
///
/// The handles of the legacy and the per-thread default streams are allowed.
///
/// # Examples
///
/// ```no_run
/// # fn stream_of_the_decoder() -> cuda_await::cudarc::driver::sys::CUstream { unimplemented!() }
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::open(0).await?;
/// // SAFETY: the stream is of this context, and the decoder never destroys it.
/// let stream = unsafe { cuda_await::RawStream::new(stream_of_the_decoder()) };
/// gpu.when(&stream, ()).await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct RawStream(usize);

impl RawStream {
    /// Wraps a stream, without taking ownership of it. See [`RawStream`] for an example.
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

/// Describes a stream or an event of the real driver, all of whose contexts are of family 0.
fn describe<'a>(context: Option<&CudaContext>, handle: Handle<'a>) -> Foreign<'a> {
    Foreign {
        family: 0,
        context: context.map(|context| Context(context.cu_ctx() as usize)),
        handle,
    }
}

pub(super) fn event_ref(event: &CudaEvent) -> EventRef<'_> {
    // SAFETY: the event is borrowed.
    unsafe { EventRef::new(event.cu_event() as usize) }
}

impl Signal for RawEvent {
    fn describe(&self) -> Foreign<'_> {
        // SAFETY: the promise of `new`.
        describe(None, Handle::Event(unsafe { EventRef::new(self.0) }))
    }
}

impl Signal for RawStream {
    fn describe(&self) -> Foreign<'_> {
        // SAFETY: the promise of `new`.
        describe(None, Handle::Stream(unsafe { StreamRef::new(self.0) }))
    }
}

impl Signal for CudaEvent {
    fn describe(&self) -> Foreign<'_> {
        describe(Some(self.context()), Handle::Event(event_ref(self)))
    }

    fn into_owner(self) -> Result<EventKeeper, Self> {
        Ok(EventKeeper(Box::new(self)))
    }
}

impl Signal for CudaStream {
    fn describe(&self) -> Foreign<'_> {
        // SAFETY: the stream is borrowed.
        let stream = unsafe { StreamRef::new(self.cu_stream() as usize) };
        describe(Some(self.context()), Handle::Stream(stream))
    }
}

impl ForeignStream for RawStream {}
impl ForeignStream for CudaStream {}

impl ForeignStream for Arc<CudaStream> {
    fn cudarc(&self, _: &Foreign<'_>) -> Option<Arc<CudaStream>> {
        Some(Arc::clone(self))
    }
}
