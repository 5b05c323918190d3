//! What the poller has to look at, and when.
//!
//! All of it is shared, so that a second thread can take over from one that a waker has blocked.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, atomic};
use std::vec::Drain;

use crossbeam_utils::CachePadded;

use super::Lane;
use crate::sync::{AtomicU64, Clock, Condvar, Mutex, NEVER, Nanos};

/// Something that the poller calls at a set time.
pub(crate) trait Timer: Send + Sync {
    /// Returns how long until the next call, if there is to be one.
    fn tick(self: Arc<Self>) -> Option<Nanos>;
}

#[derive(Clone)]
struct Alarm {
    id: u64,
    due: Nanos,
    timer: Arc<dyn Timer>,
}

pub(super) struct Schedule {
    clock: Clock,
    /// When the next sweep must start. A sweep resets it before reading any due time, and whoever
    /// sets a due time lowers it afterwards, so one of the two sees the other.
    deadline: CachePadded<AtomicU64>,
    state: CachePadded<Mutex<State>>,
    poller: CachePadded<Condvar>,
    watchdog: Condvar,
    /// Moves whenever the poller does. Odd while it is inside the driver.
    pulse: CachePadded<atomic::AtomicU64>,
}

#[derive(Default)]
struct State {
    lanes: Vec<Arc<Lane>>,
    alarms: Vec<Alarm>,
    alarms_set: u64,
    /// Names the thread that is the poller now.
    shift: u64,
    poller_asleep: bool,
    watchdog_parked: bool,
    exiting: bool,
    full_sweeps_asked: u64,
    full_sweeps_done: u64,
    wakeups: u64,
}

/// One poller thread's own state.
#[derive(Default)]
pub(super) struct Shift {
    id: u64,
    lanes: Vec<Arc<Lane>>,
    alarms: Vec<Alarm>,
}

impl Schedule {
    pub(super) fn new(clock: Clock) -> Self {
        Self {
            clock,
            deadline: AtomicU64::new(NEVER).into(),
            state: Mutex::new(State::default()).into(),
            poller: Condvar::new().into(),
            watchdog: Condvar::new(),
            pulse: CachePadded::default(),
        }
    }

    pub(super) fn now(&self) -> Nanos {
        self.clock.now()
    }

    /// Makes sure that a sweep starts by `due`.
    pub(super) fn sweep_by(&self, due: Nanos) {
        if self.deadline.fetch_min(due, AcqRel) > due && self.state.lock().poller_asleep {
            self.poller.notify_all();
        }
    }

    fn add(&self, add: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        add(&mut state);
        if std::mem::take(&mut state.watchdog_parked) {
            self.watchdog.notify_all();
        }
    }

    pub(super) fn add_lane(&self, lane: Arc<Lane>) {
        self.add(|state| state.lanes.push(lane));
    }

    /// The caller holds another reference, so the lane is not dropped under our lock.
    pub(super) fn remove_lane(&self, lane: &Arc<Lane>) {
        let lanes = &mut self.state.lock().lanes;
        if let Some(index) = lanes.iter().rposition(|other| Arc::ptr_eq(other, lane)) {
            lanes.swap_remove(index);
        }
    }

    pub(super) fn add_timer(&self, due: Nanos, timer: Arc<dyn Timer>) {
        self.add(|state| {
            state.alarms_set += 1;
            let id = state.alarms_set;
            state.alarms.push(Alarm { id, due, timer });
        });
        self.sweep_by(due);
    }

    /// Adds the lanes that have work, or just had, to `list`, and drains it.
    pub(super) fn lanes<'a>(&self, list: &'a mut Vec<Arc<Lane>>) -> Drain<'a, Arc<Lane>> {
        list.extend_from_slice(&self.state.lock().lanes);
        list.drain(..)
    }

    pub(super) fn has_timers(&self) -> bool {
        !self.state.lock().alarms.is_empty()
    }

    pub(super) fn wakeups(&self) -> u64 {
        self.state.lock().wakeups
    }

    #[cfg(test)]
    pub(super) fn clear(&self) {
        let state = std::mem::take(&mut *self.state.lock());
        drop(state);
    }

    pub(super) fn exit(&self) {
        self.state.lock().exiting = true;
        self.poller.notify_all();
        self.watchdog.notify_all();
    }

    /// Blocks until the poller has looked at every lane, due or not.
    pub(super) fn sweep_all(&self) {
        let mut state = self.state.lock();
        if state.lanes.is_empty() && state.poller_asleep {
            return;
        }
        state.full_sweeps_asked += 1;
        let asked = state.full_sweeps_asked;
        drop(state);
        self.sweep_by(0);
        while self.state.lock().full_sweeps_done < asked {
            std::thread::sleep(std::time::Duration::from_micros(20));
        }
    }
}

