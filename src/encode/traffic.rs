//! Which copy engines are busy, so that a `High` queue can go around them.
//!
//! The device has an engine for each direction. It ignores priority, and stays with one stream for
//! as long as that has copies queued. A kernel can copy beside it, but needs a free multiprocessor,
//! so it is used only while other queues have bulk copies in flight.
//!
//! A copy counts as in flight until its whole submission is settled.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::encoder::Encoder;
use super::operand::Operand;
use crate::Priority;
use crate::timeline::Resource;

/// The bytes in flight that make an engine busy. That is one piece of a transfer, and takes about
/// as long as a copy by kernel.
const BULK: usize = 1 << 20;
/// A smaller copy is done before the next can be enqueued, so it is not worth counting.
const SMALLEST_COUNTED: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    ToDevice,
    ToHost,
}

impl Direction {
    pub(super) const BOTH: [Self; 2] = [Self::ToDevice, Self::ToHost];

    /// Gives none unless the copy is between the host and the device.
    pub(super) fn of(from: Operand<'_>, to: Operand<'_>) -> Option<Self> {
        match (from.is_pinned(), to.is_pinned()) {
            (true, false) => Some(Self::ToDevice),
            (false, true) => Some(Self::ToHost),
            _ => None,
        }
    }
}

/// The bytes that the copy engines have in flight, by `Direction`.
#[derive(Default)]
pub(crate) struct CopyLoad([AtomicUsize; 2]);

/// One queue's part in the load of its `Gpu`.
pub(crate) struct Traffic {
    own: CopyLoad,
    all: Arc<CopyLoad>,
}

impl Traffic {
    pub(crate) fn new(all: &Arc<CopyLoad>) -> Arc<Self> {
        Arc::new(Self {
            own: CopyLoad::default(),
            all: Arc::clone(all),
        })
    }

    fn counters(&self, direction: Direction) -> [&AtomicUsize; 2] {
        [&self.own, &*self.all].map(|load| &load.0[direction as usize])
    }
}

/// Counts as traffic until its submission drops it.
struct Copying {
    traffic: Arc<Traffic>,
    direction: Direction,
    bytes: usize,
}

impl Resource for Copying {}

impl Drop for Copying {
    fn drop(&mut self) {
        for counter in self.traffic.counters(self.direction) {
            counter.fetch_sub(self.bytes, Relaxed);
        }
    }
}

impl Encoder {
    /// Whether a copy should be a kernel instead. A graph's never is, as nothing says what will be
    /// in flight when it is replayed.
    pub(super) fn avoids_copy_engine(&self, traffic: &Traffic, direction: Direction) -> bool {
        if self.timeline.room().priority() != Priority::High || self.is_capturing() {
            return false;
        }
        let [own, all] = traffic.counters(direction).map(|it| it.load(Relaxed));
        all.saturating_sub(own) >= BULK
    }

    /// Notes that the next command gives a copy engine so many `bytes`.
    pub(super) fn count_traffic(&self, traffic: &Arc<Traffic>, direction: Direction, bytes: usize) {
        if let Some(captured) = self.captured() {
            captured.borrow_mut().traffic[direction as usize] += bytes;
        } else if bytes >= SMALLEST_COUNTED && self.engine().has_high_queue() {
            for counter in traffic.counters(direction) {
                counter.fetch_add(bytes, Relaxed);
            }
            self.hold(&Arc::new(Copying {
                traffic: Arc::clone(traffic),
                direction,
                bytes,
            }));
        }
    }
}
