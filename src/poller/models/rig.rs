//! The engine that ships, with its threads left to the model.

use std::future::poll_fn;
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::time::Duration;

use loom::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::Result;
use crate::driver::sim::{Device, Simulated};
use crate::poller::schedule::Shift;
use crate::poller::worker::Job;
use crate::poller::{
    Config, Engine, Lane, Origin, Point, Resource, Turn, WaitPolicy, Waiter, Work, Worker,
};

/// Explores every interleaving with at most three preemptions.
pub(super) fn model(body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(body);
}

pub(super) struct Rig {
    pub(super) engine: Arc<Engine>,
    jobs: Vec<mpsc::Receiver<Job>>,
    device: Arc<Device>,
}

impl Rig {
    /// All work is done as soon as it is recorded, so each query says so.
    pub(super) fn new(policy: WaitPolicy, device_room: usize) -> Self {
        let (workers, jobs): (Vec<_>, _) = (0..3).map(|_| Worker::unstarted()).unzip();
        let config = Config {
            name: None,
            policy,
            device_room,
            warn_after: Duration::MAX,
            handler: Arc::new(drop),
        };
        let (device, workers) = (
            Device::new(),
            workers.try_into().ok().expect("there are three"),
        );
        let engine = Engine::without_poller(Simulated::instant(&device), config, workers);
        Self {
            engine,
            jobs,
            device,
        }
    }

    pub(super) fn lane(&self, room: usize) -> Arc<Lane> {
        let create = || Lane::create(&self.engine, String::new(), false, room);
        self.engine.driver().in_background(create).unwrap()
    }

    /// Has the next query say "not ready".
    pub(super) fn delay(&self) {
        self.device.fail_call("cuEventQuery", 0, 600);
    }
}

impl Drop for Rig {
    /// The schedule and the jobs hold the engine, and loom's objects must go within the model.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.engine.schedule.clear();
            self.jobs
                .iter()
                .flat_map(mpsc::Receiver::try_iter)
                .for_each(drop);
        }
    }
}

/// One sweep, at a time when all is due.
pub(super) fn sweep(engine: &Engine) {
    for lane in engine.schedule.lanes(&mut Vec::new()) {
        lane.serve();
    }
    engine.schedule.sweep(&mut Shift::default());
}

pub(super) fn commit(turn: Turn, resource: Option<Arc<dyn Resource>>) -> Result<Point> {
    let work = Work::open(turn, false)?;
    resource
        .into_iter()
        .for_each(|resource| work.hold(resource));
    let origin = Origin::new(work.lane(), "");
    work.commit(origin, true)
}

pub(super) fn take_turn(lane: &Arc<Lane>) -> Turn {
    Turn::try_take(lane).unwrap().unwrap()
}

/// A lost wake-up shows as a deadlock.
pub(super) fn wait_for_turn(lane: &Arc<Lane>) -> Result<Turn> {
    let mut waiter = Waiter::default();
    loom::future::block_on(poll_fn(|cx| Turn::poll_take(lane, &mut waiter, cx)))
}

/// Counts its wakes, or its releases.
#[derive(Default)]
pub(super) struct Tally(AtomicUsize);

impl Tally {
    pub(super) fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub(super) fn waker() -> (Arc<Self>, Waker) {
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
