//! What logs and traces say about a submission.
//!
//! A subscriber is a user's code, and may run on the poller or in the middle of a submission. So
//! every call into one is contained.

use tracing::Span;
use tracing::field::Empty;

use crate::runtime::Engine;
use crate::sync::{MICROSECOND, Nanos, contain};

/// Dropping it closes its span, as "withdrawn" unless it has been given an outcome.
#[derive(Default)]
pub(crate) struct Trace {
    pub(crate) label: &'static str,
    /// With the time at which it was opened. Absent if nobody listens.
    span: Option<(Span, Nanos)>,
}

impl Trace {
    /// Opens the submission's span under the current one.
    pub(crate) fn new(engine: &Engine, queue: &str, label: &'static str) -> Self {
        let mut trace = Self { label, span: None };
        contain(|| {
            let span = tracing::debug_span!(
                target: "cuda_await",
                "submission",
                label,
                queue,
                waiting_us = Empty,
                in_flight_us = Empty,
                outcome = Empty,
            );
            trace.span = (!span.is_disabled()).then(|| (span, engine.now()));
        });
        trace
    }

    /// The wait for room is over.
    pub(crate) fn waited(&self, engine: &Engine) {
        if let Some((span, since)) = &self.span {
            contain(|| _ = span.record("waiting_us", (engine.now() - since) / MICROSECOND));
        }
    }

    pub(crate) fn finish(&mut self, outcome: &'static str, in_flight: Nanos) {
        if let Some((span, _)) = self.span.take() {
            contain(|| {
                span.record("in_flight_us", in_flight / MICROSECOND);
                span.record("outcome", outcome);
            });
            // Apart, as closing while a panic unwinds could panic again, and abort.
            contain(|| drop(span));
        }
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.finish("withdrawn", 0);
    }
}
