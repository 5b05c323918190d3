//! Blocks of pinned memory, and the ranges cut from them. It is bookkeeping, with no driver calls.

use range_alloc::RangeAllocator;

use crate::driver::Address;

/// Pinning stalls every launch for about half a millisecond a MiB, so pools grow in small steps.
pub(super) const BLOCK_BYTES: usize = 8 << 20;

/// The sizes of ranges that are taken together, or their addresses. Zero stands for none.
pub(super) type Parts<T> = [T; 4];

pub(super) struct Block {
    pub(super) start: Address,
    pub(super) bytes: usize,
    ranges: RangeAllocator<Address>,
}

#[derive(Default)]
pub(super) struct Blocks {
    blocks: Vec<Block>,
    /// Bytes in ranges that were handed out.
    used: usize,
}

impl Blocks {
    pub(super) fn used(&self) -> usize {
        self.used
    }

    pub(super) fn reserved(&self) -> usize {
        self.blocks.iter().map(|block| block.bytes).sum()
    }

    pub(super) fn add(&mut self, start: Address, bytes: usize) {
        let ranges = RangeAllocator::new(start..start + bytes as Address);
        self.blocks.push(Block {
            start,
            bytes,
            ranges,
        });
    }

    /// Cuts all the ranges, or else none and returns the size of one that does not fit.
    pub(super) fn take_all(
        &mut self,
        sizes: Parts<usize>,
        largest_block: impl Fn(usize) -> usize,
    ) -> Result<Parts<Address>, usize> {
        let mut starts = Parts::default();
        for (index, bytes) in sizes.into_iter().enumerate().filter(|part| part.1 > 0) {
            let Some(start) = self.take(bytes, largest_block(bytes)) else {
                self.give_back_all(starts, sizes);
                return Err(bytes);
            };
            starts[index] = start;
        }
        Ok(starts)
    }

    pub(super) fn give_back_all(&mut self, starts: Parts<Address>, sizes: Parts<usize>) {
        let taken = starts.into_iter().zip(sizes).filter(|part| part.0 != 0);
        taken.for_each(|(start, bytes)| self.give_back(start, bytes));
    }

    fn take(&mut self, bytes: usize, largest_block: usize) -> Option<Address> {
        let suitable = |block: &&mut Block| block.bytes <= largest_block;
        let cut = |block: &mut Block| block.ranges.allocate_range(bytes as Address).ok();
        let range = self.blocks.iter_mut().filter(suitable).find_map(cut)?;
        self.used += bytes;
        Some(range.start)
    }

    pub(super) fn give_back(&mut self, start: Address, bytes: usize) {
        let holds = |block: &&mut Block| block.ranges.initial_range().contains(&start);
        let block = self.blocks.iter_mut().find(holds);
        let block = block.expect("a block stays while any of it is handed out");
        block.ranges.free_range(start..start + bytes as Address);
        self.used -= bytes;
    }

    pub(super) fn remove_empty(&mut self) -> Vec<Block> {
        let empty = |block: &mut Block| block.ranges.is_empty();
        self.blocks.extract_if(.., empty).collect()
    }
}
