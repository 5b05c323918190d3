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

use super::encoder::Encoder;
use super::operand::Operand;
use crate::driver::{Driver, Graph, Node, Route};
use crate::sync::{MILLISECOND, Nanos};
use crate::timeline::Resource;
use crate::{Priority, Result};

/// The bytes in flight that make an engine busy. That is one piece of a transfer, and takes about
/// as long as a copy by kernel.
const BULK: usize = 1 << 20;
/// A smaller copy is done before the next can be enqueued, so it is not worth counting.
const SMALLEST_COUNTED: usize = 64 << 10;

/// Up to this size, a kernel in a chain copies sooner than the engine would before or after the chain.
const LARGEST_CHAINED: usize = 256 << 10;

/// A copy by kernel may wait for a block of up to this length, rather than for a busy engine.
const SHORT_BLOCK: Nanos = MILLISECOND;

/// It may wait for a block of up to this length, rather than for an engine that a queue may keep.
const BEARABLE_BLOCK: Nanos = 20 * MILLISECOND;
/// Queues that only copy, and have this many bytes in flight, are likely to keep the engine.
const SUSTAINED: usize = 16 << 20;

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

    /// Gives none unless the copy is between the host and the device.
    pub(super) fn of_copy(from: Operand<'_>, to: Operand<'_>) -> Option<Self> {
        match (from.is_pinned(), to.is_pinned()) {
            (true, false) => Some(Self::BytesToDevice),
            (false, true) => Some(Self::BytesToHost),
            _ => None,
        }
    }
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
struct Filling;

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

    fn counters(&self, measure: Measure) -> impl Iterator<Item = &AtomicUsize> {
        let counters = [&self.own, &self.all.counts].map(|counts| &counts[measure as usize]);
        counters
            .into_iter()
            .chain(of_partitions(&self.scope.within, measure))
    }

    /// Whether the engine is likely to be kept for longer than any block in flight runs.
    fn engine_outlasts_blocks(&self, direction: Measure, multiprocessors: usize) -> bool {
        let [bytes, among_blocks, long, bearable] = [
            direction,
            Measure::BytesAmongBlocks,
            Measure::LongBlocks,
            Measure::BearableBlocks,
        ]
        .map(|measure| self.of_others(measure));
        bytes >= among_blocks + SUSTAINED && long < bearable + multiprocessors
    }

    /// What other queues have in flight that could be in this one's way.
    fn of_others(&self, measure: Measure) -> usize {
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
struct Counted {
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

/// A copy that a graph has twice, for the engine and as a kernel. Each replay enables one.
pub(super) struct EitherCopy {
    pub(super) direction: Measure,
    pub(super) bytes: usize,
    by_engine: Node,
    by_kernel: Node,
    /// Which is enabled, if only one is.
    is_kernel: Option<bool>,
}

impl EitherCopy {
    /// # Safety
    ///
    /// The graph was made of this copy's capture, which has not been destroyed.
    pub(super) unsafe fn choose(
        &mut self,
        driver: &dyn Driver,
        graph: &mut Graph,
        is_kernel: bool,
    ) -> Result<()> {
        if self.is_kernel.take() != Some(is_kernel) {
            // SAFETY: the caller's promise.
            unsafe {
                driver.enable(graph, self.by_kernel, is_kernel)?;
                driver.enable(graph, self.by_engine, !is_kernel)?;
            }
        }
        self.is_kernel = Some(is_kernel);
        Ok(())
    }
}

impl Encoder {
    /// Decides how a copy goes, and has `copy` issue it.
    pub(super) fn route_copy(
        &self,
        from: Operand<'_>,
        to: Operand<'_>,
        traffic: &Arc<Traffic>,
        copy: impl Fn(Route) -> Result<()>,
    ) -> Result<()> {
        // A variable may be `__constant__`, which kernels must not write. An unordered copy may
        // be the signal for a kernel that has every multiprocessor.
        let needs_engine = to.is_variable() || from.unordered || to.unordered;
        let direction = Measure::of_copy(from, to);
        match direction.filter(|_| !needs_engine && self.is_urgent()) {
            // The driver's copy from host to host would block.
            None if from.is_pinned() && to.is_pinned() => return copy(Route::Kernel),
            Some(way) if self.is_capturing() => return self.capture_both(way, to.bytes, copy),
            Some(way) if self.avoids_copy_engine(traffic, way) => return copy(Route::Kernel),
            _ => {}
        }
        if let Some(way) = direction {
            self.count_traffic(traffic, way, to.bytes);
        }
        let may_chain = !needs_engine
            && to.bytes <= LARGEST_CHAINED
            && Arc::strong_count(&traffic.all.filling) == 1
            && self.has_free_multiprocessor(traffic);
        copy(if may_chain {
            Route::Either
        } else {
            Route::Engine
        })
    }

    /// Notes that the next command may fill the device. Each kernel of another queue then waits for one
    /// of its blocks to end.
    pub(crate) fn note_may_fill_device(&self, traffic: &Traffic) {
        if !self.is_capturing() && !self.fills_device.replace(true) {
            self.hold(&traffic.all.filling);
        }
    }

    /// Notes that the next command does fill the device, with so many `waves` of blocks one after another.
    pub(crate) fn note_fills_device(&self, traffic: &Arc<Traffic>, waves: u64) {
        self.note_may_fill_device(traffic);
        let fewest = |earlier: Option<u64>| earlier.map_or(waves, |it| it.min(waves));
        if let Some(captured) = self.captured() {
            let waves = &mut captured.borrow_mut().waves;
            *waves = Some(fewest(*waves));
        } else if self.engine().has_high_queue() {
            let earlier = self.filling.take().map(|it| it.1);
            self.filling
                .set(Some((Arc::clone(traffic), fewest(earlier))));
        }
    }

    /// At the closure's end: no block of it takes longer than all of it does, over its waves.
    pub(super) fn count_long_blocks(&self) {
        if let Some((traffic, waves)) = self.filling.take() {
            let usual = self.timeline.usual_duration(self.cost.get().kind);
            let block = usual.map_or(Nanos::MAX, |usual| usual / waves);
            if block <= SHORT_BLOCK {
                return;
            }
            self.count_traffic(&traffic, Measure::LongBlocks, self.multiprocessors());
            if block <= BEARABLE_BLOCK {
                self.count_traffic(&traffic, Measure::BearableBlocks, self.multiprocessors());
            }
            self.count_traffic(
                &traffic,
                Measure::BytesAmongBlocks,
                self.engine_bytes.take(),
            );
        }
    }

    fn has_free_multiprocessor(&self, traffic: &Traffic) -> bool {
        traffic.of_others(Measure::LongBlocks) < self.multiprocessors()
    }

    fn is_urgent(&self) -> bool {
        self.timeline.room().priority() == Priority::High
    }

    /// Whether a copy that is enqueued now should be a kernel instead.
    pub(super) fn avoids_copy_engine(&self, traffic: &Traffic, direction: Measure) -> bool {
        self.is_urgent()
            && traffic.of_others(direction) >= BULK
            && (self.has_free_multiprocessor(traffic)
                || traffic.engine_outlasts_blocks(direction, self.multiprocessors()))
    }

    /// Captures a copy both ways, as nothing says what will be in flight at a replay.
    fn capture_both(
        &self,
        direction: Measure,
        bytes: usize,
        copy: impl Fn(Route) -> Result<()>,
    ) -> Result<()> {
        let node = |route| {
            copy(route)?;
            self.call(|driver, stream| driver.last_captured(stream))
        };
        let either = EitherCopy {
            direction,
            bytes,
            by_engine: node(Route::Engine)?,
            by_kernel: node(Route::Kernel)?,
            is_kernel: None,
        };
        let captured = self.captured().expect("the encoder is capturing");
        captured.borrow_mut().either_copies.push(either);
        Ok(())
    }

    fn multiprocessors(&self) -> usize {
        self.timeline.multiprocessors() as usize
    }

    /// Notes that the next command launches so many `blocks`, which may run until they are stopped.
    pub(crate) fn count_stoppable(&self, traffic: &Arc<Traffic>, blocks: u64) {
        // More make no difference to a copy, and a few of the largest grids would overflow the count.
        let blocks = blocks.min(self.multiprocessors() as u64) as usize;
        self.count_traffic(traffic, Measure::LongBlocks, blocks);
    }

    /// Notes that the next command adds `amount` to a `measure`.
    pub(super) fn count_traffic(&self, traffic: &Arc<Traffic>, measure: Measure, amount: usize) {
        let matters = match measure {
            Measure::LongBlocks | Measure::BearableBlocks => amount > 0,
            _ => amount >= SMALLEST_COUNTED && self.engine().has_high_queue(),
        };
        if let Some(captured) = self.captured() {
            captured.borrow_mut().traffic[measure as usize] += amount;
        } else if matters {
            for counter in traffic.counters(measure) {
                counter.fetch_add(amount, Relaxed);
            }
            if matches!(measure, Measure::BytesToDevice | Measure::BytesToHost) {
                if traffic.own[Measure::LongBlocks as usize].load(Relaxed) > 0 {
                    self.count_traffic(traffic, Measure::BytesAmongBlocks, amount);
                } else {
                    self.engine_bytes.update(|bytes| bytes + amount);
                }
            }
            let traffic = Arc::clone(traffic);
            self.hold(&Arc::new(Counted {
                traffic,
                measure,
                amount,
            }));
        }
    }
}
