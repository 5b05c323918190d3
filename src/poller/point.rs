//! A point in a lane, and waiting for it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::lane::Advice;
use super::{Engine, Lane};
use crate::driver::Stream;
use crate::sync::yield_once;
use crate::{Error, Result};

/// The end of one submission, and so of all before it on its lane.
#[derive(Clone)]
pub(crate) struct Point {
    lane: Arc<Lane>,
    position: u64,
}

impl Point {
    pub(super) fn new(lane: Arc<Lane>, position: u64) -> Self {
        Self { lane, position }
    }

    /// The end of all that has been submitted to `lane`.
    pub(crate) fn end_of(lane: &Arc<Lane>) -> Self {
        Self::new(Arc::clone(lane), lane.last())
    }

    pub(crate) fn lane(&self) -> &Arc<Lane> {
        &self.lane
    }

    /// How the work ended, if it has.
    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        if self.lane.is_done(self.position) {
            return Some(Ok(()));
        }
        self.lane.engine().failure().cloned().map(Err)
    }

    /// Notes that the work's future was dropped unfinished.
    pub(crate) fn cancel(&self) {
        if !self.lane.is_done(self.position) {
            self.lane.cancel(self.position);
        }
    }

    /// Makes `stream` wait on the device for this point. Returns whether that took a command.
    ///
    /// # Safety
    ///
    /// `stream` is live, and `engine`'s context is bound.
    pub(crate) unsafe fn order_before(&self, stream: Stream, engine: &Engine) -> Result<bool> {
        if self.lane.engine().driver().family() != engine.driver().family() {
            return Err(Error::invalid(
                "work cannot be ordered between a simulator and anything outside it",
            ));
        }
        if let Some(outcome) = self.outcome() {
            return outcome.map(|()| false);
        }
        // SAFETY: the caller's promise.
        unsafe { self.lane.order_before(self.position, stream, engine) }.map(|()| true)
    }
}

/// A future that resolves when a point is reached, and again whenever it is polled after that.
pub(crate) struct Watcher {
    point: Point,
    /// Zero while the lane holds no waker for it.
    id: u64,
}

impl Watcher {
    pub(crate) fn new(point: Point) -> Self {
        Self { point, id: 0 }
    }

    pub(crate) fn point(&self) -> &Point {
        &self.point
    }
}

impl Future for Watcher {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { point, id } = &mut *self;
        if let Some(outcome) = point.outcome() {
            return Poll::Ready(outcome);
        }
        match point.lane.watch(point.position, id, cx.waker()) {
            Advice::Over => {}
            Advice::Sleep => return Poll::Pending,
            Advice::Check { event, burst } => {
                if !point.lane.check(point.position, *id, event, burst) {
                    yield_once(cx);
                    return Poll::Pending;
                }
            }
        }
        // Without an outcome, the poller is settling it right now, and has the waker.
        point.outcome().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // The lane takes every waker out as a point is reached.
        if self.id != 0 && !self.point.lane.is_done(self.point.position) {
            self.point.lane.unwatch(self.point.position, self.id);
        }
    }
}
