//! The gate: the one place that says whether a closure may open, for all `Gpu`s of a context.
//!
//! The gate is one [`State`] under one lock. `rule.rs` decides from that state alone who may go,
//! and `drain.rs` empties the device for an exclusive [`Section`]. This file has the lock, and the
//! waking.
//!
//! # Protocol
//!
//! 1. A queue's waiter calls `ask`, inside its own poll. The gate either opens the closure, or
//!    notes the queue as refused.
//! 2. When the closure ends, its thread calls `close` with the load that it has put on the device.
//! 3. When that work is seen to have ended, the poller or a task calls `finish`.
//!
//! `close` and `finish` may let a refused queue go, and return whether there is any. Their caller
//! then calls `wake`, once it holds no lock. `wake` asks the rule which waiting queues could go
//! now, and has their lines look again.
//!
//! A refusal is noted under the same lock as every change, so no wake-up is lost. And the gate
//! never hands anything to a waiter: a woken waiter asks again for itself. So nothing is reserved
//! for a future that may never be polled again.

mod drain;
mod rule;
mod section;
mod state;
#[cfg(test)]
mod tests;

use std::sync::{self, Arc, PoisonError, Weak};

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

pub(crate) use self::drain::{CLOSURE_PATIENCE, LONGEST_PERIOD, Survey};
pub(crate) use self::rule::{Decision, IN_USE, MOST_PLACES};
pub(crate) use self::section::{BETWEEN_SECTIONS, Section, Tenant};
use self::state::State;
pub(crate) use self::state::{Class, Limits, Load, QueueId};
use crate::driver::Context;
use crate::runtime::{Engine, Recheck, Schedule};
use crate::sync::{Mutex, Nanos};

/// The gate of each context that has an open `Gpu`.
static GATES: sync::Mutex<Vec<(Context, Weak<Gate>)>> = sync::Mutex::new(Vec::new());

/// The admission state of one CUDA context, which all its `Gpu`s share.
pub(crate) struct Gate {
    /// The schedule of the context's first `Gpu`, used only for its clock. Each `Gpu` has a clock
    /// of its own, and the gate's times must all come from one.
    clock: Arc<Schedule>,
    inner: CachePadded<Mutex<Inner>>,
}

struct Inner {
    state: State,
    /// The line of each queue, by its id.
    lines: Vec<Option<Weak<dyn Recheck>>>,
    /// The `Gpu`s of the context, which a drain asks about their work.
    tenants: Vec<Weak<dyn Tenant>>,
}

/// One `Gpu`'s handle to its context's gate.
pub(crate) struct GpuGate {
    pub(super) engine: Arc<Engine>,
    pub(super) gate: Arc<Gate>,
    /// The launch-queue places that the whole context may have in use, by this `Gpu`'s setting.
    pub(super) device_room: usize,
}

impl GpuGate {
    /// Joins the gate of the engine's context, and makes that gate if this is the context's first
    /// `Gpu`.
    pub(crate) fn new(engine: &Arc<Engine>, device_room: usize) -> Arc<Self> {
        let context = engine.driver().context();
        let mut gates = GATES.lock().unwrap_or_else(PoisonError::into_inner);
        gates.retain(|(_, gate)| gate.strong_count() > 0);
        let gate = find(&gates, context).unwrap_or_else(|| {
            let gate = Gate::new(engine);
            gates.push((context, Arc::downgrade(&gate)));
            gate
        });
        Arc::new(Self {
            engine: Arc::clone(engine),
            gate,
            device_room,
        })
    }

    /// Makes a private gate, for a timeline whose work takes no room on the device, or for a loom
    /// test. Its queue ids mean nothing to the context's gate.
    pub(crate) fn apart(engine: &Arc<Engine>, device_room: usize) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            gate: Gate::new(engine),
            device_room,
        })
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// The gate that all `Gpu`s of the context share.
    pub(crate) fn shared(&self) -> &Arc<Gate> {
        &self.gate
    }
}

fn find(gates: &[(Context, Weak<Gate>)], context: Context) -> Option<Arc<Gate>> {
    gates
        .iter()
        .filter(|(its, _)| *its == context)
        .find_map(|(_, gate)| gate.upgrade())
}

/// What a closure learns as it is let in.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    /// Whether hardware queues are scarce. The closure's commands should then go as one *chain*, a
    /// CUDA graph of kernels in a straight line, even if the chain must be made first.
    pub(crate) needs_chain: bool,
}

impl Gate {
    fn new(engine: &Arc<Engine>) -> Arc<Self> {
        let inner = Inner {
            state: State::new(engine.driver().hardware_queues()),
            lines: Vec::new(),
            tenants: Vec::new(),
        };
        Arc::new(Self {
            clock: Arc::clone(&engine.schedule),
            inner: Mutex::new(inner).into(),
        })
    }

    /// The gate of `context`, if the context has an open `Gpu`.
    pub(crate) fn of(context: Context) -> Option<Arc<Self>> {
        find(
            &GATES.lock().unwrap_or_else(PoisonError::into_inner),
            context,
        )
    }

