//! A fair line of waiters for something scarce, which a future that is no longer polled holds up
//! only briefly.
//!
//! A semaphore hands its permits to the first waiter. Here nothing is handed over, because a future
//! may never be polled again: it may sit in a stream's `buffered` adapter, or be forgotten. Such a
//! future is called *sleeping*. The first waiter is only woken with an *offer*, and takes what it
//! wants inside its own `poll`.
//!
//! # The states of a waiter
//!
//! - **Outside.** It takes at once if the line allows. Otherwise it enters, and gets a ticket that
//!   fixes its place in the order.
//! - **In line.** It leaves when it takes, gets an error, or is dropped.
//! - **Lapsed.** The poller has removed it, because its offer went unclaimed for longer than its
//!   *patience*. The offer passes to the next waiter. If the lapsed waiter is polled after all, it
//!   enters again with its old ticket and more patience, so a slow task is served in the end.
//!
//! While an offer is out, a newcomer may overtake the waiter that is still waking up, which keeps
//! the supply in use. A waiter that has lost an offer, or wants more than one unit, is *owed*, and
//! is not overtaken.
//!
//! # Why no wake-up is lost
//!
//! The supply and the waiters are under one lock, and every change ends in `review`. That restores
//! the invariant: if the first waiter could be served, an offer is out. While an offer is out, the
//! poller ticks, so the offer is either claimed or lapses. Wakers are called and dropped outside
//! the lock.

mod order;
mod tally;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use tokio::task;

use self::order::{Passed, Ticket};
use self::tally::Tally;
use crate::runtime::{Engine, Phase, Recheck, Span};
use crate::sync::{MILLISECOND, Mutex, MutexGuard, Nanos, wake};
use crate::{Priority, Result};

/// The interval at which the poller looks at an offer. Patience is counted in these ticks, and
/// starts at one.
pub(super) const LINE_TICK: Nanos = MILLISECOND;
/// A waiter that came back too late for its offer gets this many times as long for the next.
const PATIENCE_GROWTH: u16 = 4;
/// The most ticks that an offer stands, and so that a sleeping future can hold up a line.
const MOST_PATIENCE: u16 = 1024;
/// The ticks between *probes*. A probe wakes a first waiter that cannot be served and blocks
/// smaller ones, only to learn whether it is still polled.
const PROBE_TICKS: u8 = 5;

/// What a line rations. The methods that take `self` run under the line's lock, and so must not
/// block or call a waker.
pub(crate) trait Supply: Send + Sized + 'static {
    /// What a waiter asks for.
    type Want: Copy + Send;
    /// What a waiter gets.
    type Grant;

    /// How much of the supply `want` takes in all.
    fn size(_want: Self::Want) -> usize {
        1
    }
    /// Whether `take` would succeed for the first waiter. If not, this starts whatever will change
    /// that, such as growing a pool.
    fn ready(&mut self, want: Self::Want, line: &Arc<Line<Self>>) -> bool;
    /// Takes `want` from the supply, if it is available.
    fn take(&mut self, want: Self::Want, line: &Arc<Line<Self>>) -> Option<Self::Grant>;
    /// Whether a request of `size` could be served, although the first waiter's larger one cannot.
    fn has_spare(&self, _size: usize) -> bool {
        false
    }
    /// Opens the span of a wait.
    fn span(_want: Self::Want) -> Span {
        Span::default()
    }
    /// Called after a change that leaves the line empty. Returns anything that the line's waiters
    /// were holding up, to be rechecked outside the lock.
    fn unwanted(&mut self, _line: &Arc<Line<Self>>) -> Option<Arc<dyn Recheck>> {
        None
    }
}

/// A supply, and the waiters for it.
pub(crate) struct Line<S: Supply> {
    engine: Arc<Engine>,
    state: CachePadded<Mutex<State<S>>>,
}

struct State<S: Supply> {
    supply: S,
    /// The waiters that are in line. Lapsed ones are not here.
    entries: BTreeMap<Ticket, Entry<S>>,
    /// Counts the waiters, with the lapsed ones.
    waiters: Tally,
    last_arrival: u64,
    passed: Passed,
    /// The offer that is out. There is at most one.
    offer: Option<Offer>,
    /// How many waiters lapse with the next offer that is not claimed. It doubles each time, so
    /// that a long run of sleeping futures is cleared in a few offers.
    lapse_count: usize,
    /// The size of the smallest request since the line was last empty.
    smallest: usize,
    /// Whether the poller has a timer that calls `Line::tick`.
    ticking: bool,
    /// The ticks since the last offer, for timing the next probe.
    ticks_blocked: u8,
}

