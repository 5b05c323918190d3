//! The poller's timers, and the protocol by which the poller sleeps and is woken.
//!
//! The poller repeats two steps. It *sweeps*: it fires every [`Timer`] that is due, and works out
//! the next deadline. Then it sleeps until that deadline. A timeline with work in flight is a
//! timer, and so is each [`Call`].
//!
//! # Making a timer due sooner
//!
//! Any thread may do so. It first stores the time with [`Due::set`], and then lowers the shared
//! deadline with [`Schedule::sweep_by`]. A sweep goes the other way round: it first resets the
//! deadline, and then reads the timers. So either the sweep sees the new time, or the lowered
//! deadline survives the reset and causes another sweep.
//!
//! The poller reads the deadline and goes to sleep under the lock, and `sweep_by` takes that lock
//! to see whether it must notify. So the wake-up cannot fall between the two.
//!
//! # Replacing a stuck poller
//!
//! Timers wake tasks, and a user's waker may block. The poller therefore keeps a *pulse*, a counter
//! that it raises as it goes. If the watchdog sees the pulse stand still while the poller is
//! neither asleep nor inside the driver, it starts another poller thread.
//!
//! Each poller thread has a numbered [`Shift`], and only the latest number is valid. The timers
//! stay in the shared list while they are fired, so the new thread finds all of them. If the old
//! thread comes back, it finishes its sweep, sees that its shift is over, and ends. Until then two
//! threads may fire the same timer.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, atomic};

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicU64, Clock, Condvar, MILLISECOND, Mutex, NEVER, Nanos};

/// Something that the poller fires again and again, until it is removed from the schedule.
pub(crate) trait Timer: Send + Sync {
    /// When to fire next. `fire` must move this on or remove the timer, or it is fired again at
    /// once.
    fn due(&self) -> &Due;
    /// Does the timer's work. No lock is held. It may be called before the timer is due, and by two
    /// pollers at once.
    fn fire(self: Arc<Self>, schedule: &Schedule);
    /// The simulator keeps a paused clock still while this timer is due before the time returned
    /// here. Zero means that the simulator never waits for the timer.
    fn awaited_until(&self) -> Nanos {
        0
    }
}

/// The window in which a timer should fire. A window, unlike an instant, lets one wake-up of the
/// poller serve several timers.
pub(crate) struct Due {
    /// The poller wakes up for the timer at this time.
    by: AtomicU64,
    /// From this time on, the poller fires the timer if it is awake anyway.
    from: AtomicU64,
}

impl Due {
    pub(crate) fn new() -> Self {
        Self {
            by: AtomicU64::new(0),
            from: AtomicU64::new(0),
        }
    }

    /// Makes the timer due after `delay`, and allows firing from half of that. Returns the
    /// deadline, which any thread but the poller must then pass to `sweep_by`.
    pub(crate) fn set(&self, now: Nanos, delay: Nanos) -> Nanos {
        self.from.store(now + delay / 2, Relaxed);
        self.by.store(now + delay, Relaxed);
        now + delay
    }

    pub(crate) fn get(&self) -> Nanos {
        self.by.load(Relaxed)
    }
}

/// A timer that calls a function. The function returns the delay until its next call, or `None` to
/// stop.
pub(super) struct Call {
    due: Due,
    function: Box<dyn Fn() -> Option<Nanos> + Send + Sync>,
    /// See [`Timer::awaited_until`]. It is relative until `add_call` adds the current time. Zero
    /// also means that the function may be called early.
    awaited_until: Nanos,
}

impl Call {
    /// Makes a call that is never made before its time. The simulator waits for it only during its
    /// first 100 ms, because some calls repeat for as long as work runs.
    pub(super) fn new(function: impl Fn() -> Option<Nanos> + Send + Sync + 'static) -> Self {
        Self {
            awaited_until: 100 * MILLISECOND,
            ..Self::unawaited(function)
        }
    }

    /// Makes a call that only looks for a change. It may be made early, and the simulator does not
    /// wait for it.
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

/// The timers and the clock of one `Gpu`, shared by the poller, the watchdog and all who add
/// timers.
pub(crate) struct Schedule {
    clock: Clock,
    /// The time that a test has added to the clock.
    skipped: atomic::AtomicU64,
    /// When the next sweep must start. A sweep resets it, and anybody may lower it. The module's
    /// documentation says why no update is lost.
    deadline: CachePadded<AtomicU64>,
    state: CachePadded<Mutex<State>>,
    /// The poller sleeps on this.
    poller: CachePadded<Condvar>,
    /// The watchdog sleeps on this.
    watchdog: Condvar,
    /// Grows whenever the poller makes progress. It is odd while the poller is inside the driver.
    pulse: CachePadded<atomic::AtomicU64>,
}

#[derive(Default)]
struct State {
    timers: Vec<Arc<dyn Timer>>,
    /// The number of the current poller thread's shift.
    shift: u64,
    /// The shift that last went to sleep, until it wakes. A plain flag would not do: a replaced
    /// poller that wakes up would clear the flag of its successor.
    asleep: Option<u64>,
    /// The watchdog sleeps with no timeout, as there were no timers. An idle `Gpu` then causes no
    /// wake-ups.
    watchdog_parked: bool,
    /// The engine is gone, so both threads should end.
    exiting: bool,
    /// How many calls of `sweep_all` have asked for a sweep.
    full_sweeps_asked: u64,
    /// How many of those requests have been served.
    full_sweeps_done: u64,
    /// How often the poller has woken, for the statistics.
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
    /// The timers that the current sweep fires. The list is kept to reuse its allocation.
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

    /// Adds a timer. The caller must then call `sweep_by` with the timer's deadline.
    pub(crate) fn add(&self, timer: Arc<dyn Timer>) {
        let mut state = self.state.lock();
        state.timers.push(timer);
        if std::mem::take(&mut state.watchdog_parked) {
            self.watchdog.notify_all();
        }
    }

    /// Removes a timer, and returns whether it was there. The caller has a reference of its own, so
    /// the timer's destructor does not run under the lock.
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

    /// Tells the poller and the watchdog to end.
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

    /// Fires the timers that are due, outside the lock, and sets the deadline for the next sweep.
    pub(crate) fn sweep(&self, shift: &mut Shift) {
        // This must come before any due time is read. It is a swap, and not a store, so that it
        // also makes visible the due times of all who lowered the deadline.
        self.deadline.swap(NEVER, AcqRel);
        let now = self.now();
        let state = self.state.lock();
        let asked = state.full_sweeps_asked;
        let all = asked > state.full_sweeps_done;
        let is_due = |timer: &&Arc<dyn Timer>| all || timer.due().from.load(Relaxed) <= now;
        shift
            .due
            .extend(state.timers.iter().filter(is_due).cloned());
        // Firing runs wakers, and timers add and remove themselves.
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

    /// Runs one of the poller's driver calls, during which the watchdog leaves it alone. A new
    /// poller would block in the driver just the same.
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
