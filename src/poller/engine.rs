//! What everything of one `Gpu` shares: the driver, the threads, health and the counters.

use std::pin::pin;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, OnceLock, Weak, atomic};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use futures::future::{Either, select};
use tokio::sync::{Notify, oneshot};

use super::gate::Recheck;
use super::room::DeviceRoom;
use super::schedule::{Schedule, Timer};
use super::{WaitPolicy, Worker, threads};
use crate::driver::Driver;
use crate::sync::{AtomicUsize, Clock, Mutex, Nanos, contain};
use crate::{Error, ErrorKind, Result};

pub(crate) type Handler = Arc<dyn Fn(Error) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) name: Option<String>,
    pub(crate) policy: WaitPolicy,
    pub(crate) device_room: usize,
    pub(crate) warn_after: Duration,
    pub(crate) handler: Handler,
}

/// Separate threads, so that a destructor or a compiler that takes its time delays no allocation.
#[derive(Clone, Copy)]
pub(crate) enum Thread {
    /// Users' destructors and the error handler.
    Cleanup,
    /// Growing pools and freeing.
    Memory,
    /// Modules, graphs and new streams.
    Loader,
}

/// Statistics. Nothing is ordered by them.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) waiting: atomic::AtomicUsize,
    pub(crate) completed: atomic::AtomicU64,
    pub(crate) cancelled: atomic::AtomicU64,
    pub(crate) failed: atomic::AtomicU64,
    pub(crate) queries: atomic::AtomicU64,
    pub(crate) device_bytes: atomic::AtomicUsize,
    pub(crate) pinned_reserved_bytes: atomic::AtomicUsize,
    pub(crate) leaked_bytes: atomic::AtomicUsize,
    pub(crate) leaked_values: atomic::AtomicUsize,
}

/// No new work is admitted.
const CLOSED: usize = 1 << (usize::BITS - 1);
/// Work in flight is given up, and `failure` says why.
const FAILED: usize = CLOSED >> 1;

/// What each submission writes is padded, so that the rest stays in every core's cache.
pub(crate) struct Engine {
    /// Dropped before `workers`, so that one of our threads releases the context.
    driver: Arc<dyn Driver>,
    pub(crate) config: Config,
    pub(crate) counters: CachePadded<Counters>,
    pub(super) schedule: Arc<Schedule>,
    pub(super) room: Arc<DeviceRoom>,
    /// The flags above.
    flags: AtomicUsize,
    /// The number of submissions that are open or in flight. `CLOSED` is set here too, after it is
    /// in `flags`, so that a submission is either refused or counted by a shutdown.
    count: CachePadded<AtomicUsize>,
    failure: OnceLock<Error>,
    failure_reported: atomic::AtomicBool,
    /// Notified when a flag is set, and when the count reaches zero after that.
    changed: Notify,
    /// Every lane and gate: all that has waiters to tell about a flag.
    listeners: Mutex<Vec<Weak<dyn Recheck>>>,
    tickets: CachePadded<atomic::AtomicU64>,
    unfinished_jobs: atomic::AtomicUsize,
    workers: [Worker; 3],
}

impl Engine {
    pub(crate) fn start(driver: Arc<dyn Driver>, config: Config) -> Result<Arc<Self>> {
        let start = |role| Worker::start(role, Arc::clone(&driver));
        let workers = [start("cleanup")?, start("memory")?, start("loader")?];
        let engine = Self::without_poller(driver, config, workers);
        threads::start(&engine.schedule)?;
        Ok(engine)
    }

    pub(super) fn without_poller(
        driver: Arc<dyn Driver>,
        config: Config,
        workers: [Worker; 3],
    ) -> Arc<Self> {
        Arc::new(Self {
            driver,
            counters: CachePadded::default(),
            schedule: Arc::new(Schedule::new(Clock::start())),
            room: Arc::new(DeviceRoom::new(config.device_room)),
            config,
            flags: AtomicUsize::new(0),
            count: AtomicUsize::new(0).into(),
            failure: OnceLock::new(),
            failure_reported: false.into(),
            changed: Notify::new(),
            listeners: Mutex::new(Vec::new()),
            tickets: CachePadded::new(1.into()),
            unfinished_jobs: 0.into(),
            workers,
        })
    }

    pub(crate) fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    pub(crate) fn shared_driver(&self) -> Arc<dyn Driver> {
        Arc::clone(&self.driver)
    }

    pub(crate) fn name(&self) -> &str {
        self.config.name.as_deref().unwrap_or(self.driver.name())
    }

    pub(crate) fn now(&self) -> Nanos {
        self.schedule.now()
    }

    /// Has the poller call `timer` after `delay`.
    pub(crate) fn set_timer(&self, delay: Nanos, timer: Arc<dyn Timer>) {
        self.schedule.add_timer(self.now() + delay, timer);
        self.driver.expect_wake();
    }

    pub(crate) fn wakeups(&self) -> u64 {
        self.schedule.wakeups()
    }

    /// How long the oldest work in flight has been so.
    pub(crate) fn oldest(&self) -> Option<Duration> {
        let submitted = self
            .schedule
            .lanes(&mut Vec::new())
            .filter_map(|lane| lane.oldest())
            .min()?;
        Some(Duration::from_nanos(self.now().saturating_sub(submitted)))
    }

    /// A number that orders waiters by arrival. Never zero.
    pub(super) fn ticket(&self) -> u64 {
        self.tickets.fetch_add(1, Relaxed)
    }

    pub(super) fn add_listener(&self, listener: Weak<dyn Recheck>) {
        let mut listeners = self.listeners.lock();
        if listeners.len() == listeners.capacity() {
            listeners.retain(|listener| listener.strong_count() > 0);
        }
        listeners.push(listener);
    }
}

