//! Choosing whether a copy is made by the copy engine or by a kernel.
//!
//! The device has one copy engine for each direction. An engine ignores priority, and stays with
//! one stream for as long as that stream has copies queued. A kernel can copy beside the engine,
//! but needs a free multiprocessor. So a copy becomes a kernel in two cases:
//!
//! - It is on a `High` queue, and other queues have bulk copies in flight in the same direction.
//! - It is small and goes in a chain, where a kernel is faster, and no kernel in flight may fill
//!   the device.
//!
//! Neither applies while long-running blocks may have every multiprocessor, with one exception. A
//! queue that only copies can keep an engine indefinitely, whereas a block that is known to take a
//! few milliseconds does end. So beside much of such traffic, a `High` copy becomes a kernel and
//! waits for the block.
//!
//! A copy from host to host is always a kernel, because the driver's own would block the thread.

use std::sync::Arc;

use super::captured::EitherCopy;
use super::encoder::Encoder;
use super::operand::Operand;
use super::traffic::{Measure, Traffic};
use crate::driver::Route;
use crate::{Priority, Result};

/// With this many bytes in flight, an engine counts as busy. That is one piece of a transfer, which
/// takes about as long as a copy by kernel.
const BULK: usize = 1 << 20;

/// Up to this size, a kernel in a chain copies sooner than the engine would before or after the chain.
const LARGEST_CHAINED: usize = 256 << 10;

/// Queues that only copy, and have this many bytes in flight, are likely to keep the engine.
const SUSTAINED: usize = 16 << 20;

impl Encoder {
    /// Chooses the route of a copy, and calls `copy` to issue it. In a capture, it may call `copy`
    /// once for each route.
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
        let direction = direction_of(from, to);
        match direction.filter(|_| !needs_engine && self.is_high_priority()) {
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
            && !traffic.device_may_be_full()
            && self.has_free_multiprocessor(traffic);
        copy(if may_chain {
            Route::Either
        } else {
            Route::Engine
        })
    }

    /// Whether a copy in this `direction` should be a kernel now, to get past other queues' copies.
    pub(super) fn avoids_copy_engine(&self, traffic: &Traffic, direction: Measure) -> bool {
        self.is_high_priority()
            && traffic.of_others(direction) >= BULK
            && (self.has_free_multiprocessor(traffic)
                || engine_outlasts_blocks(traffic, direction, self.multiprocessors()))
    }

    /// Whether other queues' long blocks leave at least one of this queue's multiprocessors free.
    fn has_free_multiprocessor(&self, traffic: &Traffic) -> bool {
        traffic.of_others(Measure::LongBlocks) < self.multiprocessors()
    }

    fn is_high_priority(&self) -> bool {
        self.timeline.room().priority() == Priority::High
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
}

/// The measure that a copy counts towards, or `None` unless it is between the host and the device.
fn direction_of(from: Operand<'_>, to: Operand<'_>) -> Option<Measure> {
    match (from.is_pinned(), to.is_pinned()) {
        (true, false) => Some(Measure::BytesToDevice),
        (false, true) => Some(Measure::BytesToHost),
        _ => None,
    }
}

/// Whether other queues are likely to keep the copy engine for longer than a copy by kernel would
/// wait for a multiprocessor.
fn engine_outlasts_blocks(traffic: &Traffic, direction: Measure, multiprocessors: usize) -> bool {
    let [bytes, among_blocks, long, bearable] = [
        direction,
        Measure::BytesAmongBlocks,
        Measure::LongBlocks,
        Measure::BearableBlocks,
    ]
    .map(|measure| traffic.of_others(measure));
    bytes >= among_blocks + SUSTAINED && long < bearable + multiprocessors
}
