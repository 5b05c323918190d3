//! The poller's timers, and when it must next wake for them.
//!
//! The poller sweeps: it fires every timer that is due, works out the next deadline, and sleeps
//! until then. A timeline with work in flight is a timer, and so is each `Call`.
//! Any thread may make a timer due sooner, and then calls `sweep_by`.
//!
//! Timers wake tasks, and a user's waker may block. So all state is here, not on the poller's
//! stack. If the poller stops moving, the watchdog starts another, which begins a new shift. The
//! old one ends when it finds that its shift is over.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, atomic};

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicU64, Clock, Condvar, MILLISECOND, Mutex, NEVER, Nanos};

/// Something that the poller fires, until it is removed. It may be fired early, and by two pollers
/// at once.
pub(crate) trait Timer: Send + Sync {
    fn due(&self) -> &Due;
    fn fire(self: Arc<Self>, schedule: &Schedule);
    /// Until when the simulator waits for it, before it lets a paused clock move.
    fn awaited_until(&self) -> Nanos {
        0
    }
}

/// The poller fires a timer by one time, and from an earlier one on if it is awake anyway.
pub(crate) struct Due {
    by: AtomicU64,
    from: AtomicU64,
}

impl Due {
    pub(crate) fn new() -> Self {
        Self {
            by: AtomicU64::new(0),
            from: AtomicU64::new(0),
        }
    }

    /// Returns the new time, which any thread but the poller then passes to `sweep_by`.
    pub(crate) fn set(&self, now: Nanos, delay: Nanos) -> Nanos {
        self.from.store(now + delay / 2, Relaxed);
        self.by.store(now + delay, Relaxed);
        now + delay
    }

    pub(crate) fn get(&self) -> Nanos {
        self.by.load(Relaxed)
    }
}

/// A function that the poller calls, and again after each delay that it returns.
pub(super) struct Call {
    due: Due,
    function: Box<dyn Fn() -> Option<Nanos> + Send + Sync>,
    awaited_until: Nanos,
}

impl Call {
    /// Some calls repeat for as long as work runs, so the simulator waits only for their start.
    pub(super) fn new(function: impl Fn() -> Option<Nanos> + Send + Sync + 'static) -> Self {
        Self {
            awaited_until: 100 * MILLISECOND,
            ..Self::unawaited(function)
        }
    }

    /// One that only looks for a change, and so may as well be made early.
    pub(super) fn unawaited(function: impl Fn() -> Option<Nanos> + Send + Sync + 'static) -> Self {
        Self {
            due: Due::new(),
            function: Box::new(function),
            awaited_until: 0,
        }
    }
}

impl Timer for Call {
    fn due(&self) -> &Due {
        &self.due
    }

    fn awaited_until(&self) -> Nanos {
        self.awaited_until
    }

    fn fire(self: Arc<Self>, schedule: &Schedule) {
        if self.awaited_until == 0 || self.due.get() <= schedule.now() {
            match (self.function)() {
                Some(delay) => _ = self.due.set(schedule.now(), delay),
                None => _ = schedule.remove(&*self),
            }
        }
    }
}

pub(crate) struct Schedule {
    clock: Clock,
    /// The time that a test has added to the clock.
    skipped: atomic::AtomicU64,
    /// When the next sweep must start. A sweep resets it before reading any due time, and whoever
    /// sets a due time lowers it afterwards, so one of the two sees the other.
    deadline: CachePadded<AtomicU64>,
    state: CachePadded<Mutex<State>>,
    poller: CachePadded<Condvar>,
    watchdog: Condvar,
    /// Grows whenever the poller moves. Odd while it is inside the driver.
    pulse: CachePadded<atomic::AtomicU64>,
}

#[derive(Default)]
struct State {
    timers: Vec<Arc<dyn Timer>>,
    /// Names the thread that is the poller now.
    shift: u64,
    /// The last shift that went to sleep, until it wakes.
    asleep: Option<u64>,
    watchdog_parked: bool,
    exiting: bool,
    full_sweeps_asked: u64,
    full_sweeps_done: u64,
    wakeups: u64,
}

impl State {
    fn poller_is_asleep(&self) -> bool {
        self.asleep == Some(self.shift)
    }
}

/// One poller thread's own state.
#[derive(Default)]
pub(crate) struct Shift {
    id: u64,
    due: Vec<Arc<dyn Timer>>,
}

impl Schedule {
    pub(super) fn new() -> Self {
        Self {
            clock: Clock::start(),
            skipped: 0.into(),
            deadline: AtomicU64::new(NEVER).into(),
            state: Mutex::new(State::default()).into(),
            poller: Condvar::new().into(),
            watchdog: Condvar::new(),
            pulse: CachePadded::default(),
        }
    }

    pub(crate) fn now(&self) -> Nanos {
        self.clock.now() + self.skipped.load(Relaxed)
    }

    /// Moves the clock forward, though never so far that a deadline would overflow.
    pub(super) fn skip(&self, time: Nanos) {
        let add = |skipped: Nanos| Some(skipped.saturating_add(time).min(NEVER / 4));
        _ = self.skipped.fetch_update(Relaxed, Relaxed, add);
    }

    /// Makes sure that a sweep starts by `due`.
    pub(crate) fn sweep_by(&self, due: Nanos) {
        if self.deadline.fetch_min(due, AcqRel) > due && self.state.lock().poller_is_asleep() {
            self.poller.notify_all();
        }
    }

