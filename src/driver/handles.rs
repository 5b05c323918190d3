//! The driver's objects.
//!
//! Each is owned by one value, which the driver's `destroy` call consumes, or borrowed for a
//! lifetime. So every handle that a call is given is live. None has a destructor, because
//! destroying needs the context bound and may wait for the driver's lock: owners send them to one
//! of our threads.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Context(pub(crate) usize);

pub(crate) struct Module(pub(super) usize);

/// Some of the device's multiprocessors. Its streams run their kernels only there.
pub(crate) struct GreenContext {
    pub(super) raw: usize,
    pub(crate) multiprocessors: u32,
}

/// The commands that a stream capture collected.
pub(crate) struct Capture(pub(super) usize);

/// One command of a capture. It lives as long as that does.
#[derive(Clone, Copy)]
pub(crate) struct Node(pub(super) usize);

/// A capture in the form that can be launched.
pub(crate) struct Graph {
    pub(super) raw: usize,
    pub(crate) nodes: usize,
    /// How many of the nodes are kernels.
    pub(crate) kernels: usize,
}

/// With its owner, if it is cudarc's.
pub(crate) struct Event(pub(super) usize, pub(super) Option<Arc<CudaEvent>>);

impl Event {
    /// A new, timed event that cudarc is about to record. Until then it counts as pending.
    pub(crate) fn awaiting_record(event: Arc<CudaEvent>) -> Self {
        Self(event.cu_event() as usize, Some(event))
    }

    pub(crate) fn borrow(&self) -> EventRef<'_> {
        EventRef(self.0, PhantomData)
    }
}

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
    /// cudarc's view of it, unless it is simulated.
    pub(crate) cudarc: Option<Arc<CudaStream>>,
    pub(crate) adopted: bool,
    /// The green context that we made it in.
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

    /// Stands for no stream in particular. Nothing is enqueued on it.
    pub(crate) fn none() -> Self {
        Self {
            adopted: true,
            ..Self::created(0, None)
        }
    }

    pub(crate) fn borrow(&self) -> StreamRef<'_> {
        StreamRef(self.raw, PhantomData)
    }

    /// Drops an adopted stream. Returns `false` if its owner had to be leaked instead, because
    /// someone has a clone of our view, which would dangle.
    pub(crate) fn release(self) -> bool {
        let cloned = |view| Arc::into_inner(view).is_none();
        let leak = self.cudarc.is_some_and(cloned) && self.owner.is_some();
        if leak {
            std::mem::forget(self.owner);
        }
        !leak
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamRef<'a>(pub(super) usize, PhantomData<&'a ()>);

impl StreamRef<'_> {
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

    /// Whether it names another stream on each thread.
    pub(crate) fn is_per_thread(self) -> bool {
        self.0 == Self::PER_THREAD
    }

    /// Whether it names another stream in each context.
    pub(crate) fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD
    }
}
