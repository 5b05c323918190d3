//! Device memory: a cache of blocks on top of the driver's stream-ordered pool.
//!
//! A *block* is one allocation from the driver, and serves one buffer at a time. A new buffer takes
//! a block from the [`Cache`], and gives it back there, which usually needs no driver call. Only a
//! cache miss allocates, on the stream of the submission that asked.
//!
//! Only blocks that the cache evicts are freed. No submission holds such a block, so it can be
//! freed on any stream, and all are freed on the pool's own. The memory thread normally does that,
//! because a region's last holder may be the poller or a destructor on a worker. An allocation that
//! misses the cache frees them itself, so that the driver can reuse the memory.
//!
//! # Reusing a block that is still in use
//!
//! Closures often drop a temporary buffer and allocate another while the first one's work is still
//! in flight. That is safe on the same queue, because the stream keeps the two uses in order:
//!
//! 1. The thread that drops the buffer *offers* its block to the cache, if just one queue is still
//!    using it.
//! 2. An allocation on that queue takes the offer, and asks the old region's marks to give the
//!    block up. They agree only if no other queue, graph or escaped address can reach it.
//! 3. If they agree, the old region no longer returns the block when it is dropped, and the new
//!    region does. If not, the old region returns it as usual, and the allocation looks further.
//!
//! The decision is made under the lock of the marks, so exactly one region is responsible for a
//! block at any time.
//!
//! # Parts
//!
//! - `cache` chooses which block serves which buffer.
//! - `release` frees evicted blocks, and bounds the unused memory in the cache and the driver's
//!   pool together.
//! - `shortage` allocates from the driver, and copes with a device that is nearly full.
//! - `returning` lists the dropped buffers that an allocation can wait for.

mod cache;
mod release;
mod returning;
mod shortage;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use self::cache::{Cache, Claimant, Payer, Request};
use self::returning::{Dropped, Returning};
use crate::admission::{Account, Payment};
use crate::driver::Address;
use crate::encode::{Cost, Encoder};
use crate::error::code::NOT_SUPPORTED;
use crate::runtime::Engine;
use crate::sync::Mutex;
use crate::timeline::{Timeline, Timelines, Trace};
use crate::track::{Region, Storage, Tracked};
use crate::{ErrorKind, Result};

/// The cache holds at most the device's memory divided by this. When other code runs short, the
/// driver can hand it what its own pool keeps, but not what our cache keeps.
const CACHE_SHARE: usize = 32;

/// The smallest dropped buffer that an allocation will wait for, unless a grant pays for it. The
/// device's room bounds how many smaller ones are in flight, so they add up to little.
const SMALLEST_AWAITED: usize = 32 << 10;

/// The device memory of one `Gpu`, and the storage of its device buffers.
pub(crate) struct DevicePool {
    /// The pool's own timeline. Its stream carries only frees and allocations for graphs, which
    /// take no room in the launch queue and wait for no other work.
    service: Arc<Timeline>,
    /// Held while a submission is open on `service`, as a timeline takes one at a time.
    service_turn: Mutex<()>,
    /// Whether the driver has stream-ordered pools. Virtual GPUs and Windows in TCC mode do not,
    /// and there each free waits for the device.
    stream_ordered: bool,
    /// The most unused bytes that the cache and the driver's pool may keep together.
    keep_limit: usize,
    state: Mutex<State>,
    /// The blocks that are being freed. It stays locked meanwhile, so that a thread that is short
    /// of memory can wait for those frees.
    freeing: Mutex<Vec<Address>>,
}

struct State {
    cache: Cache,
    /// Blocks that have left the cache, and are yet to be freed.
    evicted: Vec<Address>,
    returning: Returning,
    /// A wrapping count of all bytes that regions have given back. Comparing two readings tells
    /// whether memory came back in between.
    taken_back: usize,
    /// The bytes that were available when an allocation last ran short.
    available: usize,
    /// The most bytes that were in use during the release timer's current period.
    recent_peak: usize,
    /// An estimate of the bytes that we hold from the system: the most that we have had since the
    /// last release.
    peak: usize,
    /// Whether the release timer is running.
    timer_is_set: bool,
}

