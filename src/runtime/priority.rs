//! The priority of a queue, and the count of `High` queues.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::engine::Engine;

/// Whether a queue's work goes ahead of other queues' work, on the device and in all that queues
/// share.
///
/// Set it with [`QueueBuilder::priority`](crate::QueueBuilder::priority).
///
/// Priority does not interrupt a thread block that is already running. To keep urgent work from
/// waiting for long blocks, give it a [`Partition`](crate::Partition). Normal work still gets a
/// share of everything that the crate rations, but the device starts no normal block while `High`
/// blocks are waiting.
///
/// A `High` queue has a cost for the others. While a `Gpu` has one, it keeps some pinned memory and
/// some room in the driver's launch queue for it. For ten seconds after each use, it also keeps one
/// of the device's hardware queues free. If there are enough normal queues to occupy all hardware
/// queues, each of them may then have only a little work in flight.
///
/// # Examples
///
/// ```
/// use cuda_await::Priority;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let batch = gpu.queue().await?;
/// let interactive = gpu.queue_builder().priority(Priority::High).create().await?;
///
/// // The request does not have to wait for the batch job to end.
/// let job = batch.submit(|s| s.alloc_zeroed::<f32>(1 << 20)).await?;
/// let request = interactive.upload(&[1.0_f32, 2.0, 3.0]).await?;
/// assert_eq!(request.len(), 3);
/// job.await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// The priority of an ordinary CUDA stream.
    #[default]
    Normal,
    /// The highest stream priority that the device has.
    High,
}

/// A guard that counts one of the user's `High` queues, until it is dropped.
pub(crate) struct HighQueue(Arc<Engine>);

impl HighQueue {
    pub(crate) fn new(engine: &Arc<Engine>) -> Self {
        engine.high_queues.fetch_add(1, Relaxed);
        Self(Arc::clone(engine))
    }
}

impl Drop for HighQueue {
    fn drop(&mut self) {
        self.0.high_queues.fetch_sub(1, Relaxed);
    }
}

impl Engine {
    /// Whether the user has any `High` queue. If not, nothing needs to be kept back from normal
    /// work.
    pub(crate) fn has_high_queue(&self) -> bool {
        self.high_queues() > 0
    }

    pub(crate) fn high_queues(&self) -> usize {
        self.high_queues.load(Relaxed)
    }
}
