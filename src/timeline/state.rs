//! A timeline's state, and opening and committing its submissions.
//!
//! # Who touches what
//!
//! - The thread that has the queue's *turn*, the right to enqueue, calls [`Timeline::open`], and
//!   then `commit` or `discard`. The turn makes it the only thread that adds submissions.
//! - The poller, and any task that polls, take finished submissions off the front, in `settle.rs`.
//! - Both do so under the lock of [`State`]. No waker and no user's destructor runs under it.
//! - Any thread may ask [`Progress`] whether a position is done, with no lock.
//!
//! # Publishing against a new watcher
//!
//! A position is published after the lock is released, so a watcher may store its waker in between.
//! The watcher inserts the waker in `State::watchers`, sets [`WATCHED`], and then reads the
//! position again. The flag and the position share one atomic word. So either the publisher sees
//! the flag and wakes the watcher, or the watcher sees the position and does not sleep.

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

/// The submissions of one stream, in order.
pub(crate) struct Timeline {
    pub(super) engine: Arc<Engine>,
    name: String,
    pub(super) kind: Kind,
    pub(super) stream: Arc<SharedStream>,
    /// Whether other code has had the stream. Such code may launch on it, or start to capture it,
    /// at any time.
    pub(super) exposed: atomic::AtomicBool,
    /// Collects commands, to launch them as one graph. `None` if this timeline always issues its
    /// commands one by one.
    pub(super) recorder: Option<CachePadded<Recorder>>,
    /// The queue's turn, and its share of the driver's launch queue.
    room: Arc<Room>,
    pub(super) progress: Arc<Progress>,
    /// When the poller looks next. It is set under the lock of `state`.
    pub(super) due: CachePadded<Due>,
    /// How new watchers begin to wait while many tasks have work in flight.
    pub(super) backoff: CachePadded<Backoff>,
    pub(super) state: CachePadded<Mutex<State>>,
}

/// What a timeline's positions stand for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// Submissions on its own stream.
    Stream,
    /// Events that are recorded on other code's streams. The timeline has no stream of its own.
    Follower,
    /// Collectives that have been called. A position is done once its collective has been enqueued
    /// on a stream, or never will be. Until then the device has nothing to wait for.
    #[cfg(feature = "nccl")]
    Promises,
    /// The results of collectives. A position is done once its collective is known to have
    /// succeeded. All work that uses the collective's output fails if this position does.
    #[cfg(feature = "nccl")]
    Verdicts,
}

/// How far a timeline has come. It is separate from the timeline so that a buffer can remember its
/// last use without keeping the stream alive.
pub(crate) struct Progress {
    pub(super) engine: Arc<Engine>,
    pub(super) timeline: Weak<Timeline>,
    /// The last position that is done, with the [`WATCHED`] flag in the top bit.
    done: CachePadded<AtomicU64>,
    /// The submission that is open, if any.
    pub(crate) open: CachePadded<Open>,
    /// Why this timeline alone has failed, as when its communicator has. A failure of the whole
    /// `Gpu` is in the engine's health instead.
    pub(super) failure: OnceLock<Error>,
}

/// Set in `Progress::done` while `State::watchers` may have entries. It saves the publisher from
/// locking the timeline again when there are none.
const WATCHED: u64 = 1 << 63;

impl Progress {
    /// Whether the submission at `position` has been settled. Position zero is always done.
    pub(crate) fn is_done(&self, position: u64) -> bool {
        self.done.load(Acquire) & !WATCHED >= position
    }

