//! What logs and traces say about a submission.

use std::borrow::Cow;

use tracing::field::Empty;

use crate::runtime::{Engine, Span, span};
use crate::sync::{MICROSECOND, Nanos};

pub(crate) type Label = Cow<'static, str>;

/// A submission's label and `tracing` span. If it is dropped before `finish`, the span's outcome is
/// "withdrawn".
#[derive(Default)]
pub(crate) struct Trace {
    pub(crate) label: Label,
    span: Span,
    /// When the span was opened. It is zero if no subscriber is interested, which saves reading the
    /// clock.
    opened: Nanos,
    is_entered: bool,
}

impl Trace {
    /// Opens the submission's span under the current one.
    pub(crate) fn new(engine: &Engine, queue: &str, label: Label) -> Self {
        let span = span!(
            "submission",
            label = &*label,
            queue,
            waiting_us = Empty,
            in_flight_us = Empty,
            outcome = Empty,
        );
        Self {
            opened: if span.is_read() { engine.now() } else { 0 },
            is_entered: false,
            label,
            span,
        }
    }

    /// Records how long the submission waited for room, now that the wait is over.
    pub(crate) fn waited(&self, engine: &Engine) {
        let waited = || (engine.now() - self.opened) / MICROSECOND;
        self.span
            .with(|span| _ = span.record("waiting_us", waited()));
    }

    /// Makes the span the thread's current one while the closure runs, so that a profiler can tell
    /// which launches belong to the submission.
    pub(crate) fn enter(&mut self) {
        self.is_entered = true;
        self.span
            .with(|span| _ = span.with_subscriber(|(id, subscriber)| subscriber.enter(id)));
    }

    pub(crate) fn exit(&mut self) {
        if std::mem::take(&mut self.is_entered) {
            self.span
                .with(|span| _ = span.with_subscriber(|(id, subscriber)| subscriber.exit(id)));
        }
    }

    /// Records how the submission ended, and closes the span. Later calls do nothing.
    pub(crate) fn finish(&mut self, outcome: &'static str, in_flight: Nanos) {
        self.exit();
        std::mem::take(&mut self.span).with(|span| {
            span.record("in_flight_us", in_flight / MICROSECOND);
            span.record("outcome", outcome);
        });
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.finish("withdrawn", 0);
    }
}
