//! One stream's work in flight, in order.
//!
//! Submissions are numbered from 1. As they finish in order, one number says which are done, and
//! while the oldest is pending no other is asked about.

mod serve;
mod stream;
mod watch;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Weak, atomic};
use std::task::Waker;

use crossbeam_utils::CachePadded;

pub(crate) use stream::LaneStream;
pub(super) use watch::Advice;

use super::gate::Recheck;
use super::history::{Forecast, History, Seen, Task};
use super::policy::{Plan, Wait};
use super::record::{Draft, Held, Interest, Origin, Record};
use super::room::end_turn;
use super::{Engine, Gate, Room, Thread};
use crate::Result;
use crate::driver::{Bound, Event};
use crate::sync::{AtomicU64, MICROSECOND, Mutex, Nanos};

/// How long the poller stays away from a lane whose task is checking for itself, or that has just
/// run empty. Coming back unasked spares the next submission the cost of waking it.
const BACKSTOP: Nanos = 400 * MICROSECOND;

pub(crate) struct Lane {
    engine: Arc<Engine>,
    name: String,
    /// Taken only by `drop`.
    stream: Option<LaneStream>,
    /// Other code has the stream, and so could start to capture it.
    exposed: atomic::AtomicBool,
    room: Arc<Gate<Room>>,
    /// Submissions up to this one are done, and have released their room and resources.
    done: CachePadded<AtomicU64>,
    visits: CachePadded<Visits>,
    state: CachePadded<Mutex<State>>,
}

struct Visits {
    /// The poller looks at the lane by `due`, and from `ripe` on if it is awake anyway.
    due: AtomicU64,
    ripe: AtomicU64,
    /// How far ahead the poller asks first: what its last visit settled, and at least one.
    reach: atomic::AtomicUsize,
}

#[derive(Default)]
struct State {
    /// The last `records.len()` submissions up to `last`.
    records: VecDeque<Record>,
    last: u64,
    head: Head,
    history: History,
    /// Wakers by position and watcher, beyond the one that each record has room for.
    watchers: BTreeMap<(u64, u64), Waker>,
    watchers_seen: u64,
    yields_to_skip: u8,
    /// The ends of what the open submission runs on other streams.
    detours: Vec<Event>,
    /// The lane is in the schedule.
    scheduled: bool,
    /// The poller found it empty, and nothing was submitted since.
    resting: bool,
    spare_events: VecDeque<Arc<Event>>,
    spare_timed_events: Vec<Event>,
    spare_lists: Vec<Held>,
}

/// The progress of the oldest record.
#[derive(Default)]
struct Head {
    started: Nanos,
    seen_running: Nanos,
    forecast: Forecast,
    /// Its task has been woken to check for itself.
    task_checks: bool,
    /// When its task began to check near the end, and still saw it running.
    task_awake: Option<Nanos>,
    warned: bool,
}

/// When a task asked about its work, in one poll.
#[derive(Clone, Copy)]
pub(super) struct Look {
    watcher: u64,
    first: Nanos,
    last_running: Option<Nanos>,
    last: Nanos,
}

impl Head {
    fn note(&mut self, look: &Look) {
        if let Some(running) = look.last_running {
            self.seen_running = self.seen_running.max(running);
            if running >= self.started + self.forecast.near() {
                self.task_awake.get_or_insert(look.first);
            }
        }
    }

    /// What was seen of it, now that it has ended.
    fn seen(&self, now: Nanos, meant_to_check: bool) -> Seen {
        Seen {
            last_running: self.seen_running - self.started,
            first_done: now.saturating_sub(self.started),
            task: match self.task_awake {
                _ if !meant_to_check => Task::Absent,
                Some(since) => Task::Awake(since.saturating_sub(self.started)),
                None => Task::Late,
            },
        }
    }
}

impl State {
    fn first(&self) -> u64 {
        self.last + 1 - self.records.len() as u64
    }

    fn record(&mut self, position: u64) -> Option<&mut Record> {
        let index = position.checked_sub(self.first())?;
        self.records.get_mut(index as usize)
    }

    fn start_head(&mut self, now: Nanos) {
        let signature = self.records.front().map(|record| record.work.signature);
        self.head = Head {
            started: now,
            seen_running: now,
            forecast: signature
                .map(|signature| self.history.forecast(signature))
                .unwrap_or_default(),
            ..Head::default()
        };
    }
}

impl Lane {
    pub(crate) fn new(
        engine: &Arc<Engine>,
        name: String,
        stream: LaneStream,
        room: usize,
    ) -> Arc<Self> {
        let lane = Arc::new(Self {
            engine: Arc::clone(engine),
            name,
            exposed: matches!(stream, LaneStream::Adopted(..)).into(),
            stream: Some(stream),
            room: Gate::new(engine, Room::new(room)),
            done: AtomicU64::new(0).into(),
            visits: CachePadded::new(Visits {
                due: AtomicU64::new(0),
                ripe: AtomicU64::new(0),
                reach: 1.into(),
            }),
            state: Mutex::new(State::default()).into(),
        });
        engine.add_listener(Arc::downgrade(&lane) as Weak<dyn Recheck>);
        lane
    }