impl State {
    fn note_peaks(&mut self) {
        self.recent_peak = self.recent_peak.max(self.cache.used());
        self.peak = self.peak.max(self.cache.used() + self.cache.idle_bytes());
    }
}

/// What an allocation can do if the device, or its grant, is short of memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfShort {
    /// Fail, so that the caller can wait for dropped buffers and try again.
    Wait,
    /// Accept a dropped buffer's block of up to twice the size. This is for closures, which cannot
    /// wait.
    AcceptLarger,
}

/// The address of a block, and its payment if a grant is charged for it.
type Paid = (Address, Option<Arc<Payment>>);

impl DevicePool {
    /// Creates the driver's pool and warms it up with one allocation, because the first takes
    /// milliseconds. Blocks the calling thread.
    pub(super) fn open(timelines: &Timelines, keep_limit: usize) -> Result<Arc<Self>> {
        let driver = timelines.engine().driver();
        let service = timelines.create("memory".into(), crate::Priority::Normal, 1, None)?;
        let stream_ordered = match driver.create_pool() {
            Err(error) if error.driver_code() == Some(NOT_SUPPORTED) => false,
            created => created.map(|()| true)?,
        };
        // Without stream order, freeing waits for the device, so an allocation that runs short
        // could not empty the cache. Nothing is cached there.
        let cached = keep_limit.min(driver.capabilities().memory / CACHE_SHARE);
        let state = State {
            cache: Cache::new(if stream_ordered { cached } else { 0 }),
            evicted: vec![driver.allocate(1, service.stream())?],
            returning: Returning::default(),
            taken_back: 0,
            available: 0,
            recent_peak: 0,
            peak: 0,
            timer_is_set: false,
        };
        let pool = Self {
            service,
            stream_ordered,
            keep_limit,
            service_turn: Mutex::new(()),
            state: Mutex::new(state),
            freeing: Mutex::new(Vec::new()),
        };
        pool.free_evicted().map(|()| Arc::new(pool))
    }

