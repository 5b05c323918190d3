//! Who may open a closure next, as a pure function of the gate's state and the time.
//!
//! 1. A queue needs room of its own, and must not be held by an exclusive section. And nobody goes
//!    while the context is close to the driver's limit, [`MOST_DEVICE_PLACES`].
//! 2. A queue with nothing in flight then goes at once. Its closure is usually one chain (a single
//!    graph launch), which blocks no other stream. Every waiting queue runs empty in the end, so
//!    none starves.
//! 3. A queue with work in flight needs some of the context's room, `device_room`, which is given
//!    out in order of arrival. Each `High` or service queue also has a reserve of its own.
//! 4. That queue's new work will wait on the device behind its earlier work, and this *backlog*
//!    blocks one of the device's few hardware queues. A `High` stream is sure of an unblocked
//!    hardware queue only if no more streams are busy than there are hardware queues, or if none
//!    has a backlog. So while a `High` queue is in use, normal queues may have a backlog only while
//!    few of them are busy. If many more could become busy, the backlog is also kept short, so that
//!    it is gone soon after they do.

use super::state::{Class, Queue, QueueId, State};
use crate::sync::{MILLISECOND, Nanos};

/// The places that one stream may have in use. The driver blocks at 1,021.
pub(crate) const MOST_PLACES: usize = 1000;

/// With this many places in use in the context, no closure opens. The driver blocks at 8,168, and
/// the margin is for closures that are already open.
pub(super) const MOST_DEVICE_PLACES: usize = 6144;

/// A `High` queue's reserve is the device's room divided by this.
const RESERVE_SHARE: usize = 8;

/// A `High` queue counts as in use for this long after its last closure.
pub(crate) const IN_USE: Nanos = 10_000 * MILLISECOND;

/// A backlog that is kept short has one submission, or as many as should take this long.
const SHORT_BACKLOG: Nanos = 4 * MILLISECOND;

/// The normal queues that a `Gpu` makes for itself. Most programs leave them idle.
const OWN_QUEUES: usize = 5;

/// Whether a queue may open a closure, or else what it must wait for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Decision {
    Go,
    /// The queue's own room is used up, or it has a closure open.
    WaitForOwnWork,
    /// An exclusive section, or the drain for one, holds the queue.
    WaitForSection,
    /// The context's room is used up.
    WaitForRoom,
    /// A backlog could block the hardware queue that a `High` queue needs.
    WaitForHardwareQueue,
}

impl State {
    /// Gives the decision on each waiting queue, in order of arrival.
    ///
    /// `asker` is a queue that is asking now, with the places that it asks for. If it is not
    /// waiting already, it comes last.
    pub(super) fn decide(
        &self,
        asker: Option<(QueueId, usize)>,
        now: Nanos,
    ) -> impl Iterator<Item = (QueueId, Decision)> {
        let newcomer = asker.filter(|(id, _)| !self.waiting.contains(id));
        let waiting = self.waiting.iter().map(move |&id| match asker {
            Some((asker, asked)) if asker == id => (id, asked),
            _ => (id, self.queues[id].refused.unwrap_or(0)),
        });
        // `claimed` counts one place for each queue so far that needs the device's room. So a later
        // queue cannot take the room that an earlier one is about to use.
        waiting
            .chain(newcomer)
            .scan(0, move |claimed, (id, asked)| {
                let queue = &self.queues[id];
                let has_own_room =
                    queue.places < queue.limits.room && queue.places + asked <= MOST_PLACES;
                let decision = if queue.open.is_some() || !has_own_room {
                    Decision::WaitForOwnWork
                } else if self.holds(queue) {
                    Decision::WaitForSection
                } else if self.places >= MOST_DEVICE_PLACES {
                    Decision::WaitForRoom
                } else if queue.in_flight == 0 || has_reserve(queue) {
                    Decision::Go
                } else if !self.may_have_backlog(queue, now) {
                    Decision::WaitForHardwareQueue
                } else {
                    *claimed += 1;
                    if self.places + *claimed <= queue.limits.device_room {
                        Decision::Go
                    } else {
                        Decision::WaitForRoom
                    }
                };
                Some((id, decision))
            })
    }

    pub(super) fn decision(&self, id: QueueId, asked: usize, now: Nanos) -> Decision {
        let own = self
            .decide(Some((id, asked)), now)
            .find(|&(other, _)| other == id);
        own.expect("the asker gets a decision").1
    }

    /// How many hardware queues are kept free: one for each `High` queue that is in use, up to half
    /// of all.
    fn kept_hardware_queues(&self, now: Nanos) -> usize {
        let in_use = self
            .high_queues
            .iter()
            .filter(|&&(id, used)| now < used + IN_USE || self.queues[id].in_flight > 0);
        in_use.count().min(self.hardware_queues / 2)
    }

    /// Whether the queue may add a closure behind its work in flight, by rule 4.
    fn may_have_backlog(&self, queue: &Queue, now: Nanos) -> bool {
        let kept = self.kept_hardware_queues(now);
        if kept == 0 || queue.limits.class != Class::Normal {
            return true;
        }
        let is_short =
            |pace: Nanos| (queue.in_flight as Nanos).saturating_mul(pace) < SHORT_BACKLOG;

        self.busy_queues + kept <= self.hardware_queues
            && (!self.could_be_crowded()
                || queue.in_flight == 1
                || queue.pace.is_some_and(is_short))
    }

    /// Whether the closure that has just opened must go as one chain. On an idle queue, one chain
    /// blocks no hardware queue, whereas a run of plain launches would.
    pub(super) fn needs_chain(&self, id: QueueId, now: Nanos) -> bool {
        let kept = self.kept_hardware_queues(now);
        let is_crowded = self.busy_queues + kept.max(1) > self.hardware_queues;
        // Plain launches cannot be taken back once more queues turn up, so they must not start either.
        self.queues[id].in_flight == 0 && (is_crowded || (kept > 0 && self.could_be_crowded()))
    }

    /// Whether the program has at least as many normal queues as there are hardware queues, not
    /// counting the `Gpu`'s own.
    fn could_be_crowded(&self) -> bool {
        self.normal_queues >= self.hardware_queues + OWN_QUEUES
    }
}

/// Whether the queue is within the reserve that `High` and service queues have beside the device's
/// room.
fn has_reserve(queue: &Queue) -> bool {
    queue.limits.class != Class::Normal
        && queue.places < queue.limits.device_room.div_ceil(RESERVE_SHARE)
}
