//! A fair line of waiters for something scarce, which no sleeping future can hold up.
//!
//! Nothing is handed to a waiter. The first in line is woken with an offer, and takes what it
//! wants inside its own `poll`. If it is not polled soon, as in `buffered` or after `mem::forget`,
//! it drops out of the line and the offer passes on. It keeps its ticket, and so its place.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use crossbeam_utils::CachePadded;
use tokio::task;

use super::{Engine, Timer};
use crate::Result;
use crate::sync::{MILLISECOND, Mutex, Nanos, wake};

const TICK: Nanos = MILLISECOND;
/// The most ticks that an offer stands.
const MAX_PATIENCE: u8 = 8;
/// Ticks between asking a first waiter that blocks smaller ones whether it is still polled.
const PROBE_TICKS: u8 = 5;

/// What a gate rations. Its methods run under the gate's lock.
pub(crate) trait Supply: Send + Sized + 'static {
    type Want: Copy + Send;
    type Grant;

    /// How much of the supply `want` takes in all.
    fn size(want: Self::Want) -> usize;
    /// Whether `take` would succeed. If not, starts whatever will change that.
    fn ready(&mut self, want: Self::Want, gate: &Arc<Gate<Self>>) -> bool;
    fn take(&mut self, want: Self::Want, gate: &Arc<Gate<Self>>) -> Option<Self::Grant>;
    /// Whether `size` could be had although the first waiter's larger wish cannot.
    fn has_spare(&self, _size: usize) -> bool {
        false
    }
    /// The line is empty. Returns anything that was held up by it.
    fn unwanted(&mut self, _gate: &Arc<Gate<Self>>) -> Option<Arc<dyn Recheck>> {
        None
    }
}

/// Something with waiters, whose circumstances may have changed.
pub(crate) trait Recheck: Send + Sync {
    fn recheck(self: Arc<Self>);
}

pub(crate) struct Gate<S: Supply> {
    engine: Arc<Engine>,
    state: CachePadded<Mutex<State<S>>>,
}

struct State<S: Supply> {
    supply: S,
    line: BTreeMap<u64, Entry<S>>,
    offer: Option<Offer>,
    /// How many drop out when the next offer lapses. It doubles, so that a long run of sleeping
    /// futures passes in a few ticks.
    lapse: usize,
    /// The smallest wish since the line was last empty.
    smallest: usize,
    ticking: bool,
    ticks_blocked: u8,
}

struct Entry<S: Supply> {
    waker: Option<Waker>,
    want: S::Want,
    task: Option<task::Id>,
    /// It has lost an offer, or wants much: nobody may go ahead of it again.
    owed: bool,
    patience: u8,
}

struct Offer {
    ticket: u64,
    ticks_left: u8,
}

/// One future's place in one line. Its owner calls [`Gate::leave`] before dropping it.
#[derive(Default)]
pub(crate) struct Waiter {
    /// Zero until it first waits. One that gives its grant back and asks again keeps its place.
    ticket: u64,
    waiting: bool,
    patience: u8,
}

/// A [`Waiter`] that leaves its line when it is dropped.
pub(crate) struct Place<'a, S: Supply> {
    gate: &'a Arc<Gate<S>>,
    pub(crate) waiter: Waiter,
}

impl<'a, S: Supply> Place<'a, S> {
    pub(crate) fn new(gate: &'a Arc<Gate<S>>) -> Self {
        let waiter = Waiter::default();
        Self { gate, waiter }
    }

    pub(crate) fn poll_take(
        &mut self,
        want: S::Want,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Grant>> {
        self.gate.poll_take(&mut self.waiter, want, cx)
    }
}

impl<S: Supply> Drop for Place<'_, S> {
    fn drop(&mut self) {
        self.gate.leave(&mut self.waiter);
    }
}

/// What a change leaves to do once no lock is held.
#[derive(Default)]
#[must_use]
pub(crate) struct Followup {
    waker: Option<Waker>,
    unblocked: Option<Arc<dyn Recheck>>,
}

impl Followup {
    pub(crate) fn run(self) {
        if let Some(unblocked) = self.unblocked {
            unblocked.recheck();
        }
        if let Some(waker) = self.waker {
            wake(waker);
        }
    }
}

