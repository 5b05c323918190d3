//! The thread that runs the simulated device's commands, and waiting for it to rest.
//!
//! # The protocol
//!
//! `State::busy` says whether the thread is working or resting, and changes only under the lock.
//!
//! - Whoever changes the state in a way that may let a command run calls [`Shared::stir`]. That
//!   sets `busy` before it wakes the thread, so nobody can see a resting device that has work to
//!   do.
//! - The thread runs commands until none can run. It then clears `busy`, notifies `rest`, and
//!   sleeps until it is stirred or a kernel's duration ends.
//! - [`Shared::settle`] waits for `busy` to clear, and then for each `Gpu`'s threads to act on what
//!   has happened. Those may stir the device again, so it repeats until a round has had no stir.
//!
//! The thread lets go of the lock while a twin, a duration function or a copy runs. The command's
//! memory stays valid meanwhile, because a free that is not ordered after the command is refused.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::command::{Command, Step};
use super::state::{State, Work};
use super::streams::{Pending, Progress};
use crate::{Error, Result};

/// The device's state, as its thread and all handles share it.
#[derive(Default)]
pub(super) struct Shared {
    state: Mutex<State>,
    /// Wakes the device's thread.
    pub(super) work: Condvar,
    /// Notified when the device's thread has nothing to do.
    rest: Condvar,
    /// Notified after each call on a stream, for tests that wait for a number of launches.
    pub(super) launched: Notify,
}

impl Shared {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the device's thread that the state has changed, and keeps a paused clock still until
    /// it has caught up.
    pub(super) fn stir(self: &Arc<Self>, state: &mut State) {
        if state.started && !std::mem::replace(&mut state.busy, true) {
            self.work.notify_one();
        }
        self.pause_time(state);
    }

    /// Runs commands until the device is dropped. This is the body of the device's thread.
    pub(super) fn serve(self: &Arc<Self>) {
        let mut state = self.lock();
        while !state.exiting {
            let Some(index) = state.next_to_run() else {
                state.busy = false;
                self.rest.notify_all();
                state = match state.next_due() {
                    Some(due) => {
                        let nap = due.saturating_duration_since(Instant::now());
                        let woken = self.work.wait_timeout(state, nap);
                        woken.unwrap_or_else(PoisonError::into_inner).0
                    }
                    None => self
                        .work
                        .wait(state)
                        .unwrap_or_else(PoisonError::into_inner),
                };
                state.busy = true;
                continue;
            };
            state.take_step(index);
            if let Some(duration) = state.duration_to_start(index) {
                drop(state);
                let duration = unless_it_panics(duration);
                state = self.lock();
                match duration {
                    Ok(duration) => state = self.start_duration(state, index, duration),
                    Err(error) => state
                        .rules
                        .fault(719, format!("a kernel's duration: {error}")),
                }
                continue;
            }
            let stream = &mut state.streams.all[index];
            let pending = stream.pending.pop_front().expect("it is active");
            // A submission ends by recording an event, and the next one needs a new step of any
            // hold.
            stream.passing &= !matches!(pending.command, Command::Record);
            let places = pending.places;
            let step = Step::new(stream.steps);
            let unfinished;
            (state, unfinished) = self.run(state, pending, &step);
            match unfinished {
                Some(launch) => state.streams.repeat(index, launch),
                None => state.streams.finish(index, places),
            }
        }
        state.busy = false;
        self.rest.notify_all();
    }

