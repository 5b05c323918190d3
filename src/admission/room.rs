//! A queue's side of the gate: the line of its waiters, and the turn that one of them has.
//!
//! The driver's launch queue has about 1,000 places, and a launch blocks when they are taken. Threads
//! that meet inside the driver on one stream also slow each other down. So a task waits here instead,
//! as a future, until nobody else has the queue's *turn* and the gate lets it in. Its submission then
//! keeps a [`Charge`] until the device has finished it.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use super::gate::{
    CLOSURE_PATIENCE, Class, Gate, GpuGate, IN_USE, Limits, Load, Pass, QueueId, Verdict,
};
use super::line::{Line, Supply, Waiter};
use crate::runtime::{Phase, Recheck};
use crate::{Priority, Result};

/// An offloaded closure has no limit, so it is charged at most this share of the device's room.
const OFFLOAD_SHARE: usize = 4;

pub(crate) struct Room {
    line: Arc<Line<Turns>>,
    gpu: Arc<GpuGate>,
    id: QueueId,
    limit: usize,
    priority: Priority,
}

/// The supply of a queue's line.
pub(crate) struct Turns {
    gate: Arc<Gate>,
    id: QueueId,
    is_taken: bool,
    /// The gate has refused the first waiter, and will have the line look again.
    is_refused: bool,
    has_timer: bool,
}

impl Turns {
    fn ask(&mut self, asked: usize, line: &Arc<Line<Self>>, opens: bool) -> Option<Pass> {
        if self.is_taken {
            return None;
        }
        let answer = self.gate.ask(self.id, asked, opens);
        self.is_taken = opens && answer.is_ok();
        self.is_refused = answer.is_err() || (self.is_refused && !opens);
        // No event tells that `High` queues have gone out of use.
        if matches!(answer, Err(Verdict::WaitForHardwareQueue))
            && !std::mem::replace(&mut self.has_timer, true)
        {
            let weak = Arc::downgrade(line);
            line.engine().watch(IN_USE, move || {
                let again = weak.upgrade()?.change(|turns| {
                    turns.has_timer = turns.is_refused;
                    turns.has_timer
                });
                again.then_some(IN_USE)
            });
        }
        answer.ok()
    }
}

impl Supply for Turns {
    /// The places that a closure has asked for beforehand, or zero.
    type Want = usize;
    type Grant = Pass;

    fn size(asked: usize) -> usize {
        asked.max(1)
    }

    fn ready(&mut self, asked: usize, line: &Arc<Line<Self>>) -> bool {
        // One that only waited for the turn will most likely pass, and asks for itself anyway.
        !self.is_taken && (!self.is_refused || self.ask(asked, line, false).is_some())
    }

    fn take(&mut self, asked: usize, line: &Arc<Line<Self>>) -> Option<Pass> {
        self.ask(asked, line, true)
    }

    fn has_spare(&self, size: usize) -> bool {
        self.is_refused && !self.is_taken && self.gate.would_admit(self.id, size)
    }

    fn unwanted(&mut self, _: &Arc<Line<Self>>) -> Option<Arc<dyn Recheck>> {
        std::mem::take(&mut self.is_refused).then(|| {
            self.gate.withdraw(self.id);
            Arc::clone(&self.gate) as _
        })
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        self.gate.remove(self.id);
    }
}

/// What a submission has of its queue's and the device's room.
#[derive(Clone, Copy, Default)]
pub(crate) struct Charge {
    /// Absent for other code's work, which takes no turn.
    load: Option<Load>,
    /// The queue's next closure would have had to wait.
    pub(crate) fills_queue: bool,
}

impl Room {
    pub(crate) fn new(gpu: &Arc<GpuGate>, priority: Priority, limit: usize) -> Arc<Self> {
        let gate = Arc::clone(&gpu.gate);
        let class = if priority == Priority::High {
            Class::High
        } else {
            Class::Normal
        };
        let id = gate.add(Limits {
            class,
            room: limit,
            device_room: gpu.device_room,
        });
        let turns = Turns {
            gate,
            id,
            is_taken: false,
            is_refused: false,
            has_timer: false,
        };
        let line = Line::new(gpu.engine(), turns);
        gpu.gate
            .set_line(id, Arc::downgrade(&line) as Weak<dyn Recheck>);
        Arc::new(Self {
            line,
            gpu: Arc::clone(gpu),
            id,
            limit,
            priority,
        })
    }

