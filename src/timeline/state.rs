//! A timeline's state, and adding a submission to it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, OnceLock, Weak, atomic};
use std::task::Waker;

use crossbeam_utils::CachePadded;

use super::backoff::Backoff;
use super::chains::Recorder;
use super::in_flight::{InFlight, Interest};
use super::open::Open;
use super::stream::{Origin, SharedStream, SideStream};
use super::usage::Usage;
use crate::admission::{GpuGate, Room};
use crate::driver::{Event, Stream};
use crate::runtime::{Due, Engine, Recheck, Role};
use crate::sync::{AtomicU64, Mutex, MutexGuard, Nanos};
use crate::wait::{History, Waiting, Work};
use crate::{Error, Priority, Result};

pub(crate) struct Timeline {
    pub(super) engine: Arc<Engine>,
    name: String,
    pub(super) kind: Kind,
    pub(super) stream: Arc<SharedStream>,
    /// Other code has the stream, and so could start to capture it.
    pub(super) exposed: atomic::AtomicBool,
    /// Absent if its commands always go one by one.
    pub(super) recorder: Option<CachePadded<Recorder>>,
    room: Arc<Room>,
    pub(super) progress: Arc<Progress>,
    /// When the poller looks next. It is set under the lock of `state`.
    pub(super) due: CachePadded<Due>,
    pub(super) backoff: CachePadded<Backoff>,
    pub(super) state: CachePadded<Mutex<State>>,
}

/// What a timeline's positions stand for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// Submissions on its own stream.
    Stream,
    /// Events that are recorded on foreign streams.
    Follower,
    /// Collectives that have been called. A position is done once that one is on its stream, or never
    /// will be. Until then nothing can wait for it on the device.
    #[cfg(feature = "nccl")]
    Promises,
    /// The same collectives. A position is done once that one is known to be right. It is a source of
    /// all that uses its output.
    #[cfg(feature = "nccl")]
    Verdicts,
}

/// How far a timeline has come. Holding it does not keep the stream.
pub(crate) struct Progress {
    pub(super) engine: Arc<Engine>,
    pub(super) timeline: Weak<Timeline>,
    /// The last position that is done, and `WATCHED`.
    done: CachePadded<AtomicU64>,
    pub(crate) open: CachePadded<Open>,
    /// Why it comes no further, although its `Gpu` is healthy.
    pub(super) failure: OnceLock<Error>,
}

/// The timeline's map of watchers is not empty. As a flag in the same word, it tells whoever
/// publishes a position, with no lock, whether a watcher came just before.
const WATCHED: u64 = 1 << 63;

impl Progress {
    pub(crate) fn is_done(&self, position: u64) -> bool {
        self.done.load(Acquire) & !WATCHED >= position
    }

    /// Why the positions that are not done never will be.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.get().or_else(|| self.engine.health.failure())
    }

    /// Returns whether the map of watchers needs a look.
    pub(super) fn publish(&self, position: u64) -> bool {
        let raise = |word: u64| Some(word.max(word & WATCHED | position));
        self.done
            .fetch_update(AcqRel, Acquire, raise)
            .is_ok_and(|word| word & WATCHED != 0)
    }

    /// Called under the timeline's lock.
    pub(super) fn set_watched(&self, watched: bool) {
        if watched {
            self.done.fetch_or(WATCHED, AcqRel);
        } else {
            self.done.fetch_and(!WATCHED, AcqRel);
        }
    }
}

#[derive(Default)]
pub(super) struct State {
    /// The submissions up to position `last` that are neither settled nor given up.
    pub(super) in_flight: VecDeque<InFlight>,
    pub(super) last: u64,
    pub(super) last_with_sources: u64,
    pub(super) history: History,
    pub(super) usage: Usage,
    /// The oldest submission, who waits for it, and when it was last seen to be running.
    pub(super) oldest: Work,
    pub(super) waiting: Waiting,
    pub(super) seen_running: Nanos,
    /// How many more tasks may check in their first poll.
    pub(super) first_checks: u8,
    /// The last position that only the poller will notice, and that somebody needs it to.
    pub(super) left_to_poller: u64,
    /// The oldest submission has been logged as slow.
    pub(super) warned: bool,
    /// What the poller settled when it last came, and so how far ahead it asks first.
    pub(super) last_settled: usize,
    pub(super) failed_records: u8,
    /// Wakers by position and watcher, beyond the one that each submission has a field for.
    pub(super) watchers: BTreeMap<(u64, u64), Waker>,
    pub(super) last_watcher: u64,
    /// Those of the open submission.
    pub(super) side_streams: Vec<Arc<dyn SideStream>>,
    /// The same stream, as later queues adopted it.
    pub(super) adoptions: Vec<Arc<SharedStream>>,
    /// The timeline is one of the poller's timers.
    pub(super) scheduled: bool,
    /// What the stream has been told to wait for, by the address of the other timeline.
    pub(super) dependencies: foldhash::HashMap<usize, Dependency>,
    /// How many reasons there are why its work cannot end by itself.
    pub(super) stuck_marks: usize,
    pub(super) spare_events: VecDeque<Arc<Event>>,
    spare_timed_events: Vec<Event>,
}