    /// Runs one step of a command, and gives the command back if it wants another. A twin that
    /// fails or panics faults the device.
    fn run<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        pending: Pending,
        step: &Step,
    ) -> (MutexGuard<'a, State>, Option<Pending>) {
        let command = &pending.command;
        let mut twin = None;
        match command {
            Command::Allocate | Command::Record | Command::Wait(..) => return (state, None),
            Command::Free(start) => {
                state.memory.reclaim(*start);
                return (state, None);
            }
            Command::Stamp(event) => {
                let now = state.clock.now();
                let event = state.streams.events.get_mut(event);
                event.into_iter().for_each(|event| event.stamp = Some(now));
                return (state, None);
            }
            Command::Launch(name, ..) => twin = state.twins.get(&**name).cloned(),
            _ => {}
        }
        drop(state);
        // SAFETY: each extent was checked when it was enqueued, and a free that is not ordered
        // after it is refused.
        let outcome = unless_it_panics(|| unsafe { command.execute(twin, step) });
        let fault = outcome.err().map(|error| match command {
            Command::Launch(name, ..) => error.during(format_args!("the host twin of {name:?}")),
            _ => error,
        });
        let unfinished = step.another.get().then_some(pending);
        let mut state = self.lock();
        if let Some(fault) = fault {
            state.rules.fault(719, fault.to_string());
        }
        (state, unfinished)
    }
}

/// Marks the duration of a stream's first command as over when it is dropped. So the stream also
/// goes on if the runtime is dropped before the sleep ends.
struct DurationEnd(Arc<Shared>, usize);

impl Drop for DurationEnd {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.streams.all[self.1].progress = Progress::Elapsed;
        self.0.stir(&mut state);
    }
}

impl Shared {
    /// Makes the stream's first command wait for `duration`: in real time, or in a task that sleeps
    /// on a paused clock.
    fn start_duration<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
        stream: usize,
        duration: Duration,
    ) -> MutexGuard<'a, State> {
        // A century is as good as for ever, and can be added to a time.
        let end = state.clock.now() + duration.min(Duration::from_secs(100 * 365 * 24 * 3600));
        let Some(runtime) = state.clock.paused.clone() else {
            state.streams.all[stream].progress = Progress::Until(end.into_std());
            return state;
        };
        state.streams.all[stream].progress = Progress::OnPausedClock;
        drop(state);
        let end_of_duration = DurationEnd(Arc::clone(self), stream);
        runtime.spawn(async move {
            tokio::time::sleep_until(end).await;
            drop(end_of_duration);
        });
        self.lock()
    }

    /// Blocks until all that has been submitted in `context` is done.
    pub(super) fn wait_for_work(&self, context: usize) {
        let mut state = self.lock();
        let streams = &state.streams;
        let ours = |&&index: &&usize| streams.all[index].context == context;
        let work: Arc<Work> = (streams.active.iter().filter(ours))
            .map(|&index| (index, streams.all[index].enqueued))
            .collect();
        state.blocked_calls.push(Arc::clone(&work));
        while state.is_unfinished(&work) {
            // Look again every millisecond, as later work may keep the device from ever resting.
            let woken = self.rest.wait_timeout(state, Duration::from_millis(1));
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        state
            .blocked_calls
            .retain(|other| !Arc::ptr_eq(other, &work));
    }

    /// Keeps a paused Tokio clock still until the device and the crate's threads have caught up.
    /// Tokio does not move its clock while a blocking task runs, so this starts one that settles.
    pub(super) fn pause_time(self: &Arc<Self>, state: &mut State) {
        let clock = &mut state.clock;
        clock.stirs += 1;
        if let Some(runtime) = &clock.paused
            && !std::mem::replace(&mut clock.standing_still, true)
        {
            let shared = Arc::clone(self);
            runtime.spawn_blocking(move || shared.settle().clock.standing_still = false);
        }
    }

    /// Blocks until nothing more can happen without the test or the clock.
    pub(super) fn settle(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        loop {
            let rested = self.rest.wait_while(state, |state| state.busy);
            state = rested.unwrap_or_else(PoisonError::into_inner);
            let stirs = state.clock.stirs;
            let catch_ups = state.clock.catch_ups.clone();
            drop(state);
            catch_ups
                .into_iter()
                .for_each(|catch_up| catch_up(Duration::ZERO));
            state = self.lock();
            if state.clock.stirs == stirs {
                return state;
            }
        }
    }
}

fn unless_it_panics<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(Error::other("it panicked")))
}
