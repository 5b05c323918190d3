//! The record of one submission. It, and not the future, keeps the work's memory alive.

use std::sync::Arc;
use std::task::Waker;

use tracing::Span;
use tracing::field::Empty;

use super::{Lane, Resource};
use crate::driver::Event;
use crate::sync::{MICROSECOND, Nanos, contain};

pub(super) type Held = Vec<Arc<dyn Resource>>;

/// What logs and traces say about a submission.
pub(crate) struct Origin {
    pub(super) label: &'static str,
    span: Span,
    since: Nanos,
}

impl Origin {
    /// Opens the submission's span under the current one.
    pub(crate) fn new(lane: &Lane, label: &'static str) -> Self {
        let span = tracing::debug_span!(
            target: "cuda_await",
            "submission",
            label,
            queue = lane.name(),
            waiting_us = Empty,
            in_flight_us = Empty,
            outcome = Empty,
        );
        let since = if span.is_disabled() {
            0
        } else {
            lane.engine().now()
        };
        Self { label, span, since }
    }

    /// The wait for room is over.
    pub(crate) fn admitted(&self, lane: &Lane) {
        if !self.span.is_disabled() {
            self.span.record(
                "waiting_us",
                (lane.engine().now() - self.since) / MICROSECOND,
            );
        }
    }

    /// Closes the span. A subscriber is a user's code, and may run on the poller.
    pub(crate) fn finish(self, outcome: &'static str, in_flight: Nanos) {
        if !self.span.is_disabled() {
            contain(move || {
                self.span.record("in_flight_us", in_flight / MICROSECOND);
                self.span.record("outcome", outcome);
            });
        }
    }
}

/// A submission that is being built. Its position is known, but nothing is recorded there yet.
pub(crate) struct Draft {
    pub(super) position: u64,
    /// Shared with whoever is asking about it, and reused only when nobody is.
    pub(super) event: Arc<Event>,
    pub(super) recorded: bool,
    pub(super) held: Held,
    /// Room to return when it is done.
    pub(super) commands: usize,
    /// Equal for submissions that should take equally long.
    pub(super) signature: u64,
}

/// Who wants to know how a submission ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interest {
    Awaited,
    /// Its future was dropped.
    Cancelled,
    /// The caller got an error instead of a future.
    Rejected,
}

pub(super) struct Record {
    pub(super) work: Draft,
    pub(super) origin: Origin,
    pub(super) submitted: Nanos,
    pub(super) interest: Interest,
    /// The first watcher to come, or zero. Later ones wait in the lane's map.
    pub(super) watcher: u64,
    pub(super) waker: Option<Waker>,
}
