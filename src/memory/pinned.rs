//! A pool of pinned memory, with a fair line for its bytes.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::allocation::{ALIGNMENT, Allocation, Home};
use super::blocks::{BLOCK_BYTES, Block, Blocks, Parts};
use crate::driver::Address;
use crate::poller::{Engine, Gate, Place, Recheck, Supply, Thread};
use crate::{Error, Result};

pub(crate) struct PinnedPool {
    pub(super) gate: Arc<Gate<Pinned>>,
    limit: usize,
    /// Ranges are multiples of this.
    granule: usize,
}

pub(crate) struct Pinned {
    engine: Arc<Engine>,
    blocks: Blocks,
    /// The most bytes that are handed out at once, with those that were leaked.
    limit: usize,
    growth: Growth,
}

enum Growth {
    /// A reserve: one block, for good.
    Never,
    Idle,
    UnderWay,
    /// The next waiter that does not fit is told.
    Failed(Error),
}

impl PinnedPool {
    fn new(engine: &Arc<Engine>, blocks: Blocks, limit: usize, granule: usize) -> Arc<Self> {
        let growth = match blocks.reserved() {
            0 => Growth::Idle,
            _ => Growth::Never,
        };
        let pinned = Pinned {
            engine: Arc::clone(engine),
            blocks,
            limit,
            growth,
        };
        Arc::new(Self {
            gate: Gate::new(engine, pinned),
            limit,
            granule,
        })
    }

    pub(super) fn growing(engine: &Arc<Engine>, limit: usize) -> Arc<Self> {
        let limit = limit.min(isize::MAX as usize).next_multiple_of(ALIGNMENT);
        Self::new(engine, Blocks::default(), limit, ALIGNMENT)
    }

    /// Blocks.
    pub(super) fn reserve(engine: &Arc<Engine>, bytes: usize, granule: usize) -> Result<Arc<Self>> {
        let mut blocks = Blocks::default();
        blocks.add(pin(engine, bytes)?, bytes);
        Ok(Self::new(engine, blocks, bytes, granule))
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        self.gate.engine()
    }

    /// Bytes that are handed out.
    pub(crate) fn used(&self) -> usize {
        self.gate.inspect(|pinned| pinned.blocks.used())
    }

    /// What to ask the gate for.
    pub(super) fn want<const N: usize>(&self, sizes: [usize; N]) -> Parts<usize> {
        let mut parts = Parts::default();
        parts[..N].copy_from_slice(&sizes.map(|bytes| bytes.next_multiple_of(self.granule)));
        parts
    }

    /// Waits until all of `sizes` can be had at once. The memory is zeroed.
    pub(super) async fn take_zeroed<const N: usize>(
        self: &Arc<Self>,
        sizes: [usize; N],
    ) -> Result<[Arc<Allocation>; N]> {
        let want = self.want(sizes);
        let total = Pinned::size(want);
        if total > self.limit {
            return Err(Error::invalid(format!(
                "{total} bytes of pinned memory are above the limit of {}; \
                 ask for less, or raise `GpuBuilder::pinned_limit`",
                self.limit
            )));
        }
        self.engine().admitting()?;
        let mut starts = Parts::default();
        if total > 0 {
            let mut place = Place::new(&self.gate);
            starts = poll_fn(|cx| place.poll_take(want, cx)).await??;
        }
        let allocations = std::array::from_fn(|index| self.wrap(starts[index], sizes[index]));
        for allocation in &allocations {
            // SAFETY: it is pinned, and was made just above.
            unsafe { allocation.zero() }.await;
        }
        Ok(allocations)
    }

    /// Takes on the duty to return a range that the gate granted.
    pub(super) fn wrap(self: &Arc<Self>, address: Address, bytes: usize) -> Arc<Allocation> {
        let home = Home::Pinned(Arc::clone(self));
        Arc::new(Allocation::new(address, bytes, home))
    }

    pub(super) fn take_back(&self, address: Address, bytes: usize) {
        let bytes = bytes.next_multiple_of(self.granule);
        let give_back = |pinned: &mut Pinned| pinned.blocks.give_back(address, bytes);
        self.gate.change(give_back).run();
    }

    /// Makes up for a leaked range, which those in line would otherwise wait for in vain.
    pub(super) fn write_off(&self, bytes: usize) {
        let bytes = bytes.next_multiple_of(self.granule);
        let raise = |pinned: &mut Pinned| pinned.limit = pinned.limit.saturating_add(bytes);
        self.gate.change(raise).run();
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        unpin_empty(&self.gate)
    }
}

fn pin(engine: &Engine, bytes: usize) -> Result<Address> {
    let start = engine.driver().allocate_pinned(bytes);
    let start = start.map_err(|error| error.during(format_args!("pinning {bytes} bytes")))?;
    let counters = &engine.counters;
    counters.pinned_reserved_bytes.fetch_add(bytes, Relaxed);
    Ok(start)
}

