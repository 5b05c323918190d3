//! Device memory, allocated in stream order.
//!
//! Memory comes back only when no submission holds it, so it can be freed on any stream. That is
//! done on the memory thread, as the last holder may be the poller or a destructor on a worker.
//!
//! The driver's pool caches what is freed. While it may have more cached than the user allows, a
//! timer looks at the most that was in use during each period, and gives the rest back to the
//! system. So a steady load keeps what it needs, and an idle `Gpu` stops the timer.

mod shortage;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::returning::{Dropped, Returning};
use super::scratch::{Payer, SMALLEST_SCRATCH, Scratch};
use crate::Result;
use crate::admission::{Account, Payment};
use crate::driver::{Address, StreamRef};
use crate::encode::{Cost, Encoder};
use crate::error::code::NOT_SUPPORTED;
use crate::runtime::{Engine, Role};
use crate::sync::{MILLISECOND, Mutex, Nanos};
use crate::timeline::{Timeline, Timelines, Trace};
use crate::track::{Region, Storage, Tracked};

/// Cached memory that was not needed for a whole period is returned, so within two of them.
const RELEASE_PERIOD: Nanos = 700 * MILLISECOND;
/// The driver's pool grows and shrinks in steps of this size, and rounds what it keeps up.
const POOL_STEP: usize = 32 << 20;
/// While the pool grows or shrinks, the driver holds a lock that every allocation needs. With this
/// much at a time, that is for up to 2 ms.
const LARGEST_RESIZE: usize = 256 << 20;
/// That lock is not fair, so a thread that waits for it needs this long to wake and take it.
const BETWEEN_RESIZES: Duration = Duration::from_micros(100);

pub(crate) struct DevicePool {
    /// Its stream carries only frees, and graphs' allocations. Those take no room, and wait for no
    /// work.
    service: Arc<Timeline>,
    service_turn: Mutex<()>,
    /// Virtual GPUs, and Windows in TCC mode, have no pools. There each free waits for the device.
    stream_ordered: bool,
    /// The most bytes that stay cached.
    kept: usize,
    state: Mutex<State>,
    /// Locked while freeing, so that whoever is short of memory can wait for the frees under way.
    freeing: Mutex<Vec<Address>>,
}

#[derive(Default)]
struct State {
    returned: Vec<Address>,
    scratch: Scratch,
    returning: Returning,
    /// Bytes that have come back in all.
    taken_back: usize,
    /// What the driver had available when it last refused an allocation.
    available: usize,
    /// Bytes that are allocated now, the most during this period, and the most since the last trim.
    used: usize,
    recent_peak: usize,
    peak: usize,
    timer_is_set: bool,
}

impl DevicePool {
    /// Blocks: a pool's first allocation takes milliseconds.
    pub(super) fn open(timelines: &Timelines, kept: usize) -> Result<Arc<Self>> {
        let driver = timelines.engine().driver();
        let pool = Self {
            service: timelines.create("memory".into(), crate::Priority::Normal, 1, None)?,
            stream_ordered: match driver.create_pool() {
                Err(error) if error.driver_code() == Some(NOT_SUPPORTED) => false,
                created => created.map(|()| true)?,
            },
            kept,
            service_turn: Mutex::new(()),
            state: Mutex::new(State::default()),
            freeing: Mutex::new(Vec::new()),
        };
        let first = driver.allocate(1, pool.service.stream())?;
        pool.state.lock().returned.push(first);
        pool.free_returned().map(|()| Arc::new(pool))
    }

