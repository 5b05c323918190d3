//! The queues behind `Gpu::run` and `Gpu::submit`.

use std::sync::Arc;

use super::admission::{Admission, Destination};
use super::handle::DEFAULT_ROOM;
use super::{Queue, Run, Submission, Submit};
use crate::memory::Pools;
use crate::poller::{Engine, Lane, Room};
use crate::sync::Mutex;
use crate::{Deliver, Result};

/// Half of the device's hardware queues, which leaves some for the program's own streams.
const SIZE: usize = 4;

pub(crate) struct QueuePool {
    engine: Arc<Engine>,
    /// Emptied by a shutdown.
    queues: Mutex<Vec<Queue>>,
}

impl QueuePool {
    /// Blocks.
    pub(crate) fn open(engine: &Arc<Engine>, pools: &Arc<Pools>) -> Result<Arc<Self>> {
        let create = |number| {
            let lane = Lane::create(engine, format!("pool-{number}"), false, DEFAULT_ROOM)?;
            Ok(Queue::new(lane, Arc::clone(pools)))
        };
        Ok(Arc::new(Self {
            engine: Arc::clone(engine),
            queues: Mutex::new((0..SIZE).map(create).collect::<Result<_>>()?),
        }))
    }

    pub(crate) fn submit<F, D>(self: &Arc<Self>, work: F) -> Submit<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        Submit::new(Admission::new(Destination::Pool(Arc::clone(self))), work)
    }

    pub(crate) fn run<F, D>(self: &Arc<Self>, work: F) -> Run<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        Run::new(self.submit(work))
    }

    pub(super) fn least_loaded(&self) -> Result<Queue> {
        let load = |queue: &&Queue| {
            let room = queue.lane().room();
            room.inspect(Room::used) + room.waiting()
        };
        let chosen = self.queues.lock().iter().min_by_key(load).cloned();
        self.engine.admitting()?;
        Ok(chosen.expect("the pool is emptied only after admission has stopped"))
    }

    pub(crate) fn clear(&self) {
        let queues = std::mem::take(&mut *self.queues.lock());
        drop(queues);
    }
}
