//! Bringing the device to idleness, while each queue waits only about as long as its own work
//! takes.
//!
//! Holding all queues at once would make a queue of 1 ms requests wait for another queue's job of a
//! minute. To *hold* a queue is to let it open no closure, and a drain does so in steps:
//!
//! 1. `Wait`: the work that was in flight at the start ends. No queue is held, as this may take
//!    minutes. Meanwhile the gate measures each queue's *depth*: the longest time that its work
//!    stays in flight.
//! 2. `Hold`: the deepest queues are held until they are empty, while the others go on. Then the
//!    next deepest are held too, and at last all.
//!
//! If a held queue takes far longer than its depth, all queues are let go, and the drain starts
//! again with the greater depth known.
//!
//! This file only changes the gate's state, under the gate's lock. The owners of the waiting
//! sections drive it, through `Section::advance`.

use super::state::{OpenClosure, Queue, QueueId, State};
use crate::sync::{MICROSECOND, MILLISECOND, Nanos};

/// Queues with a depth below this are all held together, in the last step.
const SHALLOW: Nanos = MILLISECOND;

/// A drain is advanced again after a sixteenth of the least depth that it waits for, within these
/// bounds.
const SHORTEST_PERIOD: Nanos = 50 * MICROSECOND;
pub(crate) const LONGEST_PERIOD: Nanos = 8 * MILLISECOND;

/// How long a section waits for an open closure to end. A closure that stays open for longer may
/// itself be waiting for the section. From then on, the section waits only for what the closure has
/// put on the device.
pub(crate) const CLOSURE_PATIENCE: Nanos = 100 * MILLISECOND;

/// What a drain needs to know from outside the gate.
#[derive(Default)]
pub(crate) struct Survey {
    /// The queues whose closure has outlasted `CLOSURE_PATIENCE`, and has nothing on the device.
    pub(crate) quiet: Vec<QueueId>,
    /// Whether the drain is for the call that frees stuck queues, and so must not wait for them.
    pub(crate) leaves_out_stuck: bool,
    /// The queues whose work cannot end until an NCCL communicator is aborted. Empty unless
    /// `leaves_out_stuck` is set.
    pub(crate) stuck: Vec<QueueId>,
    /// The other queues that may be waiting for other code's streams.
    pub(crate) behind_other_code: Vec<QueueId>,
    /// Whether such a stream may be waiting for a stuck queue, so that those queues are left out too.
    pub(crate) other_code_may_be_stuck: bool,
    /// For how long we have followed the oldest unfinished work on other code's streams. `None` if
    /// no such work is pending.
    pub(crate) foreign_age: Option<Nanos>,
}

/// The progress of the context's one drain, which all waiting sections share.
#[derive(Clone)]
pub(super) struct Drain {
    step: Step,
    /// The greatest depth that any queue has shown.
    pub(super) deepest: Nanos,
    /// How many sections wait for the drain. The owner of any of them may move it on.
    sections: usize,
}

#[derive(Clone, Copy)]
enum Step {
    /// No queue is held. The work that was unfinished at the time `since` has yet to end.
    Wait { since: Nanos },
    /// The queues that are at least this deep are held, and should be empty by the deadline.
    Hold { depth: Nanos, deadline: Nanos },
}

impl State {
    /// Whether an exclusive section keeps the queue from opening a closure.
    pub(super) fn holds(&self, queue: &Queue) -> bool {
        let is_drained =
            |drain: &Drain| matches!(drain.step, Step::Hold { depth, .. } if queue.depth >= depth);
        self.holding_sections > 0 || self.drain.as_ref().is_some_and(is_drained)
    }

    /// Adds a section to the drain, which begins if it is the first.
    pub(super) fn join_drain(&mut self, now: Nanos) {
        match &mut self.drain {
            Some(drain) => drain.sections += 1,
            None => {
                self.queues
                    .iter_mut()
                    .for_each(|(_, queue)| queue.depth = 0);
                self.drain = Some(Drain {
                    step: Step::Wait { since: now },
                    deepest: 0,
                    sections: 1,
                });
                self.wait_anew(now);
            }
        }
    }