    /// The error of every position that is not done, if the timeline or its `Gpu` has failed.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.get().or_else(|| self.engine.health.failure())
    }

    /// Makes `position`, and so all before it, done. The position never moves back. Returns whether
    /// the caller must call `wake_watchers`.
    pub(super) fn publish(&self, position: u64) -> bool {
        let raise = |word: u64| Some(word.max(word & WATCHED | position));
        self.done
            .fetch_update(AcqRel, Acquire, raise)
            .is_ok_and(|word| word & WATCHED != 0)
    }

    /// Sets or clears [`WATCHED`]. The caller holds the timeline's lock, so that the flag agrees
    /// with the map of watchers.
    pub(super) fn set_watched(&self, watched: bool) {
        if watched {
            self.done.fetch_or(WATCHED, AcqRel);
        } else {
            self.done.fetch_and(!WATCHED, AcqRel);
        }
    }
}

/// The part of a timeline that is under its lock.
#[derive(Default)]
pub(super) struct State {
    /// The submissions that are neither settled nor given up, oldest first. The newest has position
    /// `last`.
    pub(super) in_flight: VecDeque<InFlight>,
    /// The position of the newest submission that has been committed.
    pub(super) last: u64,
    /// The position of the newest submission that has [`InFlight::sources`]. It usually saves
    /// `Completion::of_all` from searching `in_flight` for them.
    pub(super) last_with_sources: u64,
    /// How long recent submissions took.
    pub(super) history: History,
    pub(super) usage: Usage,
    /// The times and the forecast of the oldest submission in flight.
    pub(super) oldest: Work,
    /// Whether the oldest submission's own task or the poller makes the next query.
    pub(super) waiting: Waiting,
    /// When the oldest submission was last seen to be unfinished.
    pub(super) seen_running: Nanos,
    /// How many more futures may check in their first poll, without yielding first. See
    /// `watch::FIRST_CHECKS`.
    pub(super) first_checks: u8,
    /// The newest position whose end somebody needs noticed, while no task is looking for it. Until
    /// that position is settled, the poller looks promptly.
    pub(super) left_to_poller: u64,
    /// Whether the oldest submission has been logged as slow.
    pub(super) warned: bool,
    /// How many submissions the poller settled on its last visit. On its next visit it first
    /// queries that far ahead.
    pub(super) last_settled: usize,
    /// How often in a row the poller has failed to record a submission's event.
    pub(super) failed_records: u8,
    /// Wakers by position and watcher id. Each submission's first watcher is not here, but in its
    /// `InFlight`, which needs no allocation.
    pub(super) watchers: BTreeMap<(u64, u64), Waker>,
    /// The last id that was given to a watcher.
    pub(super) last_watcher: u64,
    /// The foreign streams on which other code runs parts of the open submission.
    pub(super) side_streams: Vec<Arc<dyn SideStream>>,
    /// The handles with which queues have adopted this timeline's stream. Any of them may be the
    /// one that owns the stream.
    pub(super) adoptions: Vec<Arc<SharedStream>>,
    /// Whether the timeline is in the poller's list of timers.
    pub(super) scheduled: bool,
    /// The latest position of each other timeline that the stream has been told to wait for, by
    /// that timeline's address.
    pub(super) dependencies: foldhash::HashMap<usize, Dependency>,
    /// How many `Stuck` guards exist for this timeline.
    pub(super) stuck_marks: usize,
    /// The position of the latest submission that waited for a stream of other code's.
    pub(super) last_foreign_wait: u64,
    /// Whether a stream of other code's has ever been made to wait for this timeline.
    pub(super) has_foreign_waiters: bool,
    /// Events to reuse, oldest first. Creating one for each submission would be slow.
    pub(super) spare_events: VecDeque<Arc<Event>>,
    spare_timed_events: Vec<Event>,
}

/// A position of another timeline that a stream was told to wait for. The reference is weak, as two
/// timelines can each have waited for the other.
#[derive(Clone)]
pub(super) struct Dependency {
    pub(super) timeline: Weak<Timeline>,
    pub(super) position: u64,
}

impl State {
    /// The position of the oldest submission in flight, or `last + 1` if there is none.
    pub(super) fn first(&self) -> u64 {
        self.last + 1 - self.in_flight.len() as u64
    }

