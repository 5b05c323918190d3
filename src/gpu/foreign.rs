//! Timelines for waits on foreign work.
//!
//! A wait for a stream records our event on that stream, and all waits for one stream share a
//! timeline, as they finish in order.
//!
//! A wait for an event must leave its owner free to destroy it or record it again. So a helper
//! stream waits for the event, and our event is recorded after that. Creating a stream can stall
//! every thread, so the helpers are made when the `Gpu` opens. When they run short, waits share.

use std::sync::Arc;

use crate::driver::{Bound, EventRef, Handle, StreamRef};
use crate::encode::Encoder;
use crate::forecast::tuning::{HELPER_STREAMS, SPARE_HELPER_STREAMS};
use crate::sync::Mutex;
use crate::timeline::{Resource, Timeline, Timelines, Trace};
use crate::{Error, ErrorKind, Result, Signal};

/// The most waits that may be pending.
const LIMIT: usize = 1024;
/// Waits past the limit that are still tracked, so that their payloads are freed in the end.
const GRACE: usize = 256;

pub(crate) struct ForeignWaits {
    timelines: Arc<Timelines>,
    /// Each pending wait holds a clone, so its reference count tells how many there are.
    pending: Arc<Pending>,
    state: Mutex<State>,
}

struct Pending;

impl Resource for Pending {}

struct State {
    for_streams: Vec<Follower>,
    /// Least recently used first.
    for_events: Vec<Follower>,
}

/// A timeline, and what it last waited for.
#[derive(Clone)]
struct Follower {
    timeline: Arc<Timeline>,
    /// The id of a stream, or the handle of an event.
    signal: u64,
    /// Locked while a wait is opened. It is shared from the moment that the follower is chosen.
    opening: Arc<Mutex<()>>,
}

impl Follower {
    fn new(timeline: Arc<Timeline>) -> Self {
        Self {
            timeline,
            signal: 0,
            opening: Arc::new(Mutex::new(())),
        }
    }

    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.opening) == 1 && self.timeline.is_idle()
    }
}

impl ForeignWaits {
    /// Blocks.
    pub(super) fn open(timelines: &Arc<Timelines>) -> Result<Self> {
        let helper = |_| {
            timelines
                .create("foreign".into(), false, 1)
                .map(Follower::new)
        };
        let state = State {
            for_streams: Vec::new(),
            for_events: (0..HELPER_STREAMS).map(helper).collect::<Result<_>>()?,
        };
        Ok(Self {
            timelines: Arc::clone(timelines),
            pending: Arc::new(Pending),
            state: Mutex::new(state),
        })
    }

    /// Calls `finish` with a submission that ends when all that `signal` now stands for is done,
    /// and with any reason to refuse it. Fails if that work cannot even be tracked.
    pub(crate) fn follow<T>(
        &self,
        signal: &impl Signal,
        label: &'static str,
        finish: impl FnOnce(Encoder, Option<Error>) -> T,
    ) -> Result<T> {
        let too_many = || {
            let message = format!("{LIMIT} waits for foreign work are pending, which is the limit");
            Error::new(ErrorKind::Full, message)
        };
        let (engine, driver) = (self.timelines.engine(), &**self.timelines.engine().driver());
        engine.health.failure().cloned().map_or(Ok(()), Err)?;
        let handle = signal.describe().handle_for(driver)?;
        let pending = Arc::clone(&self.pending);
        let count = Arc::strong_count(&pending) - 1;
        if count > LIMIT + GRACE {
            return Err(too_many());
        }
        let trace = Trace::new(engine, "foreign", label);
        let follower = Bound::new(driver).and_then(|_bound| match handle {
            Handle::Stream(stream) => self.follower_of_stream(stream),
            Handle::Event(event) => self.follower_of_event(event),
        });
        let follower = follower.map_err(|error| engine.observe(error))?;
        let _opening = follower.opening.lock();
        let encoder = Encoder::foreign(&follower.timeline, trace)?;
        encoder.end_on(match handle {
            Handle::Stream(stream) => stream,
            // Asking a captured event would destroy the capture. Waiting only draws the helper in.
            Handle::Event(event) => encoder.call(|driver, helper| {
                driver.wait(helper, event)?;
                driver
                    .refuse_capturing(helper)
                    .map(|()| follower.timeline.stream())
            })?,
        })?;
        encoder.hold(&pending);
        drop(pending);
        let refusal = engine.health.admitting().err();
        Ok(finish(
            encoder,
            refusal.or_else(|| (count > LIMIT).then(too_many)),
        ))
    }

    fn follower_of_stream(&self, stream: StreamRef<'_>) -> Result<Follower> {
        let driver = self.timelines.engine().driver();
        driver.refuse_capturing(stream)?;
        let (id, mut state) = (driver.stream_id(stream)?, self.state.lock());
        let State {
            for_streams: all,
            for_events,
        } = &mut *state;
        let same = all.iter().position(|follower| follower.signal == id);
        let index = same.or_else(|| all.iter().position(Follower::is_idle));
        let index = index.unwrap_or_else(|| {
            all.push(Follower::new(
                self.timelines.borrow(&for_events[0].timeline),
            ));
            all.len() - 1
        });
        all[index].signal = id;
        Ok(all[index].clone())
    }

    fn follower_of_event(&self, event: EventRef<'_>) -> Result<Follower> {
        let (driver, signal) = (self.timelines.engine().driver(), event.raw() as u64);
        let helpers = &mut self.state.lock().for_events;
        let idle = || {
            (0..helpers.len())
                .rev()
                .filter(|&index| helpers[index].is_idle())
        };
        let plenty = idle().nth(SPARE_HELPER_STREAMS).is_some();
        // Waiting behind the same event most likely delays nothing.
        let same = (0..helpers.len()).filter(|&index| !plenty && helpers[index].signal == signal);
        let mut chosen = None;
        for index in same.chain(idle()).chain(0..helpers.len()) {
            // One that a captured event drew in is of no use until that capture ends.
            if !driver.is_capturing(helpers[index].timeline.stream())? {
                chosen = Some(index);
                break;
            }
        }
        let mut follower = helpers.remove(chosen.unwrap_or(0));
        follower.signal = signal;
        helpers.push(follower.clone());
        Ok(follower)
    }
}
