//! Helpers for the models: a real engine on the simulated driver, with no threads of its own.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use loom::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::admission::{GpuGate, Turn, Turns, Waiter};
use crate::driver::Driver;
use crate::driver::sim::{Device, Simulated};
use crate::encode::Encoder;
use crate::runtime::{Config, Engine, Phase, Pool, Shift};
use crate::timeline::{Point, Resource, Timeline, Timelines, Trace};
use crate::{Result, WaitPolicy};

/// Explores every interleaving with at most three preemptions.
pub(crate) fn model(body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    // Only a spawned thread can be given a larger stack.
    let body = Arc::new(body);
    builder.check(move || {
        let body = Arc::clone(&body);
        spawn(move || body()).join().unwrap();
    });
}

/// Spawns a loom thread with a larger stack. loom's default is too small for an unoptimised build.
pub(crate) fn spawn<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    loom::thread::Builder::new()
        .stack_size(1 << 15)
        .spawn(body)
        .unwrap()
}

/// An engine whose timers fire only when a model calls [`sweep`], and whose jobs never run.
pub(crate) struct Rig {
    pub(crate) engine: Arc<Engine>,
    pub(crate) timelines: Arc<Timelines>,
    device: Arc<Device>,
}

impl Rig {
    /// Makes a rig. Its device finishes all work at once, so every query says "done", unless
    /// `delay` was called.
    pub(crate) fn new(policy: WaitPolicy, device_room: usize) -> Self {
        let config = Config {
            name: None,
            policy,
            chains: false,
            copy_threads: 1,
            warn_after: Duration::MAX,
            handler: Arc::new(drop),
        };
        let device = Device::new();
        let driver: Arc<dyn Driver> = Simulated::new(&device);
        let pools = [(); 6].map(|()| Pool::new("", 0, &driver));
        let engine = Engine::without_poller(driver, config, pools);
        Self {
            timelines: Timelines::new(GpuGate::apart(&engine, device_room)),
            engine,
            device,
        }
    }

    /// Makes a timeline whose queue has `room` launch-queue places.
    pub(crate) fn timeline(&self, room: usize) -> Arc<Timeline> {
        let create = || {
            self.timelines
                .create(String::new(), crate::Priority::Normal, room, None)
        };
        self.engine.driver().in_background(create).unwrap()
    }

    /// Has the next query say "not ready".
    pub(crate) fn delay(&self) {
        self.device.fail_call("cuEventQuery", 0, 600);
    }
}

impl Drop for Rig {
    /// Breaks the cycles through which timers and queued jobs hold the engine. loom requires all
    /// its objects to be dropped within the model.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let schedule = &self.engine.schedule;
            schedule
                .timers()
                .iter()
                .for_each(|timer| _ = schedule.remove(&**timer));
            self.engine.pools.iter().for_each(Pool::discard_jobs);
        }
    }
}

/// Fires every timer, due or not, and then sweeps. The clock stands still under loom, so a timer
/// with any delay would never become due.
pub(crate) fn sweep(engine: &Engine) {
    for timer in engine.schedule.timers() {
        timer.fire(&engine.schedule);
    }
    engine.schedule.sweep(&mut Shift::default());
}

/// Puts an empty submission in flight, which holds `held` until it is settled.
pub(crate) fn commit(
    timeline: &Arc<Timeline>,
    turn: Turn,
    held: Option<&Arc<Tally>>,
) -> Result<Point> {
    let encoder = Encoder::live(timeline, turn, Trace::default())?;
    held.inspect(|held| encoder.hold(held));
    Ok(encoder.commit()?.own().clone())
}

/// Submits on a timeline that has room.
pub(crate) fn submit(timeline: &Arc<Timeline>, held: Option<&Arc<Tally>>) -> Point {
    commit(timeline, take_turn(timeline), held).unwrap()
}

pub(crate) fn take_turn(timeline: &Timeline) -> Turn {
    timeline.room().try_turn().unwrap().unwrap()
}

pub(crate) fn waiter() -> Waiter<Turns> {
    Waiter::until(Phase::Draining)
}

/// Blocks until the queue's turn is granted. If a wake-up is lost, loom reports a deadlock.
pub(crate) fn wait_for_turn(timeline: &Timeline) -> Result<Turn> {
    let mut waiter = waiter();
    loom::future::block_on(poll_fn(|cx| timeline.room().poll_turn(&mut waiter, 0, cx)))
}

/// A counter that serves as a waker, to count wakes, or as a resource, to count releases.
#[derive(Default)]
pub(crate) struct Tally(AtomicUsize);

impl Tally {
    pub(crate) fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub(crate) fn waker() -> (Arc<Self>, Waker) {
        let tally = Arc::<Self>::default();
        (Arc::clone(&tally), tally.into())
    }
}

impl Wake for Tally {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Resource for Tally {
    fn release(self: Arc<Self>) {
        self.wake();
    }
}
