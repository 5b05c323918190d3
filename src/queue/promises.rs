//! Ordering a queue's submissions with its NCCL collectives.
//!
//! A collective takes its place in the queue's order when it is called, but its communicator's
//! thread puts it on the stream later. In between, it is a *promise*. A new submission waits until
//! the promises before it have been kept, and the communicator's thread keeps each with
//! `keep_promise`.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use futures::FutureExt;

use super::Queue;
use super::admission::{Admission, Destination};
use crate::Result;
use crate::encode::Encoder;
use crate::runtime::Phase;
use crate::timeline::{Label, Point, Watcher};

/// The promises that a submission must wait for. `None` until the first poll lists them, so that
/// collectives called after that do not delay it.
#[derive(Default)]
pub(super) struct EarlierPromises(Option<Vec<Watcher>>);

impl EarlierPromises {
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
    /// Returns the promises of collectives that must be issued before a new submission.
    pub(super) fn promises(&self) -> Vec<Point> {
        self.0.pools.promises.on(self.timeline())
    }

    /// Waits for room, opens a submission for the oldest promise, and passes it to `issue`.
    ///
    /// One of the crate's own threads polls this future, so `issue` may block.
    pub(crate) async fn keep_promise<T>(
        &self,
        label: Label,
        issue: impl FnOnce(Encoder) -> Result<T>,
    ) -> Result<T> {
        let mut admission = Admission::new(Destination::Queue(self.clone()), Phase::Closed);
        admission.label = label;
        // This is the oldest promise. Waiting for the queue's promises would wait for itself.
        admission.promises = EarlierPromises(Some(Vec::new()));
        let mut admitted = poll_fn(|cx| admission.poll(cx)).await?;
        admitted.turn.offload();
        let mut encoder = Encoder::live(self.timeline(), admitted.turn, admitted.trace)?;
        encoder.keeps_promise = true;
        issue(encoder)
    }
}
