//! The statistics of one queue, as users see them.

use std::time::Duration;

use super::state::Timeline;

/// A snapshot of one queue's load and totals, from [`Queue::stats`](crate::Queue::stats).
///
/// Queues that adopted the same stream share their statistics. For those of a whole `Gpu`, see
/// [`Stats`](crate::Stats).
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// let queue = gpu.queue().await?;
/// # let hold = simulator.hold(&queue);
/// let pending = queue.submit(|s| s.alloc_zeroed::<f32>(1000)).await?;
/// assert_eq!(queue.stats().in_flight, 1);
///
/// # hold.release();
/// pending.await?;
/// let stats = queue.stats();
/// assert_eq!((stats.in_flight, stats.completed), (0, 1));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// How many submissions have been enqueued, and have not yet been seen to finish.
    pub in_flight: usize,
    /// How many futures are waiting to run their closure, for room or behind another closure.
    pub waiting: usize,
    /// How many submissions the device has finished, whether or not they were awaited.
    pub completed: u64,
    /// How many submissions had their future dropped while they were in flight. Their work still
    /// runs, so they also count as `completed` once it ends.
    pub cancelled: u64,
    /// The total time that futures have spent `waiting`, including those that still are.
    pub waited: Duration,
    /// The time for which the queue has had work in flight, cancelled and stopped work included.
    ///
    /// This includes the time that the work waited on the device for other queues' blocks, copies
    /// and buffers. So it is not a share of the device, and several queues may each be busy all the
    /// time. Work that nobody polls may count for up to 8 ms after its end.
    pub busy: Duration,
    /// How many commands went to the driver in [chains](crate::GpuBuilder::chains), and not one by
    /// one.
    ///
    /// The count stops growing once other code, such as a library's handle, has had the queue's
    /// stream.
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
