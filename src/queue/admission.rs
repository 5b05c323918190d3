//! Waiting for room and for the turn at a queue.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::task::coop;

use super::{Queue, QueuePool};
use crate::Result;
use crate::poller::{Origin, Turn, Waiter};

pub(super) enum Destination {
    Queue(Queue),
    /// A queue is chosen at the first poll, when the loads are current.
    Pool(Arc<QueuePool>),
    Reached,
}

pub(super) struct Admission {
    pub(super) label: &'static str,
    destination: Destination,
    waiter: Waiter,
    /// Present while it waits.
    origin: Option<Origin>,
}

pub(super) struct Admitted {
    pub(super) queue: Queue,
    pub(super) turn: Turn,
    pub(super) origin: Origin,
}

impl Admission {
    pub(super) fn new(destination: Destination) -> Self {
        Self {
            label: "",
            destination,
            waiter: Waiter::default(),
            origin: None,
        }
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Admitted>> {
        // A task that always finds room must still let its worker's other tasks run.
        let budget = ready!(coop::poll_proceed(cx));
        let queue = match std::mem::replace(&mut self.destination, Destination::Reached) {
            Destination::Queue(queue) => queue,
            Destination::Pool(pool) => pool.least_loaded()?,
            Destination::Reached => panic!("a submission was polled after completion"),
        };
        let lane = queue.lane();
        let origin = self.origin.take();
        let origin = origin.unwrap_or_else(|| Origin::new(lane, self.label));
        let Poll::Ready(turn) = Turn::poll_take(lane, &mut self.waiter, cx) else {
            (self.destination, self.origin) = (Destination::Queue(queue), Some(origin));
            return Poll::Pending;
        };
        budget.made_progress();
        origin.admitted(lane);
        Poll::Ready(match turn {
            Ok(turn) => Ok(Admitted {
                queue,
                turn,
                origin,
            }),
            Err(error) => {
                origin.finish("rejected", 0);
                Err(error)
            }
        })
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.destination, Destination::Reached)
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        if let (Destination::Queue(queue), Some(origin)) = (&self.destination, self.origin.take()) {
            queue.lane().room().leave(&mut self.waiter);
            origin.admitted(queue.lane());
            origin.finish("withdrawn", 0);
        }
    }
}
