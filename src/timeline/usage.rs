//! The running totals behind a queue's statistics.

use crate::sync::Nanos;

#[derive(Default)]
pub(super) struct Usage {
    pub(super) completed: u64,
    pub(super) cancelled: u64,
    /// The total length of the busy periods that have ended.
    busy: Nanos,
    /// When the current busy period began. `None` while nothing is in flight.
    busy_since: Option<Nanos>,
}

impl Usage {
    pub(super) fn become_busy(&mut self, now: Nanos) {
        self.busy_since = Some(now);
    }

    pub(super) fn become_idle(&mut self, now: Nanos) {
        self.busy = self.busy_until(now);
        self.busy_since = None;
    }

    pub(super) fn busy_until(&self, now: Nanos) -> Nanos {
        self.busy + self.busy_since.map_or(0, |since| now.saturating_sub(since))
    }
}
