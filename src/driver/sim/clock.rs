//! Kernel durations, and keeping a paused Tokio clock in step with real threads.
//!
//! Tokio moves a paused clock as soon as its tasks are idle, unless a blocking task is running. So
//! one runs for as long as the device or the poller has anything to do.

use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::device::{Device, Shared, State};
use super::streams::Progress;

/// Blocks until a `Gpu`'s threads have acted on all that has happened.
type CatchUp = Arc<dyn Fn() + Send + Sync>;

#[derive(Default)]
pub(super) struct Clock {
    /// The runtime that last called, if its clock was paused.
    paused: Option<Handle>,
    /// The blocking task is running, or about to.
    standing_still: bool,
    /// Counts all that might lead to a wake-up.
    stirs: u64,
    hosts: Vec<CatchUp>,
}

/// This thread's runtime, if its clock is paused. Tokio has no call that tells.
pub(crate) fn paused_runtime() -> Option<Handle> {
    let handle = Handle::try_current().ok()?;
    let (virtual_start, start) = (tokio::time::Instant::now(), Instant::now());
    while Instant::now() == start {}
    (tokio::time::Instant::now() == virtual_start).then_some(handle)
}

impl Clock {
    pub(super) fn notice_runtime(&mut self) {
        if Handle::try_current().is_ok() {
            self.paused = paused_runtime();
        }
    }

    pub(super) fn now(&self) -> tokio::time::Instant {
        let _runtime = self.paused.as_ref().map(Handle::enter);
        tokio::time::Instant::now()
    }
}

/// Ends a duration, also if its runtime is dropped first.
struct Alarm(Arc<Shared>, usize);

impl Drop for Alarm {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.streams.all[self.1].progress = Progress::Elapsed;
        self.0.stir(&mut state);
    }
}

impl Shared {
    pub(super) fn start_duration<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
        stream: usize,
        duration: Duration,
    ) -> MutexGuard<'a, State> {
        // A century is as good as for ever, and can be added to a time.
        let end = state.clock.now() + duration.min(Duration::from_hours(100 * 365 * 24));
        let Some(runtime) = state.clock.paused.clone() else {
            state.streams.all[stream].progress = Progress::Until(end.into_std());
            return state;
        };
        state.streams.all[stream].progress = Progress::OnPausedClock;
        drop(state);
        let alarm = Alarm(Arc::clone(self), stream);
        runtime.spawn(async move {
            tokio::time::sleep_until(end).await;
            drop(alarm);
        });
        self.lock()
    }

    /// Keeps a paused clock still until all threads have caught up.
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
    fn settle(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        loop {
            let rested = self.rest.wait_while(state, |state| state.busy);
            state = rested.unwrap_or_else(PoisonError::into_inner);
            let (stirs, hosts) = (state.clock.stirs, state.clock.hosts.clone());
            drop(state);
            hosts.into_iter().for_each(|catch_up| catch_up());
            state = self.lock();
            if state.clock.stirs == stirs {
                return state;
            }
        }
    }
}

impl Device {
    pub(crate) fn add_host(&self, catch_up: impl Fn() + Send + Sync + 'static) {
        self.0.lock().clock.hosts.push(Arc::new(catch_up));
    }

    pub(crate) fn settle(&self) {
        drop(self.0.settle());
    }
}
