//! Lanes for waits on foreign work. Each wait has its own, so a slow one never delays a fast one.

use std::sync::{Arc, Weak};

use super::snapshot::Snapshots;
use crate::driver::Handle;
use crate::poller::{Engine, Lane, LaneStream, Origin, Point, Resource, Work};
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Result, Signal};

/// The most waits that may be pending. The poller asks about each.
const LIMIT: usize = 1024;
/// Waits past the limit that are still tracked, so that their payloads are freed in the end.
const GRACE: usize = 256;

pub(super) struct Lookouts {
    /// All lookouts name its stream, which stays empty: their events are recorded elsewhere.
    base: Arc<Lane>,
    snapshots: Snapshots,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    idle: Vec<Arc<Lookout>>,
    busy: usize,
}

/// A lane for one wait at a time. The wait's record holds it, and so returns it.
struct Lookout {
    lane: Arc<Lane>,
    home: Weak<Lookouts>,
}

impl Resource for Lookout {
    fn release(self: Arc<Self>) {
        if let Some(home) = self.home.upgrade() {
            let mut state = home.state.lock();
            state.busy -= 1;
            state.idle.push(self);
        }
    }
}

/// Work on a lookout's lane. It enqueues nothing, and ends with `commit` or `discard`.
pub(super) struct Watch {
    pub(super) work: Work,
    /// Why the caller gets an error, although the work is tracked.
    pub(super) refusal: Option<Error>,
    lookout: Arc<Lookout>,
}

impl Lookouts {
    /// Blocks.
    pub(super) fn open(engine: &Arc<Engine>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            base: Lane::create(engine, "foreign".into(), false, 1)?,
            snapshots: Snapshots::open(engine)?,
            state: Mutex::new(State::default()),
        }))
    }

    pub(super) fn watch(self: &Arc<Self>) -> Result<Watch> {
        let too_many = || {
            let message = format!("{LIMIT} waits for foreign work are pending, which is the limit");
            Error::new(ErrorKind::Full, message)
        };
        let engine = self.base.engine();
        engine.failure().cloned().map_or(Ok(()), Err)?;
        let mut state = self.state.lock();
        if state.busy == LIMIT + GRACE {
            return Err(too_many());
        }
        state.busy += 1;
        let (idle, over_limit) = (state.idle.pop(), state.busy > LIMIT);
        drop(state);

        let lookout = idle.unwrap_or_else(|| self.another());
        let work = Work::open_unshared(Arc::clone(&lookout.lane));
        Ok(Watch {
            work: work.inspect_err(|_| Arc::clone(&lookout).release())?,
            refusal: engine
                .admitting()
                .err()
                .or_else(|| over_limit.then(too_many)),
            lookout,
        })
    }

    fn another(self: &Arc<Self>) -> Arc<Lookout> {
        let stream = LaneStream::Shared(Arc::clone(&self.base));
        Arc::new(Lookout {
            lane: Lane::new(self.base.engine(), self.base.name().into(), stream, 1),
            home: Arc::downgrade(self),
        })
    }

    /// Opens a watch that ends when all that `signal` now stands for is done.
    pub(super) fn follow(self: &Arc<Self>, signal: &impl Signal) -> Result<Watch> {
        let handle = signal.describe().handle_for(self.base.engine().driver())?;
        let watch = self.watch()?;
        let work = &watch.work;
        // SAFETY: the signal is borrowed, and nothing else is enqueued for this work.
        let followed = unsafe {
            match handle {
                Handle::Event(event) => self.snapshots.end_with(work, event),
                Handle::Stream(stream) => work
                    .call(|driver, _| driver.refuse_capturing(stream))
                    .and_then(|()| work.end_on(stream)),
            }
        };
        match followed {
            Ok(()) => Ok(watch),
            Err(error) => {
                watch.discard();
                Err(error)
            }
        }
    }

    /// Puts an empty piece of work in flight, past every queue.
    pub(super) fn probe(self: &Arc<Self>) -> Result<Point> {
        self.watch()?.commit("health check", true)
    }

    pub(super) fn clear(&self) {
        let idle = std::mem::take(&mut self.state.lock().idle);
        drop(idle);
    }
}

impl Watch {
    pub(super) fn commit(self, label: &'static str, wanted: bool) -> Result<Point> {
        let origin = Origin::new(self.work.lane(), label);
        self.work.hold(self.lookout);
        self.work.commit(origin, wanted)
    }

    pub(super) fn discard(self) {
        self.work.discard();
        self.lookout.release();
    }
}
