//! Timelines for waits on foreign work, called followers.
//!
//! A wait for a stream records our event on that stream, and all waits for one stream share a
//! follower, as they finish in order.
//!
//! Events finish in any order, so each wait for one has a follower to itself. An event that was given
//! by value is asked directly. A borrowed one may be destroyed or recorded again, so unless it has
//! happened, the wait takes a *snapshot*: a helper stream waits for the event, and our event is
//! recorded after that. Creating a stream, or destroying a busy one, can stall every thread. So when
//! helpers run short, snapshots share them.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::driver::{Bound, Driver, Event, EventKeeper, EventRef, Handle, Stream, StreamRef};
use crate::encode::Encoder;
use crate::runtime::Phase;
use crate::sync::Mutex;
use crate::timeline::{Point, Timeline, Timelines, Trace, destroy_streams_soon};
use crate::track::{Kept, Tracked};
use crate::{Result, Signal};

/// Each takes half a MiB.
const HELPERS: usize = 32;
/// Kept for other events, however many waits there are for one.
const SPARE_HELPERS: usize = 4;

pub(crate) struct ForeignWaits {
    timelines: Arc<Timelines>,
    /// Each with the id of the stream that it last waited for.
    of_streams: Mutex<Vec<(u64, Follower)>>,
    /// Least recently used first.
    of_events: Mutex<VecDeque<Follower>>,
    /// Least recently used first.
    helpers: Mutex<Vec<Helper>>,
    /// It only ever waits, to find out whether an event is part of a capture. Taken only by `drop`.
    probe: Mutex<Option<Stream>>,
}

struct Helper {
    stream: Stream,
    /// The handle of the event that it last waited for, and the end of that wait.
    last: Option<(usize, Point)>,
}

impl Helper {
    fn new(driver: &dyn Driver) -> Result<Self> {
        let stream = driver.create_stream(false)?;
        Ok(Self { stream, last: None })
    }

    /// The event that it still waits for.
    fn awaited(&self) -> Option<usize> {
        let (event, end) = self.last.as_ref()?;
        (!end.is_done()).then_some(*event)
    }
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
            probe: Mutex::new(Some(timelines.engine().driver().create_stream(false)?)),
        };
        for _ in 0..HELPERS {
            let helper = Helper::new(&**timelines.engine().driver())?;
            waits.helpers.get_mut().push(helper);
        }
        Ok(waits)
    }

    /// Calls `finish` with a submission that ends when all that `signal` now stands for is done.
    /// Fails if that work cannot be tracked.
    pub(crate) fn follow<T>(
        &self,
        signal: impl Signal,
        label: &'static str,
        finish: impl FnOnce(Encoder) -> T,
    ) -> Result<T> {
        let engine = self.timelines.engine();
        engine.health.require_before(Phase::Failed)?;
        let foreign = signal.describe();
        let handle = foreign.handle_for(&**engine.driver())?;
        // An error of another context's event would be taken for a fault of this context.
        let is_of_this_context = foreign.context == Some(engine.driver().context());
        let trace = Trace::new(engine, "foreign", label.into());
        let follower = match handle {
            Handle::Stream(stream) => self.follower_of(stream).map_err(|it| engine.observe(it))?,
            Handle::Event(_) => self.idle_follower(),
        };
        let _opening = follower.opening.lock();
        let mut encoder = Encoder::foreign(&follower.timeline, trace)?;
        match handle {
            Handle::Stream(stream) => encoder.end_on(stream)?,
            Handle::Event(event) => match self.has_happened(event, &encoder) {
                Some(true) => encoder.end_at_once(),
                Some(false) if is_of_this_context => {
                    let raw = event.raw();
                    match signal.into_owner() {
                        Ok(owner) => encoder.end_with(self.keep(raw, owner)),
                        // SAFETY: the signal is still there.
                        Err(_signal) => self.end_after(unsafe { EventRef::new(raw) }, &encoder)?,
                    }
                }
                _ => self.end_after(event, &encoder)?,
            },
        }
        Ok(finish(encoder))
    }

    /// Asks about an event, if that is safe. Asking a captured event would destroy the capture, while
    /// waiting for it only draws the waiting stream in.
    fn has_happened(&self, event: EventRef<'_>, encoder: &Encoder) -> Option<bool> {
        let driver = encoder.engine().driver();
        let probe = self.probe.lock();
        let stream = probe.as_ref()?.borrow();
        // While an earlier capture has the stream, a wait would become part of that capture.
        driver.refuse_capturing(stream).ok()?;
        driver.wait(stream, event).ok()?;
        driver.refuse_capturing(stream).ok()?;
        driver.query_foreign(event).ok()
    }

    /// Keeps the event `raw` with its owner, which is then dropped off the workers.
    fn keep(&self, raw: usize, owner: EventKeeper) -> Event {
        let (kept, _) = Kept::new(owner.0);
        kept.held_by(self.timelines.engine());
        // SAFETY: the owner keeps the event alive.
        unsafe { Event::given(raw, kept) }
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
        let mut helper = encoder.call(|driver, _| {
            let mut chosen = None;
            for index in best_first(&helpers, event.raw()) {
                // One that a captured event drew in is of no use until that capture ends.
                if !driver.is_capturing(helpers[index].stream.borrow())? {
                    chosen = Some(index);
                    break;
                }
            }
            chosen.map_or_else(|| Helper::new(driver), |index| Ok(helpers.remove(index)))
        })?;
        let stream = helper.stream.borrow();

        let waited = encoder.call(|driver, _| {
            driver.wait(stream, event)?;
            driver.refuse_capturing(stream)
        });
        let ended = waited.and_then(|()| encoder.end_on(stream));
        if ended.is_ok() {
            helper.last = Some((event.raw(), encoder.end()));
        }
        helpers.push(helper);
        ended
    }
}

/// An idle helper cannot delay the wait. One that waits for the same event does only if that was
/// recorded again, and of the rest, the oldest is likely to end first.
fn best_first(helpers: &[Helper], event: usize) -> impl Iterator<Item = usize> {
    let awaiting = move |it| (0..helpers.len()).filter(move |&i| helpers[i].awaited() == it);
    let plentiful = awaiting(None).skip(SPARE_HELPERS);
    plentiful
        .chain(awaiting(Some(event)))
        .chain(awaiting(None))
        .chain(0..helpers.len())
}

impl Drop for ForeignWaits {
    fn drop(&mut self) {
        let helpers = std::mem::take(self.helpers.get_mut()).into_iter();
        let streams = helpers
            .map(|helper| helper.stream)
            .chain(self.probe.get_mut().take());
        destroy_streams_soon(self.timelines.engine(), streams);
    }
}