    /// Returns a stream that belongs to no queue, and on which nothing waits for other work.
    #[cfg(feature = "nccl")]
    pub(crate) fn service(&self) -> crate::driver::StreamRef<'_> {
        self.service.stream()
    }

    /// Allocates uninitialised memory that is valid from this point of the submission on. If there
    /// is an `account`, it is charged `bytes`.
    pub(crate) fn allocate(
        self: &Arc<Self>,
        encoder: &Encoder,
        bytes: usize,
        account: Option<&Arc<Account>>,
        if_short: IfShort,
    ) -> Result<Arc<Region>> {
        if let Some(account) = account {
            encoder.require_own(account.engine(), "grant")?;
        }
        if encoder.is_capturing() {
            return encoder.scratch(bytes, || self.allocate_apart(bytes, account));
        }
        let find = || {
            encoder.foresee(Cost::plain(1))?;
            match self.find_block(encoder, bytes, account) {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && if_short == IfShort::AcceptLarger =>
                {
                    self.make_do(encoder.timeline(), bytes, account)
                        .ok_or(error)
                }
                found => found,
            }
        };
        let found = if bytes == 0 { Ok((0, None)) } else { find() };
        let (address, payment) = found.map_err(|error| {
            error.during(format_args!("allocating {bytes} bytes on the device"))
        })?;
        let region = self.region(address, bytes, payment);
        encoder.note_new(address);
        encoder.hold_and_mark(Arc::clone(&region) as _);
        Ok(region)
    }

    /// Allocates uninitialised memory for a graph that is being captured. The allocation must not
    /// become part of the graph, so it is made in a submission of the pool's own.
    fn allocate_apart(
        self: &Arc<Self>,
        bytes: usize,
        account: Option<&Arc<Account>>,
    ) -> Result<Arc<Region>> {
        let _turn = self.service_turn.lock();
        let encoder = Encoder::foreign(&self.service, Trace::default())?;
        // Recording first makes the encoder go in flight however it ends.
        encoder.end_on(self.service.stream())?;
        let region = self.allocate(&encoder, bytes, account, IfShort::Wait);
        encoder
            .end_on(self.service.stream())
            .inspect_err(|error| encoder.fail_and_leak(error.clone()))?;
        encoder.commit()?.own().hurry();
        region
    }

    /// Takes a block that fits well from the cache, or else a new one. The account pays for `bytes`,
    /// whatever the block's size.
    fn find_block(
        self: &Arc<Self>,
        encoder: &Encoder,
        bytes: usize,
        account: Option<&Arc<Account>>,
    ) -> Result<Paid> {
        let timeline = encoder.timeline();
        let request = Request::new(timeline, account, bytes);
        let pay = || account.map(|account| account.pay(bytes)).transpose();

        let Some((address, earlier)) = self.take_cached(timeline, request) else {
            let payment = pay()?;
            return Ok((self.new_block(encoder, request)?, payment));
        };
        let Some(earlier) = earlier else {
            let payment = pay().inspect_err(|_| self.give_back(address, 0))?;
            return Ok((address, payment));
        };
        // The new buffer is in use until after the dropped one's work, so one payment covers both.
        let payment = match earlier.payment() {
            Some(payment) => payment.exchange(bytes).map(Some),
            None => pay(),
        };
        if payment.is_err() {
            // The dropped buffer's work still uses the block, so this submission gives it back.
            encoder.hold_and_mark(self.region(address, bytes, None));
        }
        Ok((address, payment?))
    }

    /// Takes over a dropped buffer's block of up to twice `bytes`, as a last resort. The new buffer
    /// shares the dropped buffer's payment, so the account needs no bytes to spare.
    fn make_do(
        self: &Arc<Self>,
        timeline: &Arc<Timeline>,
        bytes: usize,
        account: Option<&Arc<Account>>,
    ) -> Option<Paid> {
        let claimant = Claimant::new(timeline, Payer::new(account));
        let state = self.state.lock();
        let offer = state
            .cache
            .offer_of(claimant, bytes..=bytes.saturating_mul(2));
        drop(state);
        let earlier = offer?
            .upgrade()
            .filter(|earlier| earlier.bytes() >= bytes)?;
        self.take_over(&earlier, timeline).then_some(())?;
        self.state
            .lock()
            .cache
            .take_at(earlier.address(), claimant, bytes);
        Some((earlier.address(), earlier.payment().cloned()))
    }

    /// Takes a block from the cache. Returns its address, and the dropped buffer's region if the
    /// block was taken over while work still uses it.
    fn take_cached(
        &self,
        timeline: &Arc<Timeline>,
        request: Request,
    ) -> Option<(Address, Option<Arc<Region>>)> {
        loop {
            let mut state = self.state.lock();
            let taken = state.cache.take(request)?;
            state.note_peaks();
            drop(state);
            let Some(offered_by) = taken.offered_by else {
                return Some((taken.address, None));
            };
            // If the region has gone meanwhile, or refuses to give the block up, it returns the
            // block to the cache by itself. So this block can just be skipped.
            if let Some(earlier) = offered_by
                .upgrade()
                .filter(|earlier| self.take_over(earlier, timeline))
            {
                return Some((taken.address, Some(earlier)));
            }
        }
    }

    /// Tries to relieve `earlier` of its block, for reuse on `timeline`. Returns `false` if work
    /// elsewhere may still use the block.
    fn take_over(&self, earlier: &Region, timeline: &Timeline) -> bool {
        let is_given = earlier.marks().give_to(timeline.progress());
        if is_given {
            self.engine()
                .counters
                .device_bytes
                .fetch_sub(earlier.bytes(), Relaxed);
        }
        is_given
    }

    /// Allocates a block from the driver on the submission's stream, and adds it to the cache's
    /// books.
    fn new_block(&self, encoder: &Encoder, request: Request) -> Result<Address> {
        let Request {
            claimant, bytes, ..
        } = request;
        let size = self.state.lock().cache.new_block_size(request);
        let allocated =
            encoder.call_ahead(|_, stream| self.allocate_from_driver(size, bytes, stream));
        let (address, size) = allocated.map_err(|error| self.explain(error))?;
        encoder.charge_allocation();
        let mut state = self.state.lock();
        state.cache.add(address, size, bytes, claimant);
        state.note_peaks();
        Ok(address)
    }

    /// Takes ownership of device memory that other code allocated, as one of the pool's blocks.
    ///
    /// # Safety
    ///
    /// The driver allocated the memory, and nothing else will free it.
    pub(crate) unsafe fn adopt(self: &Arc<Self>, address: Address, bytes: usize) -> Arc<Region> {
        if bytes > 0 {
            self.state
                .lock()
                .cache
                .add(address, bytes, bytes, Claimant::NOBODY);
        }
        self.region(address, bytes, None)
    }

    /// Wraps a block that the caller has just become responsible for.
    fn region(
        self: &Arc<Self>,
        address: Address,
        bytes: usize,
        payment: Option<Arc<Payment>>,
    ) -> Arc<Region> {
        self.engine()
            .counters
            .device_bytes
            .fetch_add(bytes, Relaxed);
        // SAFETY: each caller has just been given the block, or taken over the duty to free it.
        let region = unsafe { Region::new(address, bytes, Arc::clone(self) as _) };
        Arc::new(region.paid_with(payment))
    }

    /// Returns a block that no work uses to the cache. `bytes` is the size of the buffer that it
    /// served.
    fn give_back(self: &Arc<Self>, address: Address, bytes: usize) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let had_none = state.evicted.is_empty();
        state.cache.give_back(address, &mut state.evicted);
        state.taken_back = state.taken_back.wrapping_add(bytes);
        // If blocks were evicted earlier, a job to free them is on its way already.
        let must_free = had_none && !state.evicted.is_empty();
        self.watch_excess(guard);
        if must_free {
            self.free_evicted_soon();
        }
    }
}

