//! The statistics of one queue, as users see them.

use std::time::Duration;

use super::state::Timeline;

/// A snapshot from [`Queue::stats`](crate::Queue::stats). Queues that adopted one stream share it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// Submissions that are on the device.
    pub in_flight: usize,
    /// Futures that are waiting for room.
    pub waiting: usize,
    /// Submissions that the device has finished, awaited or not.
    pub completed: u64,
    /// Submissions whose future was dropped while they were in flight.
    pub cancelled: u64,
    /// The time that futures have waited for room, added up over all of them.
    pub waited: Duration,
    /// The time for which the queue has had work in flight, cancelled and stopped work included.
    ///
    /// That includes waiting for the device: for other queues' blocks, copies and buffers. So it is
    /// not a share of the device, and several queues may each be busy all the time. Work that nobody
    /// polls may count for up to 8 ms after its end.
    pub busy: Duration,
    /// Commands that went to the driver in [chains](crate::GpuBuilder::chains), and not one by one. It
    /// stops growing once other code has had the queue's stream, as a library's handle does.
    pub chained: u64,
}

impl Timeline {
    pub(crate) fn stats(&self) -> QueueStats {
        let line = self.room().line();
        let waiting = line.waiting();
        let waited = line.waited();
        let chained = self.chained();
        let state = self.state.lock();
        QueueStats {
            chained,
            in_flight: state.in_flight.len(),
            waiting,
            completed: state.usage.completed,
            cancelled: state.usage.cancelled,
            waited,
            busy: Duration::from_nanos(state.usage.busy_until(self.engine.now())),
        }
    }
}
