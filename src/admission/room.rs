//! A queue's turn, and its room.
//!
//! The driver's launch queue has about 1,000 places, and a launch blocks when they are taken.
//! Threads that meet inside the driver on one stream also slow each other down. So a task waits
//! here instead, as a future, until nobody else has the queue's *turn* and there is *room*: fewer
//! places in use than the limit, on the queue and on the device.
//!
//! A turn takes one place. A closure may then use more, and the submission keeps its [`Charge`]
//! until the device has finished it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Context, Poll, ready};

use super::device::DeviceRoom;
use super::line::{Line, Supply, Waiter};
use crate::runtime::{Phase, Recheck};
use crate::sync::AtomicUsize;
use crate::{Priority, Result};

/// An offloaded closure has no limit, so it is charged at most this share of the device's room.
const OFFLOAD_SHARE: usize = 4;
/// The places that one stream may have in use. The driver blocks at 1,021.
pub(crate) const MOST_PLACES: usize = 1000;
/// Set in `used` while a waiter needs more than the ordinary room, so that any return looks full.
const WANTED: usize = 1 << (usize::BITS - 1);

pub(crate) struct Room {
    line: Arc<Line<Turns>>,
    level: Arc<Level>,
}

/// What can be given back without the line's lock.
struct Level {
    used: AtomicUsize,
    limit: usize,
    priority: Priority,
    device: Arc<DeviceRoom>,
}

impl Level {
    /// Whether the queue has room for a closure that `asked` for places, while `used` is `word`.
    fn fits(&self, word: usize, asked: usize) -> bool {
        let used = word & !WANTED;
        used < self.limit && used + asked <= MOST_PLACES
    }
}

/// The supply of a queue's line.
pub(crate) struct Turns {
    level: Arc<Level>,
    taken: bool,
    /// `WANTED` is set.
    wanted: bool,
    /// This queue is among those that wait for the device's room.
    blocked: bool,
}

impl Turns {
    fn admits(&mut self, asked: usize, line: &Arc<Line<Self>>, take: bool) -> bool {
        let Level { used, device, .. } = &*self.level;
        self.wanted |= asked > 0;
        let word = if asked > 0 {
            used.fetch_or(WANTED, AcqRel)
        } else {
            used.load(Acquire)
        };
        !self.taken && self.level.fits(word, asked) && device.admits(line, &mut self.blocked, take)
    }
}

impl Supply for Turns {
    /// The places that a closure has asked for beforehand, or zero.
    type Want = usize;
    type Grant = ();

    fn size(asked: usize) -> usize {
        asked.max(1)
    }

    fn ready(&mut self, asked: usize, line: &Arc<Line<Self>>) -> bool {
        self.admits(asked, line, false)
    }

    fn take(&mut self, asked: usize, line: &Arc<Line<Self>>) -> Option<()> {
        self.admits(asked, line, true).then(|| {
            self.taken = true;
            self.level.used.fetch_add(1, AcqRel);
        })
    }

    fn has_spare(&self, size: usize) -> bool {
        self.wanted && !self.taken && self.level.fits(self.level.used.load(Acquire), size)
    }

    fn unwanted(&mut self, line: &Arc<Line<Self>>) -> Option<Arc<dyn Recheck>> {
        if std::mem::take(&mut self.wanted) {
            self.level.used.fetch_and(!WANTED, AcqRel);
        }
        std::mem::take(&mut self.blocked).then(|| {
            self.level.device.withdraw(line);
            Arc::clone(&self.level.device) as _
        })
    }
}

/// The places that a submission has in use, on its queue and on the device.
#[derive(Clone, Copy, Default)]
pub(crate) struct Charge {
    queue: usize,
    device: usize,
}

