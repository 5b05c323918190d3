//! Tracking work that other code launched, for `Gpu::when`.
//!
//! A wait for foreign work is a submission with no commands of its own: only an event that marks
//! its end. Every submission needs a timeline, and a timeline that only has such waits is a
//! *follower*. A timeline's submissions must finish in order, which decides how followers are
//! shared.
//!
//! # Waiting for a stream
//!
//! One of our events is recorded on the foreign stream. Waits for one stream finish in order, so
//! they all share a follower.
//!
//! # Waiting for an event
//!
//! Events finish in any order, so each wait has a follower to itself. There are three cases:
//!
//! - The event has already happened. The wait ends at once.
//! - The event is of this context and was given by value. Nobody else can destroy it or record it
//!   again, so it becomes the submission's own event.
//! - Any other event may be destroyed or recorded again as soon as `when` returns, or belongs to
//!   another context. The wait takes a *snapshot*: one of our helper streams waits for the event,
//!   and one of our events is recorded on the helper after that.
//!
//! Creating a stream, or destroying a busy one, can stall every thread in the driver. So the
//! helpers are made when the `Gpu` opens, and snapshots share them when they run short. A snapshot
//! on a shared helper may end late, but never early.
//!
//! # Threads
//!
//! Any thread may open a wait. It picks a follower under the lock of the follower's list, and
//! clones it there, which stops the follower from looking idle. It then holds the follower's
//! `opening` lock until the wait is in flight, because a timeline has one open submission at a
//! time.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::driver::{Bound, Driver, Event, EventKeeper, EventRef, Handle, Stream, StreamRef};
use crate::encode::Encoder;
use crate::runtime::Phase;
use crate::sync::Mutex;
use crate::timeline::{Point, Timeline, Timelines, Trace, destroy_streams_soon};
use crate::track::{Kept, Tracked};
use crate::{Result, Signal};

/// The number of helper streams that a `Gpu` makes when it opens. Each takes half a MiB.
const HELPERS: usize = 32;
/// When only this many helpers are idle, a snapshot prefers a helper that already waits for the
/// same event. Many waits for one event therefore leave some helpers for other events.
const SPARE_HELPERS: usize = 4;

/// The followers and helper streams of one `Gpu`.
pub(crate) struct ForeignWaits {
    timelines: Arc<Timelines>,
    /// The followers for streams, each with the id of the stream that it last followed.
    stream_followers: Mutex<Vec<(u64, Follower)>>,
    /// The followers for events, least recently used first.
    event_followers: Mutex<VecDeque<Follower>>,
    /// The streams that take snapshots, least recently used first.
    helpers: Mutex<Vec<Helper>>,
    /// A stream on which `has_happened` tests whether an event is part of a graph capture. Nothing
    /// ever waits for this stream. It is `None` only during `drop`.
    probe: Mutex<Option<Stream>>,
}

/// A stream of ours that waits for foreign events, so that one of our events can be recorded after
/// them.
struct Helper {
    stream: Stream,
    /// The raw handle of the event that this helper last waited for, and the end of that wait.
    last: Option<(usize, Point)>,
}

impl Helper {
    fn new(driver: &dyn Driver) -> Result<Self> {
        let stream = driver.create_stream(false)?;
        Ok(Self { stream, last: None })
    }

    /// Returns the raw handle of the event that this helper still waits for, or `None` if it is
    /// idle.
    fn awaited(&self) -> Option<usize> {
        let (event, end) = self.last.as_ref()?;
        (!end.is_done()).then_some(*event)
    }
}

/// A timeline whose submissions only wait for foreign work.
#[derive(Clone)]
struct Follower {
    timeline: Arc<Timeline>,
    /// Locked while a wait is being opened on the timeline. A thread clones this `Arc` as it picks
    /// the follower, so the count also shows a wait that is about to be opened.
    opening: Arc<Mutex<()>>,
}

impl Follower {
    /// Returns whether no wait is in flight and no thread has picked this follower for a new one.
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.opening) == 1 && self.timeline.is_idle()
    }
}

impl ForeignWaits {
    /// Creates the probe and the helper streams. This blocks in the driver.
    pub(super) fn open(timelines: &Arc<Timelines>) -> Result<Self> {
        let mut waits = Self {
            timelines: Arc::clone(timelines),
            stream_followers: Mutex::new(Vec::new()),
            event_followers: Mutex::new(VecDeque::new()),
            helpers: Mutex::new(Vec::new()),
            probe: Mutex::new(Some(timelines.engine().driver().create_stream(false)?)),
        };
        for _ in 0..HELPERS {
            let helper = Helper::new(&**timelines.engine().driver())?;
            waits.helpers.get_mut().push(helper);
        }
        Ok(waits)
    }

