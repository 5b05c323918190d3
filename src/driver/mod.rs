//! The thin, unsafe boundary to the device. All policy and checking sits above it.

pub(crate) mod cuda;
mod foreign;
mod guard;
mod launch;
pub(crate) mod sim;

use std::any::Any;
use std::ffi::CStr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;

pub(crate) use foreign::{Foreign, Handle};
pub use foreign::{ForeignStream, RawEvent, RawStream, Signal};
pub(crate) use guard::{Bound, Relaxed, Saved};
pub use launch::{Dim, LaunchConfig};
pub(crate) use launch::{Extent, FunctionInfo, Params, TypeTag};

use crate::{Error, ErrorKind, Result};

/// An address in the space that the host and the device share.
pub(crate) type Address = u64;

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) struct $name(pub(crate) usize);
    )*};
}
handles!(Context, Event, Function, Graph, Module, Stream);

impl Stream {
    /// Names another stream on each thread.
    pub(crate) const PER_THREAD: Self = Self(2);
}

/// A stream, with cudarc's view of it unless it is simulated.
#[derive(Clone)]
pub(crate) struct SharedStream {
    pub(crate) raw: Stream,
    pub(crate) cudarc: Option<Arc<CudaStream>>,
}

/// A `CUstreamCaptureMode`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CaptureMode(pub(crate) u32);

impl CaptureMode {
    pub(crate) const GLOBAL: Self = Self(0);
    pub(crate) const RELAXED: Self = Self(2);
}

/// Stores `pattern`, of 1, 2 or 4 bytes, at `count` addresses that are `stride` bytes apart.
#[derive(Clone, Copy)]
pub(crate) struct Fill<'a> {
    pub(crate) start: Address,
    pub(crate) pattern: &'a [u8],
    pub(crate) stride: usize,
    pub(crate) count: usize,
}

/// One context of a device.
///
/// Methods that take a handle or an address are `unsafe`, with one contract: each handle is live,
/// and all memory named stays valid until the device has finished with it. Calls are made under
/// [`Bound`], except `query` and `elapsed`, for which [`Relaxed`] is enough. Those marked
/// *blocks* are made only on our own threads, inside [`Driver::background`].
pub(crate) trait Driver: Any + Send + Sync {
    fn name(&self) -> &str;
    fn context(&self) -> Context;
    /// Drivers of one family can wait for each other's events.
    fn family(&self) -> usize;

    /// Makes `context` current on this thread, and returns the one that was.
    fn swap_context(&self, context: Context) -> Result<Context>;
    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode;
    /// Runs `calls` for one of our own threads. Never returns once the process is exiting.
    fn background(&self, calls: &mut dyn FnMut());
    /// Announces that one of our threads is about to wake a task. A virtual clock waits for it.
    fn expect_wake(&self) {}
    /// Keeps the context for good, because work may still be running in it.
    fn abandon(&self) {}

    /// *Blocks* now and then, unless it follows `destroy_stream`.
    fn create_stream(&self, high_priority: bool) -> Result<SharedStream>;
    unsafe fn destroy_stream(&self, stream: SharedStream) -> Result<()>;
    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool>;

    fn create_event(&self, timed: bool) -> Result<Event>;
    unsafe fn destroy_event(&self, event: Event) -> Result<()>;
    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()>;
    unsafe fn wait(&self, stream: Stream, event: Event) -> Result<()>;
    unsafe fn query(&self, event: Event) -> Result<bool>;
    unsafe fn elapsed(&self, start: Event, end: Event) -> Result<Duration>;

    unsafe fn allocate(&self, bytes: usize, stream: Stream) -> Result<Address>;
    unsafe fn free(&self, address: Address, stream: Stream) -> Result<()>;
    /// Returns cached device memory to the system. *Blocks.*
    unsafe fn trim(&self, freed_on: Stream) -> Result<()>;
    /// *Blocks.*
    fn allocate_pinned(&self, bytes: usize) -> Result<Address>;
    /// *Blocks.*
    unsafe fn free_pinned(&self, address: Address) -> Result<()>;
    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: Stream) -> Result<()>;
    unsafe fn fill(&self, fill: Fill<'_>, stream: Stream) -> Result<()>;

    /// Compiles CUDA C to an image for `load`. *Blocks.*
    fn compile(&self, source: &CStr, options: &[String]) -> Result<Vec<u8>>;
    /// Loads a whole image, or text that ends with a NUL, and warms its kernels. *Blocks.*
    unsafe fn load(&self, image: &[u8]) -> Result<Module>;
    /// *Blocks.*
    unsafe fn unload(&self, module: Module) -> Result<()>;
    unsafe fn function(&self, module: Module, name: &CStr) -> Result<Function>;
    unsafe fn describe(&self, function: Function) -> Result<FunctionInfo>;
    unsafe fn launch(
        &self,
        function: Function,
        config: &LaunchConfig,
        params: &Params,
        stream: Stream,
    ) -> Result<()>;

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()>;
    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph>;
    /// Turns a captured graph into one that can be launched, and destroys it. *Blocks.*
    unsafe fn instantiate(&self, captured: Graph) -> Result<Graph>;
    unsafe fn discard_capture(&self, captured: Graph) -> Result<()>;
    unsafe fn launch_graph(&self, graph: Graph, stream: Stream) -> Result<()>;
    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()>;
}

impl dyn Driver {
    pub(crate) fn downcast<D: Driver>(&self) -> Option<&D> {
        (self as &dyn Any).downcast_ref()
    }

    /// The real driver, which all that meets cudarc needs.
    pub(crate) fn real(&self) -> Result<&cuda::Cuda> {
        self.downcast().ok_or_else(|| {
            let message = "the simulator has no cudarc context or stream; this needs a real GPU";
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// Runs `calls` on one of our own threads, with the context bound. If binding fails, the
    /// calls still run and report their own errors.
    pub(crate) fn in_background<T>(&self, calls: impl FnOnce() -> T) -> T {
        let (mut calls, mut result) = (Some(calls), None);
        self.background(&mut || {
            let _bound = Bound::new(self);
            result = calls.take().map(|calls| calls());
        });
        result.expect("the driver runs the calls")
    }

    /// Makes `waiter` wait for all that is now enqueued on `stream`.
    ///
    /// # Safety
    ///
    /// Both streams are live, and `stream` belongs to this context, which is bound.
    pub(crate) unsafe fn order(&self, stream: Stream, waiter: Stream) -> Result<()> {
        let event = self.create_event(false)?;
        // SAFETY: the caller vouches for the streams. The event is ours, and the driver keeps
        // what the wait needs of it after it is destroyed.
        unsafe {
            let ordered = self
                .record(event, stream)
                .and_then(|()| self.wait(waiter, event));
            ordered.and(self.destroy_event(event))
        }
    }

    /// Fails if `stream` is being captured, as anything recorded on it would join the graph.
    ///
    /// # Safety
    ///
    /// The stream is live.
    pub(crate) unsafe fn refuse_capturing(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        if unsafe { self.is_capturing(stream) }? {
            return Err(Error::invalid(
                "the work is being captured into a graph, so it is not running; \
                 end the capture first",
            ));
        }
        Ok(())
    }
}

/// Reads the answer to an event query. Only "not ready" means pending.
fn query_outcome(code: u32) -> Result<bool> {
    const NOT_READY: u32 = 600;
    match code {
        0 => Ok(true),
        NOT_READY => Ok(false),
        _ => Err(Error::driver("cuEventQuery", code)),
    }
}
