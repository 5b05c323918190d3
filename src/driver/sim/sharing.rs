//! What streams share, whatever their priority: the hardware queues and the copy engines.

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
    pub(super) fn copy_engine(&self, command: &Command) -> Option<CopyEngine> {
        let Command::Copy(to, from) = command else {
            return None;
        };
        match [to, from].map(|it| self.memory.is_on_device(it.start)) {
            [true, false] => Some(CopyEngine::ToDevice),
            [false, true] => Some(CopyEngine::ToHost),
            _ => None,
        }
    }

    /// The arrival of the last command that finds a hardware queue. A stream with a backlog blocks
    /// one, from the arrival of the first command that has to wait.
    pub(super) fn last_with_hardware_queue(&self) -> u64 {
        if self.streams.active.len() <= DEFAULT_HARDWARE_QUEUES {
            return u64::MAX;
        }
        let backlog = |&index: &usize| {
            let pending = self.streams.all[index].pending.iter();
            let mut behind = pending.skip_while(|it| !it.command.takes_time()).skip(1);
            Some(behind.find(|it| it.needs_hardware_queue())?.arrival)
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
