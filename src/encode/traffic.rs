//! Whether a copy goes by the copy engine or by a kernel, and the traffic that decides it.
//!
//! The device has an engine for each direction. It ignores priority, and stays with one stream for
//! as long as that has copies queued. A kernel can copy beside it, but needs a free multiprocessor. So
//! a copy is a kernel in two cases, and never while blocks that run for long may have every
//! multiprocessor:
//!
//! - It is a `High` queue's, and other queues have bulk copies in flight.
//! - It is small and in a chain, where a kernel is faster, and no kernel in flight fills the device.
//!
//! There is one exception. A queue that only copies can keep an engine for as long as it likes, whereas a
//! block that is known to take a few milliseconds does end. So beside much of such traffic, a `High` copy
//! waits for the block.
//!
//! A copy counts as in flight until its whole submission is settled.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::timeline::Resource;

/// What is counted while it is in flight.
#[derive(Clone, Copy)]
pub(super) enum Measure {
    BytesToDevice,
    BytesToHost,
    /// Those of kernels that may run until they are stopped, by a token, a channel or a flag, and of
    /// kernels that fill the device with blocks that are not known to be short.
    LongBlocks,
    /// Those of the long blocks that are known to take no longer than `BEARABLE_BLOCK`.
    BearableBlocks,
    /// The bytes, in either direction, of queues that have long blocks too. Those leave the engine free meanwhile.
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
    /// Each submission that may fill the device holds it, so it is counted with no allocation.
    filling: Arc<Filling>,
}

#[derive(Default)]
pub(super) struct Filling;

impl Resource for Filling {}

/// Where a queue's kernels run. Each partition counts the long blocks in it.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// The counts of its partition, and of those that it was split off.
    within: Vec<Arc<Counts>>,
    /// Those of the other sides of those splits.
    apart: Vec<Arc<Counts>>,
}

impl Scope {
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

    pub(super) fn has_long_blocks(&self) -> bool {
        self.own[Measure::LongBlocks as usize].load(Relaxed) > 0
    }

    pub(super) fn filling(&self) -> &Arc<Filling> {
        &self.all.filling
    }

    pub(super) fn device_may_be_full(&self) -> bool {
        Arc::strong_count(&self.all.filling) > 1
    }

    fn counters(&self, measure: Measure) -> impl Iterator<Item = &AtomicUsize> {
        let counters = [&self.own, &self.all.counts].map(|counts| &counts[measure as usize]);
        counters
            .into_iter()
            .chain(of_partitions(&self.scope.within, measure))
    }

    /// What other queues have in flight that could be in this one's way.
    pub(super) fn of_others(&self, measure: Measure) -> usize {
        let apart = of_partitions(&self.scope.apart, measure);
        let harmless = apart.chain([&self.own[measure as usize]]);
        let harmless = harmless.map(|count| count.load(Relaxed)).sum();
        self.all.counts[measure as usize]
            .load(Relaxed)
            .saturating_sub(harmless)
    }
}

/// Partitions share the copy engines, so they count only blocks.
fn of_partitions(counts: &[Arc<Counts>], measure: Measure) -> impl Iterator<Item = &AtomicUsize> {
    let is_counted = matches!(measure, Measure::LongBlocks | Measure::BearableBlocks);
    counts
        .iter()
        .filter(move |_| is_counted)
        .map(move |counts| &counts[measure as usize])
}

/// Counts as traffic until its submission drops it.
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
