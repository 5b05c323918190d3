//! Whether a task that has just submitted should yield before it asks or sleeps.
//!
//! When many tasks submit short work, the host is the bottleneck, and each query that says "done"
//! costs a third as much as a launch. If each task first lets the others run, one query then serves
//! all that they have submitted, and no thread has to be woken. If the work is still running
//! afterwards, the yield was wasted, so it is tried more and more rarely.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::policy::WaitPolicy;
use super::tuning::{CROWD, MOST_YIELDS_SKIPPED};

/// Tasks update it with no lock. A lost update costs or saves one yield.
pub(crate) struct FirstYields {
    enabled: bool,
    to_skip: AtomicU8,
    last_skipped: AtomicU8,
}

impl FirstYields {
    pub(crate) fn new(policy: WaitPolicy) -> Self {
        Self {
            enabled: policy != WaitPolicy::Sleep,
            to_skip: 0.into(),
            last_skipped: 0.into(),
        }
    }

    /// `in_flight` counts the submissions of the whole `Gpu`.
    pub(crate) fn should_yield(&self, in_flight: usize) -> bool {
        let skip = || {
            self.to_skip
                .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
        };
        self.enabled && in_flight >= CROWD && skip().is_err()
    }

    pub(crate) fn note(&self, found_done: bool) {
        let last = self.last_skipped.load(Relaxed);
        let skipped = if found_done {
            0
        } else {
            (last * 2 + 1).min(MOST_YIELDS_SKIPPED)
        };
        if skipped > 0 || last > 0 {
            self.last_skipped.store(skipped, Relaxed);
            self.to_skip.store(skipped, Relaxed);
        }
    }
}
