//! Waiting for room and for the turn at a queue.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::{Queue, SharedQueues};
use crate::admission::{MOST_PLACES, Turn, Turns, Waiter};
use crate::runtime::{Coop, Phase};
use crate::timeline::{Label, Point, Trace};
use crate::{Error, Result};

pub(super) const LATE_LABEL: &str = "`label` was called after the future was first polled";

pub(super) enum Destination {
    Queue(Queue),
    /// A queue is chosen at the first poll, when the loads are current.
    Shared(Arc<SharedQueues>),
    Reached,
}

pub(super) struct Admission {
    pub(super) label: Label,
    /// The places that the closure asks for beforehand.
    pub(super) asked: usize,
    destination: Destination,
    /// The collectives that were called on its queue before its first poll, and are not issued.
    #[cfg(feature = "nccl")]
    pub(super) promises: super::promises::Awaited,
    coop: Coop,
    waiter: Waiter<Turns>,
    /// Present while it waits.
    trace: Option<Trace>,
}

/// A submission that may be opened.
pub(super) struct Admitted {
    pub(super) queue: Queue,
    pub(super) turn: Turn,
    pub(super) trace: Trace,
}

impl Admission {
    pub(super) fn new(destination: Destination, refused_from: Phase) -> Self {
        Self {
            label: Label::default(),
            asked: 0,
            destination,
            #[cfg(feature = "nccl")]
            promises: Default::default(),
            coop: Coop::default(),
            waiter: Waiter::until(refused_from),
            trace: None,
        }
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Admitted>> {
        // A task that always finds room must still let its worker's other tasks run.
        ready!(self.coop.poll(cx));
        let queue = match std::mem::replace(&mut self.destination, Destination::Reached) {
            Destination::Queue(queue) => queue,
            Destination::Shared(queues) => queues.least_loaded()?,
            Destination::Reached => panic!("a submission was polled after completion"),
        };
        if self.asked > 0 {
            Error::require_at_most("a submission's room", self.asked, MOST_PLACES)?;
        }
        let trace = self.trace.take();
        let mut trace = trace.unwrap_or_else(|| {
            Trace::new(
                queue.engine(),
                queue.name(),
                std::mem::take(&mut self.label),
            )
        });
        let Poll::Ready(turn) = self.poll_turn(&queue, cx) else {
            if queue.timeline().room().is_refused() {
                // The end of the queue's own work lets it in, and nobody may be awaiting that.
                Point::end_of(queue.timeline()).hurry();
            }
            (self.destination, self.trace) = (Destination::Queue(queue), Some(trace));
            return Poll::Pending;
        };
        trace.waited(queue.engine());
        let turn = turn.inspect_err(|_| trace.finish("rejected", 0))?;
        Poll::Ready(Ok(Admitted { queue, turn, trace }))
    }

    fn poll_turn(&mut self, queue: &Queue, cx: &mut Context<'_>) -> Poll<Result<Turn>> {
        #[cfg(feature = "nccl")]
        ready!(self.promises.poll(queue, cx))?;
        let room = queue.timeline().room();
        room.poll_turn(&mut self.waiter, self.asked, cx)
    }

    /// Gives the turn back, to ask for it again with the same place in line.
    pub(super) fn retry(&mut self, admitted: Admitted) {
        (self.destination, self.trace) = (Destination::Queue(admitted.queue), Some(admitted.trace));
    }

    /// Whether its span has been made, with the label.
    pub(super) fn was_polled(&self) -> bool {
        self.trace.is_some() || self.is_over()
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.destination, Destination::Reached)
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        if let (Destination::Queue(queue), Some(trace)) = (&self.destination, &self.trace) {
            trace.waited(queue.engine());
        }
    }
}
