//! A pool of pinned memory, with a fair line for its bytes.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use futures::future::select;

use super::blocks::{Blocks, Parts};
use crate::admission::{GpuGate, Line, Supply, Waiter};
use crate::driver::Address;
use crate::runtime::{Coop, Engine, PIECE_BYTES, Phase, Recheck, Role, Span, span};
use crate::track::{Region, Storage};
use crate::{Error, Priority, Result};

/// Pinning takes about half a millisecond a MiB, so pools grow in small steps.
const SMALLEST_BLOCK: usize = 8 << 20;
/// The driver pins multiples of this.
const DRIVER_GRANULE: usize = 2 << 20;

pub(crate) struct PinnedPool {
    line: Arc<Line<Pinned>>,
    limit: usize,
    /// Ranges are multiples of this.
    granule: usize,
}

/// The supply of a pool's line.
pub(crate) struct Pinned {
    gate: Arc<GpuGate>,
    blocks: Blocks,
    /// The block that was pinned ahead of need, which only a shutdown trims.
    reserve: Option<Address>,
    /// The most bytes that are handed out at once, with those that were leaked.
    limit: usize,
    growth: Growth,
}

enum Growth {
    Idle,
    UnderWay,
    /// The next waiter that does not fit, and wants at least this much, is told.
    Failed(usize, Error),
}

impl PinnedPool {
    /// Blocks, to pin `reserved` bytes.
    pub(super) fn open(
        gate: &Arc<GpuGate>,
        limit: usize,
        reserved: usize,
        granule: usize,
    ) -> Result<Arc<Self>> {
        let limit = limit.min(isize::MAX as usize).next_multiple_of(granule);
        let pinned = Pinned {
            gate: Arc::clone(gate),
            blocks: Blocks::default(),
            reserve: None,
            limit,
            growth: Growth::Idle,
        };
        let line = Line::new(gate.engine(), pinned);
        let pool = Self {
            line,
            limit,
            granule,
        };
        pool.reserve(reserved)?;
        Ok(Arc::new(pool))
    }

    /// Bytes that are handed out.
    pub(crate) fn used(&self) -> usize {
        self.line.inspect(|pinned| pinned.blocks.used())
    }

    fn want<const N: usize>(&self, sizes: [usize; N]) -> Parts<usize> {
        let mut parts = Parts::default();
        parts[..N].copy_from_slice(&sizes.map(|bytes| bytes.next_multiple_of(self.granule)));
        parts
    }

    /// Waits until all of `sizes` can be had at once. The memory is zeroed.
    ///
    /// A `High` request comes with the pool that is `kept` for such requests.
    pub(super) async fn take_zeroed<const N: usize>(
        self: &Arc<Self>,
        sizes: [usize; N],
        high_pool: Option<&Arc<Self>>,
    ) -> Result<[Arc<Region>; N]> {
        let total = Pinned::size(self.want(sizes));
        if total > self.limit {
            return Err(Error::invalid(format!(
                "{total} bytes of pinned memory are above the limit of {}; \
                 ask for less, or raise `GpuBuilder::pinned_limit`",
                self.limit
            )));
        }
        Coop::proceed().await;
        let mut regions = match high_pool {
            Some(high_pool) if total <= high_pool.limit => {
                self.take_here_or_from(high_pool, sizes).await?
            }
            Some(_) => self.take(sizes, Priority::High).await?,
            None => self.take(sizes, Priority::Normal).await?,
        };
        for region in &mut regions {
            for piece in region.host_bytes()?.chunks_mut(PIECE_BYTES) {
                piece.fill(0);
                self.engine().pace(piece.len()).await;
            }
        }
        Ok(regions.map(Arc::new))
    }

    async fn take<const N: usize>(
        self: &Arc<Self>,
        sizes: [usize; N],
        priority: Priority,
    ) -> Result<[Region; N]> {
        let mut waiter = Waiter::until(Phase::Draining).with_priority(priority);
        poll_fn(|cx| self.poll_take(&mut waiter, sizes, self, cx)).await
    }

    /// Uses `kept` only in place of waiting, so that it is there when others are in the way.
    async fn take_here_or_from<const N: usize>(
        self: &Arc<Self>,
        high_pool: &Arc<Self>,
        sizes: [usize; N],
    ) -> Result<[Region; N]> {
        for pool in [self, high_pool] {
            if let Some(regions) = pool.try_take(sizes, pool)? {
                return Ok(regions);
            }
        }
        let here = pin!(self.take(sizes, Priority::High));
        let there = pin!(high_pool.take(sizes, Priority::High));
        select(here, there).await.factor_first().0
    }

