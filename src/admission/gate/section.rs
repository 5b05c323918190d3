//! Exclusive sections: times in which no closure opens in a context.
//!
//! Some driver calls wait for an idle device while they hold the driver's lock, which blocks every
//! thread that launches. Such a call is made in a section. Tasks then wait at the gate, as futures,
//! and workers stay free.
//!
//! A [`Section`] begins in one of two ways:
//!
//! - [`Gate::drain`] starts it as `Draining`. Its owner calls `advance` again and again, until the
//!   *drain* is over: none of our work is left on the device. The section then becomes `Holding`.
//! - [`GpuGate::pause`] starts it as `Holding`. Such a section is a *pause*: work in flight goes
//!   on, and so do closures that are already open.
//!
//! While any section is `Holding`, the gate refuses every queue. The step to `Holding` is made
//! under the gate's lock, together with the check that the queues are empty, so no closure can slip
//! in between. That check passes over the queues that the [`Survey`] lists as quiet or stuck.
//! Dropping the section wakes the queues.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Decision, Gate, GpuGate, Survey};
use crate::admission::line::LINE_TICK;
use crate::runtime::{Span, span};
use crate::sync::{self, MILLISECOND, Nanos};

/// About how long the tasks that one section held get to submit, before the next section begins.
pub(crate) const BETWEEN_SECTIONS: Nanos = 2 * MILLISECOND;

/// A `Gpu`, as a source of the facts about its work that the gate does not have.
pub(crate) trait Tenant: Send + Sync {
    /// Adds those facts to `survey`, and has the poller look promptly for work that has ended.
    fn survey(&self, survey: &mut Survey);
}

/// An exclusive section, or the drain that leads to one. Dropping it ends the section.
pub(crate) struct Section {
    gate: Arc<Gate>,
    stage: Stage,
}

enum Stage {
    /// The section is waiting for the device to become idle.
    Draining { leaves_out_stuck: bool },
    /// Every queue is held. The span shows that time in traces.
    Holding { _span: Span },
}

impl Gate {
    pub(crate) fn add_tenant(&self, tenant: Weak<dyn Tenant>) {
        let tenants = &mut self.inner.lock().tenants;
        tenants.retain(|it| it.strong_count() > 0);
        tenants.push(tenant);
    }

    /// Begins a section that first drains the device. Its owner must then `advance` it.
    pub(crate) fn drain(self: &Arc<Self>) -> Section {
        self.inner.lock().state.join_drain(self.now());
        Section {
            gate: Arc::clone(self),
            stage: Stage::Draining {
                leaves_out_stuck: false,
            },
        }
    }

    /// Blocks this thread while `condition` is true of the gate's state. It polls, as these waits
    /// are short and rare.
    fn wait_while(&self, condition: impl Fn(&super::State, Nanos) -> bool) {
        while condition(&self.inner.lock().state, self.now()) {
            sync::sleep(Duration::from_micros(20));
        }
    }
}

impl GpuGate {
    /// Begins a section that holds every queue at once, without a drain.
    ///
    /// It is for calls that seldom wait for the device, and that may be needed while a kernel runs
    /// until it is told to end. A drain would never finish then.
    pub(crate) fn pause(&self) -> Section {
        self.gate.inner.lock().state.holding_sections += 1;
        let _span = span!("pause", gpu = self.engine.name());
        Section {
            gate: Arc::clone(&self.gate),
            stage: Stage::Holding { _span },
        }
    }

    /// Makes a driver call in a pause, once the closures that are open on workers have ended or
    /// outlasted `CLOSURE_PATIENCE`. It blocks, so it must run on one of our threads.
    pub(crate) fn paused<T>(&self, call: impl FnOnce() -> T) -> T {
        // Queues that the last pause held up go first, or a run of pauses would starve them.
        let end = self.gate.now() + LINE_TICK;
        self.gate.wait_while(|state, now| {
            now < end
                && state
                    .decide(None, now)
                    .any(|(_, decision)| decision == Decision::Go)
        });
        let _section = self.pause();
        self.gate
            .wait_while(|state, now| state.has_closure_on_worker(now));
        call()
    }
}

impl Section {
    /// Makes this section ignore *stuck* queues, whose work cannot end until an NCCL communicator
    /// is aborted. It is for that abort.
    #[cfg(feature = "nccl")]
    pub(crate) fn leaving_out_stuck_queues(mut self) -> Self {
        self.stage = Stage::Draining {
            leaves_out_stuck: true,
        };
        self
    }

    /// Moves the drain on, and returns how long to wait before calling again.
    ///
    /// `None` means that the section is `Holding`: every queue is held, and none of our work is on
    /// the device, except on stuck queues if those are left out. `gpu` is the name to put in the
    /// section's span.
    pub(crate) fn advance(&mut self, gpu: &str) -> Option<Nanos> {
        let Stage::Draining { leaves_out_stuck } = self.stage else {
            return None;
        };
        let tenants = self.gate.inner.lock().tenants.clone();
        let mut survey = Survey {
            leaves_out_stuck,
            ..Survey::default()
        };
        tenants
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|tenant| tenant.survey(&mut survey));

        let now = self.gate.now();
        let mut inner = self.gate.inner.lock();
        let state = &mut inner.state;
        // A drain does not end while another section holds the queues. An abort is exempt, as that
        // section may itself be waiting for the kernel that only the abort ends.
        if state.holding_sections > 0 && !leaves_out_stuck {
            return Some(BETWEEN_SECTIONS);
        }
        let period = state.advance_drain(&survey, now);
        if period.is_none() {
            state.holding_sections += 1;
            state.leave_drain(now);
        }
        drop(inner);
        match period {
            // The drain may have let queues go.
            Some(_) => self.gate.wake(),
            None => {
                self.stage = Stage::Holding {
                    _span: span!("pause", gpu),
                }
            }
        }
        period
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        let mut inner = self.gate.inner.lock();
        match self.stage {
            Stage::Draining { .. } => inner.state.leave_drain(self.gate.now()),
            Stage::Holding { .. } => inner.state.holding_sections -= 1,
        }
        drop(inner);
        self.gate.wake();
    }
}
