//! Adding an open submission's copies and kernels to the counts of `traffic.rs`.
//!
//! During a capture the amounts are only collected, and each replay adds them.

use std::sync::Arc;

use super::encoder::Encoder;
use super::traffic::{Measure, Traffic};
use crate::sync::{MILLISECOND, Nanos};

/// A smaller copy is done before the next can be enqueued, so it is not worth counting.
const SMALLEST_COUNTED: usize = 64 << 10;

/// Blocks of up to this length are not counted as long. A copy by kernel had better wait for such a
/// block than for a busy copy engine.
const SHORT_BLOCK: Nanos = MILLISECOND;

/// Long blocks of up to this length are *bearable*. A copy by kernel had better wait for such a
/// block than for a copy engine that another queue may keep indefinitely.
const BEARABLE_BLOCK: Nanos = 20 * MILLISECOND;

impl Encoder {
    /// Notes that the next command may occupy every multiprocessor. A kernel of another queue would
    /// then have to wait for one of its blocks to end.
    pub(crate) fn note_may_fill_device(&self, traffic: &Traffic) {
        if !self.is_capturing() && !self.fills_device.replace(true) {
            self.hold(traffic.filling());
        }
    }

    /// Notes that the next command does occupy every multiprocessor, with so many `waves` of
    /// blocks, one wave after another.
    pub(crate) fn note_fills_device(&self, traffic: &Arc<Traffic>, waves: u64) {
        self.note_may_fill_device(traffic);
        let fewest = |earlier: Option<u64>| earlier.map_or(waves, |earlier| earlier.min(waves));
        if let Some(captured) = self.captured() {
            let waves = &mut captured.borrow_mut().waves;
            *waves = Some(fewest(*waves));
        } else if self.engine().has_high_queue() {
            let earlier = self.fewest_waves.take().map(|(_, waves)| waves);
            self.fewest_waves
                .set(Some((Arc::clone(traffic), fewest(earlier))));
        }
    }

    /// At the closure's end, counts the blocks of kernels that fill the device, unless they are
    /// known to be short.
    ///
    /// Only whole submissions are timed. But no block can take longer than the submission does,
    /// divided by the number of waves of its kernel.
    pub(super) fn count_long_blocks(&self) {
        if let Some((traffic, waves)) = self.fewest_waves.take() {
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

    pub(super) fn multiprocessors(&self) -> usize {
        self.timeline.multiprocessors() as usize
    }

    /// Notes that the next command launches so many `blocks`, which may run until they are stopped.
    pub(crate) fn count_stoppable(&self, traffic: &Arc<Traffic>, blocks: u64) {
        // One block for each multiprocessor is enough to hold up a copy. The cap also keeps the
        // largest grids from overflowing the count.
        let blocks = blocks.min(self.multiprocessors() as u64) as usize;
        self.count_traffic(traffic, Measure::LongBlocks, blocks);
    }

    /// Adds `amount` to a `measure` until the submission is settled. Bytes matter only to `High`
    /// queues, so they are not counted while there is none.
    pub(super) fn count_traffic(&self, traffic: &Arc<Traffic>, measure: Measure, amount: usize) {
        let matters = match measure {
            Measure::LongBlocks | Measure::BearableBlocks => amount > 0,
            _ => amount >= SMALLEST_COUNTED && self.engine().has_high_queue(),
        };
        if let Some(captured) = self.captured() {
            captured.borrow_mut().traffic[measure as usize] += amount;
        } else if matters {
            let counted = traffic.add(measure, amount);
            if matches!(measure, Measure::BytesToDevice | Measure::BytesToHost) {
                if traffic.has_long_blocks() {
                    self.count_traffic(traffic, Measure::BytesAmongBlocks, amount);
                } else {
                    self.engine_bytes.update(|bytes| bytes + amount);
                }
            }
            self.hold(&Arc::new(counted));
        }
    }
}
