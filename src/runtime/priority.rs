//! Which work goes first, and whether any asks to.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::engine::Engine;

/// Whose work goes first, on the device and in all that queues share.
///
/// A block that is running is not interrupted: for that, use a [`Partition`](crate::Partition).
/// Normal work gets a share of all that the crate rations, but the device starts no normal block
/// while `High` ones are waiting.
///
/// While a `Gpu` has a `High` queue, it keeps room and pinned memory for it. For ten seconds after each
/// use, a hardware queue is kept for it too. Where normal queues could fill them all, each may then have
/// only a little work in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// That of an ordinary CUDA stream.
    #[default]
    Normal,
    /// The device's highest.
    High,
}

/// Counts a user's `High` queue, until it is dropped.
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
    /// Without one, nothing is kept back from normal work.
    pub(crate) fn has_high_queue(&self) -> bool {
        self.high_queues() > 0
    }

    pub(crate) fn high_queues(&self) -> usize {
        self.high_queues.load(Relaxed)
    }
}
