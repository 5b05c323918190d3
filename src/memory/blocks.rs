//! Blocks of pinned memory, and the ranges cut from them. It is bookkeeping, with no driver calls.
//!
//! A range comes from the smallest hole that fits it, which leaves large blocks to large requests.
//! Taking and giving back are logarithmic in the number of holes.

use std::collections::{BTreeMap, BTreeSet};

use crate::driver::Address;
use crate::track::PAGE;

/// The sizes of ranges that are taken together, or their addresses. Zero stands for none.
pub(super) type Parts<T> = [T; 4];

#[derive(Default)]
pub(super) struct Blocks {
    /// The size of each block, by its start.
    blocks: BTreeMap<Address, usize>,
    /// The size of each hole, by its start. No hole spans two blocks.
    holes: BTreeMap<Address, usize>,
    holes_by_size: BTreeSet<(usize, Address)>,
    /// Bytes in ranges that were handed out.
    used: usize,
}

impl Blocks {
    pub(super) fn used(&self) -> usize {
        self.used
    }

    pub(super) fn reserved(&self) -> usize {
        self.blocks.values().sum()
    }

    pub(super) fn add(&mut self, start: Address, bytes: usize) {
        self.blocks.insert(start, bytes);
        self.add_hole(start, bytes);
    }

    /// Cuts all the ranges, or else none and returns the size of one that does not fit.
    pub(super) fn take_all(&mut self, sizes: Parts<usize>) -> Result<Parts<Address>, usize> {
        let mut starts = Parts::default();
        for (index, bytes) in sizes.into_iter().enumerate().filter(|part| part.1 > 0) {
            let Some((hole, start)) = self.find(bytes) else {
                self.give_back_all(starts, sizes);
                return Err(bytes);
            };
            let size = self.remove_hole(hole);
            let skipped = (start - hole) as usize;
            self.add_hole(hole, skipped);
            self.add_hole(start + bytes as Address, size - skipped - bytes);
            self.used += bytes;
            starts[index] = start;
        }
        Ok(starts)
    }

    /// A hole for `bytes`, and where in it they start: on a page, if they are a page or more.
    fn find(&self, bytes: usize) -> Option<(Address, Address)> {
        let align = if bytes >= PAGE { PAGE } else { 1 };
        let fit = |&(size, hole): &(usize, Address)| {
            let start = hole.next_multiple_of(align as Address);
            ((start - hole) as usize + bytes <= size).then_some((hole, start))
        };
        // A hole that is a page larger is sure to fit, so only a few tighter ones are tried.
        let tight = self.holes_by_size.range((bytes, 0)..).take(8);
        tight
            .chain(self.holes_by_size.range((bytes + align, 0)..))
            .find_map(fit)
    }

    pub(super) fn give_back_all(&mut self, starts: Parts<Address>, sizes: Parts<usize>) {
        let taken = starts.into_iter().zip(sizes).filter(|part| part.0 != 0);
        taken.for_each(|(start, bytes)| self.give_back(start, bytes));
    }

    pub(super) fn give_back(&mut self, mut start: Address, mut bytes: usize) {
        self.used -= bytes;
        let end = start + bytes as Address;
        if !self.blocks.contains_key(&end) {
            bytes += self.remove_hole(end);
        }
        if let Some((&before, &size)) = self.holes.range(..start).next_back()
            && before + size as Address == start
            && !self.blocks.contains_key(&start)
        {
            start = before;
            bytes += self.remove_hole(before);
        }
        self.add_hole(start, bytes);
    }

    /// Removes and returns blocks of which nothing is handed out, but for the one at `keep`. It
    /// takes the smallest first, until it has `enough` bytes.
    pub(super) fn remove_empty(
        &mut self,
        keep: Option<Address>,
        mut enough: usize,
    ) -> Vec<(Address, usize)> {
        let blocks = self.blocks.iter().map(|(&start, &bytes)| (start, bytes));
        let is_empty = |(start, bytes): &(Address, usize)| self.holes.get(start) == Some(bytes);
        let mut empty: Vec<_> = blocks
            .filter(|block| is_empty(block) && keep != Some(block.0))
            .collect();
        empty.sort_by_key(|&(_, bytes)| bytes);
        empty.retain(|&(_, bytes)| {
            let left = enough.saturating_sub(bytes);
            std::mem::replace(&mut enough, left) > 0
        });
        for (start, _) in &empty {
            self.blocks.remove(start);
            self.remove_hole(*start);
        }
        empty
    }

    fn add_hole(&mut self, start: Address, bytes: usize) {
        if bytes > 0 {
            self.holes.insert(start, bytes);
            self.holes_by_size.insert((bytes, start));
        }
    }

    /// Returns the hole's size, or zero if none starts there.
    fn remove_hole(&mut self, start: Address) -> usize {
        let bytes = self.holes.remove(&start).unwrap_or(0);
        self.holes_by_size.remove(&(bytes, start));
        bytes
    }
}
