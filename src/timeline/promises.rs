//! Work that has its place in the order before it is on a stream, and the timelines that the host
//! advances for it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::point::Point;
use super::state::{Kind, Progress, Timeline};
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Result};

impl Timeline {
    /// Makes all up to `position` done, on a timeline that has no submissions.
    pub(crate) fn reach(&self, position: u64) {
        if self.progress.publish(position) {
            self.wake_watchers(position);
        }
    }

    /// Fails if its unfinished positions are on no stream, so that the device cannot wait for them.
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

    /// Fails all of it that is not done.
    pub(crate) fn fail(&self, cause: Error) {
        self.progress.failure.get_or_init(|| cause);
        self.wake_watchers(u64::MAX);
    }
}

/// The error for a use of memory that has been promised.
pub(crate) fn unissued() -> Error {
    let message = "a collective whose future was dropped has yet to be issued with this buffer; \
                   run any closure on its queue first";
    Error::new(ErrorKind::Busy, message)
}

/// The latest promise of each communicator on one `Gpu`.
pub(crate) struct Promises {
    /// Spares all other programs the lock.
    were_made: AtomicBool,
    /// A communicator has joined, so the collectives' kernels have nothing left to load.
    pub(crate) kernels_are_loaded: AtomicBool,
    latest: Mutex<Vec<Latest>>,
}

struct Latest {
    /// What it will be issued on.
    queue: Weak<Timeline>,
    promise: Point,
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

    /// Returns those that must be kept before this one.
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

    /// Those that a new submission on `queue` comes after. All wait for those of a communicator that
    /// has failed, as its user may well go on to write their buffers.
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