    /// Takes a section out of the drain. If other sections remain, the drain starts again for them,
    /// so that the queues get to submit in between.
    pub(super) fn leave_drain(&mut self, now: Nanos) {
        match &mut self.drain {
            Some(drain) if drain.sections > 1 => {
                drain.sections -= 1;
                self.wait_anew(now);
            }
            _ => self.drain = None,
        }
    }

    /// Lets all queues go, and waits for the work that is unfinished now. Depths are kept.
    fn wait_anew(&mut self, now: Nanos) {
        self.queues
            .iter_mut()
            .for_each(|(_, queue)| queue.awaited = queue.unfinished());
        self.set_step(Step::Wait { since: now });
    }

    fn step(&self) -> Step {
        self.drain.as_ref().expect("a drain has begun").step
    }

    fn set_step(&mut self, step: Step) {
        self.drain.as_mut().expect("a drain has begun").step = step;
    }

    /// Takes as many steps as are possible now, and returns how long to wait before calling again.
    /// `None` means that every queue is held, and is empty, quiet or stuck.
    pub(super) fn advance_drain(&mut self, survey: &Survey, now: Nanos) -> Option<Nanos> {
        let is_busy = |id, queue: &Queue| {
            // The survey is older than the state, so a queue that it found quiet may have a new closure.
            let is_quiet = |closure: OpenClosure| {
                survey.quiet.contains(&id) && now >= closure.since + CLOSURE_PATIENCE
            };
            let has_work =
                queue.in_flight > 0 || queue.open.is_some_and(|closure| !is_quiet(closure));
            let is_stuck = survey.stuck.contains(&id)
                || (survey.other_code_may_be_stuck && survey.behind_other_code.contains(&id));
            has_work && !is_stuck
        };
        for (_, queue) in self
            .queues
            .iter_mut()
            .filter(|(id, queue)| is_busy(*id, queue))
        {
            queue.depth = queue.depth.max(now.saturating_sub(queue.last_progress));
        }
        loop {
            let step = self.step();
            let is_awaited = |queue: &Queue| match step {
                Step::Wait { .. } => queue.awaited > 0,
                Step::Hold { depth, .. } => queue.depth >= depth,
            };
            let awaited = self
                .queues
                .iter()
                .filter(|(id, queue)| is_busy(*id, queue) && is_awaited(queue));
            // Other code's work cannot be held back, so only what was there at the start is awaited.
            let foreign = survey
                .foreign_age
                .filter(|&age| matches!(step, Step::Wait { since } if age + since >= now));
            match (
                step,
                awaited.map(|(_, queue)| queue.depth).chain(foreign).min(),
            ) {
                (Step::Hold { deadline, .. }, Some(_)) if now > deadline => self.wait_anew(now),
                (_, Some(depth)) => {
                    return Some((depth / 16).clamp(SHORTEST_PERIOD, LONGEST_PERIOD));
                }
                (Step::Hold { depth: 0, .. }, None) => return None,
                (_, None) => self.hold_deepest(now),
            }
        }
    }

    /// Also holds the deepest queue that is not held yet, and all that are at least half as deep.
    fn hold_deepest(&mut self, now: Nanos) {
        let held_from = match self.step() {
            Step::Hold { depth, .. } => depth,
            Step::Wait { .. } => Nanos::MAX,
        };
        let depths = self.queues.iter().map(|(_, queue)| queue.depth);
        let next = depths.filter(|&depth| depth < held_from).max().unwrap_or(0);
        let step = Step::Hold {
            depth: if next < SHALLOW { 0 } else { next / 2 },
            deadline: now + 2 * (next + SHALLOW),
        };
        self.set_step(step);
    }

    /// Whether a closure is open on a worker, and has not outlasted `CLOSURE_PATIENCE`.
    pub(super) fn has_closure_on_worker(&self, now: Nanos) -> bool {
        let mut open = self.queues.iter().filter_map(|(_, queue)| queue.open);
        open.any(|closure| closure.is_on_worker && now < closure.since + CLOSURE_PATIENCE)
    }
}
