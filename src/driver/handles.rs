//! The driver's objects.
//!
//! Each is owned by one value, which the driver's `destroy` call consumes, or borrowed for a
//! lifetime. So every handle that a call is given is live. None has a destructor, because
//! destroying needs the context bound and may wait for the driver's lock: owners send them to one
//! of our threads.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};

use super::Image;

/// An address in the space that the host and the device share.
pub(crate) type Address = u64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Context(pub(crate) usize);

/// Code that the driver has compiled, and that is in no context yet.
pub(crate) struct Library {
    /// Zero while the driver has not been given the image.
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
    /// Frees the image, which the driver has copied.
    pub(super) fn new(raw: usize, mut library: Library) -> Self {
        library.image.0 = Vec::new();
        Self { raw, library }
    }
}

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

/// A graph of kernels in a straight line, any of which can be changed between launches.
pub(crate) struct Chain {
    /// Its nodes live as long as this does.
    pub(super) capture: Capture,
    pub(super) graph: Graph,
    pub(super) nodes: Vec<Node>,
    /// The green context that its kernels run in, as a context, or zero.
    pub(super) context: usize,
}

pub(crate) struct Event(pub(super) usize, pub(super) EventOwner);

pub(super) enum EventOwner {
    Ours,
    /// cudarc's, which is about to record it.
    Recorder {
        _event: Arc<CudaEvent>,
    },
    /// A value that a user has given up, so nobody records the event again.
    Given {
        _value: Arc<dyn Send + Sync>,
    },
}

impl Event {
    /// A new, timed event that cudarc is about to record. Until then it counts as pending.
    pub(crate) fn awaiting_record(event: Arc<CudaEvent>) -> Self {
        Self(
            event.cu_event() as usize,
            EventOwner::Recorder { _event: event },
        )
    }

    /// # Safety
    ///
    /// The event is live for as long as `value` is.
    pub(crate) unsafe fn given(raw: usize, value: Arc<dyn Send + Sync>) -> Self {
        Self(raw, EventOwner::Given { _value: value })
    }

    /// Whether we created it, and so may record it again.
    pub(crate) fn is_ours(&self) -> bool {
        matches!(self.1, EventOwner::Ours)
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

    /// Whether other code still has cudarc's view of it.
    pub(crate) fn is_lent(&self) -> bool {
        self.cudarc
            .as_ref()
            .is_some_and(|view| Arc::strong_count(view) > 1)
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