    pub(crate) fn add(&self, timer: Arc<dyn Timer>) {
        let mut state = self.state.lock();
        state.timers.push(timer);
        if std::mem::take(&mut state.watchdog_parked) {
            self.watchdog.notify_all();
        }
    }

    /// Returns whether it was there. The caller holds the timer, so it is not dropped under our
    /// lock.
    pub(crate) fn remove(&self, timer: &dyn Timer) -> bool {
        let timers = &mut self.state.lock().timers;
        let is_it = |other: &Arc<dyn Timer>| std::ptr::addr_eq(Arc::as_ptr(other), timer);
        let index = timers.iter().rposition(is_it);
        index.map(|index| timers.swap_remove(index)).is_some()
    }

    pub(super) fn add_call(&self, mut call: Call, delay: Nanos) {
        let now = self.now();
        if call.awaited_until > 0 {
            call.awaited_until += now;
        }
        let due = call.due.set(now, delay);
        self.add(Arc::new(call));
        self.sweep_by(due);
    }

    /// Whether the simulator should wait for a timer.
    pub(super) fn is_awaited(&self) -> bool {
        let is_awaited = |timer: &Arc<dyn Timer>| timer.due().get() < timer.awaited_until();
        self.state.lock().timers.iter().any(is_awaited)
    }

    pub(crate) fn wakeups(&self) -> u64 {
        self.state.lock().wakeups
    }

    #[cfg(all(test, loom_models))]
    pub(crate) fn timers(&self) -> Vec<Arc<dyn Timer>> {
        self.state.lock().timers.clone()
    }

    pub(crate) fn exit(&self) {
        self.state.lock().exiting = true;
        self.poller.notify_all();
        self.watchdog.notify_all();
    }

    /// Blocks until the poller has fired every timer, due or not.
    pub(super) fn sweep_all(&self) {
        let mut state = self.state.lock();
        if state.timers.is_empty() && state.poller_is_asleep() {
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
    pub(crate) fn begin_shift(&self) -> Shift {
        let mut state = self.state.lock();
        state.shift += 1;
        self.poller.notify_all();
        Shift {
            id: state.shift,
            due: Vec::new(),
        }
    }

    pub(crate) fn sweep(&self, shift: &mut Shift) {
        self.deadline.swap(NEVER, AcqRel);
        let now = self.now();
        let state = self.state.lock();
        let asked = state.full_sweeps_asked;
        let all = asked > state.full_sweeps_done;
        let is_due = |timer: &&Arc<dyn Timer>| all || timer.due().from.load(Relaxed) <= now;
        shift
            .due
            .extend(state.timers.iter().filter(is_due).cloned());
        drop(state);
        for timer in shift.due.drain(..) {
            timer.fire(self);
            self.show_pulse();
        }
        self.show_pulse();
        let mut state = self.state.lock();
        state.full_sweeps_done = state.full_sweeps_done.max(asked);
        let next = state.timers.iter().map(|timer| timer.due().get()).min();
        if state.shift == shift.id {
            self.deadline.fetch_min(next.unwrap_or(NEVER), AcqRel);
        } else {
            // This sweep may have reset the deadline of the thread that took over.
            drop(state);
            self.sweep_by(0);
        }
    }

    /// Sleeps until a sweep is due. Returns `false` if this thread should end instead.
    pub(crate) fn sleep(&self, shift: &Shift) -> bool {
        let mut state = self.state.lock();
        while !state.exiting && state.shift == shift.id {
            let deadline = self.deadline.load(Acquire);
            let now = self.now();
            if deadline <= now {
                return true;
            }
            state.asleep = Some(shift.id);
            let timeout = if deadline == NEVER {
                NEVER
            } else {
                deadline - now
            };
            state = self.poller.wait(state, timeout);
            state.asleep.take_if(|asleep| *asleep == shift.id);
            state.wakeups += 1;
        }
        false
    }

    /// Tells the watchdog that the poller is moving.
    pub(crate) fn show_pulse(&self) {
        self.pulse.fetch_add(2, Relaxed);
    }

    /// Runs a driver call of the poller's. Another thread would be just as stuck in it.
    pub(crate) fn in_driver(&self, call: impl FnOnce()) {
        self.pulse.fetch_add(1, Relaxed);
        call();
        self.pulse.fetch_add(1, Relaxed);
    }
}

/// The watchdog's side.
impl Schedule {
    /// Waits out one `period` in which there are timers, and returns whether the poller was stuck
    /// in a user's code for all of it. Returns `None` when the thread should end.
    pub(super) fn poller_is_stuck(&self, period: Nanos) -> Option<bool> {
        let mut state = self.state.lock();
        while !state.exiting && state.timers.is_empty() {
            state.watchdog_parked = true;
            state = self.watchdog.wait(state, NEVER);
        }
        let pulse = self.pulse.load(Relaxed);
        let was_asleep = state.poller_is_asleep();
        if !state.exiting {
            state = self.watchdog.wait(state, period);
        }
        let still = pulse.is_multiple_of(2) && pulse == self.pulse.load(Relaxed);
        (!state.exiting).then_some(still && !was_asleep && !state.poller_is_asleep())
    }
}
