//! The simulated device's state, and the thread that runs its commands.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::clock::Clock;
use super::memory::Memory;
use super::rules::Rules;
use super::source::Declaration;
use super::streams::{Command, Pending, Progress, Streams};
use crate::driver::{LaunchConfig, Params, Stream};
use crate::{Error, Result};

pub(crate) type Twin = Arc<dyn Fn(&LaunchConfig, &Params) -> Result<()> + Send + Sync>;

/// How many launches are remembered.
pub(crate) const LAUNCH_LOG: usize = 1024;

/// A handle to the device. Its thread ends when the last is dropped.
pub(crate) struct Device(pub(super) Arc<Shared>);

#[derive(Default)]
pub(super) struct Shared {
    state: Mutex<State>,
    /// Wakes the device's thread.
    pub(super) work: Condvar,
    /// Notified when that thread has nothing to do.
    pub(super) rest: Condvar,
    pub(super) launched: Notify,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) streams: Streams,
    pub(super) memory: Memory,
    pub(super) rules: Rules,
    pub(super) clock: Clock,
    pub(super) twins: HashMap<String, Twin>,
    pub(super) durations: HashMap<String, Duration>,
    pub(super) modules: HashMap<usize, Option<Vec<Declaration>>>,
    /// Each with its module.
    pub(super) functions: Vec<(usize, Arc<str>, Option<Vec<usize>>)>,
    pub(super) graphs: HashMap<usize, Vec<Command>>,
    pub(super) handles: usize,
    pub(super) log: VecDeque<(Arc<str>, LaunchConfig)>,
    pub(super) launches: u64,
    holds: Vec<Hold>,
    /// The thread has been told of a change, and has not run out of work since.
    pub(super) busy: bool,
    pub(super) started: bool,
    exiting: bool,
}

struct Hold {
    id: usize,
    /// All streams, if there is none.
    stream: Option<usize>,
    steps: usize,
}

impl Shared {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the device's thread look again.
    pub(super) fn stir(self: &Arc<Self>, state: &mut State) {
        if state.started && !std::mem::replace(&mut state.busy, true) {
            self.work.notify_one();
        }
        self.pause_time(state);
    }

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
                state = self.start_duration(state, index, duration);
                continue;
            }
            let stream = &mut state.streams.all[index];
            let pending = stream.pending.pop_front().expect("it is active");
            stream.passing &= !matches!(pending.command, Command::Mark);
            let Pending {
                command,
                takes_place,
                ..
            } = pending;
            state = self.run(state, command);
            state.streams.finish(index, takes_place);
        }
        state.busy = false;
        self.rest.notify_all();
    }

    fn run<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        command: Command,
    ) -> MutexGuard<'a, State> {
        let mut twin = None;
        match &command {
            Command::Allocate | Command::Mark | Command::Wait { .. } => return state,
            Command::Free(start) => {
                state.memory.reclaim(*start);
                return state;
            }
            Command::Stamp(event) => {
                let now = state.clock.now();
                let event = state.streams.events.get_mut(&event.0);
                event.into_iter().for_each(|event| event.stamp = Some(now));
                return state;
            }
            Command::Launch(name, ..) => twin = state.twins.get(&**name).cloned(),
            _ => {}
        }
        drop(state);
        // SAFETY: each extent was checked when it was enqueued, and a free that is not ordered
        // after it is refused.
        let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { execute(&command, twin) }));
        let outcome = outcome.unwrap_or_else(|_| Err(Error::other("it panicked")));
        let fault = outcome.err().map(|error| match &command {
            Command::Launch(name, ..) => error.during(format_args!("the host twin of {name:?}")),
            _ => error,
        });
        drop(command);
        let mut state = self.lock();
        if let Some(fault) = fault {
            state.rules.fault(719, fault.to_string());
        }
        state
    }
}

/// # Safety
///
/// The command's extents are allocated.
unsafe fn execute(command: &Command, twin: Option<Twin>) -> Result<()> {
    match *command {
        Command::Launch(_, ref config, ref params) => {
            twin.map_or(Ok(()), |twin| twin(config, params))?
        }
        // SAFETY: the caller's promise.
        Command::Copy { to, from, bytes } => unsafe { (to as *mut u8).copy_from(from as _, bytes) },
        Command::Fill {
            start,
            ref pattern,
            stride,
            count,
        } => {
            // SAFETY: the caller's promise.
            let target = unsafe {
                std::slice::from_raw_parts_mut(
                    start as *mut u8,
                    (count - 1) * stride + pattern.len(),
                )
            };
            if pattern.len() == stride && pattern.iter().all(|&byte| byte == pattern[0]) {
                target.fill(pattern[0]);
            } else {
                let parts = target.chunks_mut(stride);
                parts.for_each(|part| part[..pattern.len()].copy_from_slice(pattern));
            }
        }
        Command::Call(ref call) => call(),
        _ => {}
    }
    Ok(())
}

