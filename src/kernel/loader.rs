//! The calls that wait for an exclusive section: loads, unloads, splits, and users' own.
//!
//! The driver makes such a call wait for all work that has been submitted, and stops other threads'
//! launches meanwhile. So they wait here instead. The poller drives the [`Section`]'s drain, and once
//! the device is idle the loader thread makes them together.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures::channel::oneshot;

use crate::Result;
use crate::admission::{BETWEEN_SECTIONS, LONGEST_PERIOD, Section};
use crate::runtime::{Engine, Role, span};
use crate::sync::{MILLISECOND, Mutex, Nanos, contain};
use crate::timeline::Timelines;

/// An unload holds queues only after waiting this long for an idle moment, or for a load to go with.
/// Else `try_submit` would fail just because a value was dropped.
const UNLOAD_PATIENCE: Nanos = 1000 * MILLISECOND;

/// Once the queues have been held for this long, the calls that are left wait for the next drain.
pub(super) const LONGEST_HOLD: Nanos = 8 * MILLISECOND;

type Unload = Box<dyn FnOnce(&Engine) -> Result<()> + Send>;

type Loaded = Box<dyn Any + Send>;

struct Load {
    call: Box<dyn FnOnce() -> Result<Loaded> + Send>,
    answer: oneshot::Sender<Result<Loaded>>,
}

pub(crate) struct Loader {
    pub(crate) timelines: Arc<Timelines>,
    /// The size of each thread's stack on the device, when it was last asked or set.
    pub(super) stack_size: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    loads: Vec<Load>,
    unloads: Vec<Unload>,
    /// When the oldest of those was asked for.
    oldest_unload: Nanos,
    rest_until: Nanos,
    /// A timer or a job is on its way to them.
    is_served: bool,
}

impl Loader {
    pub(crate) fn new(timelines: &Arc<Timelines>) -> Arc<Self> {
        Arc::new(Self {
            timelines: Arc::clone(timelines),
            stack_size: 0.into(),
            state: Mutex::new(State::default()),
        })
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        self.timelines.engine()
    }

    /// Makes `call` on the loader thread, on an idle device, unless the future is dropped first.
    pub(crate) async fn exclusive<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.engine().health.admitting()?;
        let _span = span!("load");
        let (answer, answered) = oneshot::channel();
        let call = Box::new(|| Ok(Box::new(call()?) as Loaded));
        self.change(|state| state.loads.push(Load { call, answer }));
        let loaded = self.engine().receive(answered).await??;
        Ok(*loaded.downcast().expect("it is what the call gave"))
    }

    /// Like `exclusive`, but no task waits for the result. If the `Gpu` fails first, `call` is leaked.
    pub(crate) fn unload(
        self: &Arc<Self>,
        call: impl FnOnce(&Engine) -> Result<()> + Send + 'static,
    ) {
        self.change(|state| {
            if state.unloads.is_empty() {
                state.oldest_unload = self.engine().now();
            }
            state.unloads.push(Box::new(call));
        });
    }

    /// Makes sure that whatever then waits is served.
    fn change(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        if state.is_served || (state.loads.is_empty() && state.unloads.is_empty()) {
            return;
        }
        state.is_served = true;
        let rest = state.rest_until.saturating_sub(self.engine().now());
        drop(state);
        let loader = Arc::clone(self);
        // It holds the drain, if one has begun. A look takes that out, so that no waker runs under
        // the lock, and a second poller then finds the slot empty.
        let slot = Mutex::new(Some(None));
        self.engine().watch(rest, move || {
            let Some(mut drain) = slot.lock().take() else {
                return Some(LONGEST_PERIOD);
            };
            let again = loader.look(&mut drain)?;
            *slot.lock() = Some(drain);
            Some(again)
        });
    }

    /// The poller's look. Returns when to look again.
    fn look(self: &Arc<Self>, drain: &mut Option<Section>) -> Option<Nanos> {
        let engine = self.engine();
        let refusal = engine.health.admitting().err();
        let mut state = self.state.lock();
        let is_over = |load: &mut Load| refusal.is_some() || load.answer.is_canceled();
        let over: Vec<_> = state.loads.extract_if(.., is_over).collect();
        if engine.health.failure().is_some() {
            std::mem::forget(std::mem::take(&mut state.unloads));
        }
        let has_unloads = !state.unloads.is_empty();
        let is_overdue = has_unloads && engine.now() > state.oldest_unload + UNLOAD_PATIENCE;
        let wants_drain = is_overdue || !state.loads.is_empty();
        drop(state);
        if let Some(refusal) = refusal {
            for load in over {
                contain(|| _ = load.answer.send(Err(refusal.clone())));
            }
        } else if !over.is_empty() {
            // They may hold users' values.
            engine.defer(Role::Cleanup, |_| {
                drop(over);
                Ok(())
            });
        }

        let loader = Arc::clone(self);
        if wants_drain {
            let section = drain.get_or_insert_with(|| self.timelines.gate().shared().drain());
            let period = section.advance(engine.name());
            if period.is_none() {
                let drain = drain.take();
                engine.defer(Role::Loader, move |_| loader.run_section(drain));
            }
            return period;
        }
        *drain = None;
        if !has_unloads {
            self.change(|state| state.is_served = false);
        } else if self.is_idle() {
            engine.defer(Role::Loader, move |_| loader.unload_while_idle());
        } else {
            return Some(LONGEST_PERIOD);
        }
        None
    }

    fn run_section(self: &Arc<Self>, drain: Option<Section>) -> Result<()> {
        let engine = self.engine();
        let mut state = self.state.lock();
        let mut unloads = std::mem::take(&mut state.unloads).into_iter();
        let mut loads = std::mem::take(&mut state.loads).into_iter();
        drop(state);
        let end = engine.now() + LONGEST_HOLD;
        let mut unloaded = Ok(());
        for unload in unloads.by_ref() {
            unloaded = unloaded.and(unload(engine));
            if engine.now() > end {
                break;
            }
        }
        // At least one is made, so that a stream of unloads cannot starve the loads.
        let mut loaded = Vec::new();
        for load in loads.by_ref().filter(|load| !load.answer.is_canceled()) {
            let value = (load.call)();
            // A value that nobody wants is dropped here, as its destructor may stall too.
            if load.answer.is_canceled() {
                contain(|| drop(value));
            } else {
                loaded.push((value, load.answer));
            }
            if engine.now() > end {
                break;
            }
        }
        let held_any = engine.counters.waiting.load(Relaxed) > 0;
        drop(drain);
        self.change(|state| {
            state.unloads.splice(..0, unloads);
            state.loads.splice(..0, loads);
            state.is_served = false;
            state.rest_until = if held_any {
                engine.now() + BETWEEN_SECTIONS
            } else {
                0
            };
        });
        for (value, answer) in loaded {
            contain(|| _ = answer.send(value.map_err(|error| engine.observe(error))));
        }
        unloaded
    }

    fn is_idle(&self) -> bool {
        self.engine().health.in_flight() == 0 && self.timelines.gate().shared().is_idle()
    }

    /// One at a time, as work may come meanwhile.
    fn unload_while_idle(self: &Arc<Self>) -> Result<()> {
        let health = &self.engine().health;
        let mut unloaded = Ok(());
        while self.is_idle() && health.failure().is_none() {
            let Some(unload) = self.state.lock().unloads.pop() else {
                break;
            };
            unloaded = unloaded.and(unload(self.engine()));
        }
        self.change(|state| state.is_served = false);
        unloaded
    }
}
