//! A queue's side of the gate: the line of its waiters, and the turn that one of them has.
//!
//! The driver's launch queue has about 1,000 places, and a launch blocks when all are taken.
//! Threads that meet inside the driver on one stream also slow each other down. So a task waits
//! here instead, as a future, and goes through three stages:
//!
//! 1. It waits in the queue's line until no other closure has the [`Turn`], and the gate lets it
//!    in. Both are decided in one step, under the line's lock.
//! 2. It runs its closure, and calls [`Turn::charge`] with the places that its commands took.
//!    Dropping the turn then lets the next waiter in.
//! 3. Its submission keeps the [`Charge`] while it is in flight. Whichever thread settles the
//!    submission calls [`Room::give_back`].

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use super::gate::{
    CLOSURE_PATIENCE, Class, Decision, Gate, GpuGate, IN_USE, Limits, Load, Pass, QueueId,
};
use super::line::{Line, Supply, Waiter};
use crate::runtime::{Phase, Recheck};
use crate::{Priority, Result};

/// An offloaded closure may enqueue without limit. So that it cannot shut out other queues, it is
/// charged at most the device's room divided by this.
const OFFLOAD_SHARE: usize = 4;

/// One queue's admission: its turn, its waiters, and its entry at the gate.
pub(crate) struct Room {
    line: Arc<Line<Turns>>,
    gpu: Arc<GpuGate>,
    id: QueueId,
    /// The launch-queue places that the queue may have in use before its next closure must wait.
    limit: usize,
    priority: Priority,
}

/// The supply of a queue's line: its one turn, which is granted only if the gate agrees.
pub(crate) struct Turns {
    gate: Arc<Gate>,
    id: QueueId,
    /// Whether a closure has the turn.
    is_taken: bool,
    /// Whether the gate has refused the first waiter. The gate then has the line look again when
    /// that may have changed.
    is_refused: bool,
    /// Whether the poller has a timer that makes the line ask the gate again.
    has_timer: bool,
}

impl Turns {
    /// Asks the gate, unless the turn is taken. If `opens` is set and the gate agrees, this takes
    /// the turn.
    fn ask(&mut self, requested_room: usize, line: &Arc<Line<Self>>, opens: bool) -> Option<Pass> {
        if self.is_taken {
            return None;
        }
        let answer = self.gate.ask(self.id, requested_room, opens);
        self.is_taken = opens && answer.is_ok();
        self.is_refused = answer.is_err() || (self.is_refused && !opens);
        // A `High` queue goes out of use by the mere passing of time, which wakes nobody. So a
        // waiter that is refused for its sake needs a timer.
        if matches!(answer, Err(Decision::WaitForHardwareQueue))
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
    /// The places that a closure has requested in advance, with `Submit::room`, or zero.
    type Want = usize;
    type Grant = Pass;

    fn size(requested_room: usize) -> usize {
        requested_room.max(1)
    }

    fn ready(&mut self, requested_room: usize, line: &Arc<Line<Self>>) -> bool {
        // A waiter that only waited for the turn will most likely pass the gate, and asks the gate
        // itself when it is polled. So the gate's lock is not taken for it here.
        !self.is_taken && (!self.is_refused || self.ask(requested_room, line, false).is_some())
    }

    fn take(&mut self, requested_room: usize, line: &Arc<Line<Self>>) -> Option<Pass> {
        self.ask(requested_room, line, true)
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

/// The share of its queue's room, and of the device's, that a submission has while it is in flight.
#[derive(Clone, Copy, Default)]
pub(crate) struct Charge {
    /// `None` for other code's work, which takes no turn and no room.
    load: Option<Load>,
    /// Whether the queue's next closure would have had to wait, when this one ended. The poller
    /// then looks promptly for this submission's end.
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

    /// Whether the gate has refused the first waiter, which then waits for more than another
    /// closure's end.
    pub(crate) fn is_refused(&self) -> bool {
        self.line.inspect(|turns| turns.is_refused)
    }

    /// Whether a closure would have to wait even if no other had the queue's turn, or were next for it.
    pub(crate) fn is_refused_by_gate(&self) -> bool {
        self.line
            .inspect(|turns| !turns.is_taken && !turns.gate.would_admit(turns.id, 0))
    }

    /// Returns the queue's id at the gate, if its closure has been open for `CLOSURE_PATIENCE`. An
    /// exclusive section no longer waits for such a closure to end.
    pub(crate) fn outlasting_closure(&self) -> Option<QueueId> {
        (self.gpu.gate.open_for(self.id)? >= CLOSURE_PATIENCE).then_some(self.id)
    }

    /// Takes the turn if that needs no waiting.
    pub(crate) fn try_turn(self: &Arc<Self>) -> Result<Option<Turn>> {
        self.gpu.engine.health.refuse_exclusive()?;
        let granted = self.line.try_take(0)?;
        Ok(granted.map(|pass| self.turn(Phase::Draining, 0, pass)))
    }

    /// Takes the turn ahead of all waiters, unless a closure has it. The caller must own an
    /// exclusive section. The gate's rule is skipped, as it refuses every queue during one.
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

    /// Waits in line for the turn. `asked` is the places that the closure wants beforehand, or
    /// zero.
    pub(crate) fn poll_turn(
        self: &Arc<Self>,
        waiter: &mut Waiter<Turns>,
        requested_room: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Turn>> {
        let pass = ready!(self.line.poll_take(waiter, requested_room, cx))?;
        Poll::Ready(Ok(self.turn(waiter.refused_from(), requested_room, pass)))
    }

    fn turn(self: &Arc<Self>, refused_from: Phase, requested_room: usize, pass: Pass) -> Turn {
        Turn {
            room: Arc::clone(self),
            refused_from,
            requested_room,
            needs_chain: pass.needs_chain,
            is_offloaded: false,
            must_wake: None,
        }
    }

    /// Gives the gate back the places of a submission that has ended. If this returns `true`,
    /// somebody may be waiting for the room, and the caller must call `wake_waiters` once it holds
    /// no lock.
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
    /// The phase of a shutdown from which the submission is refused, although it has the turn.
    pub(crate) refused_from: Phase,
    /// The places that the closure asked for beforehand.
    pub(crate) requested_room: usize,
    /// Whether the commands should go as one chain. See [`Pass::needs_chain`].
    pub(crate) needs_chain: bool,
    is_offloaded: bool,
    /// `None` until the gate has been told of the closure's end. Then, whether any queue is waiting
    /// at the gate, and must be woken when the turn is dropped.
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
