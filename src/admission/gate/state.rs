//! All that the gate knows, and how `open`, `close` and `finish` change it.

use std::collections::VecDeque;

use slab::Slab;

use super::drain::Drain;
use crate::sync::Nanos;

pub(crate) type QueueId = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Class {
    Normal,
    High,
    /// The queue for the crate's own small work. It is admitted as a `High` queue is, but no
    /// hardware queue is kept free for it.
    Service,
}

/// What a queue was made with.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) class: Class,
    /// The launch-queue places that the queue may have in use.
    pub(crate) room: usize,
    /// The places that the whole context may have in use, by the setting of the queue's `Gpu`.
    pub(crate) device_room: usize,
}

/// What one submission counts for until it has finished.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    /// The places that the submission takes of its queue's room.
    pub(crate) places: usize,
    /// The places that it takes of the context's room. For an offloaded closure this is capped.
    pub(crate) device_places: usize,
    pub(crate) submitted: Nanos,
}

#[derive(Clone, Copy)]
pub(super) struct OpenClosure {
    pub(super) since: Nanos,
    /// Whether the closure runs on a thread of the user's executor, and is not offloaded.
    pub(super) is_on_worker: bool,
}

/// The gate's view of one queue.
#[derive(Clone)]
pub(super) struct Queue {
    pub(super) limits: Limits,
    pub(super) open: Option<OpenClosure>,
    /// The places that the queue's submissions in flight take of its own room.
    pub(super) places: usize,
    /// The places that they take of the context's room.
    device_places: usize,
    pub(super) in_flight: usize,
    /// Whether the queue is counted in `State::busy_queues`.
    is_busy: bool,
    /// When the queue last opened a closure while idle, or finished a submission.
    pub(super) last_progress: Nanos,
    /// A moving average of the time that each submission took, from `last_progress` to its end.
    pub(super) pace: Option<Nanos>,
    /// The longest time that the queue's work has stayed in flight since the drain began. It is a
    /// duration, and not a count of submissions.
    pub(super) depth: Nanos,
    /// How many more of the queue's closures the drain waits for, before it holds any queue.
    pub(super) awaited: usize,
    /// If the gate has refused the queue's first waiter, the places that the waiter asked for.
    pub(super) refused: Option<usize>,
}

impl Queue {
    /// How many of the queue's closures are open or in flight.
    pub(super) fn unfinished(&self) -> usize {
        self.in_flight + usize::from(self.open.is_some())
    }
}

#[derive(Clone)]
pub(super) struct State {
    /// How many hardware queues the device has, onto which the driver maps all streams.
    pub(super) hardware_queues: usize,
    pub(super) queues: Slab<Queue>,
    /// The places in use in the whole context. An open closure counts as one.
    pub(super) places: usize,
    pub(super) normal_queues: usize,
    /// How many normal queues have unfinished work. An idle queue that has a refused waiter counts
    /// too, as it is about to submit.
    pub(super) busy_queues: usize,
    /// The `High` queues that have been used, each with the time of its last closure.
    pub(super) high_queues: Vec<(QueueId, Nanos)>,
    /// The queues that wait for something that all queues share, in order of arrival. A queue that
    /// waits only for its own work is not here.
    pub(super) waiting: VecDeque<QueueId>,
    pub(super) drain: Option<Drain>,
    /// How many exclusive sections hold every queue. Pauses and the abort of a communicator do not
    /// wait for other sections, so there can be several.
    pub(super) holding_sections: usize,
}

impl State {
    pub(super) fn new(hardware_queues: usize) -> Self {
        Self {
            hardware_queues,
            queues: Slab::new(),
            places: 0,
            normal_queues: 0,
            busy_queues: 0,
            high_queues: Vec::new(),
            waiting: VecDeque::new(),
            drain: None,
            holding_sections: 0,
        }
    }

