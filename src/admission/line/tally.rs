//! How many waiters a line has, lapsed or not, and the sum of their waiting times.

use std::time::Duration;

use crate::sync::Nanos;

/// The number of waiters, and its integral over time. That gives the total wait without a timestamp
/// for each waiter.
#[derive(Default)]
pub(super) struct Tally {
    count: u32,
    /// When the count last changed.
    changed: Nanos,
    /// The total wait up to `changed`.
    waited: Duration,
}

impl Tally {
    pub(super) fn count(&self) -> usize {
        self.count as usize
    }

    pub(super) fn waited(&self, now: Nanos) -> Duration {
        self.waited + Duration::from_nanos(now.saturating_sub(self.changed)) * self.count
    }

    pub(super) fn change(&mut self, by: i32, now: Nanos) {
        self.waited = self.waited(now);
        self.changed = now;
        self.count = self.count.saturating_add_signed(by);
    }
}
