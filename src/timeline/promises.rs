//! Ordering work after collectives that are not yet on a stream.
//!
//! A collective takes its place in the order when it is called, but its communicator's thread
//! enqueues it later. In between, a *promise* stands for it: a position on a timeline that has no
//! stream, and that the communicator's thread advances with [`Timeline::reach`]. Buffers can be
//! marked with such a position, and tasks can watch it, as with any other. The device cannot wait
//! for it, so later submissions wait on the host, as futures, before they open.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::point::Point;
use super::state::{Kind, Progress, Timeline};
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Result};

impl Timeline {
    /// Makes all positions up to `position` done, and wakes their watchers. It is only for
    /// timelines that the host advances, which have no submissions.
    pub(crate) fn reach(&self, position: u64) {
        if self.progress.publish(position) {
            self.wake_watchers(position);
        }
    }

    /// Fails if this timeline's positions are on no stream, so that the device cannot wait for
    /// them.
    pub(super) fn require_stream(&self) -> Result<()> {
        match self.kind {
            Kind::Verdicts => Err(Error::new(
                ErrorKind::Busy,
                "the buffer has the output of a collective that may yet fail; await that first",
            )),
            Kind::Promises => Err(unissued()),
            Kind::Stream | Kind::Follower => Ok(()),
        }
    }

    /// Fails every position that is not done, now and in future, and wakes their watchers.
    pub(crate) fn fail(&self, cause: Error) {
        self.progress.failure.get_or_init(|| cause);
        self.wake_watchers(u64::MAX);
    }
}

/// The error for using a buffer that belongs to a collective which is not yet on its stream.
pub(crate) fn unissued() -> Error {
    let message = "a collective whose future was dropped has yet to be issued with this buffer; \
                   run any closure on its queue first";
    Error::new(ErrorKind::Busy, message)
}

/// The latest promise of each communicator on one `Gpu`.
pub(crate) struct Promises {
    /// Whether any promise was ever made. Programs without collectives then never take the lock.
    were_made: AtomicBool,
    /// Whether a communicator has connected to its peers, after which NCCL has no kernels left to
    /// load.
    pub(crate) kernels_are_loaded: AtomicBool,
    latest: Mutex<Vec<Latest>>,
}

struct Latest {
    /// The timeline on which the collective will be enqueued.
    queue: Weak<Timeline>,
    promise: Point,
    /// The results of the communicator's collectives, which show whether it has failed.
    verdicts: Arc<Progress>,
}

impl Promises {
    pub(crate) fn new() -> Self {
        Self {
            were_made: false.into(),
            kernels_are_loaded: false.into(),
            latest: Mutex::new(Vec::new()),
        }
    }

    /// Makes `promise` its communicator's latest. Returns the unfinished promises of other
    /// communicators, which must be enqueued before this one.
    pub(crate) fn add(
        &self,
        queue: &Arc<Timeline>,
        promise: Point,
        verdicts: &Timeline,
    ) -> Vec<Point> {
        self.were_made.store(true, Relaxed);
        let mut latest = self.latest.lock();
        latest.retain(|entry| {
            !entry.promise.is_done() && !Arc::ptr_eq(&entry.promise.timeline, &promise.timeline)
        });
        let earlier = latest.iter().map(|entry| entry.promise.clone()).collect();
        latest.push(Latest {
            queue: Arc::downgrade(queue),
            promise,
            verdicts: Arc::clone(verdicts.progress()),
        });
        earlier
    }

    /// Returns the promises that a new submission on `queue` must wait for.
    ///
    /// It waits for the promises of the same queue, and of any communicator that has failed.
    /// After a failure, the user may well go on to write the collective's buffers from any queue.
    pub(crate) fn on(&self, queue: &Arc<Timeline>) -> Vec<Point> {
        if !self.were_made.load(Relaxed) {
            return Vec::new();
        }
        let latest = self.latest.lock();
        let pending = latest
            .iter()
            .filter(|entry| entry.promise.outcome().is_none());
        let ahead = pending.filter(|entry| {
            entry.queue.as_ptr() == Arc::as_ptr(queue) || entry.verdicts.failure().is_some()
        });
        ahead.map(|entry| entry.promise.clone()).collect()
    }
}
