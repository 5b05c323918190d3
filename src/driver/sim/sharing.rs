//! What streams share, whatever their priority: the hardware queues and the copy engines.
//!
//! On a GPU, work can wait for other streams though nothing orders it after them. The crate tries
//! to keep urgent work from waiting in this way, so the simulator reproduces two causes. A stream
//! with a *backlog*, a command that waits behind an earlier one, blocks one of the few hardware
//! queues. And a copy engine makes one copy at a time.

use super::command::Command;
use super::state::State;
use super::streams::{Pending, Progress};
use crate::driver::DEFAULT_HARDWARE_QUEUES;

#[derive(PartialEq)]
pub(super) enum CopyEngine {
    ToDevice,
    ToHost,
}

impl State {
    /// Returns the engine that a command uses. Only a copy between the host and the device has one
    /// here.
    pub(super) fn copy_engine(&self, command: &Command) -> Option<CopyEngine> {
        let Command::Copy(to, from) = command else {
            return None;
        };
        match [to, from].map(|side| self.memory.is_on_device(side.start)) {
            [true, false] => Some(CopyEngine::ToDevice),
            [false, true] => Some(CopyEngine::ToHost),
            _ => None,
        }
    }

    /// Returns the arrival number of the last command that finds a free hardware queue, or
    /// `u64::MAX` if all do. A stream blocks a queue from the arrival of its first command that has
    /// to wait.
    pub(super) fn last_with_hardware_queue(&self) -> u64 {
        if self.streams.active.len() <= DEFAULT_HARDWARE_QUEUES {
            return u64::MAX;
        }
        let backlog = |&index: &usize| {
            let pending = self.streams.all[index].pending.iter();
            let mut behind = pending
                .skip_while(|entry| !entry.command.takes_time())
                .skip(1);
            Some(behind.find(|entry| entry.needs_hardware_queue())?.arrival)
        };
        let mut arrivals: Vec<_> = self.streams.active.iter().filter_map(backlog).collect();
        arrivals.sort_unstable();
        let last = arrivals.get(DEFAULT_HARDWARE_QUEUES - 1);
        last.copied().unwrap_or(u64::MAX)
    }

    /// Whether a stream's first command has to wait for other streams, though nothing orders them.
    pub(super) fn is_crowded_out(&self, index: usize, last_with_hardware_queue: u64) -> bool {
        let stream = &self.streams.all[index];
        let first = &stream.pending[0];
        if stream.steps > 0 || stream.progress != Progress::NotStarted {
            return false;
        }
        if first.needs_hardware_queue() && first.arrival > last_with_hardware_queue {
            return true;
        }
        let Some(engine) = self.copy_engine(&first.command) else {
            return false;
        };
        let held = self.holds.iter().filter(|hold| hold.in_copy);
        let mut copying = held.filter_map(|hold| self.streams.all[hold.stream?].pending.front());
        copying.any(|other| {
            other.arrival < first.arrival
                && self.copy_engine(&other.command).as_ref() == Some(&engine)
        })
    }
}

impl Pending {
    fn needs_hardware_queue(&self) -> bool {
        !self.continues_chain && self.command.needs_hardware_queue()
    }
}

impl Command {
    fn needs_hardware_queue(&self) -> bool {
        self.places() > 0 || matches!(self, Self::Call(_))
    }

    fn takes_time(&self) -> bool {
        self.needs_hardware_queue() || matches!(self, Self::Wait(..))
    }
}