    /// Makes this the queue of the crate's own small work.
    pub(crate) fn make_service(&self) {
        self.gpu.gate.set_class(self.id, Class::Service);
    }

    pub(crate) fn gate(&self) -> &Arc<GpuGate> {
        &self.gpu
    }

    pub(crate) fn id(&self) -> QueueId {
        self.id
    }

    pub(crate) fn priority(&self) -> Priority {
        self.priority
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn used(&self) -> usize {
        self.gpu.gate.places(self.id)
    }

    pub(crate) fn line(&self) -> &Arc<Line<Turns>> {
        &self.line
    }

    /// Whether its first waiter waits for more than another closure's end.
    pub(crate) fn is_refused(&self) -> bool {
        self.line.inspect(|turns| turns.is_refused)
    }

    /// Its id at the gate, if an exclusive section no longer waits for the end of its closure.
    pub(crate) fn outlasting_closure(&self) -> Option<QueueId> {
        (self.gpu.gate.open_for(self.id)? >= CLOSURE_PATIENCE).then_some(self.id)
    }

    pub(crate) fn try_turn(self: &Arc<Self>) -> Result<Option<Turn>> {
        self.gpu.engine.health.refuse_exclusive()?;
        let granted = self.line.try_take(0)?;
        Ok(granted.map(|pass| self.turn(Phase::Draining, 0, pass)))
    }

    /// Takes the turn ahead of all waiters, unless a closure has it. The caller has an exclusive section,
    /// in which the gate would refuse.
    pub(crate) fn seize_turn(self: &Arc<Self>) -> Option<Turn> {
        let is_seized = self.line.change(|turns| {
            let is_free = !std::mem::replace(&mut turns.is_taken, true);
            if is_free {
                turns.gate.open_in_section(turns.id);
            }
            is_free
        });
        is_seized.then(|| self.turn(Phase::Draining, 0, Pass { needs_chain: false }))
    }

    pub(crate) fn poll_turn(
        self: &Arc<Self>,
        waiter: &mut Waiter<Turns>,
        asked: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Turn>> {
        let pass = ready!(self.line.poll_take(waiter, asked, cx))?;
        Poll::Ready(Ok(self.turn(waiter.refused_from(), asked, pass)))
    }

    fn turn(self: &Arc<Self>, refused_from: Phase, asked: usize, pass: Pass) -> Turn {
        Turn {
            room: Arc::clone(self),
            refused_from,
            asked,
            needs_chain: pass.needs_chain,
            is_offloaded: false,
            must_wake: None,
        }
    }

    /// Returns whether anyone may have been waiting for it. If so, the caller must `wake_waiters`.
    #[must_use]
    pub(crate) fn give_back(&self, charge: Charge) -> bool {
        charge
            .load
            .is_some_and(|load| self.gpu.gate.finish(self.id, load))
    }

    pub(crate) fn wake_waiters(&self) {
        self.gpu.gate.wake();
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
    /// See `Pass`.
    pub(crate) needs_chain: bool,
    is_offloaded: bool,
    /// Whether other queues wait, once the gate has been told of the closure's end.
    must_wake: Option<bool>,
}

impl Turn {
    /// Notes that the closure will run on a thread of ours, so that a pause need not wait for it.
    pub(crate) fn offload(&mut self) {
        self.is_offloaded = true;
        self.room.gpu.gate.move_off_worker(self.room.id);
    }

    pub(crate) fn is_offloaded(&self) -> bool {
        self.is_offloaded
    }

    /// Ends the closure with a submission of so many `places`.
    pub(crate) fn charge(&mut self, places: usize) -> Charge {
        let GpuGate {
            gate, device_room, ..
        } = &*self.room.gpu;
        let places = places.max(1);
        let most = if self.is_offloaded {
            device_room.div_ceil(OFFLOAD_SHARE)
        } else {
            places
        };
        let load = Some(Load {
            places,
            device_places: places.min(most),
            submitted: gate.now(),
        });
        let (fills_queue, must_wake) = gate.close(self.room.id, load);
        self.must_wake = Some(must_wake);
        Charge { load, fills_queue }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let gate = &self.room.gpu.gate;
        let must_wake = self
            .must_wake
            .unwrap_or_else(|| gate.close(self.room.id, None).1);
        self.room.line.change(|turns| turns.is_taken = false);
        if must_wake {
            gate.wake();
        }
    }
}
