//! A point in a timeline, and waiting for it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::crowd::Start;
use super::state::{Progress, Timeline};
use crate::Result;
use crate::driver::StreamRef;
use crate::runtime::Engine;

/// The end of one submission, and so of all before it on its timeline.
#[derive(Clone)]
pub(crate) struct Point {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) position: u64,
}

impl Timeline {
    pub(crate) fn point(self: &Arc<Self>, position: u64) -> Point {
        let timeline = Arc::clone(self);
        Point { timeline, position }
    }
}

impl Progress {
    /// Returns the point at `position`, or `None` if that position is done. Fails if the timeline
    /// is gone and the position was given up.
    pub(crate) fn unfinished(&self, position: u64) -> Result<Option<Point>> {
        let timeline = (!self.is_done(position)).then(|| self.timeline.upgrade());
        match (timeline.flatten(), self.failure()) {
            (Some(timeline), _) => Ok(Some(Point { timeline, position })),
            // Work in flight keeps its timeline alive, so this has ended one way or the other.
            (None, Some(cause)) if !self.is_done(position) => Err(cause.clone()),
            (None, _) => Ok(None),
        }
    }
}

impl Point {
    /// The end of all that has been submitted to `timeline`.
    pub(crate) fn end_of(timeline: &Arc<Timeline>) -> Self {
        Self {
            position: timeline.last(),
            timeline: Arc::clone(timeline),
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.timeline.progress.is_done(self.position)
    }

    /// How the work ended, or `None` if it is still pending.
    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        if self.is_done() {
            return Some(Ok(()));
        }
        self.timeline.progress.failure().cloned().map(Err)
    }

    /// Notes that the work's future was dropped unfinished.
    pub(crate) fn cancel(&self) {
        if !self.is_done() {
            self.timeline.cancel(self.position);
        }
    }

    /// Has the poller look for the end of the work, although nobody awaits it.
    pub(crate) fn hurry(&self) {
        if !self.is_done() {
            self.timeline.hurry(self.position);
        }
    }

    /// Notes that the work was asked to stop, and so will end sooner than its forecast says.
    pub(crate) fn expect_stop(&self) {
        self.timeline.expect_stop(self.position);
    }

    /// Makes a `stream` of other code's wait on the device for this point, as `order_own_stream` does.
    pub(crate) fn order_before(&self, stream: StreamRef<'_>, engine: &Arc<Engine>) -> Result<bool> {
        self.timeline.note_awaited_by_other_code();
        self.order_own_stream(stream, engine)
    }

    /// Makes `stream` wait on the device for this point. `engine` is the stream's, and its context
    /// must be bound.
    ///
    /// Returns whether the wait covers the whole submission. If the submission is still open, the
    /// wait covers only what it has enqueued so far.
    pub(crate) fn order_own_stream(
        &self,
        stream: StreamRef<'_>,
        engine: &Arc<Engine>,
    ) -> Result<bool> {
        let family = self.timeline.engine.driver().family();
        engine.driver().require_family(family)?;
        if let Some(outcome) = self.outcome() {
            return outcome.map(|()| true);
        }
        #[cfg(feature = "nccl")]
        self.timeline.require_stream()?;
        self.timeline.order_before(self.position, stream, engine)
    }
}

/// A future that resolves when a point is reached, and again whenever it is polled after that.
pub(crate) struct Watcher {
    point: Point,
    /// Names this watcher's waker in the timeline. It is zero until the timeline first sees the
    /// watcher.
    id: u64,
    /// Whether the last poll only yielded, to share a query with other tasks. See `crowd.rs`.
    yielded: bool,
}

impl Watcher {
    pub(crate) fn new(point: Point) -> Self {
        Self {
            point,
            id: 0,
            yielded: false,
        }
    }

    pub(crate) fn point(&self) -> &Point {
        &self.point
    }
}

impl Future for Watcher {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { point, id, yielded } = &mut *self;
        let is_first_poll = *id == 0 && !*yielded;
        if std::mem::take(yielded) && point.outcome().is_none() {
            point.timeline.check_ahead(point.position);
        }
        if point.outcome().is_none() {
            let start = if is_first_poll {
                point.timeline.start()
            } else {
                Start::Look
            };
            if start == Start::Yield {
                *yielded = true;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            point
                .timeline
                .watch(point.position, id, start == Start::Look, cx);
        }
        point.outcome().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // If the point is done, whoever settled it also takes the waker out.
        if self.id != 0 && !self.point.is_done() {
            self.point.timeline.unwatch(self.point.position, self.id);
        }
    }
}