/// A position of another timeline that a stream was told to wait for. It is weak, as two timelines
/// can each have waited for the other.
#[derive(Clone)]
pub(super) struct Dependency {
    pub(super) timeline: Weak<Timeline>,
    pub(super) position: u64,
}

impl State {
    /// The position of the oldest submission in flight.
    pub(super) fn first(&self) -> u64 {
        self.last + 1 - self.in_flight.len() as u64
    }

    pub(super) fn at(&mut self, position: u64) -> Option<&mut InFlight> {
        let index = position.checked_sub(self.first())?;
        self.in_flight.get_mut(index as usize)
    }

    /// Keeps an event for a later submission. Other code's is given back, to drop after the lock.
    pub(super) fn recycle(&mut self, event: Arc<Event>) -> Option<Arc<Event>> {
        if !event.is_ours() {
            return Some(event);
        }
        self.spare_events.push_back(event);
        None
    }

    /// Another submission, if any, has become the oldest.
    pub(super) fn start_oldest(&mut self, now: Nanos) {
        let oldest = self.in_flight.front();
        self.waiting
            .restart(now, oldest.is_some_and(|it| it.waker.is_some()));
        self.warned = false;
        self.seen_running = now;
        if let Some(oldest) = oldest {
            self.oldest = Work {
                submitted: oldest.submitted,
                started: now,
                forecast: self.history.forecast(oldest.kind),
                behind: self.in_flight.len() - 1,
            };
        }
    }

    /// How long the poller may stay away.
    pub(super) fn poller_delay(&self, now: Nanos, needed: bool) -> Nanos {
        let needed = needed || self.is_left_to_poller();
        self.waiting.poller_delay(&self.oldest, now, needed)
    }

    pub(super) fn is_left_to_poller(&self) -> bool {
        self.left_to_poller >= self.first()
    }
}

impl Timeline {
    pub(super) fn new(
        name: String,
        stream: Arc<SharedStream>,
        room: Arc<Room>,
        kind: Kind,
        recorder: Option<Recorder>,
    ) -> Arc<Self> {
        let engine = Arc::clone(room.gate().engine());
        let state = State {
            waiting: Waiting::new(engine.config.policy),
            ..State::default()
        };
        let timeline = Arc::new_cyclic(|timeline| Self {
            progress: Arc::new(Progress {
                engine: Arc::clone(&engine),
                timeline: timeline.clone(),
                done: AtomicU64::new(0).into(),
                open: CachePadded::default(),
                failure: OnceLock::new(),
            }),
            exposed: stream.get().adopted.into(),
            recorder: recorder.map(CachePadded::new),
            backoff: CachePadded::default(),
            due: Due::new().into(),
            state: Mutex::new(state).into(),
            engine,
            name,
            kind,
            stream,
            room,
        });
        let listener = Arc::downgrade(&timeline) as Weak<dyn Recheck>;
        timeline.engine.health.add_listener(listener);
        timeline
    }

    /// Makes one whose events are recorded on foreign streams.
    pub(crate) fn follower(engine: &Arc<Engine>) -> Arc<Self> {
        Self::without_stream(engine, "foreign", Kind::Follower)
    }

