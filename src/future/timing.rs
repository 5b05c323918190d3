//! Timing work on the device.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::deliver::{Deliver, Done, Visit};
use crate::driver::{Bound, Event};
use crate::encode::{Cost, Encoder};
use crate::timeline::{Resource, Timeline};
use crate::track::{Marks, Tracked};
use crate::{Error, Result};

/// A payload that delivers how long a closure's commands took on the device.
///
/// [`Submission::time`](crate::Submission::time) makes one, and has an example. Return it from the
/// closure, and `.await` gives the time from when the queue reached that call to the end of the
/// closure's work.
///
/// The time includes any waiting in between, for other queues' work or for free multiprocessors. If
/// four queues each run a 50 ms kernel that fills the device, they report 50, 100, 150 and 200 ms.
/// To learn what work costs, time it while the device is otherwise idle.
pub struct Timing(pub(crate) Arc<Stopwatch>);

/// The pair of timed events behind a [`Timing`], shared with the submission that records them.
pub(crate) struct Stopwatch {
    timeline: Arc<Timeline>,
    /// The start event and the end event. Each is set once it has been recorded.
    events: [OnceLock<Event>; 2],
    marks: Marks,
}

impl Stopwatch {
    pub(crate) fn start(encoder: &Encoder) -> Result<Arc<Self>> {
        encoder.refuse_in_graph("a timing")?;
        // Count both events now, so that `stop` cannot go over the closure's limit.
        (0..2).try_for_each(|_| encoder.count(Cost::plain(0)))?;
        let stopwatch = Arc::new(Self {
            timeline: Arc::clone(encoder.timeline()),
            events: Default::default(),
            marks: Marks::new(),
        });
        encoder.hold_and_mark(Arc::clone(&stopwatch) as _);
        stopwatch.record(0, encoder).map(|()| stopwatch)
    }

    /// Records the end event. The submission that started the stopwatch calls this once, when its
    /// closure has returned.
    pub(crate) fn stop(&self, encoder: &Encoder) -> Result<()> {
        encoder.join_side_streams()?;
        self.record(1, encoder)
    }

    fn record(&self, index: usize, encoder: &Encoder) -> Result<()> {
        let event = encoder.call(|_, _| self.timeline.timed_event())?;
        let recorded = encoder.call(|driver, stream| driver.record(&event, stream));
        match recorded {
            Ok(()) => _ = self.events[index].set(event),
            Err(_) => self.timeline.recycle_timed_event(event),
        }
        recorded
    }
}

impl Resource for Stopwatch {}

impl Tracked for Stopwatch {
    fn marks(&self) -> &Marks {
        &self.marks
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        let events = self.events.iter_mut().filter_map(OnceLock::take);
        events.for_each(|event| self.timeline.recycle_timed_event(event));
    }
}

impl Deliver for Timing {
    type Output = Duration;

    fn visit(&mut self, visit: &mut Visit<'_>) {
        visit.resource(&self.0);
    }

    fn deliver(self, _: &Done) -> Result<Duration> {
        let [Some(start), Some(end)] = self.0.events.each_ref().map(OnceLock::get) else {
            return Err(Error::invalid("the submission that was being timed failed"));
        };
        let engine = self.0.timeline.engine();
        let driver = self.0.timeline.engine().driver();
        let elapsed = Bound::new(&**driver).and_then(|_bound| driver.elapsed(start, end));
        elapsed.map_err(|error| engine.observe(error))
    }
}

impl fmt::Debug for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timing").finish_non_exhaustive()
    }
}