/// The line's side of a waiter that is in line.
struct Entry<S: Supply> {
    /// Taken when the waiter is woken with an offer.
    waker: Option<Waker>,
    want: S::Want,
    /// The Tokio task that last polled the waiter.
    task: Option<task::Id>,
    /// Whether overtaking this waiter is forbidden, because it has lost an offer or wants more than
    /// one unit.
    owed: bool,
    patience: u16,
}

/// A wake-up that has been sent to a waiter, and not yet answered by a poll. It reserves nothing.
struct Offer {
    ticket: Ticket,
    ticks_left: u16,
}

/// One future's place in one line. Dropping it gives up the place, and any offer with it.
pub(crate) struct Waiter<S: Supply> {
    /// The line, from when the waiter enters until it leaves. A lapsed waiter still has it.
    line: Option<Arc<Line<S>>>,
    /// The waiter's place in the order. It is kept after a grant, so a waiter that gives the grant
    /// back and asks again does not go to the end.
    ticket: Ticket,
    /// For how many ticks an offer to this waiter stands.
    patience: u16,
    refused_from: Phase,
    /// The span that shows the wait in traces, while the waiter is pending.
    span: Option<Span>,
}

impl<S: Supply> Waiter<S> {
    /// A waiter that gets an error once the `Gpu` has reached this phase.
    pub(crate) fn until(refused_from: Phase) -> Self {
        Self {
            line: None,
            ticket: Ticket::new(Priority::Normal),
            patience: 1,
            refused_from,
            span: None,
        }
    }

    /// Sets the waiter's priority, for a line that queues of both priorities share.
    pub(crate) fn with_priority(mut self, priority: Priority) -> Self {
        self.ticket = Ticket::new(priority);
        self
    }

    pub(super) fn refused_from(&self) -> Phase {
        self.refused_from
    }
}

impl<S: Supply> Drop for Waiter<S> {
    fn drop(&mut self) {
        if let Some(line) = self.line.clone() {
            let mut state = line.state.lock();
            let entry = line.remove(&mut state, self);
            line.review(state);
            drop(entry);
        }
    }
}

