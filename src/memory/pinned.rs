//! A pool of pinned memory, with a fair line for its bytes.
//!
//! Pinning is too slow for an executor's thread, so the pool pins large blocks in the background
//! and hands out ranges of them. All its state is in [`Pinned`], under the lock of a [`Line`]. A
//! request is served when it is within the pool's limit and [`Blocks`] has a hole for each of its
//! parts. If it is over the limit, it waits for other ranges to be given back. If it only lacks a
//! hole, the pool grows.
//!
//! # Growing
//!
//! [`Growth`] makes sure that only one growth runs at a time, and that its failure reaches a
//! request:
//!
//! | From | To | When |
//! |---|---|---|
//! | `Idle` | `UnderWay` | The line finds no hole for its first waiter, and sends [`grow`] to the memory thread. |
//! | `UnderWay` | `Idle` | The memory thread has added enough blocks. |
//! | `UnderWay` | `Failed` | The driver has refused to pin a block. |
//! | `Failed` | `Idle` | A waiter has taken the error, or the line has emptied. |
//! | `Failed` | `UnderWay` | A smaller request lacks a hole, and gets an attempt of its own. |
//!
//! The driver is called outside the lock, and each change makes the line reconsider its first
//! waiter. New blocks go to the pool and not to that waiter, who takes its ranges in its own
//! `poll`. So a request that is cancelled at any point loses no memory.
//!
//! # Giving back
//!
//! A range is wrapped in a [`Region`], which returns it once neither a buffer nor a submission
//! holds it. Only blocks with no range handed out are unpinned, so the device cannot be using them.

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

/// The step by which a pool grows for small requests. Pinning takes about half a millisecond a MiB,
/// so a larger step would keep the first request waiting for long.
const SMALLEST_BLOCK: usize = 8 << 20;
/// The driver pins multiples of this.
const DRIVER_GRANULE: usize = 2 << 20;

/// A pool of pinned memory. It is also the storage of the regions that it hands out, unless a
/// caller wraps it in a storage of its own.
pub(crate) struct PinnedPool {
    line: Arc<Line<Pinned>>,
    /// The configured limit. A request above it can never be served, and is refused at once.
    limit: usize,
    /// The size of each range is rounded up to a multiple of this, which keeps ranges aligned.
    granule: usize,
}

/// The state of a pool, which its line locks and rations.
pub(crate) struct Pinned {
    /// Pauses the queues on systems where pinning or unpinning stalls the driver.
    gate: Arc<GpuGate>,
    blocks: Blocks,
    /// The start of the block that was pinned ahead of need. Trimming spares it while the `Gpu` is
    /// open.
    reserve: Option<Address>,
    /// The most bytes that may be handed out at once. Leaked ranges count as handed out for ever,
    /// so each leak raises this by its size.
    limit: usize,
    growth: Growth,
}

/// Whether the memory thread is adding blocks. The module's documentation has the transitions.
enum Growth {
    Idle,
    UnderWay,
    /// Growing for a request of this size failed. The error goes to the next waiter that does not
    /// fit and wants at least as much.
    Failed(usize, Error),
}

impl PinnedPool {
    /// Creates a pool and pins its first `reserved` bytes. Blocks the calling thread.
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

    /// Returns the bytes that are handed out.
    pub(crate) fn used(&self) -> usize {
        self.line.inspect(|pinned| pinned.blocks.used())
    }

    /// Rounds `sizes` up to the granule, and pads them to the form that the line takes.
    fn want<const N: usize>(&self, sizes: [usize; N]) -> Parts<usize> {
        let mut parts = Parts::default();
        parts[..N].copy_from_slice(&sizes.map(|bytes| bytes.next_multiple_of(self.granule)));
        parts
    }

