//! Who may open a closure next. It is a pure function of the gate's state and the time.
//!
//! 1. A queue needs room of its own, and no exclusive section may hold it.
//! 2. A queue with nothing in flight then goes at once. Its closure is usually one chain, which blocks
//!    nothing. Every queue that waits comes to this in the end, so nobody starves.
//! 3. Any other queue needs room on the device, which is served in order of arrival. Each `High` queue
//!    has a reserve of its own beside that.
//! 4. Its closure will wait behind earlier work, and such a *backlog* blocks one of the device's few
//!    hardware queues. Once all are blocked every stream waits, whatever its priority. So while a
//!    `High` queue is in use, normal queues take turns at having a backlog.

use super::state::{Class, Queue, QueueId, State};
use crate::sync::{MILLISECOND, Nanos};

/// The places that one stream may have in use. The driver blocks at 1,021.
pub(crate) const MOST_PLACES: usize = 1000;

/// From this many places in use on, nobody goes. The driver blocks at 8,168, and closures that are open
/// may still add theirs.
pub(super) const MOST_DEVICE_PLACES: usize = 6144;

/// A `High` queue's reserve is this share of the device's room.
const RESERVE_SHARE: usize = 8;

/// A `High` queue counts as in use for this long after its last closure.
pub(crate) const IN_USE: Nanos = 10_000 * MILLISECOND;

/// While others wait for a hardware queue, a backlog grows only during its first `TURN`, and only to what
/// should take that long.
const TURN: Nanos = 2 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Go,
    WaitForOwnWork,
    WaitForSection,
    WaitForRoom,
    WaitForHardwareQueue,
}

/// What the queues before one in the line have a claim on.
#[derive(Default)]
struct Ahead {
    places: usize,
    backlogs: usize,
}

impl State {
    /// The verdict on each queue that waits, in order, and then on an `asker` that is not among them.
    /// An asker comes with the places that it asks for.
    pub(super) fn decide(
        &self,
        asker: Option<(QueueId, usize)>,
        now: Nanos,
    ) -> impl Iterator<Item = (QueueId, Verdict)> {
        let newcomer = asker.filter(|(id, _)| !self.waiting.contains(id));
        let waiting = self.waiting.iter().map(move |&id| match asker {
            Some((asker, asked)) if asker == id => (id, asked),
            _ => (id, self.queues[id].refused.unwrap_or(0)),
        });
        let most_backlogs = self.most_backlogs(now);
        let wants_backlog =
            |&id: &QueueId| self.queues[id].in_flight > 0 && needs_hardware_queue(&self.queues[id]);
        let is_contended = self.backlogs >= most_backlogs && self.waiting.iter().any(wants_backlog);

        waiting
            .chain(newcomer)
            .scan(Ahead::default(), move |ahead, (id, asked)| {
                let queue = &self.queues[id];
                let has_own_room =
                    queue.places < queue.limits.room && queue.places + asked <= MOST_PLACES;
                let verdict = if queue.open.is_some() || !has_own_room {
                    Verdict::WaitForOwnWork
                } else if self.holds(queue) {
                    Verdict::WaitForSection
                } else if self.places >= MOST_DEVICE_PLACES {
                    Verdict::WaitForRoom
                } else if queue.in_flight == 0 || has_reserve(queue) {
                    Verdict::Go
                } else if self.places + ahead.places >= queue.limits.device_room {
                    ahead.places += 1;
                    Verdict::WaitForRoom
                } else {
                    let may_go = match queue.backlog_since {
                        Some(since) if is_contended => {
                            self.backlogs == most_backlogs && has_turn_left(queue, since, now)
                        }
                        Some(_) => self.backlogs <= most_backlogs,
                        None => {
                            !needs_hardware_queue(queue)
                                || self.backlogs + ahead.backlogs < most_backlogs
                        }
                    };
                    ahead.backlogs += usize::from(needs_hardware_queue(queue));
                    ahead.places += usize::from(may_go);
                    if may_go {
                        Verdict::Go
                    } else {
                        Verdict::WaitForHardwareQueue
                    }
                };
                Some((id, verdict))
            })
    }

    pub(super) fn verdict(&self, id: QueueId, asked: usize, now: Nanos) -> Verdict {
        let own = self
            .decide(Some((id, asked)), now)
            .find(|&(other, _)| other == id);
        own.expect("the asker gets a verdict").1
    }

    /// Each `High` queue that is in use has a hardware queue kept for it, up to half of all.
    fn most_backlogs(&self, now: Nanos) -> usize {
        let in_use = self
            .urgent
            .iter()
            .filter(|&&(id, used)| now < used + IN_USE || self.queues[id].in_flight > 0);
        match in_use.count().min(self.hardware_queues / 2) {
            0 => usize::MAX,
            kept => self.hardware_queues - kept,
        }
    }

    /// Whether the closure that has just opened on an idle queue would block the last hardware queue
    /// that is free or kept, unless it goes as one chain.
    pub(super) fn needs_chain(&self, id: QueueId, now: Nanos) -> bool {
        let most = self.most_backlogs(now).min(self.hardware_queues - 1);
        self.queues[id].in_flight == 0 && self.backlogs + self.open_closures > most
    }
}

fn has_reserve(queue: &Queue) -> bool {
    queue.limits.class != Class::Normal
        && queue.places < queue.limits.device_room.div_ceil(RESERVE_SHARE)
}

/// Whether another closure on a busy queue would take one more hardware queue from those that are shared.
fn needs_hardware_queue(queue: &Queue) -> bool {
    queue.limits.class == Class::Normal && queue.backlog_since.is_none()
}

fn has_turn_left(queue: &Queue, since: Nanos, now: Nanos) -> bool {
    now < since + TURN && (queue.in_flight as Nanos).saturating_mul(queue.pace) < TURN
}
