//! Keeping a shutdown waiting for an operation that needs several submissions.

use std::ops::Deref;

use super::engine::Engine;
use crate::Result;

/// A guard for a transfer or a collective that has more to submit. A shutdown lets the operation go
/// on, and waits until the guard is dropped or its own deadline passes.
pub(crate) struct Begun<E: Deref<Target = Engine>>(E);

impl<E: Deref<Target = Engine>> Begun<E> {
    /// Counts the operation. Fails if the `Gpu` takes no new work.
    pub(crate) fn new(engine: E) -> Result<Self> {
        // Count first and check second, so that a shutdown cannot miss the operation.
        engine.health.begin_transfer();
        let begun = Self(engine);
        begun.0.health.admitting().map(|()| begun)
    }
}

impl<E: Deref<Target = Engine>> Drop for Begun<E> {
    fn drop(&mut self) {
        self.0.health.end_transfer();
    }
}
