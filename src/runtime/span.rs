//! Spans whose subscriber cannot disturb the crate.
//!
//! A subscriber is a user's code, and may run on the poller or in the middle of a submission. So
//! every call into one is contained.

use crate::sync::contain;

/// Opens a `DEBUG` span under the current one. It lasts until it is dropped.
macro_rules! span {
    ($($name_and_fields:tt)*) => {
        $crate::runtime::Span::open(|| tracing::debug_span!(target: "cuda_await", $($name_and_fields)*))
    };
}
pub(crate) use span;

/// A `tracing` span, or nothing if no subscriber is interested in it.
#[derive(Default)]
pub(crate) struct Span(Option<tracing::Span>);

impl Span {
    pub(crate) fn open(make: impl FnOnce() -> tracing::Span) -> Self {
        let mut span = None;
        contain(|| span = Some(make()).filter(|it| !it.is_disabled()));
        Self(span)
    }

    /// Whether a subscriber is interested in the span.
    pub(crate) fn is_read(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn with(&self, call: impl FnOnce(&tracing::Span)) {
        if let Some(span) = &self.0 {
            contain(|| call(span));
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some(span) = self.0.take() {
            contain(|| drop(span));
        }
    }
}
