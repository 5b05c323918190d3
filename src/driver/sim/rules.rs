//! What every simulated driver call is checked for, and the failures that a test injects.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::device::State;
use super::streams::Command;
use crate::driver::{CaptureMode, Stream};
use crate::{Error, ErrorKind, Result};

/// The launches that a real driver holds for a stream, and for all streams, before it blocks.
const STREAM_PLACES: usize = 1021;
const DEVICE_PLACES: usize = 8168;

thread_local! {
    /// A real driver keeps these two for each thread too.
    pub(super) static CONTEXT: Cell<usize> = const { Cell::new(0) };
    pub(super) static MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::GLOBAL) };
    /// This is one of the crate's own threads, which may block.
    pub(super) static BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// Calls that wait for the device, or take milliseconds.
const BLOCKING: [&str; 7] = [
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemPoolTrimTo",
    "cuModuleLoadDataEx",
    "cuModuleUnload",
    "cuGraphInstantiateWithFlags",
    "nvrtcCompileProgram",
];

/// Calls that destroy another thread's capture, unless this thread is in relaxed mode.
const UNSAFE_IN_CAPTURE: [&str; 5] = [
    "cuEventQuery",
    "cuMemAllocFromPoolAsync",
    "cuMemFreeAsync",
    "cuMemHostAlloc",
    "cuMemFreeHost",
];

#[derive(Default)]
pub(super) struct Rules {
    pub(super) calls: BTreeMap<&'static str, u64>,
    pub(super) violations: Vec<String>,
    /// A call's name, its number among those of that name, and the code that it fails with.
    failures: Vec<(String, u64, u32)>,
    fault: Option<(u32, String)>,
}

impl Rules {
    pub(super) fn fault(&mut self, code: u32, cause: String) {
        self.fault.get_or_insert((code, cause));
    }

    pub(super) fn is_faulted(&self) -> bool {
        self.fault.is_some()
    }

    pub(super) fn plan_failure(&mut self, name: &str, skip: u64, code: u32) {
        let number = self.calls.get(name).unwrap_or(&0).saturating_add(skip);
        self.failures.push((name.into(), number, code));
    }

    /// Counts a call, and fails it if the test said so or the device is dead.
    pub(super) fn count(&mut self, name: &'static str) -> Result<()> {
        let made = self.calls.entry(name).or_default();
        let number = std::mem::replace(made, *made + 1);
        if let Some((code, cause)) = &self.fault {
            return Err(Error::driver(name, *code).with_detail(cause));
        }
        let planned = |failure: &&(String, u64, u32)| failure.0 == name && failure.1 == number;
        let failure = self.failures.iter().find(planned);
        failure.map_or(Ok(()), |failure| Err(Error::driver(name, failure.2)))
    }

    pub(super) fn violation(&mut self, what: impl Into<String>) -> Error {
        self.violations.push(what.into());
        let what = &self.violations[self.violations.len() - 1];
        Error::new(ErrorKind::Driver, format!("the simulator found {what}"))
    }
}

impl State {
    /// Starts a call that needs `context` to be current, if there is one.
    pub(super) fn enter(&mut self, name: &'static str, context: Option<usize>) -> Result<()> {
        self.rules.count(name)?;
        if context.is_some_and(|context| context != CONTEXT.get()) {
            return Err(self.rules.violation(format!("{name} in the wrong context")));
        }
        if !BACKGROUND.get() && self.blocks(name) {
            return Err(self
                .rules
                .violation(format!("{name}, which blocks, on a caller's thread")));
        }
        if UNSAFE_IN_CAPTURE.contains(&name) && MODE.get() != CaptureMode::RELAXED {
            let mut exposed = self.streams.captures.values_mut().filter(|capture| {
                let own = capture.thread == std::thread::current().id();
                capture.mode == CaptureMode::GLOBAL || (own && capture.mode != CaptureMode::RELAXED)
            });
            if let Some(capture) = exposed.next() {
                capture.broken = true;
                return Err(self
                    .rules
                    .violation(format!("{name}, which breaks a graph capture")));
            }
        }
        Ok(())
    }

    fn blocks(&mut self, name: &str) -> bool {
        match (name, self.streams.spare) {
            ("cuStreamCreate", 0) => return true,
            ("cuStreamCreate", _) => self.streams.spare -= 1,
            _ => {}
        }
        BLOCKING.contains(&name)
    }

    /// The index of a live stream, of `context` if there is one.
    pub(super) fn stream(&mut self, stream: Stream, context: Option<usize>) -> Result<usize> {
        let index = self.streams.index(stream);
        let index = index.ok_or_else(|| self.rules.violation("use after free of a stream"))?;
        if context.is_some_and(|context| context != self.streams.all[index].context) {
            return Err(self.rules.violation("a stream of another context"));
        }
        Ok(index)
    }

    /// Checks a command and adds it to a stream, or to the capture that the stream is in.
    pub(super) fn enqueue(
        &mut self,
        index: usize,
        command: Command,
        takes_place: bool,
    ) -> Result<()> {
        let (streams, stream) = (&self.streams, &self.streams.all[index]);
        if let Some(origin) = stream.captured_by {
            let capture = self.streams.captures.get_mut(&origin);
            capture
                .into_iter()
                .for_each(|capture| capture.commands.push(command.clone()));
            return Ok(());
        }
        let full = stream.places_taken >= STREAM_PLACES || streams.places_taken >= DEVICE_PLACES;
        if takes_place && full && !BACKGROUND.get() {
            let what = "a launch into a full queue, which blocks, on a caller's thread";
            return Err(self.rules.violation(what));
        }
        for extent in command.extents() {
            let checked = self.memory.access(extent, index, streams);
            checked.map_err(|what| self.rules.violation(what))?;
        }
        if let Command::Launch(name, config, _) = &command {
            if self.log.len() == super::LAUNCH_LOG {
                self.log.pop_front();
            }
            self.log.push_back((name.clone(), *config));
            self.launches += 1;
        }
        self.streams.push(index, command, takes_place);
        Ok(())
    }
}