    /// Makes one that has no stream of its own.
    pub(crate) fn without_stream(engine: &Arc<Engine>, name: &str, kind: Kind) -> Arc<Self> {
        let room = Room::new(&GpuGate::apart(engine, 1), Priority::Normal, 1);
        Self::new(
            name.into(),
            SharedStream::new(engine, Stream::none(), Origin::Foreign),
            room,
            kind,
            None,
        )
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    #[cfg(feature = "nccl")]
    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn room(&self) -> &Arc<Room> {
        &self.room
    }

    pub(crate) fn progress(&self) -> &Arc<Progress> {
        &self.progress
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.state.lock().in_flight.is_empty()
    }

    /// How long work of this `kind` usually takes, if it has run lately.
    pub(crate) fn usual_duration(&self, kind: u64) -> Option<Nanos> {
        self.state.lock().history.usual(kind)
    }

    /// The position of the newest submission that is not open.
    pub(crate) fn last(&self) -> u64 {
        self.state.lock().last
    }

    /// Returns the position and the event of the next submission. The caller has the timeline to
    /// itself, has bound the context, and ends with `commit` or `discard`.
    pub(crate) fn open(&self) -> Result<(u64, Arc<Event>)> {
        let mut state = self.state.lock();
        let unused = |event: &mut Arc<Event>| Arc::strong_count(event) == 1;
        let is_free = state.spare_events.front_mut().is_some_and(unused);
        let spare = is_free.then(|| state.spare_events.pop_front()).flatten();
        let position = state.last + 1;
        drop(state);
        let create = || self.engine.driver().create_event(false).map(Arc::new);
        let event = spare.map_or_else(create, Ok)?;
        self.engine.health.begin_submission();
        self.progress.open.begin(position);
        Ok((position, event))
    }

    pub(crate) fn recycle_event(&self, event: Arc<Event>) {
        let foreign_event = self.state.lock().recycle(event);
        drop(foreign_event);
    }

    /// Ends an open submission that enqueued nothing, and whose position no mark names.
    pub(crate) fn discard(&self, event: Arc<Event>) {
        self.progress.open.end();
        self.recycle_event(event);
        if self.engine.health.end_submission() {
            self.engine.announce_soon();
        }
    }

    /// Puts the open submission in flight.
    pub(crate) fn commit(self: &Arc<Self>, submission: InFlight) {
        let now = submission.submitted;
        let mut state = self.state.lock();
        state.last += 1;
        self.progress.open.end();
        if !submission.sources.is_empty() {
            state.last_with_sources = state.last;
        }
        let is_needed = submission.interest == Interest::Rejected || submission.charge.fills_queue;
        state.in_flight.push_back(submission);
        if !std::mem::replace(&mut state.scheduled, true) {
            self.engine.schedule.add(Arc::clone(self) as _);
        }
        let was_needed = state.is_left_to_poller();
        if is_needed {
            state.left_to_poller = state.last;
        }
        state.oldest.behind = state.in_flight.len() - 1;
        if state.oldest.behind == 0 {
            state.usage.become_busy(now);
            state.start_oldest(now);
            self.reschedule(state, now);
        } else if !was_needed && state.is_left_to_poller() {
            self.hasten(state, now);
        }
    }

    /// Sets when the poller comes next, and unlocks.
    pub(super) fn reschedule(&self, state: MutexGuard<'_, State>, now: Nanos) {
        let due = self.due.set(now, state.poller_delay(now, false));
        drop(state);
        self.engine.schedule.sweep_by(due);
    }

    /// Like `reschedule`, but never puts the poller off, as a stream of changes could for ever.
    pub(super) fn hasten(&self, state: MutexGuard<'_, State>, now: Nanos) {
        if now + state.poller_delay(now, false) < self.due.get() {
            self.reschedule(state, now);
        }
    }

    /// An event that can be timed. The context is bound.
    pub(crate) fn timed_event(&self) -> Result<Event> {
        let spare = self.state.lock().spare_timed_events.pop();
        spare.map_or_else(|| self.engine.driver().create_event(true), Ok)
    }

    pub(crate) fn recycle_timed_event(&self, event: Event) {
        self.state.lock().spare_timed_events.push(event);
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        let mut events = std::mem::take(&mut state.spare_timed_events);
        events.extend(state.spare_events.drain(..).filter_map(Arc::into_inner));
        if !events.is_empty() {
            self.engine.defer(Role::Memory, |engine| {
                let destroy = |event| engine.driver().destroy_event(event);
                events.into_iter().map(destroy).fold(Ok(()), Result::and)
            });
        }
    }
}
