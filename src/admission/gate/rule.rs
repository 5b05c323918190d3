//! Who may open a closure next. It is a pure function of the gate's state and the time.
//!
//! 1. A queue needs room of its own, and no exclusive section may hold it.
//! 2. A queue with nothing in flight then goes at once. Its closure is usually one chain, which blocks
//!    nothing. Every queue that waits comes to this in the end, so nobody starves.
//! 3. Any other queue needs room on the device, which is served in order of arrival. Each `High` queue
//!    has a reserve of its own beside that.
//! 4. Its closure will wait behind earlier work, and such a *backlog* blocks one of the device's few
//!    hardware queues. A stream finds one that is not blocked only if no more streams are busy than
//!    there are hardware queues, or if none has a backlog. So while a `High` queue is in use, normal
//!    queues may have a backlog only while few of them are busy. If many more could become busy,
//!    that backlog is also kept short, so that it is gone soon after they do.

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

/// A backlog that is kept short has one submission, or as many as should take this long.
const SHORT_BACKLOG: Nanos = 4 * MILLISECOND;

/// The normal queues that a `Gpu` makes for itself. Most programs leave them idle.
const OWN_QUEUES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Go,
    WaitForOwnWork,
    WaitForSection,
    WaitForRoom,
    WaitForHardwareQueue,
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
        // What it carries along is the number of places that queues further ahead have a claim on.
        waiting
            .chain(newcomer)
            .scan(0, move |claimed, (id, asked)| {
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
                } else if !self.may_have_backlog(queue, now) {
                    Verdict::WaitForHardwareQueue
                } else {
                    *claimed += 1;
                    if self.places + *claimed <= queue.limits.device_room {
                        Verdict::Go
                    } else {
                        Verdict::WaitForRoom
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
    fn kept_hardware_queues(&self, now: Nanos) -> usize {
        let in_use = self
            .high_queues
            .iter()
            .filter(|&&(id, used)| now < used + IN_USE || self.queues[id].in_flight > 0);
        in_use.count().min(self.hardware_queues / 2)
    }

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

    /// Whether the closure that has just opened on an idle queue may block a hardware queue that others
    /// need, unless it goes as one chain.
    pub(super) fn needs_chain(&self, id: QueueId, now: Nanos) -> bool {
        let kept = self.kept_hardware_queues(now);
        let is_crowded = self.busy_queues + kept.max(1) > self.hardware_queues;
        // Plain launches cannot be taken back once more queues turn up, so they must not start either.
        self.queues[id].in_flight == 0 && (is_crowded || (kept > 0 && self.could_be_crowded()))
    }

    /// Whether the program has made as many normal queues as there are hardware queues.
    fn could_be_crowded(&self) -> bool {
        self.normal_queues >= self.hardware_queues + OWN_QUEUES
    }
}

fn has_reserve(queue: &Queue) -> bool {
    queue.limits.class != Class::Normal
        && queue.places < queue.limits.device_room.div_ceil(RESERVE_SHARE)
}
