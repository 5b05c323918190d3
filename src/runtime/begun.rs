//! Keeping a shutdown waiting for an operation that needs several submissions.

use std::ops::Deref;

use super::engine::Engine;
use crate::Result;

/// A transfer or a collective that has more to submit. A shutdown waits for it, until this is dropped.
pub(crate) struct Begun<E: Deref<Target = Engine>>(E);

impl<E: Deref<Target = Engine>> Begun<E> {
    pub(crate) fn new(engine: E) -> Result<Self> {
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