    pub(super) fn add(&mut self, limits: Limits) -> QueueId {
        // A queue that is made during a drain starts as the deepest, and so is held first.
        // Otherwise a program that makes a queue for each request would keep the drain from ending.
        let depth = self.drain.as_ref().map_or(0, |drain| drain.deepest);
        self.normal_queues += usize::from(limits.class == Class::Normal);
        self.queues.insert(Queue {
            limits,
            open: None,
            places: 0,
            device_places: 0,
            in_flight: 0,
            is_busy: false,
            last_progress: 0,
            pace: None,
            depth,
            awaited: 0,
            refused: None,
        })
    }

    pub(super) fn remove(&mut self, id: QueueId) {
        self.withdraw(id);
        self.high_queues.retain(|&(other, _)| other != id);
        let queue = self.queues.remove(id);
        self.places -= queue.device_places;
        self.normal_queues -= usize::from(queue.limits.class == Class::Normal);
        self.busy_queues -= usize::from(queue.is_busy);
    }

    /// Notes that a queue's first waiter was refused. `is_shared` says that it lacks something that
    /// all queues share, in which case the queue joins `waiting`.
    pub(super) fn refuse(&mut self, id: QueueId, asked: usize, is_shared: bool) {
        self.queues[id].refused = Some(asked);
        if is_shared && !self.waiting.contains(&id) {
            self.waiting.push_back(id);
        }
    }

    /// Notes that the queue no longer waits.
    pub(super) fn withdraw(&mut self, id: QueueId) {
        if self.queues[id].refused.take().is_some() {
            self.waiting.retain(|&other| other != id);
            self.count_busy(id);
        }
    }

    pub(super) fn open(&mut self, id: QueueId, now: Nanos) {
        self.withdraw(id);
        self.places += 1;

        let queue = &mut self.queues[id];
        if queue.in_flight == 0 {
            queue.last_progress = now;
        }
        queue.open = Some(OpenClosure {
            since: now,
            is_on_worker: true,
        });
        if queue.limits.class == Class::High {
            self.high_queues.retain(|&(other, _)| other != id);
            self.high_queues.push((id, now));
        }
        self.count_busy(id);
    }

    /// Ends the queue's open closure, which has left `load` on the device, or nothing.
    pub(super) fn close(&mut self, id: QueueId, load: Option<Load>) {
        self.places -= 1;

        let queue = &mut self.queues[id];
        queue.open = None;
        if let Some(load) = load {
            self.places += load.device_places;
            queue.device_places += load.device_places;
            queue.places += load.places;
            queue.in_flight += 1;
        }
        queue.awaited = queue.awaited.min(queue.in_flight);
        self.count_busy(id);
    }

    /// Takes off the load of the queue's oldest submission, which has ended.
    pub(super) fn finish(&mut self, id: QueueId, load: Load, now: Nanos) {
        self.places -= load.device_places;
        let queue = &mut self.queues[id];
        queue.device_places -= load.device_places;
        queue.places -= load.places;
        queue.in_flight -= 1;

        queue.awaited = queue.awaited.saturating_sub(1);
        let took = now.saturating_sub(queue.last_progress);
        queue.pace = Some(queue.pace.map_or(took, |pace| (3 * pace + took) / 4));
        queue.last_progress = now;
        if let Some(drain) = &mut self.drain {
            queue.depth = queue.depth.max(now.saturating_sub(load.submitted));
            drain.deepest = drain.deepest.max(queue.depth);
        }
        self.count_busy(id);
    }

    /// Updates `busy_queues` after a change to the queue.
    fn count_busy(&mut self, id: QueueId) {
        let queue = &mut self.queues[id];
        let is_busy = queue.limits.class == Class::Normal
            && (queue.unfinished() > 0 || queue.refused.is_some());
        if std::mem::replace(&mut queue.is_busy, is_busy) != is_busy {
            self.busy_queues = if is_busy {
                self.busy_queues + 1
            } else {
                self.busy_queues - 1
            };
        }
    }
}
