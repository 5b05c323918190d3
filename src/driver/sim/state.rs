//! The simulated device's state: accepting a command, and choosing the next to run.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clock::Clock;
use super::code::Code;
use super::command::{Command, Step, Twin};
use super::memory::Memory;
use super::rules::{
    BLOCKING, CONTEXT, DEVICE_PLACES, MODE, Rules, STREAM_PLACES, UNSAFE_IN_CAPTURE,
};
use super::streams::{EventState, Progress, Streams};
use crate::Result;
use crate::driver::{CaptureMode, LaunchConfig, StreamRef};

/// How many launches are remembered.
pub(super) const LAUNCH_LOG: usize = 1024;
/// The time between the steps of a twin that has no duration and is not held. Without a gap the
/// device's thread would never rest, and a paused clock would never move.
const STEP_GAP: Duration = Duration::from_micros(100);

/// Everything about one simulated device, for all of its contexts.
#[derive(Default)]
pub(super) struct State {
    pub(super) streams: Streams,
    pub(super) memory: Memory,
    pub(super) code: Code,
    pub(super) rules: Rules,
    pub(super) clock: Clock,
    /// The function that does each kernel's work, by the kernel's name.
    pub(super) twins: HashMap<String, Twin>,
    /// The function that says how long each kernel takes, for kernels that were given one.
    pub(super) durations: HashMap<String, Twin<Duration>>,
    /// The latest [`LAUNCH_LOG`] launches that were enqueued.
    pub(super) log: VecDeque<(Arc<str>, LaunchConfig)>,
    /// How many launches have ever been enqueued.
    pub(super) launches: u64,
    pub(super) green_contexts: usize,
    pub(super) holds: Vec<Hold>,
    /// Whether the device's thread has been told of a change, and has not run out of work since.
    pub(super) busy: bool,
    /// Whether the device's thread exists. The loom models run without it.
    pub(super) started: bool,
    /// Tells the device's thread to end.
    pub(super) exiting: bool,
    /// For each call that is waiting for the device, such as a load, the work that it waits for.
    pub(super) blocked_calls: Vec<Arc<Work>>,
    /// The NCCL ranks that are waiting for their peers, by each rank's handle.
    pub(super) connecting: HashMap<usize, Connecting>,
    /// The last handle that was given out.
    handles: usize,
}

/// A set of commands, as pairs of a stream's index and the number of its commands that must be
/// done.
pub(super) type Work = [(usize, u64)];

/// An NCCL rank whose thread waits for its peers: in its first collective, or while it is
/// destroyed.
pub(super) struct Connecting {
    pub(super) context: usize,
    pub(super) lacks_peers: Box<dyn Fn() -> bool + Send>,
}

/// A test's order to stop one stream, or all of them.
pub(super) struct Hold {
    pub(super) id: usize,
    /// The index of the held stream, or `None` for all streams.
    pub(super) stream: Option<usize>,
    /// How many more submissions the test has allowed through.
    pub(super) steps: usize,
    /// Whether it stops only copies between the host and the device. Such a copy counts as begun,
    /// and so keeps its copy engine busy.
    pub(super) in_copy: bool,
}

/// Accepting calls.
impl State {
    pub(super) fn new_handle(&mut self) -> usize {
        self.handles += 1;
        self.handles
    }

    /// Returns whether some of `work` has yet to run. After a fault nothing will, so nothing
    /// counts.
    pub(super) fn is_unfinished(&self, work: &Work) -> bool {
        let is_behind = |&(stream, end): &(usize, u64)| self.streams.all[stream].done < end;
        self.started && !self.rules.is_faulted() && work.iter().any(is_behind)
    }

    /// Records a violation if a call `stalls` all launches while a kernel of `context` is
    /// unfinished. If that kernel were waiting for a task, neither would ever go on.
    #[cfg(feature = "nccl")]
    pub(super) fn refuse_stall(&mut self, stalls: bool, context: usize, what: &str) -> Result<()> {
        let streams = self
            .streams
            .all
            .iter()
            .filter(|stream| stream.context == context);
        let mut commands = streams.flat_map(|stream| &stream.pending);
        if stalls && commands.any(|pending| matches!(pending.command, Command::Launch(..))) {
            return Err(self
                .rules
                .violation(format!("{what}, which stalls, beside a running kernel")));
        }
        Ok(())
    }

    /// Counts the driver call `name`, and makes the checks that apply to every call. If `context`
    /// is given, it must be current on this thread.
    pub(super) fn enter(&mut self, name: &'static str, context: Option<usize>) -> Result<()> {
        self.rules.count(name)?;
        if context.is_some_and(|context| context != CONTEXT.get()) {
            return Err(self.rules.violation(format!("{name} in the wrong context")));
        }
        if BLOCKING.contains(&name) {
            self.rules.blocks(name)?;
        }
        if UNSAFE_IN_CAPTURE.contains(&name) && MODE.get() != CaptureMode::RELAXED {
            let mut exposed = self.streams.captures.values_mut().filter(|capture| {
                let own = capture.thread == std::thread::current().id();
                capture.mode == CaptureMode::GLOBAL || (own && capture.mode != CaptureMode::RELAXED)
            });
            if let Some(capture) = exposed.next() {
                capture.broken = true;
                let what = format!("{name}, which breaks a graph capture");
                return Err(self.rules.violation(what));
            }
        }
        Ok(())
    }