impl Storage for DevicePool {
    fn engine(&self) -> &Arc<Engine> {
        self.service.engine()
    }

    fn is_pinned(&self) -> bool {
        false
    }

    /// Notes that the buffer's memory is on its way back, and offers its block for early reuse if
    /// only one queue is using it. A part of a split buffer has no block of its own to offer.
    fn buffer_dropped(&self, region: &Arc<Region>) {
        let whole = region.storage().whole();
        let allocation = whole.unwrap_or(region);
        let is_awaited = allocation.bytes() >= SMALLEST_AWAITED || allocation.payment().is_some();
        let dropped = is_awaited.then(|| Dropped::new(region));
        let only_user = region.marks().only_user().filter(|_| whole.is_none());
        if dropped.is_none() && only_user.is_none() {
            return;
        }
        let mut state = self.state.lock();
        if let Some(dropped) = dropped {
            state.returning.add(dropped);
        }
        if let Some(user) = &only_user {
            state
                .cache
                .offer(region, Claimant::new(user, Payer::of(region)));
        }
    }

    fn is_drivers_own(&self) -> bool {
        true
    }

    /// Takes a block off the books, because other code will free it.
    fn forget(&self, region: &Region) {
        self.engine()
            .counters
            .device_bytes
            .fetch_sub(region.bytes(), Relaxed);
        let mut state = self.state.lock();
        let size = state.cache.remove(region.address());
        state.peak = state.peak.saturating_sub(size);
    }

    fn take_back(self: Arc<Self>, region: &Region) {
        self.engine()
            .counters
            .device_bytes
            .fetch_sub(region.bytes(), Relaxed);
        self.give_back(region.address(), region.bytes());
    }
}
