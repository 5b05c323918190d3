//! Counts of the copies and the long-running blocks that each queue has in flight.
//!
//! `route.rs` reads these counts to choose how a copy is made, and `counting.rs` adds to them. An
//! amount is added when its command is enqueued, and taken off when the whole submission is settled
//! and drops its [`Counted`] guard.
//!
//! Each amount is added to the counts of its queue and of its `Gpu`. Blocks are also added to those
//! of the queue's partitions. The counts are relaxed atomics, with no lock: a stale value only
//! leads to a slower route, and both routes copy the same bytes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::timeline::Resource;

/// What is counted while it is in flight.
#[derive(Clone, Copy)]
pub(super) enum Measure {
    /// The bytes of uploads that the copy engine makes.
    BytesToDevice,
    /// The bytes of downloads that the copy engine makes.
    BytesToHost,
    /// Blocks that may keep a multiprocessor for long. They belong to kernels that may run until a
    /// token, a channel or a flag stops them, or to kernels that fill the device with blocks that
    /// are not known to be short.
    LongBlocks,
    /// The long blocks that are known to end within `counting::BEARABLE_BLOCK`.
    BearableBlocks,
    /// The bytes, in either direction, of queues that also have long blocks. Such a queue leaves
    /// the copy engine free while its blocks run.
    BytesAmongBlocks,
}

impl Measure {
    pub(super) const ALL: [Self; 5] = [
        Self::BytesToDevice,
        Self::BytesToHost,
        Self::LongBlocks,
        Self::BearableBlocks,
        Self::BytesAmongBlocks,
    ];
}

/// What is in flight, by `Measure`.
type Counts = [AtomicUsize; Measure::ALL.len()];

/// What all queues of a `Gpu` have in flight.
#[derive(Default)]
pub(crate) struct TrafficCounts {
    counts: Counts,
    /// Each submission that may fill the device holds a clone of this. The reference count then
    /// counts them, with no allocation.
    filling: Arc<Filling>,
}

/// The token behind `TrafficCounts::filling`.
#[derive(Default)]
pub(super) struct Filling;

impl Resource for Filling {}

/// Where in the tree of partitions a queue's kernels run. The default is the whole device.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// The counts of the queue's partition, and of each partition that it was split from.
    within: Vec<Arc<Counts>>,
    /// The counts of the other side of each of those splits. Blocks there are on other
    /// multiprocessors, and so are not in this queue's way.
    apart: Vec<Arc<Counts>>,
}

impl Scope {
    /// Returns the scopes of the two partitions into which this one is split.
    pub(crate) fn split(&self) -> [Self; 2] {
        let counts: [Arc<Counts>; 2] = Default::default();
        [0, 1].map(|side| {
            let mut scope = self.clone();
            scope.within.push(Arc::clone(&counts[side]));
            scope.apart.push(Arc::clone(&counts[1 - side]));
            scope
        })
    }
}

/// One queue's part in the counts of its `Gpu`.
pub(crate) struct Traffic {
    own: Counts,
    all: Arc<TrafficCounts>,
    scope: Scope,
}

impl Traffic {
    pub(crate) fn new(all: &Arc<TrafficCounts>, scope: Scope) -> Arc<Self> {
        Arc::new(Self {
            own: Counts::default(),
            all: Arc::clone(all),
            scope,
        })
    }

    /// Adds `amount` to a `measure`, until the returned guard is dropped.
    pub(super) fn add(self: &Arc<Self>, measure: Measure, amount: usize) -> Counted {
        for counter in self.counters(measure) {
            counter.fetch_add(amount, Relaxed);
        }
        Counted {
            traffic: Arc::clone(self),
            measure,
            amount,
        }
    }

    /// Whether this queue itself has long blocks in flight.
    pub(super) fn has_long_blocks(&self) -> bool {
        self.own[Measure::LongBlocks as usize].load(Relaxed) > 0
    }

    /// The token that a submission holds while it may fill the device.
    pub(super) fn filling(&self) -> &Arc<Filling> {
        &self.all.filling
    }

    /// Whether any submission of the `Gpu` may be filling the device.
    pub(super) fn device_may_be_full(&self) -> bool {
        Arc::strong_count(&self.all.filling) > 1
    }

    /// Every counter to which this queue's amounts of `measure` are added.
    fn counters(&self, measure: Measure) -> impl Iterator<Item = &AtomicUsize> {
        let counters = [&self.own, &self.all.counts].map(|counts| &counts[measure as usize]);
        counters
            .into_iter()
            .chain(of_partitions(&self.scope.within, measure))
    }

    /// How much of a `measure` other queues have in flight that could be in this queue's way.
    pub(super) fn of_others(&self, measure: Measure) -> usize {
        let apart = of_partitions(&self.scope.apart, measure);
        let harmless = apart.chain([&self.own[measure as usize]]);
        let harmless = harmless.map(|count| count.load(Relaxed)).sum();
        self.all.counts[measure as usize]
            .load(Relaxed)
            .saturating_sub(harmless)
    }
}

/// The partitions' counters for `measure`. Partitions share the copy engines, so they count only
/// blocks, and have no counters for bytes.
fn of_partitions(counts: &[Arc<Counts>], measure: Measure) -> impl Iterator<Item = &AtomicUsize> {
    let is_counted = matches!(measure, Measure::LongBlocks | Measure::BearableBlocks);
    counts
        .iter()
        .filter(move |_| is_counted)
        .map(move |counts| &counts[measure as usize])
}

/// A guard that keeps an amount in the counts, until its submission drops it.
pub(super) struct Counted {
    traffic: Arc<Traffic>,
    measure: Measure,
    amount: usize,
}

impl Resource for Counted {}

impl Drop for Counted {
    fn drop(&mut self) {
        for counter in self.traffic.counters(self.measure) {
            counter.fetch_sub(self.amount, Relaxed);
        }
    }
}
