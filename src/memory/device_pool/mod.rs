//! Device memory: a cache of blocks, over the driver's stream-ordered pool.
//!
//! A buffer takes a block from the [`Cache`] and gives it back there, which calls no driver function
//! and wakes nobody. Only a miss allocates, on the buffer's own stream. Only what the cache evicts is
//! freed. No submission holds such a block, so it can be freed on any stream, and that is done on the
//! memory thread, as the last holder may be the poller or a destructor on a worker.
//!
//! The driver's pool keeps what is freed, and can cut it up anew. `release` bounds what the two keep
//! together, and `shortage` deals with a device that is nearly full.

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

/// The cache has at most this share of the device. Other code that runs short of memory gets what the
/// driver's pool keeps, but not what the cache does.
const CACHE_SHARE: usize = 32;

/// An allocation that runs short waits for dropped buffers from this size on. All smaller ones that
/// fit in the device's room add up to little.
const SMALLEST_AWAITED: usize = 32 << 10;

pub(crate) struct DevicePool {
    /// Its stream carries only frees, and graphs' allocations. Those take no room, and wait for no
    /// work.
    service: Arc<Timeline>,
    service_turn: Mutex<()>,
    /// Virtual GPUs, and Windows in TCC mode, have no pools. There each free waits for the device.
    stream_ordered: bool,
    /// The most bytes that the cache and the driver's pool keep together.
    keep_limit: usize,
    state: Mutex<State>,
    /// Locked while freeing, so that whoever is short of memory can wait for the frees under way.
    freeing: Mutex<Vec<Address>>,
}

struct State {
    cache: Cache,
    /// Blocks that are yet to be freed.
    evicted: Vec<Address>,
    returning: Returning,
    /// Bytes that have come back in all.
    taken_back: usize,
    /// What the driver had available when it last refused an allocation.
    available: usize,
    /// The most bytes that were in use during this period.
    recent_peak: usize,
    /// The most bytes that we have had from the system since the last trim.
    peak: usize,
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
    /// Its caller waits for dropped buffers, and tries again.
    Wait,
    /// It is in a user's closure, so it makes do with a dropped buffer's block of up to twice its size.
    MakeDo,
}

/// A block, and what pays for it.
type Paid = (Address, Option<Arc<Payment>>);

impl DevicePool {
    /// Blocks: a pool's first allocation takes milliseconds.
    pub(super) fn open(timelines: &Timelines, keep_limit: usize) -> Result<Arc<Self>> {
        let driver = timelines.engine().driver();
        let service = timelines.create("memory".into(), crate::Priority::Normal, 1, None)?;
        let stream_ordered = match driver.create_pool() {
            Err(error) if error.driver_code() == Some(NOT_SUPPORTED) => false,
            created => created.map(|()| true)?,
        };
        // Without stream order, an allocation that runs short could not free the cache.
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

    /// A stream that no queue has, and on which nothing waits for other work.
    #[cfg(feature = "nccl")]
    pub(crate) fn service(&self) -> crate::driver::StreamRef<'_> {
        self.service.stream()
    }

    /// Uninitialised memory, which exists from this point of the submission on. If there is an
    /// `account`, that pays for it.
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
                    if error.kind() == ErrorKind::OutOfMemory && if_short == IfShort::MakeDo =>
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

    /// Uninitialised memory for a graph, from a submission of our own.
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
            .inspect_err(|error| encoder.uncover(error.clone()))?;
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

    /// Takes a block that may be far too large. The dropped buffer's whole payment goes on paying for it.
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

    /// Returns a block's address, and the region that it was taken from if that is still in use.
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
            // A region that has gone meanwhile, or that keeps its block, gives it back by itself.
            if let Some(earlier) = offered_by
                .upgrade()
                .filter(|earlier| self.take_over(earlier, timeline))
            {
                return Some((taken.address, Some(earlier)));
            }
        }
    }

    /// Takes the duty to give a block back from its region, unless other work may still use that.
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

    /// Takes on the duty to free device memory.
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

    /// No work uses the block at `address`, which had a buffer of so many `bytes`.
    fn give_back(self: &Arc<Self>, address: Address, bytes: usize) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let had_none = state.evicted.is_empty();
        state.cache.give_back(address, &mut state.evicted);
        state.taken_back = state.taken_back.wrapping_add(bytes);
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
