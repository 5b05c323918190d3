//! A queue's side of work that was promised.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use futures::FutureExt;

use super::Queue;
use super::admission::{Admission, Destination};
use crate::Result;
use crate::encode::Encoder;
use crate::runtime::Phase;
use crate::timeline::{Label, Point, Watcher};

/// The promises that a submission comes after. They are listed at its first poll.
#[derive(Default)]
pub(super) struct Awaited(Option<Vec<Watcher>>);

impl Awaited {
    pub(super) fn poll(&mut self, queue: &Queue, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let promised = || queue.promises().into_iter().map(Watcher::new).collect();
        let promises = self.0.get_or_insert_with(promised);
        while let Some(promise) = promises.last_mut() {
            ready!(promise.poll_unpin(cx))?;
            promises.pop();
        }
        Poll::Ready(Ok(()))
    }
}

impl Queue {
    /// What must be issued before a new submission.
    pub(super) fn promises(&self) -> Vec<Point> {
        self.0.pools.promises.on(self.timeline())
    }

    /// Waits for room, and opens a submission for the oldest promise. It is polled on one of our
    /// threads, so `issue` may block.
    pub(crate) async fn keep_promise<T>(
        &self,
        label: Label,
        issue: impl FnOnce(Encoder) -> Result<T>,
    ) -> Result<T> {
        let mut admission = Admission::new(Destination::Queue(self.clone()), Phase::Closed);
        admission.label = label;
        admission.promises = Awaited(Some(Vec::new()));
        let mut admitted = poll_fn(|cx| admission.poll(cx)).await?;
        admitted.turn.offload();
        let mut encoder = Encoder::live(self.timeline(), admitted.turn, admitted.trace)?;
        encoder.keeps_promise = true;
        issue(encoder)
    }
}