impl<S: Supply> Gate<S> {
    pub(crate) fn new(engine: &Arc<Engine>, supply: S) -> Arc<Self> {
        let gate = Arc::new(Self {
            engine: Arc::clone(engine),
            state: Mutex::new(State {
                supply,
                line: BTreeMap::new(),
                offer: None,
                lapse: 1,
                smallest: usize::MAX,
                ticking: false,
                ticks_blocked: 0,
            })
            .into(),
        });
        engine.add_listener(Arc::downgrade(&gate) as Weak<dyn Recheck>);
        gate
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&S) -> T) -> T {
        look(&self.state.lock().supply)
    }

    /// The length of the line.
    pub(crate) fn waiting(&self) -> usize {
        self.state.lock().line.len()
    }

    /// Changes the supply, and makes an offer if it now allows one.
    pub(crate) fn change(self: &Arc<Self>, change: impl FnOnce(&mut S)) -> Followup {
        let mut state = self.state.lock();
        change(&mut state.supply);
        self.review(&mut state)
    }

    /// Takes `want` if that needs no waiting.
    pub(crate) fn try_take(self: &Arc<Self>, want: S::Want) -> Result<Option<S::Grant>> {
        self.take_if(want, State::may_overtake)
    }

    fn take_if(
        self: &Arc<Self>,
        want: S::Want,
        allowed: impl FnOnce(&State<S>) -> bool,
    ) -> Result<Option<S::Grant>> {
        self.engine.admitting()?;
        let mut state = self.state.lock();
        let grant = allowed(&state)
            .then(|| state.supply.take(want, self))
            .flatten();
        let followup = self.review(&mut state);
        drop(state);
        followup.run();
        Ok(grant)
    }

    pub(crate) fn poll_take(
        self: &Arc<Self>,
        waiter: &mut Waiter,
        want: S::Want,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Grant>> {
        // A first try spares the common case the cloning of a waker.
        if !waiter.waiting
            && let Some(grant) = self.take_if(want, |state| state.is_open_to(waiter.ticket))?
        {
            return Poll::Ready(Ok(grant));
        }
        let mut waker = Some(cx.waker().clone());
        let mut state = self.state.lock();
        // Checked under the lock, which `recheck` takes after the flag is set.
        let outcome = match self.engine.admitting() {
            Ok(()) if !state.is_open_to(waiter.ticket) => None,
            Ok(()) => state.supply.take(want, self).map(Ok),
            Err(error) => Some(Err(error)),
        };
        let replaced = if outcome.is_some() {
            state.lapse = 1;
            self.remove(&mut state, waiter)
        } else {
            self.enter(&mut state, waiter, want, waker.take())
        };
        let followup = self.review(&mut state);
        drop(state);
        drop((waker, replaced));
        followup.run();
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Gives up a place in the line, and any offer with it.
    pub(crate) fn leave(self: &Arc<Self>, waiter: &mut Waiter) {
        if waiter.waiting {
            let mut state = self.state.lock();
            let (entry, followup) = (self.remove(&mut state, waiter), self.review(&mut state));
            drop(state);
            drop(entry);
            followup.run();
        }
    }

    fn enter(
        &self,
        state: &mut State<S>,
        waiter: &mut Waiter,
        want: S::Want,
        waker: Option<Waker>,
    ) -> Option<Entry<S>> {
        let lost_offer = state
            .offer
            .take_if(|offer| offer.ticket == waiter.ticket)
            .is_some();
        let mut owed = lost_offer || S::size(want) > 1;
        if !std::mem::replace(&mut waiter.waiting, true) {
            if waiter.ticket == 0 {
                (waiter.ticket, waiter.patience) = (self.engine.ticket(), 1);
            }
            self.engine.counters.waiting.fetch_add(1, Relaxed);
        } else if let Some(entry) = state.line.get(&waiter.ticket) {
            owed |= entry.owed;
        } else {
            // It dropped out, yet here it is: its runtime is slow, so give it longer next time.
            waiter.patience = (waiter.patience * 2).min(MAX_PATIENCE);
            owed = true;
        }
        state.smallest = state.smallest.min(S::size(want));
        let patience = waiter.patience;
        state.line.insert(
            waiter.ticket,
            Entry {
                waker,
                want,
                task: task::try_id(),
                owed,
                patience,
            },
        )
    }

    fn remove(&self, state: &mut State<S>, waiter: &mut Waiter) -> Option<Entry<S>> {
        let ticket = waiter.ticket;
        if std::mem::take(&mut waiter.waiting) {
            self.engine.counters.waiting.fetch_sub(1, Relaxed);
        }
        state.offer.take_if(|offer| offer.ticket == ticket);
        state.line.remove(&ticket)
    }

    /// Ends every change: if the first waiter could be served, it has an offer.
    fn review(self: &Arc<Self>, state: &mut State<S>) -> Followup {
        let mut followup = Followup::default();
        let Some((_, first)) = state.line.first_key_value() else {
            state.smallest = usize::MAX;
            followup.unblocked = state.supply.unwanted(self);
            return followup;
        };
        if state.offer.is_none() && state.supply.ready(first.want, self) {
            followup.waker = state.offer_to_first();
        }
        if !state.ticking && state.needs_ticks() {
            state.ticking = true;
            self.engine
                .set_timer(TICK, Arc::clone(self) as Arc<dyn Timer>);
        }
        followup
    }

    /// Takes the first waiter out of the line and wakes it. Returns `false` if there is none.
    fn evict_first(&self) -> bool {
        let mut state = self.state.lock();
        let Some((ticket, entry)) = state.line.pop_first() else {
            return false;
        };
        state.offer.take_if(|offer| offer.ticket == ticket);
        drop(state);
        entry.waker.into_iter().for_each(wake);
        true
    }
}

impl<S: Supply> State<S> {
    /// Going ahead of a waiter that is still waking up keeps the supply busy, and costs that waiter
    /// one round.
    fn may_overtake(&self) -> bool {
        let first = self.line.first_key_value();
        first.is_none_or(|(_, first)| self.offer.is_some() && !first.owed)
    }

    /// Whether the holder of `ticket`, or a newcomer for zero, may take now.
    fn is_open_to(&self, ticket: u64) -> bool {
        let Some((&first_ticket, first)) = self.line.first_key_value() else {
            return true;
        };
        let offered = |offer: &Offer| offer.ticket == ticket;
        (ticket != 0 && ticket <= first_ticket)
            || self.offer.as_ref().is_some_and(offered)
            // A waiter of this very task is not asleep, so overtaking it would gain nothing.
            || (self.may_overtake() && first.task != task::try_id())
    }

    fn offer_to_first(&mut self) -> Option<Waker> {
        let mut first = self.line.first_entry()?;
        self.ticks_blocked = 0;
        self.offer = Some(Offer {
            ticket: *first.key(),
            ticks_left: if self.lapse == 1 {
                first.get().patience
            } else {
                1
            },
        });
        first.get_mut().waker.take()
    }

    fn needs_ticks(&self) -> bool {
        self.offer.is_some() || (self.line.len() > 1 && self.supply.has_spare(self.smallest))
    }
}

impl<S: Supply> Timer for Gate<S> {
    fn tick(self: Arc<Self>) -> Option<Nanos> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if !state.needs_ticks() {
            state.ticking = false;
            return None;
        }
        match &mut state.offer {
            Some(Offer {
                ticks_left: left @ 1..,
                ..
            }) => *left -= 1,
            Some(Offer { ticket, .. }) => {
                let (lapsed, others) = (state.line.remove(ticket), state.lapse - 1);
                state.offer = None;
                state.lapse = (state.lapse * 2).min(state.line.len().max(1));
                drop(guard);
                drop(lapsed);
                (0..others).all(|_| self.evict_first());
                self.change(|_| ()).run();
            }
            None if state.ticks_blocked < PROBE_TICKS => state.ticks_blocked += 1,
            None => {
                let probed = state.offer_to_first();
                drop(guard);
                probed.into_iter().for_each(wake);
            }
        }
        Some(TICK)
    }
}

impl<S: Supply> Recheck for Gate<S> {
    fn recheck(self: Arc<Self>) {
        if self.engine.admitting().is_err() {
            while self.evict_first() {}
        }
        self.change(|_| ()).run();
    }
}
