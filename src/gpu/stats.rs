//! What a `Gpu` is doing, in numbers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Gpu;

/// A snapshot of a `Gpu`'s counters.
///
/// The fields are read one after another, so under load they may not add up exactly. See
/// [`Gpu::stats`] for an example.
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
    /// Closures that kept their executor thread for 10 ms or more. Each is also logged, with its
    /// queue and label. Either the closure blocked, or other code made the driver wait, as cuBLAS
    /// does when it loads a kernel.
    pub stalls: u64,
    /// How long the oldest unfinished submission has been in flight, if there is one.
    pub oldest: Option<Duration>,
    /// Bytes in device buffers.
    pub device_bytes: usize,
    /// Bytes in host buffers. They stay within the [limit](crate::GpuBuilder::pinned_limit), plus
    /// the small reserve [for `High` queues](crate::Queue::host_buffer).
    pub pinned_bytes: usize,
    /// All bytes that are pinned: host buffers, idle blocks, slots and staging.
    pub pinned_reserved_bytes: usize,
    /// About how many bytes of device memory are in queues' [chains](crate::GpuBuilder::chains).
    pub chain_bytes: usize,
    /// Bytes of buffers that are never freed, as the device may still be using them.
    pub leaked_bytes: usize,
    /// Payloads and kept values that are never dropped, as the device may still be using them.
    pub leaked_values: usize,
    /// How often the poller has asked the driver about an event. The poller is the background
    /// thread that watches for finished work.
    pub queries: u64,
    /// How often the poller thread has woken up.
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
