//! Handles to the driver's objects.
//!
//! Each object is owned by one value, which the driver's `destroy` call consumes, or is borrowed
//! for a lifetime. So every handle that a call is given is live.
//!
//! No handle destroys its object when it is dropped. Destroying needs a bound context and may wait
//! for the driver's lock, so owners send their handles to one of the crate's threads.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};

use super::Image;

/// An address in the space that the host and the device share.
pub(crate) type Address = u64;

/// A `CUcontext`, or a simulated context. Zero stands for no context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Context(pub(crate) usize);

/// Code that the driver has compiled, and that is in no context yet.
pub(crate) struct Library {
    /// The `CUlibrary`, or zero while the driver has not been given the image.
    pub(super) raw: usize,
    pub(super) image: Image,
    /// Where the driver's compiler writes its errors, for as long as the library lives.
    pub(super) log: Vec<u8>,
}

impl Library {
    pub(super) fn new(image: Image) -> Self {
        Self {
            raw: 0,
            image,
            log: Vec::new(),
        }
    }
}

/// A library's code in one context.
pub(crate) struct Module {
    pub(super) raw: usize,
    pub(super) library: Library,
}

impl Module {
    /// Wraps a loaded module, and frees the library's image, which the driver has copied.
    pub(super) fn new(raw: usize, mut library: Library) -> Self {
        library.image.0 = Vec::new();
        Self { raw, library }
    }
}

/// A share of the device's multiprocessors. Streams that are made in it run their kernels only
/// there.
pub(crate) struct GreenContext {
    pub(super) raw: usize,
    pub(crate) multiprocessors: u32,
}

/// The commands that a stream capture collected: a `CUgraph`.
pub(crate) struct Capture(pub(super) usize);

/// One command of a capture. The handle is valid for as long as the capture is.
#[derive(Clone, Copy)]
pub(crate) struct Node(pub(super) usize);

/// A capture in the form that can be launched: a `CUgraphExec`.
pub(crate) struct Graph {
    pub(super) raw: usize,
    pub(crate) nodes: usize,
    /// How many of the nodes are kernels.
    pub(crate) kernels: usize,
}

/// A graph of kernels in a straight line, any of which can be changed between launches.
pub(crate) struct Chain {
    /// Kept because `nodes` are valid only for as long as their capture is.
    pub(super) capture: Capture,
    pub(super) graph: Graph,
    pub(super) nodes: Vec<Node>,
    /// The `CUcontext` of the green context that the kernels run in, or zero for the whole device.
    pub(super) context: usize,
}

/// A `CUevent`, and whatever keeps it alive.
pub(crate) struct Event(pub(super) usize, pub(super) EventOwner);

/// Who destroys an event, and who may record it.
pub(super) enum EventOwner {
    /// The crate created the event, and destroys it.
    Ours,
    /// cudarc owns the event, and is about to record it.
    Recorder { _event: Arc<CudaEvent> },
    /// A user has handed over the only handle to the event, so nobody records it again.
    Given { _value: Arc<dyn Send + Sync> },
}

impl Event {
    /// Wraps a new, timed event that cudarc is about to record. Until then, a query says that it is
    /// pending.
    pub(crate) fn awaiting_record(event: Arc<CudaEvent>) -> Self {
        Self(
            event.cu_event() as usize,
            EventOwner::Recorder { _event: event },
        )
    }

    /// Wraps an event that `value` owns.
    ///
    /// # Safety
    ///
    /// The event must be live for as long as `value` is.
    pub(crate) unsafe fn given(raw: usize, value: Arc<dyn Send + Sync>) -> Self {
        Self(raw, EventOwner::Given { _value: value })
    }

    /// Returns whether the crate created the event, and so may record it again.
    pub(crate) fn is_ours(&self) -> bool {
        matches!(self.1, EventOwner::Ours)
    }

    pub(crate) fn borrow(&self) -> EventRef<'_> {
        EventRef(self.0, PhantomData)
    }
}

/// An event that someone else keeps alive for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct EventRef<'a>(pub(super) usize, PhantomData<&'a ()>);

impl EventRef<'_> {
    pub(crate) fn raw(self) -> usize {
        self.0
    }

    /// # Safety
    ///
    /// The event is live for the lifetime.
    pub(crate) unsafe fn new(raw: usize) -> Self {
        Self(raw, PhantomData)
    }
}

/// A stream that we created or adopted.
pub(crate) struct Stream {
    pub(super) raw: usize,
    /// cudarc's view of the stream. A simulated stream has none.
    pub(crate) cudarc: Option<Arc<CudaStream>>,
    /// Whether other code created the stream, in which case the crate must not destroy it.
    pub(crate) adopted: bool,
    /// The green context that the crate made the stream in, if any.
    pub(super) green: Option<usize>,
    /// What keeps an adopted stream alive, unless cudarc's view does.
    pub(super) owner: Option<Box<dyn Send + Sync>>,
}

impl Stream {
    pub(super) fn created(raw: usize, cudarc: Option<Arc<CudaStream>>) -> Self {
        Self {
            raw,
            cudarc,
            adopted: false,
            green: None,
            owner: None,
        }
    }

    /// Returns a placeholder for an owner that never enqueues anything.
    pub(crate) fn none() -> Self {
        Self {
            adopted: true,
            ..Self::created(0, None)
        }
    }

    pub(crate) fn borrow(&self) -> StreamRef<'_> {
        StreamRef(self.raw, PhantomData)
    }

    /// Returns whether other code still holds a clone of cudarc's view of the stream.
    pub(crate) fn is_lent(&self) -> bool {
        self.cudarc
            .as_ref()
            .is_some_and(|view| Arc::strong_count(view) > 1)
    }

    /// Lets go of an adopted stream.
    ///
    /// If other code has a clone of the view that the crate made, dropping the owner would leave
    /// that clone dangling. The owner is then leaked, and this returns `false`.
    pub(crate) fn release(self) -> bool {
        let cloned = |view| Arc::into_inner(view).is_none();
        let leak = self.cudarc.is_some_and(cloned) && self.owner.is_some();
        if leak {
            std::mem::forget(self.owner);
        }
        !leak
    }
}

/// A stream that someone else keeps alive for `'a`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamRef<'a>(pub(super) usize, PhantomData<&'a ()>);

impl StreamRef<'_> {
    /// `CU_STREAM_PER_THREAD`. The handles below it are the null stream and `CU_STREAM_LEGACY`.
    const PER_THREAD: usize = 2;

    /// # Safety
    ///
    /// The stream is live for the lifetime.
    pub(crate) unsafe fn new(raw: usize) -> Self {
        Self(raw, PhantomData)
    }

    pub(crate) fn raw(self) -> usize {
        self.0
    }

    /// Returns whether this is the per-thread handle, which names a different stream on each
    /// thread.
    pub(crate) fn is_per_thread(self) -> bool {
        self.0 == Self::PER_THREAD
    }

    /// Returns whether this is one of the default handles, which name a different stream in each
    /// context.
    pub(crate) fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD
    }
}
