//! A submission that is on the device. It, and not the future, keeps the work's memory alive.

use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::point::Point;
use super::trace::Trace;
use crate::Error;
use crate::admission::Charge;
use crate::driver::Event;
use crate::runtime::Engine;
use crate::sync::Nanos;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Something that a submission keeps alive. Its drop never blocks.
pub(crate) trait Resource: Send + Sync {
    /// The submission has finished.
    fn release(self: Arc<Self>) {}

    /// A submission with this `access` fails if any of these `sources`, on other `Gpu`s, does.
    fn depend_on(&self, _sources: &[Point], _access: Access) {}

    /// Work with this `access` cannot be proved to have finished, so the resource must never be
    /// freed, and no access that conflicts may ever be allowed.
    fn leak(&self, _engine: &Engine, _cause: &Error, _access: Access) {}
}

pub(crate) type Held = SmallVec<[(Arc<dyn Resource>, Access); 6]>;

/// Who wants to know how a submission ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interest {
    Awaited,
    /// Its future was dropped.
    Cancelled,
    /// The caller got an error instead of a future.
    Rejected,
}

pub(crate) struct InFlight {
    /// Shared with whoever is asking about it, and reused only when nobody is.
    pub(crate) event: Arc<Event>,
    /// If recording the event failed, the poller tries again.
    pub(crate) recorded: bool,
    pub(crate) held: Held,
    /// The work on other `Gpu`s that it fails with.
    pub(crate) sources: Box<[Point]>,
    pub(crate) charge: Charge,
    /// Equal for submissions that should take equally long.
    pub(crate) kind: u64,
    pub(crate) submitted: Nanos,
    pub(crate) trace: Trace,
    pub(crate) interest: Interest,
    /// The id of the first watcher to come, or zero. Later ones wait in the timeline's map.
    pub(crate) watcher: u64,
    pub(crate) waker: Option<Waker>,
}