/// The poller's side.
impl Schedule {
    /// Makes the caller the poller, in place of any other.
    pub(super) fn begin_shift(&self) -> Shift {
        let mut state = self.state.lock();
        state.shift += 1;
        Shift {
            id: state.shift,
            ..Shift::default()
        }
    }

    /// Serves every lane and timer that is due.
    pub(super) fn sweep(&self, shift: &mut Shift) {
        self.deadline.swap(NEVER, AcqRel);
        let now = self.now();
        let asked = {
            let state = self.state.lock();
            let all = state.full_sweeps_asked > state.full_sweeps_done;
            let ripe = state.lanes.iter().filter(|lane| all || lane.is_ripe(now));
            shift.lanes.extend(ripe.cloned());
            let due = state.alarms.iter().filter(|alarm| alarm.due <= now);
            shift.alarms.extend(due.cloned());
            state.full_sweeps_asked
        };
        for lane in shift.lanes.drain(..) {
            lane.serve();
        }
        for alarm in shift.alarms.drain(..) {
            self.beat();
            let again = Arc::clone(&alarm.timer).tick();
            let alarms = &mut self.state.lock().alarms;
            match (alarms.iter().position(|other| other.id == alarm.id), again) {
                (Some(index), Some(delay)) => alarms[index].due = self.now() + delay,
                (Some(index), None) => _ = alarms.swap_remove(index),
                (None, _) => {}
            }
        }
        self.beat();
        let mut state = self.state.lock();
        state.full_sweeps_done = state.full_sweeps_done.max(asked);
        let lanes = state.lanes.iter().map(|lane| lane.due());
        let next = lanes
            .chain(state.alarms.iter().map(|alarm| alarm.due))
            .min();
        let relieved = state.shift != shift.id;
        drop(state);
        if relieved {
            // This sweep may have reset the deadline of the thread that took over.
            self.sweep_by(0);
        } else {
            self.deadline.fetch_min(next.unwrap_or(NEVER), AcqRel);
        }
    }

    /// Sleeps until a sweep is due. Returns `false` if this thread should end instead.
    pub(super) fn sleep(&self, shift: &Shift) -> bool {
        let mut state = self.state.lock();
        while !state.exiting && state.shift == shift.id {
            let (deadline, now) = (self.deadline.load(Acquire), self.now());
            if deadline <= now {
                return true;
            }
            state.poller_asleep = true;
            state = self.poller.wait(
                state,
                if deadline == NEVER {
                    NEVER
                } else {
                    deadline - now
                },
            );
            state.poller_asleep = false;
            state.wakeups += 1;
        }
        false
    }

    pub(super) fn beat(&self) {
        self.pulse.fetch_add(2, Relaxed);
    }

    /// Runs a driver call of the poller's. Another thread would be just as stuck in it.
    pub(super) fn in_driver(&self, call: impl FnOnce()) {
        self.pulse.fetch_add(1, Relaxed);
        call();
        self.pulse.fetch_add(1, Relaxed);
    }
}

/// The watchdog's side.
impl Schedule {
    /// Waits out one `period` in which there is something to watch, and returns whether the poller
    /// was stuck in a user's code for all of it. Returns `None` when the thread should end.
    pub(super) fn watch(&self, period: Nanos) -> Option<bool> {
        let mut state = self.state.lock();
        while !state.exiting && state.lanes.is_empty() && state.alarms.is_empty() {
            state.watchdog_parked = true;
            state = self.watchdog.wait(state, NEVER);
        }
        let (pulse, was_asleep) = (self.pulse.load(Relaxed), state.poller_asleep);
        if !state.exiting {
            state = self.watchdog.wait(state, period);
        }
        let still = pulse.is_multiple_of(2) && pulse == self.pulse.load(Relaxed);
        (!state.exiting).then_some(still && !was_asleep && !state.poller_asleep)
    }
}
