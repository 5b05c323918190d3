//! The end of some work, and whether that work can be trusted.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::point::{Point, Watcher};
use super::state::Timeline;
use crate::Result;

/// A future for the end of some work, which also waits for the work's *sources*, and fails if any
/// of them does.
///
/// Sources are collectives, or work on other `Gpu`s, whose output the work uses. The work's own
/// event can report success although a source has failed.
pub(crate) struct Completion {
    own: Watcher,
    sources: Box<[Watcher]>,
}

impl Completion {
    pub(crate) fn new(own: Point, sources: &[Point]) -> Self {
        Self {
            own: Watcher::new(own),
            sources: sources.iter().cloned().map(Watcher::new).collect(),
        }
    }

    /// Returns the completion of all work that is now in flight on `timeline`.
    pub(crate) fn of_all(timeline: &Arc<Timeline>) -> Self {
        let state = timeline.state.lock();
        let mut sources = Vec::new();
        if state.last_with_sources >= state.first() {
            sources.extend(state.in_flight.iter().flat_map(|it| it.sources.clone()));
        }
        let own = timeline.point(state.last);
        drop(state);
        Self::new(own, &sources)
    }

    pub(crate) fn own(&self) -> &Point {
        self.own.point()
    }

    /// The points of the sources, and then the work's own point.
    pub(crate) fn points(&self) -> impl Iterator<Item = &Point> {
        self.sources.iter().chain([&self.own]).map(Watcher::point)
    }

    /// Whether the work and all its sources are done. Fails if any of them has failed.
    pub(crate) fn is_done(&self) -> Result<bool> {
        let mut done = true;
        for point in self.points() {
            done &= point.outcome().transpose()?.is_some();
            // A caller that asks without awaiting will probably ask again, and only the poller can
            // change the answer.
            point.hurry();
        }
        Ok(done)
    }
}

impl Clone for Completion {
    fn clone(&self) -> Self {
        let again = |watcher: &Watcher| Watcher::new(watcher.point().clone());
        Self {
            own: again(&self.own),
            sources: self.sources.iter().map(again).collect(),
        }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    /// Polls every watcher, and not only the first that is pending, so that a failure of any is
    /// seen at once.
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut done = Pin::new(&mut self.own).poll(cx)?.is_ready();
        for source in &mut self.sources {
            done &= Pin::new(source).poll(cx)?.is_ready();
        }
        if done {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }
}
