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
    pools: Arc<Pools>,
    /// One is added when all are busy.
    queues: Mutex<Vec<Queue>>,
}

impl QueuePool {
    pub(crate) fn new(engine: &Arc<Engine>, pools: &Arc<Pools>) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            pools: Arc::clone(pools),
            queues: Mutex::new(Vec::new()),
        })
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
        self.engine.admitting()?;
        let load = |queue: &Queue| {
            let room = queue.lane().room();
            room.inspect(Room::used) + room.waiting()
        };
        let mut queues = self.queues.lock();
        let loads = queues.iter().map(|queue| (load(queue), queue));
        match loads.min_by_key(|(load, _)| *load) {
            Some((load, queue)) if load == 0 || queues.len() == SIZE => Ok(queue.clone()),
            _ => {
                let name = format!("pool-{}", queues.len());
                let lane = Lane::create(&self.engine, name, false, DEFAULT_ROOM)?;
                let queue = Queue::new(lane, Arc::clone(&self.pools));
                queues.push(queue.clone());
                Ok(queue)
            }
        }
    }

    pub(crate) fn clear(&self) {
        let queues = std::mem::take(&mut *self.queues.lock());
        drop(queues);
    }
}
