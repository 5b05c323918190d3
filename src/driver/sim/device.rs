//! A test's controls of the simulated device.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::command::Twin;
use super::state::{Hold, LAUNCH_LOG, State};
use super::thread::Shared;
use crate::driver::{Context, Extent, LaunchConfig, StreamRef, canonical_name};

/// A handle to the device. Its thread ends when the last is dropped.
pub(crate) struct Device(pub(super) Arc<Shared>);

impl Device {
    pub(crate) fn new() -> Arc<Self> {
        let shared = Shared::default();
        shared.lock().log.reserve(LAUNCH_LOG);
        Arc::new(Self(Arc::new(shared)))
    }

    /// Returns the family that this device's contexts share, which no other live device has.
    pub(crate) fn family(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }

    /// Changes the state, and then wakes the device's thread.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.lock();
        let value = change(&mut state);
        state.clock.notice_runtime();
        self.0.stir(&mut state);
        value
    }

    /// Sets a kernel's twin. Any earlier twin is dropped outside the lock, as it is the test's
    /// code.
    pub(crate) fn set_twin(&self, name: &str, twin: Twin) {
        let replaced = self.0.lock().twins.insert(canonical_name(name), twin);
        drop(replaced);
    }

    pub(crate) fn set_duration(&self, name: &str, duration: Twin<Duration>) {
        let replaced = self
            .0
            .lock()
            .durations
            .insert(canonical_name(name), duration);
        drop(replaced);
    }

    pub(crate) fn set_capability(&self, version: u32) {
        self.0.lock().code.capability = Some(version);
    }

    /// Gives every module a variable. Returns `false` if the name is taken, or there is no memory.
    pub(crate) fn add_variable(&self, name: &str, initial: &[u8]) -> bool {
        let mut state = self.0.lock();
        let is_new = !state.code.variables.contains_key(name);
        let Some(start) = is_new
            .then(|| state.memory.allocate(initial.len(), false))
            .flatten()
        else {
            return false;
        };
        state.memory.initialize(start, initial);
        state
            .code
            .variables
            .insert(name.into(), Extent::new(start, initial.len(), true));
        true
    }

    pub(crate) fn variable(&self, name: &str) -> Option<Extent> {
        self.0.lock().code.variables.get(name).copied()
    }

    pub(crate) fn set_capacity(&self, bytes: usize) {
        self.0.lock().memory.capacity = bytes;
    }

    /// Stops one stream, or all. Returns the id to give to `step` and `release`.
    pub(crate) fn hold(&self, stream: Option<StreamRef<'_>>, in_copy: bool) -> usize {
        let mut state = self.0.lock();
        let stream = stream.map(|stream| state.streams.index(stream).expect("the stream is live"));
        let id = state.new_handle();
        let steps = 0;
        state.holds.push(Hold {
            id,
            stream,
            steps,
            in_copy,
        });
        id
    }

    pub(crate) fn step(&self, id: usize) {
        self.change(|state| {
            let holds = state.holds.iter_mut().filter(|hold| hold.id == id);
            holds.for_each(|hold| hold.steps += 1);
        });
    }

    pub(crate) fn release(&self, id: usize) {
        self.change(|state| state.holds.retain(|hold| hold.id != id));
    }

    pub(crate) fn fault(&self) {
        self.change(|state| {
            state
                .rules
                .fault(700, "the test injected this fault".into())
        });
    }

    pub(crate) fn fail_call(&self, name: &str, skip: u64, code: u32) {
        self.0.lock().rules.plan_failure(name, skip, code);
    }

    pub(crate) fn calls(&self) -> std::collections::BTreeMap<&'static str, u64> {
        self.0.lock().rules.calls.clone()
    }

    pub(crate) fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().rules.violations)
    }

    pub(crate) fn log(&self) -> VecDeque<(Arc<str>, LaunchConfig)> {
        self.0.lock().log.clone()
    }

    pub(crate) async fn launched(&self, count: u64) {
        loop {
            let launch = self.0.launched.notified();
            if self.0.lock().launches >= count {
                return;
            }
            launch.await;
        }
    }

    /// Adds a function that blocks until one `Gpu`'s threads have nothing left to do. `settle`
    /// calls it.
    pub(crate) fn add_catch_up(&self, catch_up: impl Fn(Duration) + Send + Sync + 'static) {
        self.0.lock().clock.catch_ups.push(Arc::new(catch_up));
    }

    /// Returns whether a driver call is waiting for the device, or in `context` for an NCCL peer.
    ///
    /// Only the test or the clock can end such a wait, so `settle` must not wait for that thread. A
    /// call whose work is done does not count, even if its thread has not woken yet.
    pub(crate) fn blocks_a_call(&self, context: Context) -> bool {
        let state = self.0.lock();
        state
            .blocked_calls
            .iter()
            .any(|work| state.is_unfinished(work))
            || state
                .connecting
                .values()
                .any(|rank| rank.context == context.0 && (rank.lacks_peers)())
    }

    /// Blocks until nothing more can happen by itself. Unless `then_skip` is zero, it then moves
    /// each `Gpu`'s clock forward by that much, and settles again.
    pub(crate) fn settle(&self, then_skip: Duration) {
        let catch_ups = self.0.settle().clock.catch_ups.clone();
        if !then_skip.is_zero() {
            catch_ups.iter().for_each(|catch_up| catch_up(then_skip));
            drop(self.0.settle());
        }
    }

    /// Counts the objects that exist. The memory of variables is the test's, and is left out.
    pub(crate) fn live_objects(&self) -> usize {
        let state = self.0.lock();
        let streams = state.streams.all.iter().filter(|stream| !stream.destroyed);
        streams.count()
            + state.streams.events.len()
            + state.memory.live_blocks()
            + state.code.modules.len()
            + state.code.graphs.len()
            + state.green_contexts
            - state.code.variables.len()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.0.lock().exiting = true;
        self.0.work.notify_one();
    }
}
