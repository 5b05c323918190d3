//! Exclusive sections: times in which no closure opens in a context.
//!
//! Some driver calls wait for an idle device while they hold the driver's lock, which stops every thread
//! that launches. In a section, tasks wait at the gate as futures instead, and workers stay free.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Gate, GpuGate, Survey, Verdict};
use crate::admission::line::LINE_TICK;
use crate::runtime::{Span, span};
use crate::sync::{self, Nanos};

/// The work of one `Gpu`, as far as the gate cannot see it.
pub(crate) trait Tenant: Send + Sync {
    /// Adds to a drain's survey, and has work that has ended noticed soon.
    fn survey(&self, survey: &mut Survey);
}

/// Dropping it lets all queues go.
pub(crate) struct Section {
    gate: Arc<Gate>,
    is_drain: bool,
    /// Present from when every queue is held.
    span: Option<Span>,
}

impl Gate {
    pub(crate) fn add_tenant(&self, tenant: Weak<dyn Tenant>) {
        let tenants = &mut self.inner.lock().tenants;
        tenants.retain(|it| it.strong_count() > 0);
        tenants.push(tenant);
    }

    /// Begins a section that first drains the device, unless another `Gpu` has one.
    pub(crate) fn drain(self: &Arc<Self>) -> Option<Section> {
        let state = &mut self.inner.lock().state;
        state.drain.is_none().then(|| {
            state.begin_drain(self.now());
            Section {
                gate: Arc::clone(self),
                is_drain: true,
                span: None,
            }
        })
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
        let span = Some(span!("pause", gpu = self.engine.name()));
        Section {
            gate: Arc::clone(&self.gate),
            is_drain: false,
            span,
        }
    }

    /// Makes a driver call in such a section, on one of our threads, once workers' closures have ended.
    pub(crate) fn paused<T>(&self, call: impl FnOnce() -> T) -> T {
        // Queues that the last pause held up go first, or a run of pauses would starve them.
        let end = self.gate.now() + LINE_TICK;
        self.gate.wait_while(|state, now| {
            now < end && state.decide(None, now).any(|it| it.1 == Verdict::Go)
        });
        let _section = self.pause();
        self.gate
            .wait_while(|state, now| state.has_closure_on_worker(now));
        call()
    }
}

impl Section {
    /// Drains as far as it can, and returns when to call again. With `None`, none of our work is on the
    /// device, and every queue is held. `gpu` is the name for its span.
    pub(crate) fn advance(&mut self, gpu: &str) -> Option<Nanos> {
        let tenants = self.gate.inner.lock().tenants.clone();
        let mut survey = Survey::default();
        tenants
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|it| it.survey(&mut survey));
        let period = self
            .gate
            .inner
            .lock()
            .state
            .advance_drain(&survey, self.gate.now());
        match period {
            // It may have let queues go.
            Some(_) => self.gate.wake(),
            None => self.span = Some(span!("pause", gpu)),
        }
        period
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        let mut inner = self.gate.inner.lock();
        match self.is_drain {
            true => inner.state.drain = None,
            false => inner.state.pauses -= 1,
        }
        drop(inner);
        self.gate.wake();
    }
}
