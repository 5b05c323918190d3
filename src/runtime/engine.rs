//! The engine: the state that every part of one `Gpu` shares.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::health::{Health, Phase};
use super::poller;
use super::pool::Pool;
use super::schedule::{Call, Schedule};
use crate::driver::{Context, Driver, RelaxedCapture};
use crate::sync::{Mutex, Nanos};
use crate::wait::NapTimers;
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// The settings of `GpuBuilder` that are still needed once the `Gpu` is open.
#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) name: Option<String>,
    pub(crate) policy: WaitPolicy,
    pub(crate) chains: bool,
    pub(crate) copy_threads: usize,
    pub(crate) warn_after: Duration,
    /// Receives the errors that no future can report.
    pub(crate) handler: Arc<dyn Fn(Error) + Send + Sync>,
}

/// The counters behind `Stats`. They synchronise nothing, so relaxed accesses are enough.
#[derive(Default)]
pub(crate) struct Counters {
    /// The futures that wait in any line. While there are some, the poller also looks promptly at
    /// work that nobody awaits.
    pub(crate) waiting: AtomicUsize,
    pub(crate) completed: AtomicU64,
    pub(crate) cancelled: AtomicU64,
    pub(crate) failed: AtomicU64,
    pub(crate) stalls: AtomicU64,
    pub(crate) queries: AtomicU64,
    pub(crate) device_bytes: AtomicUsize,
    pub(crate) pinned_reserved_bytes: AtomicUsize,
    pub(crate) leaked_bytes: AtomicUsize,
    pub(crate) leaked_values: AtomicUsize,
}

/// The driver, health, threads and counters of one `Gpu`.
///
/// Fields that every submission writes have cache lines of their own, so that the other fields stay
/// in every core's cache.
pub(crate) struct Engine {
    /// Declared, and so dropped, before `pools`. The last reference is then a pool thread's, and
    /// the slow release of the context happens there.
    driver: Arc<dyn Driver>,
    pub(crate) config: Config,
    pub(crate) health: Health,
    pub(crate) counters: CachePadded<Counters>,
    pub(crate) schedule: Arc<Schedule>,
    pub(crate) nap_timers: NapTimers,
    /// The tasks that have yielded in `pace`, which the poller wakes if their executor does not.
    pub(super) yielded: Mutex<Vec<Weak<Waker>>>,
    /// The other contexts whose memory this `Gpu` has copied.
    pub(super) peers: Mutex<Vec<Context>>,
    /// How many `High` queues the user has.
    pub(super) high_queues: AtomicUsize,
    /// Whether the error handler has been told of a fault.
    pub(super) fault_reported: AtomicBool,
    /// The jobs that have been sent to a pool, and have not yet ended.
    pub(super) unfinished_jobs: AtomicUsize,
    /// The thread pools, indexed by `Role`.
    pub(crate) pools: [Pool; 6],
}

impl Engine {
    /// Makes an engine, and starts its resident threads, its poller and its watchdog.
    pub(crate) fn start(driver: Arc<dyn Driver>, config: Config) -> Result<Arc<Self>> {
        let pools = [
            Pool::resident("cleanup", &driver)?,
            Pool::resident("memory", &driver)?,
            Pool::resident("loader", &driver)?,
            Pool::new("compiler", cores(), &driver),
            Pool::new("copier", config.copy_threads, &driver),
            Pool::new("copier", config.copy_threads, &driver),
        ];
        let engine = Self::without_poller(driver, config, pools);
        poller::start(&engine.schedule).map(|()| engine)
    }

    /// Makes an engine whose timers nobody fires yet. The loom models fire them by hand.
    pub(crate) fn without_poller(
        driver: Arc<dyn Driver>,
        config: Config,
        pools: [Pool; 6],
    ) -> Arc<Self> {
        Arc::new(Self {
            health: Health::new(driver.context()),
            driver,
            config,
            counters: CachePadded::default(),
            schedule: Arc::new(Schedule::new()),
            nap_timers: NapTimers::new(),
            yielded: Mutex::new(Vec::new()),
            peers: Mutex::new(Vec::new()),
            high_queues: 0.into(),
            fault_reported: false.into(),
            unfinished_jobs: 0.into(),
            pools,
        })
    }

    pub(crate) fn driver(&self) -> &Arc<dyn Driver> {
        &self.driver
    }

    pub(crate) fn name(&self) -> &str {
        self.config.name.as_deref().unwrap_or(self.driver.name())
    }

    pub(crate) fn now(&self) -> Nanos {
        self.schedule.now()
    }

    /// Has the poller run `call` after `delay`, and again after each delay that `call` returns,
    /// until it returns `None`. `call` must not block.
    pub(crate) fn repeat(
        &self,
        delay: Nanos,
        call: impl Fn() -> Option<Nanos> + Send + Sync + 'static,
    ) {
        self.add_call(Call::new(call), delay);
    }

    /// Has the poller run `call` repeatedly, as `repeat` does, but possibly before its time. It
    /// suits a call that only looks for a change. The simulator does not wait for such a call.
    pub(crate) fn watch(
        &self,
        delay: Nanos,
        call: impl Fn() -> Option<Nanos> + Send + Sync + 'static,
    ) {
        self.add_call(Call::unawaited(call), delay);
    }

    fn add_call(&self, call: Call, delay: Nanos) {
        if !self.health.is_forked() {
            self.schedule.add_call(call, delay);
            self.driver.handed_off();
        }
    }

    /// Moves the `Gpu` to `phase` of a shutdown, and has the waiters that this refuses woken.
    pub(crate) fn close(self: &Arc<Self>, phase: Phase) {
        self.advance(phase, None);
    }

    /// Stops admission and gives up all work in flight.
    pub(crate) fn fail(self: &Arc<Self>, cause: Error) {
        self.advance(Phase::Failed, Some(cause));
    }

    fn advance(self: &Arc<Self>, phase: Phase, cause: Option<Error>) {
        if self.health.advance(phase, cause) {
            self.announce_soon();
        }
    }

    /// Has the poller wake everything that depends on the health. The caller cannot do so itself,
    /// because it may hold a lock.
    pub(crate) fn announce_soon(self: &Arc<Self>) {
        let engine = Arc::clone(self);
        self.repeat(0, move || {
            engine.health.tell_listeners();
            None
        });
    }

    /// Asks the driver whether the context is dead. If so, fails the `Gpu` for good.
    pub(crate) fn probe(self: &Arc<Self>) -> Result<()> {
        let _relaxed = RelaxedCapture::new(&*self.driver);
        let probed = self.driver.probe();
        let probed = probed.map_err(|error| error.with_kind(ErrorKind::Faulted));
        probed.inspect_err(|fault| self.fail(fault.clone()))
    }

    /// Inspects the error of one of our driver calls, and returns it. If the context is dead, this
    /// fails the `Gpu` for good, and the error's kind becomes `Faulted`.
    ///
    /// No list of fatal codes is complete, so after any unexplained code the driver is probed.
    #[cold]
    pub(crate) fn observe(self: &Arc<Self>, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Faulted => self.fail(error.clone()),
            ErrorKind::Driver if self.probe().is_err() => {
                return error.with_kind(ErrorKind::Faulted);
            }
            _ => {}
        }
        error
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if !self.health.is_forked() {
            self.schedule.exit();
        }
    }
}

/// How many threads this process can run at once.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