    /// The submission at `position`, if it is in flight.
    pub(super) fn at(&mut self, position: u64) -> Option<&mut InFlight> {
        let index = position.checked_sub(self.first())?;
        self.in_flight.get_mut(index as usize)
    }

    /// Keeps an event for a later submission. An event that belongs to other code is returned
    /// instead, for the caller to drop after it has unlocked.
    pub(super) fn recycle(&mut self, event: Arc<Event>) -> Option<Arc<Event>> {
        if !event.is_ours() {
            return Some(event);
        }
        self.spare_events.push_back(event);
        None
    }

    /// Begins the wait for the submission that has just become the oldest, if there is one. Its
    /// running time is counted from `now`.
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

    /// How long the poller may stay away. `needed` says that the caller knows of somebody, other
    /// than the work's own task, who is waiting for its end.
    pub(super) fn poller_delay(&self, now: Nanos, needed: bool) -> Nanos {
        let needed = needed || self.is_left_to_poller();
        self.waiting.poller_delay(&self.oldest, now, needed)
    }

    /// Whether any submission in flight relies on the poller to notice its end.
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

    /// Makes a timeline whose events are recorded on foreign streams.
    pub(crate) fn follower(engine: &Arc<Engine>) -> Arc<Self> {
        Self::without_stream(engine, "foreign", Kind::Follower)
    }

    /// Makes a timeline that has no stream of its own. It gets a private gate, as its work takes no
    /// room on the device.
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

    /// How long work of this `kind` usually takes, if it has run lately. `kind` is the hash in
    /// [`InFlight::kind`], and not a [`Kind`].
    pub(crate) fn usual_duration(&self, kind: u64) -> Option<Nanos> {
        self.state.lock().history.usual(kind)
    }

    /// The position of the newest submission that is not open.
    pub(crate) fn last(&self) -> u64 {
        self.state.lock().last
    }

    /// Opens the next submission, and returns its position and the event that will mark its end.
    ///
    /// The caller must have the timeline to itself and the context bound, and must end the
    /// submission with `commit` or `discard`.
    pub(crate) fn open(&self) -> Result<(u64, Arc<Event>)> {
        let mut state = self.state.lock();
        // A thread that is still querying an event, or waiting on it, has a reference. Recording
        // the event again would change what that thread is asking about.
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

    /// Ends an open submission without putting it in flight. The next submission gets the same
    /// position, so this one must have enqueued nothing and marked no resource.
    pub(crate) fn discard(&self, event: Arc<Event>) {
        self.progress.open.end();
        self.recycle_event(event);
        if self.engine.health.end_submission() {
            self.engine.announce_soon();
        }
    }

    /// Puts the open submission in flight, and makes sure that the poller will look at it.
    pub(crate) fn commit(self: &Arc<Self>, submission: InFlight) {
        let now = submission.submitted;
        let mut state = self.state.lock();
        state.last += 1;
        self.progress.open.end();
        if !submission.sources.is_empty() {
            state.last_with_sources = state.last;
        }
        // A rejected submission has no future to notice its end. And once a queue is full, its next
        // closure depends on the room coming back.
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

    /// Sets the time of the poller's next look, which may be sooner or later than before, and
    /// unlocks.
    pub(super) fn reschedule(&self, state: MutexGuard<'_, State>, now: Nanos) {
        let due = self.due.set(now, state.poller_delay(now, false));
        drop(state);
        self.engine.schedule.sweep_by(due);
    }

    /// Brings the poller's next look forward if need be, and unlocks. It never makes the look
    /// later, as a steady run of calls could then put it off for ever.
    pub(super) fn hasten(&self, state: MutexGuard<'_, State>, now: Nanos) {
        if now + state.poller_delay(now, false) < self.due.get() {
            self.reschedule(state, now);
        }
    }

    /// Returns an event that records a time, reusing one if possible. The context must be bound.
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
