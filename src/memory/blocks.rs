//! A best-fit allocator over blocks of pinned memory. It only keeps the books, and makes no driver
//! calls.
//!
//! A *block* is one allocation from the driver, a *range* is a part of a block that has been handed
//! out, and a *hole* is a free part. A range is cut from the smallest hole that fits it, which
//! leaves large blocks to large requests. Taking and giving back are logarithmic in the number of
//! holes.

use std::collections::{BTreeMap, BTreeSet};

use crate::driver::Address;
use crate::track::PAGE;

/// The sizes, or the addresses, of up to four ranges that are taken together. Unused entries are
/// zero.
pub(super) type Parts<T> = [T; 4];

/// The blocks of one pinned pool, and the holes in them.
#[derive(Default)]
pub(super) struct Blocks {
    /// The size of each block, by its start.
    blocks: BTreeMap<Address, usize>,
    /// The size of each hole, by its start. No hole spans two blocks.
    holes: BTreeMap<Address, usize>,
    /// The same holes as in `holes`, ordered for the best-fit search.
    holes_by_size: BTreeSet<(usize, Address)>,
    /// Bytes in ranges that were handed out.
    used: usize,
}

impl Blocks {
    pub(super) fn used(&self) -> usize {
        self.used
    }

    /// Returns the total size of the blocks, used or not.
    pub(super) fn reserved(&self) -> usize {
        self.blocks.values().sum()
    }

    /// Adds a newly pinned block, all of which is free.
    pub(super) fn add(&mut self, start: Address, bytes: usize) {
        self.blocks.insert(start, bytes);
        self.add_hole(start, bytes);
    }

    /// Cuts a range for each of `sizes`. If one does not fit, takes nothing and returns that size
    /// as the error.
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

    /// Finds a hole for `bytes`, and returns the start of the hole and the start of the range in
    /// it. A range of a page or more starts on a page boundary, as `O_DIRECT` needs.
    fn find(&self, bytes: usize) -> Option<(Address, Address)> {
        let align = if bytes >= PAGE { PAGE } else { 1 };
        let fit = |&(size, hole): &(usize, Address)| {
            let start = hole.next_multiple_of(align as Address);
            ((start - hole) as usize + bytes <= size).then_some((hole, start))
        };
        // Alignment can make a hole that is large enough unusable. A hole with `align` bytes to
        // spare always fits, so only a few tighter holes are tried before it.
        let tight = self.holes_by_size.range((bytes, 0)..).take(8);
        tight
            .chain(self.holes_by_size.range((bytes + align, 0)..))
            .find_map(fit)
    }

    pub(super) fn give_back_all(&mut self, starts: Parts<Address>, sizes: Parts<usize>) {
        let taken = starts.into_iter().zip(sizes).filter(|part| part.0 != 0);
        taken.for_each(|(start, bytes)| self.give_back(start, bytes));
    }

    /// Frees a range, and merges it with the holes on either side. Blocks may happen to be
    /// adjacent, but are freed separately, so holes are never merged across a block's edge.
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

    /// Removes wholly free blocks, smallest first, until they add up to `enough` bytes. The block
    /// that starts at `keep` is spared. Returns the start and size of each, for the caller to
    /// unpin.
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

    /// Removes the hole at `start` and returns its size, or zero if no hole starts there.
    fn remove_hole(&mut self, start: Address) -> usize {
        let bytes = self.holes.remove(&start).unwrap_or(0);
        self.holes_by_size.remove(&(bytes, start));
        bytes
    }
}
