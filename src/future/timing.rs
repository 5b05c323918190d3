//! Timing work on the device.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::deliver::{Deliver, Done, Visit};
use crate::driver::{Bound, Event};
use crate::poller::{Lane, Marks, Resource, Work};
use crate::{Error, Result};

/// A measurement under way, from [`Submission::time`](crate::Submission::time).
///
/// Return it from the closure, and `.await` gives the time that the device took from that call to
/// the end of the closure's work.
pub struct Timing(pub(crate) Arc<Stopwatch>);

pub(crate) struct Stopwatch {
    lane: Arc<Lane>,
    start: Event,
    end: OnceLock<Event>,
    marks: Marks,
}

fn record(work: &Work) -> Result<Event> {
    let event = work.call(|_, _| work.lane().timed_event())?;
    // SAFETY: the event is the lane's, and nobody else has it.
    let recorded = work.call(|driver, stream| unsafe { driver.record(event, stream) });
    recorded.inspect_err(|_| work.lane().recycle_timed_event(event))?;
    Ok(event)
}

impl Stopwatch {
    pub(crate) fn start(work: &Work) -> Result<Arc<Self>> {
        work.refuse_in_graph("a timing")?;
        work.count(0).and_then(|()| work.count(0))?;
        let stopwatch = Arc::new(Self {
            start: record(work)?,
            lane: Arc::clone(work.lane()),
            end: OnceLock::new(),
            marks: Marks::new(),
        });
        work.hold(Arc::clone(&stopwatch) as _);
        Ok(stopwatch)
    }

    /// Called once, by the work that started it.
    pub(crate) fn stop(&self, work: &Work) -> Result<()> {
        record(work).map(|event| _ = self.end.set(event))
    }
}

impl Resource for Stopwatch {
    fn marks(&self) -> Option<&Marks> {
        Some(&self.marks)
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        let events = [Some(self.start), self.end.take()].into_iter().flatten();
        events.for_each(|event| self.lane.recycle_timed_event(event));
    }
}

impl Deliver for Timing {
    type Output = Duration;

    fn visit(&mut self, visit: &mut Visit<'_>) {
        visit.resource(&self.0);
    }

    fn deliver(self, _: &Done) -> Result<Duration> {
        let unfinished = || Error::invalid("the submission that was being timed failed");
        let (engine, end) = (
            self.0.lane.engine(),
            self.0.end.get().ok_or_else(unfinished)?,
        );
        let _bound = Bound::new(engine.driver())?;
        // SAFETY: we keep both events, which have happened.
        unsafe { engine.driver().elapsed(self.0.start, *end) }
            .map_err(|error| engine.observe(error))
    }
}

impl fmt::Debug for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timing").finish_non_exhaustive()
    }
}