/// Waits for all work on the device, and stalls every launch meanwhile.
fn unpin(engine: &Engine, blocks: Vec<Block>) -> Result<()> {
    let free = |block: Block| {
        let counters = &engine.counters;
        counters
            .pinned_reserved_bytes
            .fetch_sub(block.bytes, Relaxed);
        // SAFETY: none of the block is handed out.
        unsafe { engine.driver().free_pinned(block.start) }
    };
    blocks.into_iter().map(free).fold(Ok(()), Result::and)
}

fn unpin_empty(gate: &Arc<Gate<Pinned>>) -> Result<()> {
    let mut empty = Vec::new();
    gate.change(|pinned| empty = pinned.blocks.remove_empty())
        .run();
    unpin(gate.engine(), empty)
}

/// Adds blocks until `want` fits, on the memory thread. Blocks that fit nobody are freed only to
/// make way, and as late as can be if that would stall work.
fn grow(gate: &Arc<Gate<Pinned>>, want: Parts<usize>, missing: usize) -> Result<()> {
    let engine = gate.engine();
    let (reserved, limit) = gate.inspect(|pinned| (pinned.blocks.reserved(), pinned.limit));
    let block_for = |bytes: usize| bytes.max(BLOCK_BYTES.min(limit));
    let tolerated = limit.saturating_mul(if engine.in_flight() == 0 { 1 } else { 2 });
    let mut freed = Ok(());
    if reserved + block_for(Pinned::size(want)) > tolerated {
        freed = unpin_empty(gate);
    }
    let mut next = Some(missing);
    while let Some(bytes) = next.take().map(block_for) {
        let start = pin(engine, bytes).map_err(|error| engine.observe(error));
        let add = |pinned: &mut Pinned| match start {
            Ok(start) => {
                pinned.blocks.add(start, bytes);
                next = pinned
                    .has_spare(Pinned::size(want))
                    .then(|| pinned.missing(want))
                    .flatten();
                pinned.growth = next.map_or(Growth::Idle, |_| Growth::UnderWay);
            }
            Err(error) => pinned.growth = Growth::Failed(error),
        };
        gate.change(add).run();
    }
    freed
}

impl Pinned {
    fn cut(&mut self, want: Parts<usize>) -> Result<Parts<Address>, usize> {
        // A small buffer must not keep a large block alive.
        let largest_block = |bytes: usize| match self.growth {
            Growth::Never => usize::MAX,
            _ => BLOCK_BYTES.max(bytes.saturating_mul(2)),
        };
        self.blocks.take_all(want, largest_block)
    }

    /// The size of a part that no block has a place for.
    fn missing(&mut self, want: Parts<usize>) -> Option<usize> {
        let cut = self.cut(want);
        cut.map(|starts| self.blocks.give_back_all(starts, want))
            .err()
    }
}

impl Supply for Pinned {
    type Want = Parts<usize>;
    type Grant = Result<Parts<Address>>;

    fn size(want: Self::Want) -> usize {
        want.into_iter().fold(0, usize::saturating_add)
    }

    fn ready(&mut self, want: Self::Want, gate: &Arc<Gate<Self>>) -> bool {
        if self.has_spare(Self::size(want)) {
            let Some(missing) = self.missing(want) else {
                return true;
            };
            if matches!(self.growth, Growth::Idle) {
                self.growth = Growth::UnderWay;
                let gate = Arc::clone(gate);
                self.engine
                    .defer(Thread::Memory, move |_| grow(&gate, want, missing));
            }
        }
        matches!(self.growth, Growth::Failed(_))
    }

    fn take(&mut self, want: Self::Want, _: &Arc<Gate<Self>>) -> Option<Self::Grant> {
        let cut = self
            .has_spare(Self::size(want))
            .then(|| self.cut(want).ok());
        cut.flatten().map(Ok).or_else(|| {
            let Growth::Failed(error) = &self.growth else {
                return None;
            };
            let error = error.clone();
            self.growth = Growth::Idle;
            Some(Err(error))
        })
    }

    fn has_spare(&self, size: usize) -> bool {
        size <= self.limit - self.blocks.used()
    }

    fn unwanted(&mut self, _: &Arc<Gate<Self>>) -> Option<Arc<dyn Recheck>> {
        if matches!(self.growth, Growth::Failed(_)) {
            self.growth = Growth::Idle;
        }
        None
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // Freeing would wait for work that was given up, and that may never end.
        if self.engine.failure().is_none() {
            let empty = self.blocks.remove_empty();
            self.engine
                .defer(Thread::Memory, |engine| unpin(engine, empty));
        }
    }
}