    /// A stream that no queue has, and on which nothing waits for other work.
    pub(crate) fn service(&self) -> StreamRef<'_> {
        self.service.stream()
    }

    /// Uninitialised memory, which exists from this point of the submission on. If there is an
    /// `account`, that pays for it.
    pub(crate) fn allocate(
        self: &Arc<Self>,
        encoder: &Encoder,
        bytes: usize,
        account: Option<&Arc<Account>>,
    ) -> Result<Arc<Region>> {
        if let Some(account) = account {
            encoder.require_own(account.engine(), "grant")?;
        }
        if encoder.is_capturing() {
            return encoder.scratch(bytes, || self.allocate_apart(bytes, account));
        }
        let held = |(address, payment)| {
            let region = self.region(address, bytes, payment);
            encoder.hold_and_mark(Arc::clone(&region) as _);
            region
        };
        if bytes == 0 {
            return Ok(held((0, None)));
        }
        let region = encoder.enqueue(Cost::plain(1), |driver, stream| {
            let new = || {
                let payment = account.map(|it| it.pay(bytes)).transpose()?;
                let address = self.find(driver, bytes, stream);
                let address = address.map_err(|error| self.explain(error))?;
                Ok((self.count(address, bytes), payment))
            };
            self.reuse(encoder.timeline(), Payer::new(account), bytes)
                .map_or_else(new, Ok)
                .map(held)
        });
        region.map_err(|error| error.during(format_args!("allocating {bytes} bytes on the device")))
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
        let region = self.allocate(&encoder, bytes, account);
        encoder
            .end_on(self.service.stream())
            .inspect_err(|error| encoder.uncover(error.clone()))?;
        encoder.commit()?.own().hurry();
        region
    }

    fn reuse(
        &self,
        timeline: &Arc<Timeline>,
        payer: Payer,
        bytes: usize,
    ) -> Option<(Address, Option<Arc<Payment>>)> {
        let offer = || self.state.lock().scratch.take(timeline, payer, bytes);
        let earlier = (bytes >= SMALLEST_SCRATCH / 2).then(offer)??.upgrade()?;
        earlier.marks().give_to(timeline.progress()).then(|| {
            let counters = &self.engine().counters;
            counters.device_bytes.fetch_sub(earlier.bytes(), Relaxed);
            (earlier.address(), earlier.payment().cloned())
        })
    }

    /// Has the pool cache most of `bytes`, by allocating that much in steps and freeing it.
    fn grow_for(&self, bytes: usize, stream: StreamRef<'_>) -> Result<()> {
        let driver = self.engine().driver();
        let is_one_step = |cached: usize| bytes <= cached + LARGEST_RESIZE;
        if !self.stream_ordered || is_one_step(0) || is_one_step(driver.pool_size()?.cached) {
            return Ok(());
        }
        let mut steps = Vec::new();
        let grown = (0..bytes / LARGEST_RESIZE).try_for_each(|_| {
            steps.push(driver.allocate(LARGEST_RESIZE, stream)?);
            std::thread::sleep(BETWEEN_RESIZES);
            Ok(())
        });
        let mut state = self.state.lock();
        state.peak = state.peak.max(state.used + steps.len() * LARGEST_RESIZE);
        drop(state);
        // SAFETY: nothing was given the memory.
        let free = |address| unsafe { driver.free(address, stream) };
        steps.into_iter().map(free).fold(grown, Result::and)
    }

    /// Takes on the duty to free device memory.
    ///
    /// # Safety
    ///
    /// The driver allocated the memory, and nothing else will free it.
    pub(crate) unsafe fn adopt(self: &Arc<Self>, address: Address, bytes: usize) -> Arc<Region> {
        self.region(self.count(address, bytes), bytes, None)
    }

    /// Notes a new allocation.
    fn count(&self, address: Address, bytes: usize) -> Address {
        let mut state = self.state.lock();
        state.scratch.add(address, bytes);
        state.used += bytes;
        state.recent_peak = state.recent_peak.max(state.used);
        state.peak = state.peak.max(state.used);
        address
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
        // SAFETY: each caller has just allocated the memory, or taken over the duty to free it.
        let region = unsafe { Region::new(address, bytes, Arc::clone(self) as _) };
        Arc::new(region.paid_with(payment))
    }

    /// The context is bound. Without stream order, this is one of our threads.
    fn free_returned(&self) -> Result<()> {
        let driver = self.engine().driver();
        let stream = self.service.stream();
        // SAFETY: no submission holds memory that was returned.
        let free = |address| unsafe { driver.free(address, stream) };
        let free_all = || {
            let mut freeing = self.freeing.lock();
            std::mem::swap(&mut *freeing, &mut self.state.lock().returned);
            freeing.drain(..).map(free).fold(Ok(()), Result::and)
        };
        match self.stream_ordered {
            true => free_all(),
            false => self.service.room().device().paused(free_all),
        }
    }

    /// Ends a period. Returns the length of the next, if the pool still has more than it may keep.
    fn release_excess(self: Arc<Self>) -> Option<Nanos> {
        let mut state = self.state.lock();
        let used = state.used;
        let allowed = state.used.saturating_add(self.kept);
        let needed = std::mem::replace(&mut state.recent_peak, used).max(allowed);
        let excess = state.peak > needed;
        state.peak = state.peak.min(needed);
        state.timer_is_set = state.peak > allowed && self.engine().health.admitting().is_ok();
        let again = state.timer_is_set.then_some(RELEASE_PERIOD);
        drop(state);
        if excess {
            let keep = if needed > allowed {
                needed
            } else {
                needed.saturating_sub(POOL_STEP)
            };
            Arc::clone(self.engine()).defer(Role::Memory, move |_| self.trim_to(keep));
        }
        again
    }

    /// Blocks.
    pub(super) fn trim_to(&self, bytes: usize) -> Result<()> {
        self.free_returned()?;
        let driver = self.engine().driver();
        driver.synchronize(self.service.stream())?;
        let mut size = driver.pool_size()?.reserved;
        loop {
            size = size.saturating_sub(LARGEST_RESIZE).max(bytes);
            driver.trim(size)?;
            if size == bytes {
                return Ok(());
            }
            std::thread::sleep(BETWEEN_RESIZES);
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
        if allocation.bytes() < SMALLEST_SCRATCH / 2 && allocation.payment().is_none() {
            return;
        }
        let dropped = Dropped::new(region);
        let only_user = region.marks().only_user().filter(|_| whole.is_none());
        let mut state = self.state.lock();
        state.returning.add(dropped);
        if let Some(user) = &only_user {
            state.scratch.offer(region, user);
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
        let bytes = state
            .scratch
            .remove(region.address())
            .unwrap_or(region.bytes());
        (state.used, state.peak) = (state.used - bytes, state.peak - bytes);
    }

    fn take_back(self: Arc<Self>, region: &Region) {
        let engine = Arc::clone(self.engine());
        engine
            .counters
            .device_bytes
            .fetch_sub(region.bytes(), Relaxed);
        let mut state = self.state.lock();
        state.used -= state
            .scratch
            .remove(region.address())
            .unwrap_or(region.bytes());
        state.returned.push(region.address());
        state.taken_back = state.taken_back.wrapping_add(region.bytes());
        let first = state.returned.len() == 1;
        let excess = self.stream_ordered && state.peak - state.used > self.kept;
        let set_timer = excess && !std::mem::replace(&mut state.timer_is_set, true);
        drop(state);
        if set_timer {
            let pool = Arc::downgrade(&self);
            engine.repeat(RELEASE_PERIOD, move || pool.upgrade()?.release_excess());
        }
        if first {
            engine.defer(Role::Memory, move |_| self.free_returned());
        }
    }
}
