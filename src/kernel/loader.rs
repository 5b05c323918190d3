//! Runs driver calls that need an idle device: loads, unloads, splits into partitions, and users'
//! own.
//!
//! The driver makes such a call wait for all submitted work, and blocks every other thread's
//! launches meanwhile, which would block the executor's threads. So the calls are queued here, and
//! made in an *exclusive section*: the gate holds new submissions back as pending futures, until
//! the device has drained and the calls are done.
//!
//! # Protocol
//!
//! Callers only add to the lists in [`State`]. Whoever finds `is_served` clear sets it and starts a
//! timer, so there is at most one chain of these steps at a time:
//!
//! 1. **Resting.** If the last section kept anyone waiting, the timer starts after a delay, so that
//!    queues make progress between sections.
//! 2. **Draining.** The poller calls `look`, which discards cancelled loads and advances the
//!    [`Section`]'s drain. If no call needs the section any more, dropping it lets the queues go
//!    on.
//! 3. **Running.** Once the device is idle, the poller passes the section to the loader thread.
//!    There `run_section` makes calls for up to [`LONGEST_HOLD`], ends the section, and only then
//!    answers the callers.
//! 4. **Done.** The loader thread puts the remaining calls back and clears `is_served`. It does so
//!    through `change`, which starts over if any call is waiting, so none is forgotten.
//!
//! No task takes part after queueing its call, so a future that is dropped or never polled again
//! cannot leave the queues held.
//!
//! Nobody waits for an unload, so unloads alone start no drain at first. They go along with the
//! next load, or run when the device happens to be idle, and force a drain only after
//! [`UNLOAD_PATIENCE`].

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

/// How long an unload waits for an idle moment, or for a load to go along with, before it holds the
/// queues. Without this delay, `try_submit` would fail just because a module was dropped.
const UNLOAD_PATIENCE: Nanos = 1000 * MILLISECOND;

/// Once the queues have been held for this long, the calls that are left wait for the next drain.
pub(super) const LONGEST_HOLD: Nanos = 8 * MILLISECOND;

/// A queued call that nobody awaits.
type Unload = Box<dyn FnOnce(&Engine) -> Result<()> + Send>;

/// The result of a `Load`, with its type erased so that all loads fit in one list.
type Loaded = Box<dyn Any + Send>;

/// A queued call that a task awaits. Dropping the future cancels `answer`.
struct Load {
    call: Box<dyn FnOnce() -> Result<Loaded> + Send>,
    answer: oneshot::Sender<Result<Loaded>>,
}

/// The queue of one `Gpu`'s calls that need an exclusive section.
pub(crate) struct Loader {
    pub(crate) timelines: Arc<Timelines>,
    /// The stack size of each device thread, when it was last read or set. It lets a kernel lookup
    /// skip the driver if the stack is large enough.
    pub(super) stack_size: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    loads: Vec<Load>,
    unloads: Vec<Unload>,
    /// When the oldest entry of `unloads` was queued.
    oldest_unload: Nanos,
    /// The earliest time at which the next drain may begin.
    rest_until: Nanos,
    /// Whether a timer or a job is responsible for the queued calls.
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

    /// Runs `call` on the loader thread while the device is idle, and returns its result. If the
    /// future is dropped before the call starts, the call is skipped.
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

    /// Queues `call` to run on the loader thread while the device is idle, with no task waiting for
    /// it. If the `Gpu` fails first, `call` is leaked, because work that was given up may still use
    /// what it would free.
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

    /// Applies `change` to the state, and starts the timer if calls are waiting and nothing is
    /// serving them.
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
        // The inner `Option` is the drain, if one has begun. Advancing it runs wakers, so each look
        // takes it out of the lock. If the watchdog has replaced a blocked poller, the new poller
        // finds the outer `Option` empty and tries again later.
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

    /// Advances the queued calls on the poller. Returns the delay until the next look, or `None` if
    /// the timer ends, because the loader thread has taken over or nothing is left.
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
            // Cancelled calls may own users' values, whose destructors must not run on the poller.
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
        // No call needs a drain now, so end any that has begun.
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

    /// Makes the queued calls on the loader thread, while `drain` keeps the device idle. Returns
    /// the first error of an unload, as no task could receive it.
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
        // At least one load is made even if the time is up, so that a stream of unloads cannot
        // starve the loads.
        let mut loaded = Vec::new();
        for load in loads.by_ref().filter(|load| !load.answer.is_canceled()) {
            let value = (load.call)();
            // If the caller has gone, its value is dropped inside the section, because the
            // destructor may stall the driver too.
            if load.answer.is_canceled() {
                contain(|| drop(value));
            } else {
                loaded.push((value, load.answer));
            }
            // A call may have left work on the device, which the next would wait for inside the driver.
            if engine.now() > end || self.timelines.gate().shared().has_work_in_flight() {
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

    /// Returns whether an unload would find the device idle without a drain.
    fn is_idle(&self) -> bool {
        self.engine().health.in_flight() == 0 && self.timelines.gate().shared().is_idle()
    }

    /// Makes unloads on the loader thread without holding any queue. Work may arrive at any time,
    /// so it checks again before each one.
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
