//! What a `Gpu` is doing, in numbers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Gpu;

/// A snapshot from [`Gpu::stats`]. Its fields are read one after another, not at one instant.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Submissions that have been admitted and have not finished.
    pub in_flight: usize,
    /// Futures that are waiting for room, for pinned memory or at a budget.
    pub waiting: usize,
    /// Submissions that the device has finished, awaited or not.
    pub completed: u64,
    /// Submissions whose future was dropped while they were in flight.
    pub cancelled: u64,
    /// Submissions that were given up after a fault, or at a shutdown's deadline.
    pub failed: u64,
    /// Closures that held their worker for 10 ms or more. Each is also logged, with its queue and
    /// label. Either it blocked, or other code made the driver wait, as cuBLAS does to load a
    /// kernel.
    pub stalls: u64,
    /// How long the oldest work in flight has been so.
    pub oldest: Option<Duration>,
    /// Bytes in device buffers.
    pub device_bytes: usize,
    /// Bytes in host buffers. The [limit](crate::GpuBuilder::pinned_limit) bounds them, but for
    /// the little that is [kept for `High` queues](crate::Queue::host_buffer).
    pub pinned_bytes: usize,
    /// All bytes that are pinned: host buffers, idle blocks, slots and staging.
    pub pinned_reserved_bytes: usize,
    /// About how many bytes of device memory are in queues' [chains](crate::GpuBuilder::chains).
    pub chain_bytes: usize,
    /// Bytes of buffers that are never freed, as the device may still be using them.
    pub leaked_bytes: usize,
    /// Payloads and kept values that are never dropped, for the same reason.
    pub leaked_values: usize,
    /// Times that the poller has asked the driver about an event.
    pub queries: u64,
    /// Times that the poller has woken up.
    pub wakeups: u64,
}

impl Gpu {
    /// Returns a snapshot of the counters. It makes no driver call.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let zeros = gpu.run(|s| s.alloc_zeroed::<f32>(1000)).await?;
    /// let stats = gpu.stats();
    /// assert_eq!((stats.completed, stats.device_bytes), (1, 4000));
    /// # Ok(()) }
    /// ```
    pub fn stats(&self) -> Stats {
        let engine = self.engine();
        let counters = &self.engine().counters;
        let age = |since| Duration::from_nanos(engine.now().saturating_sub(since));
        Stats {
            in_flight: engine.health.in_flight(),
            waiting: counters.waiting.load(Relaxed),
            completed: counters.completed.load(Relaxed),
            cancelled: counters.cancelled.load(Relaxed),
            failed: counters.failed.load(Relaxed),
            stalls: counters.stalls.load(Relaxed),
            oldest: self.0.timelines.oldest().map(age),
            device_bytes: counters.device_bytes.load(Relaxed),
            pinned_bytes: self.0.pools.pinned_bytes(),
            pinned_reserved_bytes: counters.pinned_reserved_bytes.load(Relaxed),
            chain_bytes: self.0.timelines.chains().map_or(0, |it| it.bytes()),
            leaked_bytes: counters.leaked_bytes.load(Relaxed),
            leaked_values: counters.leaked_values.load(Relaxed),
            queries: counters.queries.load(Relaxed),
            wakeups: engine.schedule.wakeups(),
        }
    }
}
