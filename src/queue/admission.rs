//! Waiting until a closure may run on a queue.
//!
//! Every way to submit work begins with an [`Admission`]. It chooses a queue if it has none, waits
//! for earlier collectives to be issued, and then waits in the queue's line until there is room and
//! the turn is free. `crate::admission` keeps that line and decides who is next.
//!
//! An admission takes the turn only inside its own `poll`. So dropping one just leaves the line,
//! and one that is never polled again cannot keep the turn from others.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::{Queue, SharedQueues};
use crate::admission::{MOST_PLACES, Turn, Turns, Waiter};
use crate::runtime::{Coop, Phase};
use crate::timeline::{Label, Point, Trace};
use crate::{Error, Result};

/// The panic message of the futures' `label` methods.
pub(super) const LATE_LABEL: &str = "`label` was called after the future was first polled";

/// The queue that an [`Admission`] is for.
pub(super) enum Destination {
    Queue(Queue),
    /// One of the shared queues. It is chosen at the first poll, so that the choice sees their
    /// current loads.
    Shared(Arc<SharedQueues>),
    /// The admission has resolved, with the turn or with an error.
    Resolved,
}

/// A wait for a queue's turn, and for room on the queue.
pub(super) struct Admission {
    /// The work's name in traces. It moves into `trace` at the first poll.
    pub(super) label: Label,
    /// The number of commands that `Submit::room` asked for, or zero.
    pub(super) requested_room: usize,
    destination: Destination,
    /// The collectives that must be issued on the queue first.
    #[cfg(feature = "nccl")]
    pub(super) promises: super::promises::EarlierPromises,
    coop: Coop,
    waiter: Waiter<Turns>,
    /// The submission's tracing span. It is made at the first poll, and kept here between polls.
    trace: Option<Trace>,
}

/// The right to open one submission on a queue. Dropping it passes the turn on.
pub(super) struct Admitted {
    pub(super) queue: Queue,
    pub(super) turn: Turn,
    pub(super) trace: Trace,
}

impl Admission {
    /// Makes an admission that fails once the `Gpu` reaches the phase `refused_from`. New work
    /// passes `Draining`. The rest of a transfer or collective passes `Closed`, so that a shutdown
    /// lets it finish.
    pub(super) fn new(destination: Destination, refused_from: Phase) -> Self {
        Self {
            label: Label::default(),
            requested_room: 0,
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
        let queue = match std::mem::replace(&mut self.destination, Destination::Resolved) {
            Destination::Queue(queue) => queue,
            Destination::Shared(queues) => queues.least_loaded()?,
            Destination::Resolved => panic!("a submission was polled after completion"),
        };
        if self.requested_room > 0 {
            Error::require_at_most("a submission's room", self.requested_room, MOST_PLACES)?;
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
                // The queue gets room when its earlier work is seen to be done. No task may be
                // awaiting that work, so have the poller look for it.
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
        room.poll_turn(&mut self.waiter, self.requested_room, cx)
    }

    /// Gives the turn back and makes this admission pending again, so that the next poll asks anew
    /// with the same place in line.
    pub(super) fn retry(&mut self, admitted: Admitted) {
        (self.destination, self.trace) = (Destination::Queue(admitted.queue), Some(admitted.trace));
    }

    /// Returns whether the span has been made, after which it is too late to set the label.
    pub(super) fn was_polled(&self) -> bool {
        self.trace.is_some() || self.is_over()
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.destination, Destination::Resolved)
    }

    /// Waits for the queue's turn, on behalf of a closure that will run on the queue's own thread.
    pub(super) async fn for_offload(mut self) -> Result<Admitted> {
        let mut admitted = poll_fn(|cx| self.poll(cx)).await?;
        admitted.turn.offload();
        Ok(admitted)
    }
}

impl Drop for Admission {
    /// Records how long the admission waited, if it is dropped before it resolves.
    fn drop(&mut self) {
        if let (Destination::Queue(queue), Some(trace)) = (&self.destination, &self.trace) {
            trace.waited(queue.engine());
        }
    }
}
