//! Who is first in a line.
//!
//! `High` waiters go before normal ones, but only so often. Once the oldest normal waiter has been
//! passed enough, the line goes by arrival alone until that one is served. So nobody starves, and a
//! `High` waiter cannot for ever block the very waiter whose task would release what it wants.

use std::sync::Arc;

use super::{Entry, Line, State, Supply};
use crate::Priority;

/// How many later `High` waiters may be served before the oldest normal one. Normal waiters thus
/// get at least one grant in nine.
const MOST_PASSES: u8 = 8;
/// For how many probes, which is about half a second, a later `High` waiter that cannot be served
/// may block a normal one.
const MOST_PROBES: u8 = 80;

/// A waiter's place in line. `High` ones sort first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    is_normal: bool,
    pub(super) arrival: u64,
}

impl Ticket {
    /// The arrival of a waiter that has not entered the line yet. It sorts after all others.
    pub(super) const NEW: u64 = u64::MAX;
    const BEFORE_ALL_NORMAL: Self = Self {
        is_normal: true,
        arrival: 0,
    };

    pub(super) fn new(priority: Priority) -> Self {
        Self {
            is_normal: priority == Priority::Normal,
            arrival: Self::NEW,
        }
    }
}

/// How much the oldest normal waiter has been held up by `High` waiters that came after it.
#[derive(Default)]
pub(super) struct Passed {
    /// How many of those have been served.
    grants: u8,
    /// How often one of those was probed while it blocked the line.
    pub(super) probes: u8,
}

impl<S: Supply> State<S> {
    /// Whether priority is suspended until the oldest normal waiter is served.
    fn goes_by_arrival(&self) -> bool {
        self.passed.grants >= MOST_PASSES || self.passed.probes >= MOST_PROBES
    }

    pub(super) fn is_behind(&self, ticket: Ticket, other: Ticket) -> bool {
        if self.goes_by_arrival() {
            ticket.arrival > other.arrival
        } else {
            ticket > other
        }
    }

    pub(super) fn first(&self) -> Option<(Ticket, &Entry<S>)> {
        let (&ticket, entry) = self.entries.first_key_value()?;
        if self.goes_by_arrival() && self.passes(ticket) {
            return self
                .oldest_normal()
                .map(|oldest| (oldest, &self.entries[&oldest]));
        }
        Some((ticket, entry))
    }

    pub(super) fn oldest_normal(&self) -> Option<Ticket> {
        let mut normal = self.entries.range(Ticket::BEFORE_ALL_NORMAL..);
        normal.next().map(|(&ticket, _)| ticket)
    }

    /// Whether `ticket` is `High`, and came after a normal waiter.
    pub(super) fn passes(&self, ticket: Ticket) -> bool {
        let is_earlier = |normal: Ticket| normal.arrival < ticket.arrival;
        !ticket.is_normal && self.oldest_normal().is_some_and(is_earlier)
    }

    /// Takes `want` from the supply for the holder of `ticket`, and counts it if that passes a
    /// normal waiter.
    pub(super) fn take(
        &mut self,
        ticket: Ticket,
        want: S::Want,
        line: &Arc<Line<S>>,
    ) -> Option<S::Grant> {
        let grant = self.supply.take(want, line)?;
        if self.passes(ticket) {
            self.passed.grants = self.passed.grants.saturating_add(1);
        }
        Some(grant)
    }
}
