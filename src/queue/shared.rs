//! The queues behind `Gpu::run` and `Gpu::submit`.

use std::sync::Arc;

use super::admission::{Admission, Destination};
use super::{Queue, QueueBuilder, Run, Submission, Submit};
use crate::kernel::Loader;
use crate::memory::Pools;
use crate::runtime::{Engine, Phase};
use crate::sync::Mutex;
use crate::{Deliver, Result};

/// The queues behind `Gpu::run`: half of the device's hardware queues, which leaves some for the
/// program's own streams.
const SHARED_QUEUES: usize = 4;

pub(crate) struct SharedQueues {
    engine: Arc<Engine>,
    /// Emptied by a shutdown.
    queues: Mutex<Vec<Queue>>,
}

impl SharedQueues {
    /// Blocks.
    pub(crate) fn open(loader: &Arc<Loader>, pools: &Arc<Pools>) -> Result<Arc<Self>> {
        let create = |n| QueueBuilder::new(loader, pools, format!("pool-{n}")).create_here();
        Ok(Arc::new(Self {
            engine: Arc::clone(loader.timelines.engine()),
            queues: Mutex::new((0..SHARED_QUEUES).map(create).collect::<Result<_>>()?),
        }))
    }

    pub(crate) fn submit<F, D>(self: &Arc<Self>, work: F) -> Submit<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        let destination = Destination::Shared(Arc::clone(self));
        Submit::new(Admission::new(destination, Phase::Draining), work)
    }

    pub(crate) fn run<F, D>(self: &Arc<Self>, work: F) -> Run<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        Run::new(self.submit(work))
    }

    pub(super) fn least_loaded(&self) -> Result<Queue> {
        self.engine.health.admitting()?;
        let load = |queue: &&Queue| {
            let room = queue.timeline().room();
            room.used() + room.line().waiting()
        };
        let chosen = self.queues.lock().iter().min_by_key(load).cloned();
        self.engine.health.admitting()?;
        Ok(chosen.expect("they are dropped only after admission has stopped"))
    }

    pub(crate) fn clear(&self) {
        let queues = std::mem::take(&mut *self.queues.lock());
        drop(queues);
    }
}