/// Health.
impl Engine {
    /// Why work in flight was given up, if it was.
    pub(crate) fn failure(&self) -> Option<&Error> {
        (self.flags.load(Acquire) & FAILED != 0).then(|| self.failure.get())?
    }

    /// Fails if new work is refused.
    pub(crate) fn admitting(&self) -> Result<()> {
        if self.flags.load(Acquire) & CLOSED == 0 {
            return Ok(());
        }
        Err(self.failure().cloned().unwrap_or_else(|| {
            Error::new(
                ErrorKind::Shutdown,
                "the Gpu was shut down and takes no new work",
            )
        }))
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.count.load(Acquire) & !CLOSED
    }

    /// Counts a submission. The caller then checks `admitting`, and in any case calls `retire`.
    pub(super) fn enlist(&self) {
        self.count.fetch_add(1, AcqRel);
    }

    /// Returns whether the caller owes an `announce`.
    #[must_use]
    pub(super) fn retire(&self) -> bool {
        self.count.fetch_sub(1, AcqRel) == CLOSED | 1
    }

    pub(crate) fn announce(&self) {
        contain(|| self.changed.notify_waiters());
    }

    /// Stops admission.
    pub(crate) fn close(self: &Arc<Self>) {
        self.raise(CLOSED);
    }

    /// Stops admission and gives up all work in flight. The first cause is kept.
    pub(crate) fn fail(self: &Arc<Self>, cause: Error) {
        self.failure.get_or_init(|| cause);
        self.raise(CLOSED | FAILED);
    }

    fn raise(self: &Arc<Self>, flags: usize) {
        let earlier = self.flags.fetch_or(flags, AcqRel);
        self.count.fetch_or(CLOSED, AcqRel);
        if earlier & flags != flags {
            self.set_timer(0, Arc::new(Aftermath(Arc::clone(self))));
        }
    }

    /// Passes on the error of a driver call of ours, and latches it if the context is dead.
    #[cold]
    pub(crate) fn observe(self: &Arc<Self>, error: Error) -> Error {
        if error.kind() == ErrorKind::Faulted {
            self.fail(error.clone());
        }
        error
    }

    /// Resolves when `ready` gives a value. It is asked again whenever health changes.
    pub(crate) async fn until<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = ready() {
                return value;
            }
            changed.await;
        }
    }

    /// Hands an error that nobody awaits to the handler. A fault is reported only once.
    pub(crate) fn report(self: &Arc<Self>, error: Error) {
        let repeated =
            || error.kind() == ErrorKind::Faulted && self.failure_reported.swap(true, Relaxed);
        if error.kind() != ErrorKind::Shutdown && !repeated() {
            let handler = Arc::clone(&self.config.handler);
            self.send(self.worker(Thread::Cleanup), move |_| handler(error));
        }
    }

    /// Fails the waiters that a flag concerns. Doing so twice is harmless.
    pub(crate) fn tell_listeners(&self) {
        let listeners: Vec<_> = self
            .listeners
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        listeners.into_iter().for_each(Recheck::recheck);
        self.announce();
    }
}

/// Tells the listeners on the poller's thread, whichever thread set the flag.
struct Aftermath(Arc<Engine>);

impl Timer for Aftermath {
    fn tick(self: Arc<Self>) -> Option<Nanos> {
        self.0.tell_listeners();
        None
    }
}

/// Jobs on our own threads.
impl Engine {
    fn worker(&self, thread: Thread) -> &Worker {
        &self.workers[thread as usize]
    }

    pub(crate) fn send(
        self: &Arc<Self>,
        worker: &Worker,
        job: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) {
        let engine = Arc::clone(self);
        self.unfinished_jobs.fetch_add(1, AcqRel);
        worker.send(Box::new(move || {
            contain(|| job(&engine));
            engine.unfinished_jobs.fetch_sub(1, AcqRel);
        }));
        self.driver.expect_wake();
    }

    /// Runs a job that nobody awaits.
    pub(crate) fn defer(
        self: &Arc<Self>,
        thread: Thread,
        job: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) {
        self.send(self.worker(thread), |engine| {
            // Once the context is dead, every clean-up fails for the reason already given.
            if let (Err(error), None) = (job(engine), engine.failure()) {
                engine.report(engine.observe(error));
            }
        });
    }

    /// Runs a job and awaits it. The job starts at once, and runs even if the future is dropped.
    pub(crate) fn call<T, F>(
        self: &Arc<Self>,
        thread: Thread,
        job: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.send(self.worker(thread), |engine| {
            _ = sender.send(job(engine).map_err(|error| engine.observe(error)));
        });
        let engine = Arc::clone(self);
        async move { engine.receive(receiver).await? }
    }

    /// Awaits a job's answer, unless the `Gpu` fails first.
    pub(crate) async fn receive<T>(&self, answer: oneshot::Receiver<T>) -> Result<T> {
        match select(answer, pin!(self.until(|| self.failure().cloned()))).await {
            Either::Left((answer, _)) => {
                answer.map_err(|_| Error::other("a background job panicked"))
            }
            Either::Right((failure, _)) => Err(failure),
        }
    }

    /// Blocks until our threads have acted on all that has happened so far. Timers may repeat
    /// for as long as a waiter is blocked, so they get only a while.
    pub(crate) fn catch_up(&self) {
        let start = Instant::now();
        let idle = || self.unfinished_jobs.load(Acquire) == 0;
        loop {
            let settled =
                idle() && (!self.schedule.has_timers() || start.elapsed().as_millis() > 100);
            if settled {
                self.schedule.sweep_all();
                if idle() {
                    return;
                }
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.schedule.exit();
    }
}
