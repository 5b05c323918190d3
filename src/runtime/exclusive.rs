//! Running a user's closure while every queue is held for it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::engine::Engine;
use crate::sync::{MILLISECOND, Nanos, contain};

/// A closure that holds every queue for this long is logged.
const LONG: Nanos = 100 * MILLISECOND;

impl Engine {
    /// Runs a user's closure, and catches its panic. The caller must hold an exclusive section.
    ///
    /// While the closure runs, calls on this thread that would wait for this context fail with
    /// `Busy`. They could not finish before the section ends.
    pub(crate) fn run_exclusively<T>(&self, call: impl FnOnce() -> T) -> std::thread::Result<T> {
        let began = self.now();
        let outcome = self
            .health
            .exclusively(|| catch_unwind(AssertUnwindSafe(call)));
        let held = self.now() - began;
        if held >= LONG {
            let (gpu, held) = (self.name(), Duration::from_nanos(held));
            contain(
                || tracing::warn!(target: "cuda_await", gpu, ?held, "an exclusive closure held every queue"),
            );
        }
        outcome
    }
}
