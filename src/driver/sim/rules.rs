//! What every simulated driver call is checked for, and the failures that a test injects.

use std::cell::Cell;
use std::collections::BTreeMap;

use crate::driver::CaptureMode;
use crate::{Error, ErrorKind, Result};

/// The entries that a real driver's launch queue has for one stream. A launch beyond them blocks.
pub(super) const STREAM_PLACES: usize = 1021;
/// The entries that the launch queue has for all streams together.
pub(super) const DEVICE_PLACES: usize = 8168;

thread_local! {
    /// This thread's current context, or zero.
    pub(super) static CONTEXT: Cell<usize> = const { Cell::new(0) };
    /// This thread's stream capture mode.
    pub(super) static MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::GLOBAL) };
    /// Whether this is one of the crate's own threads, which may block.
    pub(super) static BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// Calls that wait for the device, or take milliseconds.
pub(super) const BLOCKING: &[&str] = &[
    "cuCtxSetLimit",
    "cuStreamCreate",
    "cuStreamSynchronize",
    "cuMemFree",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemPoolSetAccess",
    "cuMemPoolTrimTo",
    "cuModuleLoadDataEx",
    "cuFuncLoad",
    "cuModuleUnload",
    "cuGraphInstantiateWithFlags",
    "cuGreenCtxCreate",
    "cuGreenCtxDestroy",
    "ncclCommAbort",
    "ncclCommDestroy",
    "ncclCommInitRankConfig",
    "ncclGetUniqueId",
    "nvrtcCompileProgram",
];

/// Calls that destroy another thread's capture, unless this thread is in relaxed mode.
pub(super) const UNSAFE_IN_CAPTURE: &[&str] = &[
    "cuMemAlloc",
    "cuMemFree",
    "cuEventQuery",
    "cuMemAllocFromPoolAsync",
    "cuMemFreeAsync",
    "cuMemHostAlloc",
    "cuMemFreeHost",
];

/// The record of calls and violations, and the failures that are planned or have happened.
#[derive(Default)]
pub(super) struct Rules {
    /// How often each driver call has been made.
    pub(super) calls: BTreeMap<&'static str, u64>,
    pub(super) violations: Vec<String>,
    /// For each planned failure: the call's name, its number among calls of that name, and its
    /// code.
    failures: Vec<(String, u64, u32)>,
    /// The code and the cause of the fault that killed the device. All later calls fail with it.
    fault: Option<(u32, String)>,
}

impl Rules {
    /// Kills the device. Only the first fault is kept.
    pub(super) fn fault(&mut self, code: u32, cause: String) {
        self.fault.get_or_insert((code, cause));
    }

    pub(super) fn is_faulted(&self) -> bool {
        self.fault.is_some()
    }

    /// Lets `skip` more calls of this name pass, and makes the next fail with `code`.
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

    /// Counts all of these calls, or none if one of them is planned to fail.
    pub(super) fn count_all(
        &mut self,
        mut names: impl Iterator<Item = &'static str> + Clone,
    ) -> Result<()> {
        for (name, number, code) in &self.failures {
            let made = self.calls.get(name.as_str()).copied().unwrap_or(0);
            let more = names.clone().filter(|it| it == name).count() as u64;
            if (made..made + more).contains(number) {
                return Err(Error::driver(name, *code));
            }
        }
        names.try_for_each(|name| self.count(name))
    }

    /// Records a broken rule, and returns the error for the call that broke it.
    pub(super) fn violation(&mut self, what: impl Into<String>) -> Error {
        self.violations.push(what.into());
        let what = &self.violations[self.violations.len() - 1];
        Error::new(ErrorKind::Driver, format!("the simulator found {what}"))
    }

    /// Records a violation unless this thread may block. `what` names the call that would block.
    pub(super) fn blocks(&mut self, what: &str) -> Result<()> {
        if BACKGROUND.get() {
            return Ok(());
        }
        Err(self.violation(format!("{what}, which blocks, on a caller's thread")))
    }
}