    /// Takes ranges, which still hold what their last user left. `storage` must pass them back.
    pub(super) fn poll_take<const N: usize>(
        &self,
        waiter: &mut Waiter<Pinned>,
        sizes: [usize; N],
        storage: &Arc<impl Storage + 'static>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<[Region; N]>> {
        let starts = match self.want(sizes) {
            [0, 0, 0, 0] => self
                .engine()
                .health
                .refuse_from(Phase::Draining)
                .map(|()| Parts::default())?,
            want => ready!(self.line.poll_take(waiter, want, cx))??,
        };
        let region = |index| region_at(starts[index], sizes[index], storage);
        Poll::Ready(Ok(std::array::from_fn(region)))
    }

    /// Like `poll_take`, if that needs no waiting.
    pub(super) fn try_take<const N: usize>(
        &self,
        sizes: [usize; N],
        storage: &Arc<impl Storage + 'static>,
    ) -> Result<Option<[Region; N]>> {
        let Some(starts) = self.line.try_take(self.want(sizes))?.transpose()? else {
            return Ok(None);
        };
        let region = |index| region_at(starts[index], sizes[index], storage);
        Ok(Some(std::array::from_fn(region)))
    }

    /// Pins a block of up to `bytes` that trimming leaves alone, unless there is one. Blocks.
    pub(super) fn reserve(&self, bytes: usize) -> Result<()> {
        let bytes = bytes.min(self.limit).next_multiple_of(self.granule);
        if bytes > 0 && self.line.inspect(|pinned| pinned.reserve.is_none()) {
            let gate = self.line.inspect(|pinned| Arc::clone(&pinned.gate));
            let start = pin(&gate, bytes)?;
            self.line.change(|pinned| {
                pinned.reserve = Some(start);
                pinned.blocks.add(start, bytes);
            });
        }
        Ok(())
    }

    /// Makes the reserve a block like any other.
    pub(super) fn release_reserve(&self) {
        self.line.change(|pinned| pinned.reserve = None);
    }

    /// Takes a range with no regard to the line or the limit, and grows the pool on this thread if
    /// it must. That takes about a millisecond, and waits for no work. Also returns whether it
    /// grew. The context is bound.
    pub(super) fn take_now(self: &Arc<Self>, bytes: usize) -> Result<(Region, bool)> {
        let mut has_grown = false;
        let engine = self.engine();
        let want = self.want([bytes]);
        loop {
            if let Ok([start, ..]) = self.line.change(|pinned| pinned.blocks.take_all(want)) {
                return Ok((region_at(start, bytes, self), has_grown));
            }
            has_grown = true;
            let size = want[0].next_multiple_of(DRIVER_GRANULE);
            let start = engine.driver().allocate_pinned_inline(size);
            let start = start.map_err(|error| engine.observe(error))?;
            engine
                .counters
                .pinned_reserved_bytes
                .fetch_add(size, Relaxed);
            self.line.change(|pinned| pinned.blocks.add(start, size));
        }
    }

    /// Bytes that are pinned.
    pub(super) fn reserved(&self) -> usize {
        self.line.inspect(|pinned| pinned.blocks.reserved())
    }

    pub(super) fn give_back(&self, region: &Region) {
        let bytes = region.bytes().next_multiple_of(self.granule);
        self.line
            .change(|pinned| pinned.blocks.give_back(region.address(), bytes));
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        unpin_empty(&self.line, usize::MAX)
    }
}

fn region_at(start: Address, bytes: usize, storage: &Arc<impl Storage + 'static>) -> Region {
    // SAFETY: the line has just handed out this range of a pinned block.
    unsafe { Region::new(start, bytes, Arc::clone(storage) as _) }
}

impl Storage for PinnedPool {
    fn engine(&self) -> &Arc<Engine> {
        self.line.engine()
    }

    fn is_pinned(&self) -> bool {
        true
    }

    fn take_back(self: Arc<Self>, region: &Region) {
        self.give_back(region);
    }

    /// Makes up for a leaked range, which those in line would otherwise wait for in vain.
    fn write_off(&self, region: &Region) {
        let bytes = region.bytes().next_multiple_of(self.granule);
        self.line
            .change(|pinned| pinned.limit = pinned.limit.saturating_add(bytes));
    }
}

fn pin(gate: &GpuGate, bytes: usize) -> Result<Address> {
    let engine = gate.engine();
    let start = engine
        .driver()
        .allocate_pinned(bytes, &mut |call| gate.paused(call));
    let start = start.map_err(|error| error.during(format_args!("pinning {bytes} bytes")))?;
    engine
        .counters
        .pinned_reserved_bytes
        .fetch_add(bytes, Relaxed);
    Ok(start)
}

fn unpin(gate: &GpuGate, blocks: Vec<(Address, usize)>) -> Result<()> {
    let free = |(start, bytes)| {
        let engine = gate.engine();
        engine
            .counters
            .pinned_reserved_bytes
            .fetch_sub(bytes, Relaxed);
        // SAFETY: none of the block is handed out.
        unsafe {
            engine
                .driver()
                .free_pinned(start, bytes, &mut |call| gate.paused(call))
        }
    };
    blocks.into_iter().map(free).fold(Ok(()), Result::and)
}