    /// Opens a submission that ends when the work that `signal` now stands for is done, and passes
    /// it to `finish` to be committed.
    ///
    /// Fails, without calling `finish`, if that work cannot be tracked.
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
        // Only an event of this context may become a submission's own. If another context's event
        // reported an error, the poller would take it for a fault of this context.
        let is_of_this_context = foreign.context == Some(engine.driver().context());
        let trace = Trace::new(engine, "foreign", label.into());
        let follower = match handle {
            Handle::Stream(stream) => self
                .follower_of_stream(stream)
                .map_err(|error| engine.observe(error))?,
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
                        Err(_signal) => {
                            // SAFETY: `_signal` keeps the event alive until this arm ends.
                            let event = unsafe { EventRef::new(raw) };
                            self.end_with_snapshot(event, &encoder)?;
                        }
                    }
                }
                _ => self.end_with_snapshot(event, &encoder)?,
            },
        }
        Ok(finish(encoder))
    }

    /// Returns whether `event` has happened, or `None` if that cannot safely be asked.
    ///
    /// Querying an event that was recorded in a graph capture would invalidate that capture. Making
    /// a stream wait for the event is harmless: the stream only becomes part of the capture. So the
    /// probe stream waits first, and the event is queried only if the probe is still not capturing.
    fn has_happened(&self, event: EventRef<'_>, encoder: &Encoder) -> Option<bool> {
        let driver = encoder.engine().driver();
        let probe = self.probe.lock();
        let stream = probe.as_ref()?.borrow();
        // The probe may still be part of an earlier event's capture. A wait would then be added to
        // that capture's graph.
        driver.refuse_capturing(stream).ok()?;
        driver.wait(stream, event).ok()?;
        driver.refuse_capturing(stream).ok()?;
        driver.query_foreign(event).ok()
    }

    /// Wraps the foreign event `raw` together with the `owner` that keeps it alive. The owner is
    /// later dropped on a background thread.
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

    /// Returns the follower that last followed `stream`, or else an idle one, or else a new one.
    fn follower_of_stream(&self, stream: StreamRef<'_>) -> Result<Follower> {
        let driver = &**self.timelines.engine().driver();
        let _bound = Bound::new(driver)?;
        driver.refuse_capturing(stream)?;
        let id = driver.stream_id(stream)?;
        let mut all = self.stream_followers.lock();
        let same = all.iter().position(|(last, _)| *last == id);
        let index = same.or_else(|| all.iter().position(|(_, follower)| follower.is_idle()));
        let index = index.unwrap_or_else(|| {
            all.push((id, self.new_follower()));
            all.len() - 1
        });
        all[index].0 = id;
        Ok(all[index].1.clone())
    }

    /// Returns a follower with no wait in flight, for a wait on an event.
    ///
    /// It examines the two least recently used followers. If both are idle, one is dropped, so the
    /// list shrinks again after a burst of waits.
    fn idle_follower(&self) -> Follower {
        let mut all = self.event_followers.lock();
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

    /// Ends the submission with a snapshot of `event`: a helper stream waits for the event, and the
    /// submission's own event is recorded on the helper.
    fn end_with_snapshot(&self, event: EventRef<'_>, encoder: &Encoder) -> Result<()> {
        let mut helpers = self.helpers.lock();
        let mut helper = encoder.call(|driver, _| {
            let mut chosen = None;
            for index in helpers_by_preference(&helpers, event.raw()) {
                // A helper that waited for a captured event has become part of that capture, and
                // cannot be used until the capture ends.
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
            // If the helper is capturing now, the event belongs to a capture, and stands for no
            // work that is running.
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

/// Returns the indices of `helpers`, best first, for a snapshot of `event`. An index may repeat.
///
/// 1. Idle helpers beyond the spare ones. An idle helper cannot delay the wait.
/// 2. Helpers that wait for the same event. They delay the wait only if the event has been recorded
///    again since.
/// 3. The spare idle helpers.
/// 4. Any helper, least recently used first, as the oldest wait is likely to end first.
fn helpers_by_preference(helpers: &[Helper], event: usize) -> impl Iterator<Item = usize> {
    let awaiting =
        move |awaited| (0..helpers.len()).filter(move |&i| helpers[i].awaited() == awaited);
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