    /// Waits until all of `sizes` can be taken at once, and returns a zeroed region for each.
    ///
    /// Passing `high_pool` marks the request as `High`. It then goes ahead of normal requests, and
    /// may be served from that pool instead.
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
        // Zeroing a large buffer takes long, so it is done in pieces that yield to the executor.
        for region in &mut regions {
            for piece in region.host_bytes()?.chunks_mut(PIECE_BYTES) {
                piece.fill(0);
                self.engine().pace(piece.len()).await;
            }
        }
        Ok(regions.map(Arc::new))
    }

    /// Waits in line for ranges of `sizes`, which are not zeroed.
    async fn take<const N: usize>(
        self: &Arc<Self>,
        sizes: [usize; N],
        priority: Priority,
    ) -> Result<[Region; N]> {
        let mut waiter = Waiter::until(Phase::Draining).with_priority(priority);
        poll_fn(|cx| self.poll_take(&mut waiter, sizes, self, cx)).await
    }

    /// Takes the ranges from this pool if it can serve them now, and otherwise from whichever pool
    /// is first. Preferring this pool saves `high_pool` for when normal requests are in the way.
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

    /// Polls the line for ranges of `sizes`, which are not zeroed. The regions get `storage`, which
    /// must return them with `give_back`.
    pub(super) fn poll_take<const N: usize>(
        &self,
        waiter: &mut Waiter<Pinned>,
        sizes: [usize; N],
        storage: &Arc<impl Storage + 'static>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<[Region; N]>> {
        let starts = match self.want(sizes) {
            // An empty request needs no memory, so it does not wait behind others.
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

    /// Takes ranges as `poll_take` does, but returns `None` instead of waiting.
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

    /// Pins a block of up to `bytes` that trimming leaves alone, unless the pool has such a reserve
    /// already. Blocks the calling thread.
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

    /// Turns the reserve into an ordinary block, which trimming may unpin.
    pub(super) fn release_reserve(&self) {
        self.line.change(|pinned| pinned.reserve = None);
    }

    /// Takes a range at once, ignoring the line and the limit, and returns whether the pool had to
    /// grow for it.
    ///
    /// Growing happens on the calling thread, which must have the context bound. It takes about a
    /// millisecond, and waits for no device work.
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

    /// Returns the bytes that are pinned, whether or not they are handed out.
    pub(super) fn reserved(&self) -> usize {
        self.line.inspect(|pinned| pinned.blocks.reserved())
    }

    /// Returns a region's range to the pool, which may let a waiter proceed.
    pub(super) fn give_back(&self, region: &Region) {
        let bytes = region.bytes().next_multiple_of(self.granule);
        self.line
            .change(|pinned| pinned.blocks.give_back(region.address(), bytes));
    }

    /// Unpins all wholly free blocks other than the reserve. Blocks the calling thread.
    pub(super) fn trim(&self) -> Result<()> {
        unpin_empty(&self.line, usize::MAX)
    }
}

/// Wraps a range that has just been cut from the pool's blocks.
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

    /// Raises the limit by the size of a leaked range. Waiters would otherwise wait for bytes that
    /// never come back.
    fn write_off(&self, region: &Region) {
        let bytes = region.bytes().next_multiple_of(self.granule);
        self.line
            .change(|pinned| pinned.limit = pinned.limit.saturating_add(bytes));
    }
}

/// Has the driver pin a new block. Blocks the calling thread.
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

/// Frees blocks that have been removed from the pool. Tries them all, and returns the first error.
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

/// Frees wholly free blocks until `enough` bytes are released, or none is left.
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

/// Adds blocks until `want` fits, starting with a block for its `missing` part. Runs on the memory
/// thread.
///
/// Free blocks of the wrong sizes are unpinned only if the pool would otherwise exceed its limit.
/// While work is in flight it may reach twice the limit, so that a mix of sizes does not keep
/// unpinning and pinning.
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
    /// Returns the error of the last growth, if that growth was for no more than `want`.
    fn failure(&self, want: Parts<usize>) -> Option<&Error> {
        match &self.growth {
            Growth::Failed(bytes, error) if Self::size(want) >= *bytes => Some(error),
            _ => None,
        }
    }

    /// Returns the size of a part of `want` that no hole fits, or `None` if all fit. It tries the
    /// allocation and undoes it, because the parts compete for the same holes.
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

    /// Returns whether `take` has an answer for `want`: ranges, or a failed growth's error. Starts
    /// a growth if only a hole is lacking.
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

    /// Forgets a failed growth once nobody waits, so that a later request gets a fresh attempt.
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