fn unpin_empty(line: &Arc<Line<Pinned>>, enough: usize) -> Result<()> {
    let open = line.engine().health.is_open();
    let (gate, empty) = line.change(|pinned| {
        let keep = pinned.reserve.filter(|_| open);
        (
            Arc::clone(&pinned.gate),
            pinned.blocks.remove_empty(keep, enough),
        )
    });
    unpin(&gate, empty)
}

/// Adds blocks until `want` fits, on the memory thread. Blocks that fit nobody are freed only to
/// make way, and a busy pool may keep twice its limit, so that a mix of sizes settles.
fn grow(
    line: &Arc<Line<Pinned>>,
    gate: &GpuGate,
    want: Parts<usize>,
    missing: usize,
) -> Result<()> {
    let engine = line.engine();
    let (reserved, limit) = line.inspect(|pinned| (pinned.blocks.reserved(), pinned.limit));
    // A block holds a whole number of such requests, so that many of one size waste little.
    let block_for = |bytes: usize| match SMALLEST_BLOCK.next_multiple_of(bytes) {
        block if block == bytes => bytes,
        block => block.next_multiple_of(DRIVER_GRANULE).min(limit),
    };
    let tolerated = limit.saturating_mul(if engine.health.in_flight() == 0 { 1 } else { 2 });
    let over = (reserved + block_for(Pinned::size(want))).saturating_sub(tolerated);
    let freed = unpin_empty(line, over);
    let mut next = Some(missing);
    while let Some(bytes) = next.take().map(block_for) {
        let start = pin(gate, bytes).map_err(|error| engine.observe(error));
        line.change(|pinned| match start {
            Ok(start) => {
                pinned.blocks.add(start, bytes);
                let within_limit = pinned.has_spare(Pinned::size(want));
                next = within_limit.then(|| pinned.missing(want)).flatten();
                pinned.growth = next.map_or(Growth::Idle, |_| Growth::UnderWay);
            }
            Err(error) => pinned.growth = Growth::Failed(Pinned::size(want), error),
        });
    }
    freed
}

impl Pinned {
    fn failure(&self, want: Parts<usize>) -> Option<&Error> {
        match &self.growth {
            Growth::Failed(bytes, error) if Self::size(want) >= *bytes => Some(error),
            _ => None,
        }
    }

    /// The size of a part that no block has a hole for.
    fn missing(&mut self, want: Parts<usize>) -> Option<usize> {
        let taken = self.blocks.take_all(want);
        taken
            .map(|starts| self.blocks.give_back_all(starts, want))
            .err()
    }
}

impl Supply for Pinned {
    type Want = Parts<usize>;
    type Grant = Result<Parts<Address>>;

    fn size(want: Self::Want) -> usize {
        want.into_iter().fold(0, usize::saturating_add)
    }

    fn span(want: Self::Want) -> Span {
        span!("memory", kind = "pinned", bytes = Self::size(want))
    }

    fn ready(&mut self, want: Self::Want, line: &Arc<Line<Self>>) -> bool {
        if self.has_spare(Self::size(want)) {
            let Some(missing) = self.missing(want) else {
                return true;
            };
            if !matches!(self.growth, Growth::UnderWay) && self.failure(want).is_none() {
                self.growth = Growth::UnderWay;
                let line = Arc::clone(line);
                let gate = Arc::clone(&self.gate);
                let grow = move |_: &_| grow(&line, &gate, want, missing);
                self.gate.engine().defer(Role::Memory, grow);
            }
        }
        self.failure(want).is_some()
    }

    fn take(&mut self, want: Self::Want, _: &Arc<Line<Self>>) -> Option<Self::Grant> {
        if self.has_spare(Self::size(want))
            && let Ok(starts) = self.blocks.take_all(want)
        {
            return Some(Ok(starts));
        }
        let error = self.failure(want)?.clone();
        self.growth = Growth::Idle;
        Some(Err(error))
    }

    fn has_spare(&self, size: usize) -> bool {
        size <= self.limit - self.blocks.used()
    }

    fn unwanted(&mut self, _: &Arc<Line<Self>>) -> Option<Arc<dyn Recheck>> {
        if matches!(self.growth, Growth::Failed(..)) {
            self.growth = Growth::Idle;
        }
        None
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let gate = Arc::clone(&self.gate);
        let engine = self.gate.engine();
        // Freeing would wait for work that was given up, and that may never end.
        if engine.health.failure().is_none() {
            let empty = self.blocks.remove_empty(None, usize::MAX);
            engine.defer(Role::Memory, move |_| unpin(&gate, empty));
        }
    }
}
