//! One queue's cache of chains: which chain to use, and when another is worth making.
//!
//! A chain is made for one *shape*, which is a sequence of kernels. Commands of another shape can
//! borrow it, at the price of more patches. A new chain is asked for when a shape, or a length that
//! no chain serves, comes for the second time. Nothing here calls the driver.

use std::ops::Range;

use super::kept::{KeptChain, units};
use super::record::Record;
use crate::sync::{MILLISECOND, Nanos};

/// The most chains that one queue keeps.
const MOST_CHAINS: usize = 24;
/// The most units of the driver's memory that one queue's chains take. It is enough for the longest
/// closure.
const MOST_UNITS: usize = 64;

/// A chain that has not been used for this long may make way for another.
pub(super) const STALE: Nanos = 1000 * MILLISECOND;

/// A launch takes as long as about this many patches.
const PATCHES_PER_LAUNCH: usize = 2;

/// A set that remembers only the last 32 values that were added.
#[derive(Default)]
struct Recent {
    all: [u64; 32],
    next: usize,
}

impl Recent {
    fn has(&self, value: u64) -> bool {
        self.all.contains(&value)
    }

    /// Adds `value`, and returns whether it was there already.
    fn add(&mut self, value: u64) -> bool {
        let was_there = self.has(value);
        if !was_there {
            self.all[self.next] = value;
            self.next = (self.next + 1) % self.all.len();
        }
        was_there
    }
}

#[derive(Default)]
pub(super) struct ChainCache {
    chains: Vec<KeptChain>,
    /// The shapes that had no chain of their own, and the lengths that had none at all.
    missed: Recent,
    /// The shapes that the driver would not take as a chain.
    refused: Recent,
    /// The shapes that needed many patches when they last came, and so may be worth cutting into
    /// parts.
    changing: Recent,
    /// No chain is asked for before this time. It is `Nanos::MAX` while one is being made.
    not_before: Nanos,
}

/// How to issue some commands.
#[derive(Default)]
pub(super) struct Choice<'a> {
    /// The chain to patch and launch, or `None` to issue the commands one by one.
    pub(super) chain: Option<&'a mut KeptChain>,
    /// Whether the caller must request a chain for these commands. The cache asks for no other
    /// until `end_request` is called.
    pub(super) wants_chain: bool,
}

impl ChainCache {
    /// Picks the chain that was made for this `shape`, or else the one that is most like the commands.
    pub(super) fn choose(
        &mut self,
        record: &Record,
        part: Range<usize>,
        shape: u64,
        now: Nanos,
    ) -> Choice<'_> {
        let len = part.len();
        if self.refused.has(shape) {
            return Choice::default();
        }
        let best = self.best(record, part, shape);
        if let Some(own) = best.filter(|&index| self.chains[index].is_for(shape, len)) {
            return Choice {
                chain: Some(&mut self.chains[own]),
                wants_chain: false,
            };
        }
        // Closures that never repeat can still share a chain of their length.
        let is_usual_length = best.is_none() && self.missed.add(len as u64);
        let wants_chain = self.misses(shape, len, now) || (is_usual_length && self.asks(len, now));
        Choice {
            chain: best.map(|index| &mut self.chains[index]),
            wants_chain,
        }
    }

    /// The index of the chain that was made for `shape`. Failing that, of the chain that is
    /// cheapest to patch, if that beats launching the commands one by one.
    fn best(&self, record: &Record, part: Range<usize>, shape: u64) -> Option<usize> {
        let len = part.len();
        self.chains
            .iter()
            .position(|chain| chain.is_for(shape, len))
            .or_else(|| {
                let fitting = self
                    .chains
                    .iter()
                    .enumerate()
                    .filter(|(_, chain)| chain.len() >= len);
                let (cost, _, index) = fitting
                    .map(|(index, chain)| (chain.cost(record, part.clone()), chain.used, index))
                    .min()?;
                (cost < PATCHES_PER_LAUNCH * len).then_some(index)
            })
    }

    pub(super) fn has_own(&self, shape: u64, len: usize) -> bool {
        self.chains.iter().any(|chain| chain.is_for(shape, len))
    }

    /// Notes that a shape has no chain of its own, and returns whether to ask for one.
    pub(super) fn misses(&mut self, shape: u64, len: usize, now: Nanos) -> bool {
        self.missed.add(shape) && self.asks(len, now)
    }

    /// Decides whether to ask for a chain of `len` nodes now. Only one is asked for at a time, and
    /// only if it would fit once stale chains are evicted.
    fn asks(&mut self, len: usize, now: Nanos) -> bool {
        let fresh = self.chains.iter().filter(|chain| now < chain.used + STALE);
        let asks = now >= self.not_before && fits(fresh, len);
        if asks {
            self.not_before = Nanos::MAX;
        }
        asks
    }

    /// Whether there is room for a chain of `len` nodes.
    pub(super) fn has_room(&self, len: usize) -> bool {
        fits(self.chains.iter(), len)
    }

    /// Ends a request for a chain, and keeps the chain if one was made. After a failure, the next
    /// request must wait for a while.
    pub(super) fn end_request(&mut self, made: Option<KeptChain>, now: Nanos) {
        self.not_before = if made.is_some() { now } else { now + STALE };
        self.chains.extend(made);
    }

    /// Whether these commands would go one by one, although a chain could be added for them.
    pub(super) fn lacks(&self, record: &Record, shape: u64) -> bool {
        let len = record.len();
        !self.refused.has(shape) && self.best(record, 0..len, shape).is_none() && self.has_room(len)
    }

    pub(super) fn add(&mut self, chain: KeptChain) {
        self.chains.push(chain);
    }

    pub(super) fn refuse(&mut self, shape: u64) {
        self.refused.add(shape);
    }

    pub(super) fn is_changing(&self, shape: u64) -> bool {
        self.changing.has(shape)
    }

    pub(super) fn set_changing(&mut self, shape: u64, is_changing: bool) {
        if is_changing {
            self.changing.add(shape);
        } else if let Some(known) = self.changing.all.iter_mut().find(|it| **it == shape) {
            *known = 0;
        }
    }

    /// Takes out the chains that `goes` picks.
    pub(super) fn take(&mut self, mut goes: impl FnMut(&KeptChain) -> bool) -> Vec<KeptChain> {
        self.chains.extract_if(.., |it| goes(it)).collect()
    }
}

/// Whether a chain of `len` nodes fits within a queue's limits, `beside` these chains.
fn fits<'a>(beside: impl Iterator<Item = &'a KeptChain> + Clone, len: usize) -> bool {
    let taken: usize = beside.clone().map(|chain| units(chain.len())).sum();
    beside.count() < MOST_CHAINS && taken + units(len) <= MOST_UNITS
}
