//! The queues behind `Gpu::run` and `Gpu::submit`.

use std::sync::Arc;

use super::admission::{Admission, Destination};
use super::{Queue, QueueBuilder, Run, Submission, Submit};
use crate::kernel::Loader;
use crate::memory::Pools;
use crate::runtime::{Engine, Phase};
use crate::sync::Mutex;
use crate::{Deliver, Result};

/// The number of shared queues. It is half of the device's eight hardware queues, which leaves some
/// for the program's own streams.
const SHARED_QUEUES: usize = 4;

/// The queues that a `Gpu` spreads independent jobs over.
pub(crate) struct SharedQueues {
    engine: Arc<Engine>,
    /// Emptied by a shutdown, after it has stopped admission.
    queues: Mutex<Vec<Queue>>,
}

impl SharedQueues {
    /// Creates the queues. This blocks in the driver.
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

    /// Returns the queue with the fewest commands in flight and futures waiting, taken together.
    pub(super) fn least_loaded(&self) -> Result<Queue> {
        self.engine.health.admitting()?;
        let load = |queue: &&Queue| {
            let room = queue.timeline().room();
            room.used() + room.line().waiting()
        };
        let chosen = self.queues.lock().iter().min_by_key(load).cloned();
        // A shutdown may have emptied the list since the first check.
        self.engine.health.admitting()?;
        Ok(chosen.expect("they are dropped only after admission has stopped"))
    }

    /// Drops the queues, outside the lock.
    pub(crate) fn clear(&self) {
        let queues = std::mem::take(&mut *self.queues.lock());
        drop(queues);
    }
}