impl State {
    pub(super) fn new_handle(&mut self) -> usize {
        self.handles += 1;
        self.handles
    }

    /// The stream whose first command is the oldest that can run.
    fn next_to_run(&self) -> Option<usize> {
        let first = |&index: &usize| Some((self.streams.all[index].pending.front()?, index));
        let firsts = self.streams.active.iter().filter_map(first);
        let ready = firsts.filter(|(first, index)| self.can_run(*index, &first.command));
        let oldest = ready.min_by_key(|(first, _)| first.arrival)?;
        (!self.rules.is_faulted()).then_some(oldest.1)
    }

    fn can_run(&self, index: usize, command: &Command) -> bool {
        let stream = &self.streams.all[index];
        let ready = match (command, stream.progress) {
            _ if command.is_bookkeeping() => return true,
            (Command::Wait { stream, count }, _) => self.streams.all[*stream].done >= *count,
            (_, Progress::Until(due)) => due <= Instant::now(),
            (_, progress) => progress != Progress::OnPausedClock,
        };
        let stops = |hold: &Hold| hold.covers(index) && hold.steps == 0;
        ready && (stream.passing || !self.holds.iter().any(stops))
    }

    fn take_step(&mut self, index: usize) {
        let stream = &mut self.streams.all[index];
        if !stream.passing && !stream.pending[0].command.is_bookkeeping() {
            for hold in self.holds.iter_mut().filter(|hold| hold.covers(index)) {
                hold.steps -= 1;
                stream.passing = true;
            }
        }
    }

    fn duration_to_start(&self, index: usize) -> Option<Duration> {
        let stream = &self.streams.all[index];
        match (&stream.pending[0].command, stream.progress) {
            (Command::Launch(name, ..), Progress::NotStarted) => {
                self.durations.get(&**name).copied()
            }
            _ => None,
        }
    }

    fn next_due(&self) -> Option<Instant> {
        let due = |&index: &usize| match self.streams.all[index].progress {
            Progress::Until(due) => Some(due),
            _ => None,
        };
        let now = Instant::now();
        // One that is due may be held, and then only a step or a release moves it.
        let dues = self.streams.active.iter().filter_map(|index| {
            let first = &self.streams.all[*index].pending.front()?.command;
            due(index).filter(|&due| due > now || self.can_run(*index, first))
        });
        dues.min().filter(|_| !self.rules.is_faulted())
    }
}

impl Hold {
    fn covers(&self, index: usize) -> bool {
        self.stream.is_none_or(|held| held == index)
    }
}

/// The test's controls.
impl Device {
    pub(crate) fn new() -> Arc<Self> {
        let shared = Shared::default();
        shared.lock().log.reserve(LAUNCH_LOG);
        Arc::new(Self(Arc::new(shared)))
    }

    pub(crate) fn family(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.lock();
        let value = change(&mut state);
        state.clock.notice_runtime();
        self.0.stir(&mut state);
        value
    }

    pub(crate) fn set_twin(&self, name: &str, twin: Twin) {
        let replaced = self.0.lock().twins.insert(name.into(), twin);
        drop(replaced);
    }

    pub(crate) fn set_duration(&self, name: &str, duration: Duration) {
        self.0.lock().durations.insert(name.into(), duration);
    }

    pub(crate) fn set_capacity(&self, bytes: usize) {
        self.0.lock().memory.capacity = bytes;
    }

    pub(crate) fn hold(&self, stream: Option<Stream>) -> usize {
        let mut state = self.0.lock();
        let stream = stream.map(|stream| state.streams.index(stream).expect("the stream is live"));
        let (id, steps) = (state.new_handle(), 0);
        state.holds.push(Hold { id, stream, steps });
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

    pub(crate) fn live_objects(&self) -> usize {
        let state = self.0.lock();
        let streams = state.streams.all.iter().filter(|stream| !stream.destroyed);
        streams.count()
            + state.streams.events.len()
            + state.memory.live_blocks()
            + state.modules.len()
            + state.graphs.len()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.0.lock().exiting = true;
        self.0.work.notify_one();
    }
}