impl Room {
    pub(crate) fn new(device: &Arc<DeviceRoom>, priority: Priority, limit: usize) -> Arc<Self> {
        let level = Arc::new(Level {
            used: AtomicUsize::new(0),
            limit,
            priority,
            device: Arc::clone(device),
        });
        let turns = Turns {
            level: Arc::clone(&level),
            taken: false,
            wanted: false,
            blocked: false,
        };
        let line = Line::new(device.engine(), turns);
        Arc::new(Self { line, level })
    }

    pub(crate) fn device(&self) -> &Arc<DeviceRoom> {
        &self.level.device
    }

    pub(crate) fn priority(&self) -> Priority {
        self.level.priority
    }

    pub(crate) fn limit(&self) -> usize {
        self.level.limit
    }

    pub(crate) fn used(&self) -> usize {
        self.level.used.load(Acquire) & !WANTED
    }

    /// Whether the next submitter would have to wait for work to finish.
    pub(crate) fn is_full(&self) -> bool {
        self.used() >= self.limit() || self.level.device.is_full()
    }

    pub(crate) fn line(&self) -> &Arc<Line<Turns>> {
        &self.line
    }

    pub(crate) fn try_turn(self: &Arc<Self>) -> Result<Option<Turn>> {
        let granted = self.line.try_take(0)?;
        Ok(granted.map(|()| self.turn(Phase::Draining, 0)))
    }

    pub(crate) fn poll_turn(
        self: &Arc<Self>,
        waiter: &mut Waiter<Turns>,
        asked: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Turn>> {
        ready!(self.line.poll_take(waiter, asked, cx))?;
        Poll::Ready(Ok(self.turn(waiter.refused_from(), asked)))
    }

    fn turn(self: &Arc<Self>, refused_from: Phase, asked: usize) -> Turn {
        Turn {
            room: Arc::clone(self),
            refused_from,
            asked,
            offloaded: false,
            charged: false,
        }
    }

    /// Returns whether anyone may have been waiting for it. If so, the caller must `wake_waiters`.
    #[must_use]
    pub(crate) fn give_back(&self, charge: Charge) -> bool {
        let Level {
            used,
            limit,
            device,
            ..
        } = &*self.level;
        charge.queue > 0
            && (used.fetch_sub(charge.queue, AcqRel) >= *limit) | device.give_back(charge.device)
    }

    pub(crate) fn wake_waiters(&self) {
        self.level.device.wake_blocked();
        self.line.change(|_| ());
    }
}

/// The right to enqueue on a queue. Dropping it lets the next waiter in.
pub(crate) struct Turn {
    room: Arc<Room>,
    /// The phase from which the submission is refused after all.
    pub(crate) refused_from: Phase,
    /// The places that the closure asked for beforehand.
    pub(crate) asked: usize,
    offloaded: bool,
    /// A submission has taken over the turn's own place.
    charged: bool,
}

impl Turn {
    /// Notes that the closure will run on a thread of ours, so that a pause need not wait for it.
    pub(crate) fn offload(&mut self) {
        if !std::mem::replace(&mut self.offloaded, true) {
            self.room.device().end_closure();
        }
    }

    pub(crate) fn is_offloaded(&self) -> bool {
        self.offloaded
    }

    /// Takes the places of a submission, which gives them back when it is done.
    pub(crate) fn charge(&mut self, places: usize) -> Charge {
        let level = &self.room.level;
        let queue = places.max(1);
        let device = match self.offloaded {
            true => queue.min(level.device.limit().div_ceil(OFFLOAD_SHARE)),
            false => queue,
        };
        if queue > 1 {
            level.used.fetch_add(queue - 1, AcqRel);
            level.device.overdraw(device - 1);
        }
        self.charged = true;
        Charge { queue, device }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let room = &self.room;
        if !self.offloaded {
            room.device().end_closure();
        }
        if !self.charged
            && room.give_back(Charge {
                queue: 1,
                device: 1,
            })
        {
            room.device().wake_blocked();
        }
        room.line.change(|turns| turns.taken = false);
    }
}
