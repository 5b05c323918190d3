//! Room on a queue and on the device, counted in driver commands, and the turn at a queue.
//!
//! A launch blocks when about 1,000 commands are pending on its hardware queue, which streams
//! share. And threads that meet inside the driver on one stream slow each other down. So tasks
//! wait here instead, without blocking.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use smallvec::SmallVec;

use super::gate::{Followup, Recheck};
use super::{Gate, Lane, Supply, Waiter};
use crate::Result;
use crate::sync::Mutex;

/// One queue's room. A submission is admitted while there is any, and may then overdraw it.
pub(crate) struct Room {
    used: usize,
    limit: usize,
    turn_taken: bool,
    /// Whether this queue is in the device's line.
    blocked: bool,
}

impl Room {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            used: 0,
            limit,
            turn_taken: false,
            blocked: false,
        }
    }

    pub(crate) fn used(&self) -> usize {
        self.used
    }

    fn admits(&mut self, gate: &Arc<Gate<Self>>, take: bool) -> bool {
        if self.turn_taken || self.used >= self.limit {
            return false;
        }
        let mut device = gate.engine().room.0.lock();
        let place = self.blocked.then(|| device.place_of(gate)).flatten();
        let admitted = place.unwrap_or(device.line.len()) < device.free();
        if !admitted && place.is_none() {
            device.line.push_back(Arc::downgrade(gate));
            self.blocked = true;
        } else if admitted && take {
            place.map(|place| device.line.remove(place));
            device.used += 1;
            (self.used, self.turn_taken, self.blocked) = (self.used + 1, true, false);
        }
        admitted
    }
}

impl Supply for Room {
    type Want = ();
    type Grant = ();

    fn size((): ()) -> usize {
        1
    }

    fn ready(&mut self, (): (), gate: &Arc<Gate<Self>>) -> bool {
        self.admits(gate, false)
    }

    fn take(&mut self, (): (), gate: &Arc<Gate<Self>>) -> Option<()> {
        self.admits(gate, true).then_some(())
    }

    fn unwanted(&mut self, gate: &Arc<Gate<Self>>) -> Option<Arc<dyn Recheck>> {
        std::mem::take(&mut self.blocked).then(|| {
            let room = &gate.engine().room;
            let mut device = room.0.lock();
            device.place_of(gate).map(|place| device.line.remove(place));
            Arc::clone(room) as Arc<dyn Recheck>
        })
    }
}

/// The room that all queues share. Queues that find none take their turns in order.
pub(super) struct DeviceRoom(Mutex<Device>);

struct Device {
    used: usize,
    limit: usize,
    line: VecDeque<Weak<Gate<Room>>>,
}

impl Device {
    fn free(&self) -> usize {
        self.limit.saturating_sub(self.used)
    }

    fn place_of(&self, gate: &Arc<Gate<Room>>) -> Option<usize> {
        self.line
            .iter()
            .position(|other| other.as_ptr() == Arc::as_ptr(gate))
    }
}

impl DeviceRoom {
    pub(super) fn new(limit: usize) -> Self {
        Self(Mutex::new(Device {
            used: 0,
            limit,
            line: VecDeque::new(),
        }))
    }
}

impl Recheck for DeviceRoom {
    fn recheck(self: Arc<Self>) {
        let next: SmallVec<[_; 8]> = {
            let mut device = self.0.lock();
            device.line.retain(|gate| gate.strong_count() > 0);
            device
                .line
                .iter()
                .take(device.free())
                .filter_map(Weak::upgrade)
                .collect()
        };
        next.into_iter().for_each(Recheck::recheck);
    }
}

/// The waking that returned room calls for.
#[must_use]
pub(super) struct Returned(Followup, Option<Arc<DeviceRoom>>);

impl Returned {
    pub(super) fn run(self) {
        self.1.into_iter().for_each(Recheck::recheck);
        self.0.run();
    }
}

impl Gate<Room> {
    pub(super) fn give_back(self: &Arc<Self>, commands: usize, and_turn: bool) -> Returned {
        let room = &self.engine().room;
        let mut device = room.0.lock();
        device.used -= commands;
        let others_wait = !device.line.is_empty();
        drop(device);
        let followup = self.change(|queue| {
            queue.used -= commands;
            queue.turn_taken &= !and_turn;
        });
        Returned(followup, others_wait.then(|| Arc::clone(room)))
    }
}

/// The right to enqueue on a lane, with room for one command.
pub(crate) struct Turn(Option<Arc<Lane>>);

impl Turn {
    pub(crate) fn try_take(lane: &Arc<Lane>) -> Result<Option<Self>> {
        Ok(lane
            .room()
            .try_take(())?
            .map(|()| Self(Some(Arc::clone(lane)))))
    }

    pub(crate) fn poll_take(
        lane: &Arc<Lane>,
        waiter: &mut Waiter,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Self>> {
        ready!(lane.room().poll_take(waiter, (), cx))?;
        Poll::Ready(Ok(Self(Some(Arc::clone(lane)))))
    }

    pub(super) fn lane(&self) -> &Arc<Lane> {
        self.0.as_ref().expect("a turn has its lane until it ends")
    }

    /// Takes on the duty to call [`end_turn`] on the lane's room.
    pub(super) fn into_lane(mut self) -> Arc<Lane> {
        self.0.take().expect("a turn has its lane until it ends")
    }
}

/// Ends a turn in which `commands`, at least one, were enqueued. They keep their room.
pub(super) fn end_turn(gate: &Arc<Gate<Room>>, commands: usize) -> Followup {
    if commands > 1 {
        gate.engine().room.0.lock().used += commands - 1;
    }
    gate.change(|queue| {
        queue.used += commands - 1;
        queue.turn_taken = false;
    })
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(lane) = self.0.take() {
            lane.room().give_back(1, true).run();
        }
    }
}