    /// A lane on a new stream. Blocks.
    pub(crate) fn create(
        engine: &Arc<Engine>,
        name: String,
        high_priority: bool,
        room: usize,
    ) -> Result<Arc<Self>> {
        let shared = Bound::new(engine.driver())
            .and_then(|_bound| engine.driver().create_stream(high_priority))
            .map_err(|error| engine.observe(error))?;
        Ok(Self::new(engine, name, LaneStream::Own(shared), room))
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn room(&self) -> &Arc<Gate<Room>> {
        &self.room
    }

    pub(super) fn is_done(&self, position: u64) -> bool {
        self.done.load(Acquire) >= position
    }

    pub(super) fn last(&self) -> u64 {
        self.state.lock().last
    }

    pub(super) fn oldest(&self) -> Option<Nanos> {
        self.state
            .lock()
            .records
            .front()
            .map(|record| record.submitted)
    }

    /// Starts the next submission. The caller has the lane to itself, has bound the context, and
    /// ends with `commit` or `discard`.
    pub(super) fn draft(&self) -> Result<Draft> {
        let mut state = self.state.lock();
        let spare = state
            .spare_events
            .pop_front_if(|event| Arc::strong_count(event) == 1);
        let (position, held) = (state.last + 1, state.spare_lists.pop().unwrap_or_default());
        drop(state);
        let event = match spare {
            Some(event) => event,
            None => Arc::new(self.engine.driver().create_event(false)?),
        };
        self.engine.enlist();
        Ok(Draft {
            position,
            event,
            recorded: false,
            held,
            commands: 0,
            signature: 0,
        })
    }

    /// Drops a draft that enqueued nothing, and whose position no mark names.
    pub(super) fn discard(&self, draft: Draft) {
        self.state.lock().spare_events.push_back(draft.event);
        if self.engine.retire() {
            self.engine.announce();
        }
    }

    /// Puts a submission in flight. If it used room, this also ends the caller's turn.
    pub(super) fn commit(self: &Arc<Self>, work: Draft, origin: Origin, interest: Interest) {
        let (now, commands) = (self.engine.now(), work.commands);
        let mut state = self.state.lock();
        state.last = work.position;
        state.resting = false;
        state.records.push_back(Record {
            work,
            origin,
            submitted: now,
            interest,
            watcher: 0,
            waker: None,
        });
        let due = (state.records.len() == 1).then(|| {
            state.start_head(now);
            // If it is to be checked at once, its task is about to.
            let plan = self.plan(&state, now);
            self.set_nap(now, if plan.check { BACKSTOP } else { plan.nap })
        });
        if !std::mem::replace(&mut state.scheduled, true) {
            self.engine.schedule.add_lane(Arc::clone(self));
        }
        // Under the lock, so that the room is counted before the record can return it.
        let next_turn = (commands > 0).then(|| end_turn(&self.room, commands));
        drop(state);
        if let Some(due) = due {
            self.engine.schedule.sweep_by(due);
        }
        self.engine.driver().expect_wake();
        if let Some(followup) = next_turn {
            followup.run();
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

    fn plan(&self, state: &State, now: Nanos) -> Plan {
        let submitted = state.records.front().map_or(now, |record| record.submitted);
        self.engine.config.policy.plan(Wait {
            waited: now.saturating_sub(submitted),
            running: now.saturating_sub(state.head.started),
            forecast: state.head.forecast,
            alone: state.records.len() == 1,
        })
    }

    /// Sets when the poller looks next, under the lane's lock. Any thread but the poller then
    /// passes the time to `sweep_by`.
    fn set_nap(&self, now: Nanos, nap: Nanos) -> Nanos {
        self.visits.ripe.store(now + nap / 2, Relaxed);
        self.visits.due.store(now + nap, Relaxed);
        now + nap
    }

    pub(super) fn due(&self) -> Nanos {
        self.visits.due.load(Relaxed)
    }

    pub(super) fn is_ripe(&self, now: Nanos) -> bool {
        self.visits.ripe.load(Relaxed) <= now
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        let mut events = std::mem::take(&mut state.spare_timed_events);
        events.extend(state.spare_events.drain(..).map(|event| *event));
        drop(state);
        let own = self
            .stream
            .take()
            .and_then(|stream| stream.release(&self.engine));
        self.engine.defer(Thread::Memory, move |engine| {
            let driver = engine.driver();
            // SAFETY: only those who hold the lane use its events and its stream.
            unsafe {
                let stream = own.map_or(Ok(()), |stream| driver.destroy_stream(stream));
                let events = events.into_iter().map(|event| driver.destroy_event(event));
                events.fold(stream, Result::and)
            }
        });
    }
}