    /// Whether no closure is open or in flight in the whole context.
    pub(crate) fn is_idle(&self) -> bool {
        self.inner.lock().state.places == 0
    }

    /// Whether any queue of the context has work in flight. Closures that are open do not count.
    pub(crate) fn has_work_in_flight(&self) -> bool {
        let state = &self.inner.lock().state;
        state.queues.iter().any(|(_, queue)| queue.in_flight > 0)
    }

    pub(super) fn now(&self) -> Nanos {
        self.clock.now()
    }

    pub(super) fn add(&self, limits: Limits) -> QueueId {
        self.inner.lock().state.add(limits)
    }

    pub(super) fn set_line(&self, id: QueueId, line: Weak<dyn Recheck>) {
        let lines = &mut self.inner.lock().lines;
        if lines.len() <= id {
            lines.resize(id + 1, None);
        }
        lines[id] = Some(line);
    }

    pub(super) fn set_class(&self, id: QueueId, class: Class) {
        self.inner.lock().state.queues[id].limits.class = class;
    }

    pub(super) fn remove(&self, id: QueueId) {
        let mut inner = self.inner.lock();
        inner.state.remove(id);
        inner.lines[id] = None;
    }

    /// Asks whether a closure may open on the queue. `asked` is the places that the closure has
    /// requested in advance, or zero.
    ///
    /// If the closure may open and `opens` is set, it is opened. If it may not, the queue is noted
    /// as refused, and its line is rechecked when that may have changed.
    pub(super) fn ask(&self, id: QueueId, asked: usize, opens: bool) -> Result<Pass, Decision> {
        let now = self.now();
        let state = &mut self.inner.lock().state;
        match state.decision(id, asked, now) {
            Decision::Go if opens => state.open(id, now),
            Decision::Go => {}
            decision => {
                state.refuse(id, asked, decision != Decision::WaitForOwnWork);
                return Err(decision);
            }
        }
        Ok(Pass {
            needs_chain: state.needs_chain(id, now),
        })
    }

    /// Opens a closure whatever the rule says, for the owner of an exclusive section.
    pub(super) fn open_in_section(&self, id: QueueId) {
        self.inner.lock().state.open(id, self.now());
    }

    /// Whether `ask` would succeed. It changes nothing.
    pub(super) fn would_admit(&self, id: QueueId, asked: usize) -> bool {
        self.inner.lock().state.decision(id, asked, self.now()) == Decision::Go
    }

    /// Notes that the queue no longer has waiters. The caller must then `wake`, as queues behind it
    /// may now go.
    pub(super) fn withdraw(&self, id: QueueId) {
        self.inner.lock().state.withdraw(id);
    }

    /// Notes that the queue's open closure is offloaded, so that a pause does not wait for it.
    pub(super) fn move_off_worker(&self, id: QueueId) {
        if let Some(closure) = &mut self.inner.lock().state.queues[id].open {
            closure.is_on_worker = false;
        }
    }

    /// Ends the queue's open closure, which has left `load` on the device, or nothing. Returns
    /// whether the queue's next closure would have to wait, and whether the caller must `wake`.
    pub(super) fn close(&self, id: QueueId, load: Option<Load>) -> (bool, bool) {
        let now = load.map_or_else(|| self.now(), |load| load.submitted);
        let state = &mut self.inner.lock().state;
        state.close(id, load);
        (
            state.decision(id, 0, now) != Decision::Go,
            !state.waiting.is_empty(),
        )
    }

    /// Takes off the load of the queue's oldest submission, which has ended. Returns whether the
    /// caller must `wake`, and recheck the queue's own line.
    pub(super) fn finish(&self, id: QueueId, load: Load) -> bool {
        let now = self.now();
        let state = &mut self.inner.lock().state;
        state.finish(id, load, now);
        state.queues[id].refused.is_some() || !state.waiting.is_empty()
    }

    /// The places that a queue has in use, with one for an open closure.
    pub(super) fn places(&self, id: QueueId) -> usize {
        let queue = &self.inner.lock().state.queues[id];
        queue.places + usize::from(queue.open.is_some())
    }

    /// For how long the queue's closure has been open.
    pub(super) fn open_for(&self, id: QueueId) -> Option<Nanos> {
        let open = self.inner.lock().state.queues[id].open?;
        Some(self.now().saturating_sub(open.since))
    }

    /// Rechecks the line of each waiting queue that could go now. The caller must hold no lock.
    pub(super) fn wake(&self) {
        let now = self.now();
        let inner = self.inner.lock();
        let ready = inner
            .state
            .decide(None, now)
            .filter(|&(_, decision)| decision == Decision::Go);
        let lines: SmallVec<[_; 8]> = ready
            .filter_map(|(id, _)| inner.lines[id].clone())
            .collect();
        drop(inner);
        lines
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(Recheck::recheck);
    }
}

impl Recheck for Gate {
    fn recheck(self: Arc<Self>) {
        self.wake();
    }
}