    /// Returns the index of a stream. It is a violation if the stream was destroyed, or if
    /// `context` is given and the stream is of another.
    pub(super) fn stream(
        &mut self,
        stream: StreamRef<'_>,
        context: Option<usize>,
    ) -> Result<usize> {
        let index = self.streams.index(stream);
        let index = index.ok_or_else(|| self.rules.violation("use after free of a stream"))?;
        if context.is_some_and(|context| context != self.streams.all[index].context) {
            return Err(self.rules.violation("a stream of another context"));
        }
        Ok(index)
    }

    pub(super) fn event(&mut self, handle: usize) -> Result<&mut EventState> {
        let state = self.streams.events.get_mut(&handle);
        state.ok_or_else(|| self.rules.violation("use after free of an event"))
    }

    /// Checks a command and adds it to a stream, or to the capture that the stream is in.
    pub(super) fn enqueue(&mut self, index: usize, command: Command, places: usize) -> Result<()> {
        let streams = &self.streams;
        let stream = &self.streams.all[index];
        if let Some(origin) = stream.captured_by {
            if let Some(capture) = self.streams.captures.get_mut(&origin) {
                capture.commands.push(command);
            }
            return Ok(());
        }
        let full = stream.places_taken + places > STREAM_PLACES
            || streams.places_taken + places > DEVICE_PLACES;
        if places > 0 && full {
            self.rules.blocks("a launch into a full queue")?;
        }
        for extent in command.extents() {
            let checked = self.memory.access(extent, index, streams);
            checked.map_err(|what| self.rules.violation(what))?;
        }
        if let Command::Launch(name, config, _) = &command {
            if self.log.len() == LAUNCH_LOG {
                self.log.pop_front();
            }
            self.log.push_back((name.clone(), *config));
            self.launches += 1;
        }
        self.streams.push(index, command, places);
        Ok(())
    }
}

/// Choosing what runs.
impl State {
    /// The stream whose first command is the oldest that can run.
    pub(super) fn next_to_run(&self) -> Option<usize> {
        let first = |&index: &usize| Some((self.streams.all[index].pending.front()?, index));
        let firsts = self.streams.active.iter().filter_map(first);
        let last = self.last_with_hardware_queue();
        let ready = firsts.filter(|(first, index)| {
            self.can_run(*index, &first.command) && !self.is_crowded_out(*index, last)
        });
        let oldest = ready.min_by_key(|(first, _)| first.arrival)?;
        (!self.rules.is_faulted()).then_some(oldest.1)
    }

    /// Returns whether `command`, the first of its stream, waits for nothing and is not held.
    fn can_run(&self, index: usize, command: &Command) -> bool {
        let stream = &self.streams.all[index];
        let ready = match (command, stream.progress) {
            _ if command.is_bookkeeping() => return true,
            (Command::Wait(stream, count), _) => self.streams.all[*stream].done >= *count,
            #[cfg(feature = "nccl")]
            (Command::Collective(collective), _) => stream.steps == 0 || collective.can_finish(),
            (_, Progress::Until(due)) => due <= Instant::now(),
            (_, progress) => progress != Progress::OnPausedClock,
        };
        let stops = |hold: &Hold| {
            hold.covers(index)
                && hold.steps == 0
                && (!hold.in_copy || self.copy_engine(command).is_some())
        };
        ready && (stream.passing || !self.holds.iter().any(stops))
    }

    /// Uses up one step of each hold on this stream, as its first command is about to run. The
    /// stream is then `passing`, and the rest of the submission needs no further step.
    pub(super) fn take_step(&mut self, index: usize) {
        let is_copy = self
            .copy_engine(&self.streams.all[index].pending[0].command)
            .is_some();
        let stream = &mut self.streams.all[index];
        if !stream.passing && !stream.pending[0].command.is_bookkeeping() {
            let stops = |hold: &&mut Hold| hold.covers(index) && (is_copy || !hold.in_copy);
            for hold in self.holds.iter_mut().filter(stops) {
                hold.steps -= 1;
                stream.passing = true;
            }
        }
    }

    /// If the stream's first command is a launch that takes time and has not begun, returns a
    /// function that computes how long. That is the test's code, so the caller runs it without the
    /// lock.
    pub(super) fn duration_to_start(
        &self,
        index: usize,
    ) -> Option<impl FnOnce() -> Result<Duration> + use<>> {
        let stream = &self.streams.all[index];
        let (Command::Launch(name, config, params), Progress::NotStarted) =
            (&stream.pending[0].command, stream.progress)
        else {
            return None;
        };
        let duration = self.durations.get(&**name).cloned();
        let runs_free = stream.steps > 0
            && !self
                .holds
                .iter()
                .any(|hold| hold.covers(index) && !hold.in_copy);
        (duration.is_some() || runs_free).then(|| {
            let config = *config;
            let params = params.clone();
            let step = Step::new(stream.steps);
            move || duration.map_or(Ok(STEP_GAP), |duration| duration(&config, &params, &step))
        })
    }

    /// Returns when the next duration in real time ends, so that the device's thread can sleep
    /// until then.
    pub(super) fn next_due(&self) -> Option<Instant> {
        let due = |&index: &usize| match self.streams.all[index].progress {
            Progress::Until(due) => Some(due),
            _ => None,
        };
        let now = Instant::now();
        // A launch whose time is up may still be held. Only a step or a release moves it, so it
        // must not keep waking the thread.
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
