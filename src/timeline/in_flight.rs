//! A submission that is on the device, and the resources that it holds.
//!
//! The submission, and not its future, keeps the work's memory alive. That is why dropping or
//! forgetting a future is safe.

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

/// How a submission uses a resource. `Write` is the greater, and includes reading.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Something that a submission keeps alive until the device has finished with it. Dropping a
/// resource must never block, because the poller or a worker may do it.
pub(crate) trait Resource: Send + Sync {
    /// Gives up a submission's reference, once the submission has finished.
    fn release(self: Arc<Self>) {}

    /// Notes that a submission which uses the resource with this `access` fails if any of `sources`
    /// does. Sources are collectives, or work on other `Gpu`s.
    fn depend_on(&self, _sources: &[Point], _access: Access) {}

    /// Notes that work with this `access` cannot be proved to have finished. The resource must then
    /// never be freed, and must refuse any conflicting access with `cause`.
    fn leak(&self, _engine: &Engine, _cause: &Error, _access: Access) {}
}

/// The resources of one submission. The first few need no allocation.
pub(crate) type Held = SmallVec<[(Arc<dyn Resource>, Access); 6]>;

/// Who wants to know how a submission ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interest {
    /// A future exists for the submission.
    Awaited,
    /// The future was dropped before the work ended.
    Cancelled,
    /// The caller got an error instead of a future.
    Rejected,
}

/// A submission that has been committed, and is not yet settled or given up.
pub(crate) struct InFlight {
    /// Marks the end of the work. A thread that queries it clones the `Arc`, which keeps the event
    /// from being reused meanwhile.
    pub(crate) event: Arc<Event>,
    /// Whether `event` has been recorded. If not, it would read as complete, so nobody may query it
    /// until the poller has recorded it.
    pub(crate) recorded: bool,
    pub(crate) held: Held,
    /// The collectives, and the work on other `Gpu`s, whose failure also fails this submission.
    pub(crate) sources: Box<[Point]>,
    /// The submission's share of the launch queue, which is returned when it ends.
    pub(crate) charge: Charge,
    /// A hash of the commands, which is equal for submissions that should take equally long.
    pub(crate) kind: u64,
    pub(crate) submitted: Nanos,
    pub(crate) trace: Trace,
    pub(crate) interest: Interest,
    /// The id of the submission's first watcher, or zero if it has none. Later watchers wait in the
    /// timeline's map.
    pub(crate) watcher: u64,
    /// The first watcher's waker.
    pub(crate) waker: Option<Waker>,
}