impl<S: Supply> Line<S> {
    pub(crate) fn new(engine: &Arc<Engine>, supply: S) -> Arc<Self> {
        let state = State {
            supply,
            entries: BTreeMap::new(),
            waiters: Tally::default(),
            last_arrival: 0,
            passed: Passed::default(),
            offer: None,
            lapse_count: 1,
            smallest: usize::MAX,
            ticking: false,
            ticks_blocked: 0,
        };
        let line = Arc::new(Self {
            engine: Arc::clone(engine),
            state: Mutex::new(state).into(),
        });
        let listener = Arc::downgrade(&line) as Weak<dyn Recheck>;
        engine.health.add_listener(listener);
        line
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&S) -> T) -> T {
        look(&self.state.lock().supply)
    }

    pub(crate) fn waiting(&self) -> usize {
        self.state.lock().waiters.count()
    }

    /// The sum of all waiters' waiting times, past and present.
    pub(crate) fn waited(&self) -> Duration {
        self.state.lock().waiters.waited(self.engine.now())
    }

    /// Changes the supply, and makes an offer if it now allows one.
    pub(crate) fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut S) -> T) -> T {
        let mut state = self.state.lock();
        let value = change(&mut state.supply);
        self.review(state);
        value
    }

    /// Takes `want` if that needs no waiting.
    pub(crate) fn try_take(self: &Arc<Self>, want: S::Want) -> Result<Option<S::Grant>> {
        self.engine.health.refuse_from(Phase::Draining)?;
        let ticket = Ticket::new(Priority::Normal);
        Ok(self.take_if(ticket, want, State::may_overtake))
    }

    /// Takes `want` at once, if the state of the line is `allowed` and the supply has it.
    fn take_if(
        self: &Arc<Self>,
        ticket: Ticket,
        want: S::Want,
        allowed: impl FnOnce(&State<S>) -> bool,
    ) -> Option<S::Grant> {
        let mut state = self.state.lock();
        let grant = allowed(&state).then(|| state.take(ticket, want, self));
        self.review(state);
        grant.flatten()
    }

    /// Takes `want` if the line's order lets the waiter go, and the supply has it. Otherwise it
    /// puts the waiter in line, to be woken with an offer. Fails once the `Gpu` has reached the
    /// waiter's phase.
    pub(crate) fn poll_take(
        self: &Arc<Self>,
        waiter: &mut Waiter<S>,
        want: S::Want,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Grant>> {
        let health = &self.engine.health;
        // A first try spares the common case the cloning of a waker.
        if waiter.line.is_none() {
            health.require_before(waiter.refused_from)?;
            let ticket = waiter.ticket;
            if let Some(grant) = self.take_if(ticket, want, |state| state.is_open_to(ticket)) {
                return Poll::Ready(Ok(grant));
            }
        }
        let mut waker = Some(cx.waker().clone());
        let mut state = self.state.lock();
        // The phase is checked under the lock, which `recheck` takes after the phase is set. So
        // either this sees the new phase, or `recheck` sees the waiter.
        let outcome = match health.require_before(waiter.refused_from) {
            Ok(()) if !state.is_open_to(waiter.ticket) => None,
            Ok(()) => state.take(waiter.ticket, want, self).map(Ok),
            Err(error) => Some(Err(error)),
        };
        let replaced = if outcome.is_some() {
            state.lapse_count = 1;
            self.remove(&mut state, waiter)
        } else {
            self.enter(&mut state, waiter, want, waker.take())
        };
        self.review(state);
        drop((waker, replaced));
        match outcome {
            Some(_) => waiter.span = None,
            None => _ = waiter.span.get_or_insert_with(|| S::span(want)),
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Puts a waiter in line, or updates its entry. Returns the old entry, to drop outside the
    /// lock.
    fn enter(
        self: &Arc<Self>,
        state: &mut State<S>,
        waiter: &mut Waiter<S>,
        want: S::Want,
        waker: Option<Waker>,
    ) -> Option<Entry<S>> {
        let lost = state.offer.take_if(|offer| offer.ticket == waiter.ticket);
        let mut owed = lost.is_some() || S::size(want) > 1;
        if waiter.line.is_none() {
            waiter.line = Some(Arc::clone(self));
            state.waiters.change(1, self.engine.now());
            self.engine.counters.waiting.fetch_add(1, Relaxed);
            if waiter.ticket.arrival == Ticket::NEW {
                state.last_arrival += 1;
                waiter.ticket.arrival = state.last_arrival;
            }
        } else if let Some(entry) = state.entries.get(&waiter.ticket) {
            owed |= entry.owed;
        } else {
            // The waiter lapsed, but is polled after all. Its task is slow, and not asleep.
            waiter.patience = (waiter.patience * PATIENCE_GROWTH).min(MOST_PATIENCE);
            owed = true;
        }
        state.smallest = state.smallest.min(S::size(want));
        let entry = Entry {
            waker,
            want,
            task: task::try_id(),
            owed,
            patience: waiter.patience,
        };
        state.entries.insert(waiter.ticket, entry)
    }

    /// Takes a waiter out of the line, with any offer to it. Returns its entry, to drop outside the
    /// lock.
    fn remove(&self, state: &mut State<S>, waiter: &mut Waiter<S>) -> Option<Entry<S>> {
        if waiter.line.take().is_some() {
            state.waiters.change(-1, self.engine.now());
            self.engine.counters.waiting.fetch_sub(1, Relaxed);
        }
        state.offer.take_if(|offer| offer.ticket == waiter.ticket);
        if state.oldest_normal() == Some(waiter.ticket) {
            state.passed = Passed::default();
        }
        state.entries.remove(&waiter.ticket)
    }

    /// Ends every change: makes an offer if the first waiter could be served, and starts the ticks
    /// if they are needed. It then unlocks, and wakes that waiter.
    fn review(self: &Arc<Self>, mut guard: MutexGuard<'_, State<S>>) {
        let state = &mut *guard;
        let Some(want) = state.first().map(|(_, first)| first.want) else {
            state.smallest = usize::MAX;
            state.passed = Passed::default();
            let unblocked = state.supply.unwanted(self);
            drop(guard);
            if let Some(unblocked) = unblocked {
                unblocked.recheck();
            }
            return;
        };
        let can_offer = state.offer.is_none() && state.supply.ready(want, self);
        let waker = can_offer.then(|| state.offer_to_first()).flatten();
        if !state.ticking && state.needs_ticks() {
            state.ticking = true;
            let line = Arc::clone(self);
            self.engine.repeat(LINE_TICK, move || line.tick());
        }
        drop(guard);
        if let Some(waker) = waker {
            wake(waker);
        }
    }

    /// Lapses and wakes the waiter whose ticket `choose` gives, and returns whether it gave one.
    fn lapse(&self, choose: impl FnOnce(&State<S>) -> Option<Ticket>) -> bool {
        let mut state = self.state.lock();
        let Some(ticket) = choose(&state) else {
            return false;
        };
        let entry = state.entries.remove(&ticket);
        state.offer.take_if(|offer| offer.ticket == ticket);
        drop(state);
        if let Some(waker) = entry.and_then(|entry| entry.waker) {
            wake(waker);
        }
        true
    }

    /// The poller's periodic look at the line. It ages the offer and lapses its waiter, or probes a
    /// first waiter that blocks smaller ones. Returns the delay until the next tick, if one is
    /// needed.
    pub(crate) fn tick(self: &Arc<Self>) -> Option<Nanos> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if !state.needs_ticks() {
            state.ticking = false;
            return None;
        }
        match &mut state.offer {
            Some(offer) if offer.ticks_left > 0 => offer.ticks_left -= 1,
            Some(offer) => {
                let lapsed = state.entries.remove(&offer.ticket);
                let others = state.lapse_count - 1;
                state.offer = None;
                state.lapse_count = (state.lapse_count * 2).min(state.entries.len().max(1));
                drop(guard);
                let patience = lapsed.map_or(1, |entry| entry.patience);
                // A waiter that has earned more patience gets an offer of its own.
                let first = |state: &State<S>| {
                    let (ticket, entry) = state.first()?;
                    (entry.patience <= patience).then_some(ticket)
                };
                (0..others).all(|_| self.lapse(first));
                self.change(|_| ());
            }
            None if state.ticks_blocked < PROBE_TICKS => state.ticks_blocked += 1,
            None => {
                if state.first().is_some_and(|(first, _)| state.passes(first)) {
                    state.passed.probes += 1;
                }
                let probed = state.offer_to_first();
                drop(guard);
                if let Some(waker) = probed {
                    wake(waker);
                }
            }
        }
        Some(LINE_TICK)
    }
}

impl<S: Supply> State<S> {
    /// Whether a newcomer may go first: the line is empty, or its first waiter is still waking up
    /// and is not owed. That keeps the supply in use, and costs the waiter one round.
    fn may_overtake(&self) -> bool {
        self.first()
            .is_none_or(|(_, first)| self.offer.is_some() && !first.owed)
    }

    /// Whether the holder of `ticket` may take now.
    fn is_open_to(&self, ticket: Ticket) -> bool {
        let Some((first_ticket, first)) = self.first() else {
            return true;
        };
        let offered = |offer: &Offer| offer.ticket == ticket;
        !self.is_behind(ticket, first_ticket)
            || self.offer.as_ref().is_some_and(offered)
            // A waiter of this very task is not asleep, so overtaking it would gain nothing.
            || (self.may_overtake() && first.task != task::try_id())
    }

    /// Makes an offer to the first waiter, and returns its waker, to call outside the lock.
    fn offer_to_first(&mut self) -> Option<Waker> {
        let (ticket, _) = self.first()?;
        let first = self.entries.get_mut(&ticket)?;
        self.ticks_blocked = 0;
        self.offer = Some(Offer {
            ticket,
            ticks_left: first.patience,
        });
        first.waker.take()
    }

    /// Whether the poller must watch the line: an offer is out, or the first waiter may be blocking
    /// a smaller request that could be served.
    fn needs_ticks(&self) -> bool {
        self.offer.is_some() || (self.entries.len() > 1 && self.supply.has_spare(self.smallest))
    }
}

impl<S: Supply> Recheck for Line<S> {
    fn recheck(self: Arc<Self>) {
        if !self.engine.health.is_open() {
            // Wake every waiter, so that each sees the new phase. One is woken at a time, so that a
            // waker that blocks leaves the rest to the next poller. Waiters that the phase does not
            // refuse enter again, so the loop goes over a copy of the tickets.
            let tickets: Vec<_> = self.state.lock().entries.keys().copied().collect();
            for ticket in tickets {
                self.lapse(|_| Some(ticket));
            }
        }
        self.change(|_| ());
    }
}
