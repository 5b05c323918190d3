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
use std::sync::atomic;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::task::{Context, Poll, ready};

use super::device::{DeviceRoom, Origin};
use super::line::{Line, Supply, Waiter};
use crate::runtime::{Phase, Recheck};
use crate::sync::{AtomicUsize, Mutex};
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

type IsWaiting = Box<dyn Fn() -> bool + Send>;

/// What can be given back without the line's lock.
pub(super) struct Level {
    used: AtomicUsize,
    /// The places of the newest submission, if it is no backlog by itself, or else zero.
    without_backlog: atomic::AtomicUsize,
    /// Whether that submission still waits for another queue, which is a backlog too.
    is_waiting: Mutex<Option<IsWaiting>>,
    /// It was given a turn at the hardware queues, for a closure that has not ended.
    about_to_submit: atomic::AtomicBool,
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

    pub(super) fn set_about_to_submit(&self, is_about: bool) {
        self.about_to_submit.store(is_about, Release);
    }

    pub(super) fn needs_hardware_queue(&self) -> bool {
        self.about_to_submit.load(Acquire)
            || self.used.load(Acquire) & !WANTED > self.without_backlog.load(Acquire)
            || self.is_waiting.lock().as_ref().is_some_and(|it| it())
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
    /// It has asked for a turn at the hardware queues, and has not used one since.
    rationed: bool,
    /// It is being drained.
    closed: bool,
}

impl Turns {
    fn admits(&mut self, asked: usize, line: &Arc<Line<Self>>, take: bool) -> Option<Origin> {
        let Level {
            used,
            device,
            priority,
            ..
        } = &*self.level;
        self.wanted |= asked > 0;
        let word = if asked > 0 {
            used.fetch_or(WANTED, AcqRel)
        } else {
            used.load(Acquire)
        };
        if self.taken || self.closed || !self.level.fits(word, asked) {
            return None;
        }
        if *priority == Priority::Normal && device.hardware.are_rationed() {
            self.rationed = true;
            if !device.hardware.admit(&self.level, line, take) {
                return None;
            }
        }
        let is_high = *priority == Priority::High && device.engine().has_high_queue();
        device.admits(line, is_high, &mut self.blocked, take)
    }

    /// Gives up its claims on what all queues share. Returns whether others may gain by that.
    fn withdraw(&mut self, line: &Arc<Line<Self>>) -> bool {
        let device = &self.level.device;
        let was_blocked = std::mem::take(&mut self.blocked);
        if was_blocked {
            device.withdraw(line);
        }
        let was_rationed = std::mem::take(&mut self.rationed);
        if was_rationed {
            device.hardware.withdraw(&self.level);
            self.level.set_about_to_submit(false);
        }
        was_blocked || was_rationed
    }
}

impl Supply for Turns {
    /// The places that a closure has asked for beforehand, or zero.
    type Want = usize;
    type Grant = Origin;

    fn size(asked: usize) -> usize {
        asked.max(1)
    }

    fn ready(&mut self, asked: usize, line: &Arc<Line<Self>>) -> bool {
        self.admits(asked, line, false).is_some()
    }

    fn take(&mut self, asked: usize, line: &Arc<Line<Self>>) -> Option<Origin> {
        self.admits(asked, line, true).inspect(|_| {
            self.taken = true;
            self.rationed = false;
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
        (self.withdraw(line)).then(|| Arc::clone(&self.level.device) as _)
    }
}

/// The places that a submission has in use, on its queue and on the device.
#[derive(Clone, Copy, Default)]
pub(crate) struct Charge {
    queue: usize,
    device: usize,
    origin: Origin,
}

/// No closure opens on its queue until it is dropped.
pub(crate) struct Closed(Arc<Room>);

impl Drop for Closed {
    fn drop(&mut self) {
        self.0.line.change(|turns| turns.closed = false);
    }
}

impl Room {
    pub(crate) fn new(device: &Arc<DeviceRoom>, priority: Priority, limit: usize) -> Arc<Self> {
        let level = Arc::new(Level {
            used: AtomicUsize::new(0),
            without_backlog: 0.into(),
            is_waiting: Mutex::new(None),
            about_to_submit: false.into(),
            limit,
            priority,
            device: Arc::clone(device),
        });
        let turns = Turns {
            level: Arc::clone(&level),
            taken: false,
            wanted: false,
            blocked: false,
            rationed: false,
            closed: false,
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

    pub(crate) fn has_open_closure(&self) -> bool {
        self.line.inspect(|turns| turns.taken)
    }

    pub(crate) fn close(self: &Arc<Self>) -> Closed {
        self.line.change(|turns| {
            turns.closed = true;
            turns.withdraw(&self.line)
        });
        self.device().wake_blocked();
        Closed(Arc::clone(self))
    }

    pub(crate) fn try_turn(self: &Arc<Self>) -> Result<Option<Turn>> {
        let granted = self.line.try_take(0)?;
        Ok(granted.map(|origin| self.turn(Phase::Draining, 0, origin)))
    }

    pub(crate) fn poll_turn(
        self: &Arc<Self>,
        waiter: &mut Waiter<Turns>,
        asked: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Turn>> {
        let origin = ready!(self.line.poll_take(waiter, asked, cx))?;
        Poll::Ready(Ok(self.turn(waiter.refused_from(), asked, origin)))
    }

    fn turn(self: &Arc<Self>, refused_from: Phase, asked: usize, origin: Origin) -> Turn {
        Turn {
            room: Arc::clone(self),
            refused_from,
            asked,
            origin,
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
        if charge.queue == 0 {
            return false;
        }
        let was_full = used.fetch_sub(charge.queue, AcqRel) >= *limit;
        device.hardware.note_progress(&self.level);
        device.give_back(charge.origin, charge.device) || was_full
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
    origin: Origin,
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

    /// Notes that the submission waits for other queues, for as long as `is_waiting` says so.
    pub(crate) fn note_waits(&self, is_waiting: impl Fn() -> bool + Send + 'static) {
        *self.room.level.is_waiting.lock() = Some(Box::new(is_waiting));
    }

    /// Takes the places of a submission, which gives them back when it is done. It `is_backlog` if
    /// one of its commands may wait long for another.
    pub(crate) fn charge(&mut self, places: usize, is_backlog: bool) -> Charge {
        let level = &self.room.level;
        let queue = places.max(1);
        let device = match self.offloaded {
            true => queue.min(level.device.limit().div_ceil(OFFLOAD_SHARE)),
            false => queue,
        };
        if queue > 1 {
            level.used.fetch_add(queue - 1, AcqRel);
            level.device.overdraw(self.origin, device - 1);
        }
        let without_backlog = if is_backlog { 0 } else { queue };
        level.without_backlog.store(without_backlog, Release);
        self.charged = true;
        Charge {
            queue,
            device,
            origin: self.origin,
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let room = &self.room;
        if !self.offloaded {
            room.device().end_closure();
        }
        room.level.set_about_to_submit(false);
        // The turn's own place, unless a submission has taken it over.
        let unused = Charge {
            queue: usize::from(!self.charged),
            device: 1,
            origin: self.origin,
        };
        // Its turn at the hardware queues ends here, unless the submission made a backlog.
        let is_wanted = room.give_back(unused) || room.device().hardware.are_rationed();
        room.line.change(|turns| turns.taken = false);
        if is_wanted {
            room.device().wake_blocked();
        }
    }
}
