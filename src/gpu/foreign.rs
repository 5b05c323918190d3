//! Timelines for waits on foreign work, called followers.
//!
//! A wait for a stream records our event on that stream, and all waits for one stream share a
//! follower, as they finish in order.
//!
//! A wait for an event must leave its owner free to destroy it or record it again. So a helper
//! stream waits for the event, and our event is recorded after that. Events finish in any order, so
//! each wait has a follower to itself, and a helper with nothing else on it. Creating a stream can
//! stall every thread, but replacing one does not, so that is done when all helpers are busy.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::driver::{Bound, EventRef, Handle, Stream, StreamRef};
use crate::encode::Encoder;
use crate::runtime::{Phase, Role};
use crate::sync::Mutex;
use crate::timeline::{Point, Timeline, Timelines, Trace};
use crate::{Result, Signal};

/// Each takes half a MiB. Replacing one takes from 10 µs to over 100 µs.
const HELPERS: usize = 32;

pub(crate) struct ForeignWaits {
    timelines: Arc<Timelines>,
    /// Each with the id of the stream that it last waited for.
    of_streams: Mutex<Vec<(u64, Follower)>>,
    /// Least recently used first.
    of_events: Mutex<VecDeque<Follower>>,
    /// Each with the end of its last wait.
    helpers: Mutex<Vec<(Stream, Option<Point>)>>,
}

#[derive(Clone)]
struct Follower {
    timeline: Arc<Timeline>,
    /// Locked while a wait is opened. It is shared from the moment that the follower is chosen.
    opening: Arc<Mutex<()>>,
}

impl Follower {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.opening) == 1 && self.timeline.is_idle()
    }
}

impl ForeignWaits {
    /// Blocks.
    pub(super) fn open(timelines: &Arc<Timelines>) -> Result<Self> {
        let mut waits = Self {
            timelines: Arc::clone(timelines),
            of_streams: Mutex::new(Vec::new()),
            of_events: Mutex::new(VecDeque::new()),
            helpers: Mutex::new(Vec::new()),
        };
        for _ in 0..HELPERS {
            let stream = timelines.engine().driver().create_stream(false)?;
            waits.helpers.get_mut().push((stream, None));
        }
        Ok(waits)
    }

    /// Calls `finish` with a submission that ends when all that `signal` now stands for is done.
    /// Fails if that work cannot be tracked.
    pub(crate) fn follow<T>(
        &self,
        signal: &impl Signal,
        label: &'static str,
        finish: impl FnOnce(Encoder) -> T,
    ) -> Result<T> {
        let engine = self.timelines.engine();
        engine.health.require_before(Phase::Failed)?;
        let handle = signal.describe().handle_for(&**engine.driver())?;
        let trace = Trace::new(engine, "foreign", label.into());
        let follower = match handle {
            Handle::Stream(stream) => self.follower_of(stream).map_err(|it| engine.observe(it))?,
            Handle::Event(_) => self.idle_follower(),
        };
        let _opening = follower.opening.lock();
        let encoder = Encoder::foreign(&follower.timeline, trace)?;
        match handle {
            Handle::Stream(stream) => encoder.end_on(stream)?,
            Handle::Event(event) => self.end_after(event, &encoder)?,
        }
        Ok(finish(encoder))
    }

    fn new_follower(&self) -> Follower {
        Follower {
            timeline: self.timelines.follower(),
            opening: Arc::new(Mutex::new(())),
        }
    }

    fn follower_of(&self, stream: StreamRef<'_>) -> Result<Follower> {
        let driver = &**self.timelines.engine().driver();
        let _bound = Bound::new(driver)?;
        driver.refuse_capturing(stream)?;
        let id = driver.stream_id(stream)?;
        let mut all = self.of_streams.lock();
        let same = all.iter().position(|(last, _)| *last == id);
        let index = same.or_else(|| all.iter().position(|(_, it)| it.is_idle()));
        let index = index.unwrap_or_else(|| {
            all.push((id, self.new_follower()));
            all.len() - 1
        });
        all[index].0 = id;
        Ok(all[index].1.clone())
    }

    /// Looks at the two oldest, so that the list shrinks again after a burst of waits.
    fn idle_follower(&self) -> Follower {
        let mut all = self.of_events.lock();
        let mut idle = None;
        for _ in 0..all.len().min(2) {
            match all.pop_front() {
                Some(oldest) if oldest.is_idle() => idle = Some(oldest),
                busy => all.extend(busy),
            }
        }
        let follower = idle.unwrap_or_else(|| self.new_follower());
        all.push_back(follower.clone());
        follower
    }

    fn end_after(&self, event: EventRef<'_>, encoder: &Encoder) -> Result<()> {
        let mut helpers = self.helpers.lock();
        let is_idle =
            |(_, last): &(Stream, Option<Point>)| last.as_ref().is_none_or(Point::is_done);
        let helper = encoder.call(|driver, _| {
            let indices = (0..helpers.len()).rev();
            let idle = indices.clone().filter(|&index| is_idle(&helpers[index]));
            for index in idle.chain(indices) {
                // One that a captured event drew in is of no use until that capture ends.
                if !driver.is_capturing(helpers[index].0.borrow())? {
                    return match helpers.remove(index) {
                        helper if is_idle(&helper) => Ok(helper.0),
                        (busy, _) => driver.replace_stream(busy),
                    };
                }
            }
            driver.create_stream(false)
        })?;
        // Asking a captured event would destroy the capture. Waiting only draws the helper in.
        let waited = encoder.call(|driver, _| {
            driver.wait(helper.borrow(), event)?;
            driver.refuse_capturing(helper.borrow())
        });
        let ended = waited.and_then(|()| encoder.end_on(helper.borrow()));
        helpers.push((helper, ended.is_ok().then(|| encoder.end())));
        ended
    }
}

impl Drop for ForeignWaits {
    fn drop(&mut self) {
        let helpers = std::mem::take(self.helpers.get_mut());
        self.timelines.engine().defer(Role::Memory, |engine| {
            let destroy = |(stream, _)| engine.driver().destroy_stream(stream);
            helpers.into_iter().map(destroy).fold(Ok(()), Result::and)
        });
    }
}
