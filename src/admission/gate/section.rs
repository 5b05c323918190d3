//! Exclusive sections: times in which no closure opens in a context.
//!
//! Some driver calls wait for an idle device while they hold the driver's lock, which stops every thread
//! that launches. In a section, tasks wait at the gate as futures instead, and workers stay free.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Gate, GpuGate, Survey, Verdict};
use crate::admission::line::LINE_TICK;
use crate::runtime::{Span, span};
use crate::sync::{self, MILLISECOND, Nanos};

/// The tasks that one section held get about this long to submit before the next.
pub(crate) const BETWEEN_SECTIONS: Nanos = 2 * MILLISECOND;

/// The work of one `Gpu`, as far as the gate cannot see it.
pub(crate) trait Tenant: Send + Sync {
    /// Adds to a drain's survey, and has work that has ended noticed soon.
    fn survey(&self, survey: &mut Survey);
}

/// Dropping it lets all queues go.
pub(crate) struct Section {
    gate: Arc<Gate>,
    stage: Stage,
}

enum Stage {
    Draining {
        leaves_out_stuck: bool,
    },
    /// Every queue is held, for as long as the span lasts.
    Holding {
        _span: Span,
    },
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

    fn wait_while(&self, holds: impl Fn(&super::State, Nanos) -> bool) {
        while holds(&self.inner.lock().state, self.now()) {
            sync::sleep(Duration::from_micros(20));
        }
    }
}

impl GpuGate {
    /// Begins a section that holds every queue at once. It is for calls that seldom wait for the device,
    /// and that may be needed while a kernel runs until it is told to end.
    pub(crate) fn pause(&self) -> Section {
        self.gate.inner.lock().state.pauses += 1;
        let _span = span!("pause", gpu = self.engine.name());
        Section {
            gate: Arc::clone(&self.gate),
            stage: Stage::Holding { _span },
        }
    }

    /// Makes a driver call in such a section, on one of our threads, once workers' closures have ended.
    pub(crate) fn paused<T>(&self, call: impl FnOnce() -> T) -> T {
        // Queues that the last pause held up go first, or a run of pauses would starve them.
        let end = self.gate.now() + LINE_TICK;
        self.gate.wait_while(|state, now| {
            now < end
                && state
                    .decide(None, now)
                    .any(|(_, verdict)| verdict == Verdict::Go)
        });
        let _section = self.pause();
        self.gate
            .wait_while(|state, now| state.has_closure_on_worker(now));
        call()
    }
}

impl Section {
    /// Makes it the section of a call without which stuck queues cannot end.
    #[cfg(feature = "nccl")]
    pub(crate) fn leaving_out_stuck_queues(mut self) -> Self {
        self.stage = Stage::Draining {
            leaves_out_stuck: true,
        };
        self
    }

    /// Drains as far as it can, and returns when to call again. With `None`, none of our work is on the
    /// device, and every queue is held. `gpu` is the name for its span.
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
        // Sections take turns, but the one that holds the queues may be waiting for a stuck kernel.
        if state.pauses > 0 && !leaves_out_stuck {
            return Some(BETWEEN_SECTIONS);
        }
        let period = state.advance_drain(&survey, now);
        if period.is_none() {
            state.pauses += 1;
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
            Stage::Holding { .. } => inner.state.pauses -= 1,
        }
        drop(inner);
        self.gate.wake();
    }
}
