//! Real memory that stands in for the device's, and the check of every access to it.
//!
//! Each block remembers the accesses that the host has not yet seen end. A new access is a race if
//! it overlaps one of those, either of the two writes, and [`Streams::is_before`] cannot show that
//! the old one ends first. A free is checked in the same way.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ops::Range;

use super::streams::{Position, Streams};
use crate::driver::{Address, Extent, PoolSize};

/// The byte that fills device memory before it is written and after it is freed, so that reading
/// such memory gives a wrong result and not a lucky zero.
const POISON: u8 = 0xDD;
/// Freed blocks that are kept, so that the next allocation of their size gets the same address.
const KEPT_BLOCKS: usize = 16;

/// One allocation, of device memory or of pinned memory.
struct Block {
    /// What the host's allocator returned. The block starts at the next page.
    base: *mut u8,
    bytes: usize,
    pinned: bool,
    /// Whether the block's free has been enqueued.
    freed: bool,
    /// No command has used the block yet. Poisoning waits for the first that does, so a huge
    /// allocation that is never used takes no real memory.
    untouched: bool,
    /// The accesses that may still be under way, as far as the host knows.
    accesses: Vec<Access>,
}

// SAFETY: it owns its memory.
unsafe impl Send for Block {}

/// One command's use of part of a block.
struct Access {
    at: Position,
    range: Range<Address>,
    write: bool,
    unordered: bool,
}

/// Returns the layout for a block, with a spare page in which to align it by hand. Asking the
/// allocator for no alignment lets the system hand out zeroed pages lazily.
fn layout(bytes: usize) -> Option<Layout> {
    Layout::array::<u8>(bytes.checked_add(4096)?).ok()
}

impl Block {
    fn start(&self) -> Address {
        (self.base as Address).next_multiple_of(4096)
    }

    fn poison(&mut self) {
        // SAFETY: the block owns these bytes, and no command is using them.
        unsafe { (self.start() as *mut u8).write_bytes(POISON, self.bytes) };
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.base, layout(self.bytes).expect("it was allocated")) };
    }
}

pub(super) struct Memory {
    blocks: BTreeMap<Address, Block>,
    /// Recently freed device blocks, for reuse.
    kept: Vec<Block>,
    pub(super) capacity: usize,
    used: usize,
    /// The peak of `used` since the last trim, which stands in for the size of a pool.
    reserved: usize,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            blocks: BTreeMap::new(),
            kept: Vec::new(),
            capacity: 4 << 30,
            used: 0,
            reserved: 0,
        }
    }
}

impl Memory {
    pub(super) fn live_blocks(&self) -> usize {
        self.blocks.values().filter(|block| !block.freed).count()
    }

    pub(super) fn available(&self) -> usize {
        self.capacity.saturating_sub(self.used)
    }

    pub(super) fn pool_size(&self) -> PoolSize {
        PoolSize {
            reserved: self.reserved,
            cached: self.reserved - self.used,
        }
    }

    pub(super) fn trim(&mut self, bytes: usize) {
        self.reserved = bytes.clamp(self.used, self.reserved);
    }

    pub(super) fn is_pinned(&self, address: Address) -> bool {
        let block = self.blocks.range(..=address).next_back();
        block.is_some_and(|(_, block)| block.pinned)
    }

    pub(super) fn is_all_pinned(&self, range: Range<Address>) -> bool {
        let block = self.blocks.range(..=range.start).next_back();
        block.is_some_and(|(start, block)| {
            block.pinned && range.end - start <= block.bytes as Address
        })
    }

    pub(super) fn is_on_device(&self, address: Address) -> bool {
        let block = self.blocks.range(..=address).next_back();
        block.is_some_and(|(start, block)| {
            !block.pinned && !block.freed && address - start < block.bytes as Address
        })
    }

    pub(super) fn allocate(&mut self, bytes: usize, pinned: bool) -> Option<Address> {
        if !pinned && bytes > self.available() {
            return None;
        }
        let kept = self
            .kept
            .iter()
            .rposition(|block| block.bytes == bytes && !pinned);
        let mut block = match kept {
            Some(index) => self.kept.remove(index),
            None => {
                // SAFETY: the layout is not empty.
                let base = std::ptr::NonNull::new(unsafe { alloc::alloc_zeroed(layout(bytes)?) })?;
                Block {
                    base: base.as_ptr(),
                    bytes,
                    pinned,
                    freed: false,
                    untouched: !pinned,
                    accesses: Vec::new(),
                }
            }
        };
        block.freed = false;
        block.accesses.clear();
        self.used += if pinned { 0 } else { bytes };
        self.reserved = self.reserved.max(self.used);
        let start = block.start();
        self.blocks.insert(start, block);
        Some(start)
    }

    /// Records that the command `at` allocates the block at `start`. That counts as a write, so a
    /// stream that uses the block without waiting for the allocation is caught.
    pub(super) fn note_allocation(&mut self, start: Address, at: Position) {
        self.blocks.entry(start).and_modify(|block| {
            block.accesses.push(Access {
                at,
                range: start..start + block.bytes as Address,
                write: true,
                unordered: false,
            });
        });
    }

    /// Sets the contents of a block that no command has been given.
    pub(super) fn initialize(&mut self, start: Address, contents: &[u8]) {
        self.blocks.entry(start).and_modify(|block| {
            assert!(block.bytes == contents.len());
            block.untouched = false;
            // SAFETY: the block owns these bytes.
            unsafe { (start as *mut u8).copy_from(contents.as_ptr(), contents.len()) };
        });
    }

    /// Checks and records an access by the next command of `stream`. The error describes the
    /// violation.
    pub(super) fn access(
        &mut self,
        extent: Extent,
        stream: usize,
        streams: &Streams,
    ) -> Result<(), String> {
        if extent.bytes == 0 {
            return Ok(());
        }
        let range = extent.start..extent.end();
        let block = self.blocks.range_mut(..=range.start).next_back();
        let Some((_, block)) = block
            .filter(|(start, block)| !block.freed && range.end <= **start + block.bytes as Address)
        else {
            return Err(format!("use after free: {range:#x?} is not allocated"));
        };
        if std::mem::take(&mut block.untouched) {
            block.poison();
        }
        block
            .accesses
            .retain(|access| !streams.is_observed(access.at));
        let races = |other: &Access| {
            (other.write || extent.write)
                && !(other.unordered || extent.unordered)
                && other.range.start < range.end
                && range.start < other.range.end
                && !streams.is_before(other.at, stream)
        };
        if block.accesses.iter().any(races) {
            return Err(format!(
                "conflicting accesses to {range:#x?} that no stream order or event separates"
            ));
        }
        // Forget an earlier access if all that could race with it would also race with the new one.
        // This keeps the list short.
        let replaces = |other: &Access| {
            other.at.stream == stream
                && other.range == range
                && other.write <= extent.write
                && other.unordered >= extent.unordered
        };
        block.accesses.retain(|other| !replaces(other));
        block.accesses.push(Access {
            at: streams.next(stream),
            range,
            write: extent.write,
            unordered: extent.unordered,
        });
        Ok(())
    }

    /// Frees a block, in the order of `stream`, or at once if there is none. The error describes
    /// the violation if some access may not have ended by then.
    pub(super) fn free(
        &mut self,
        start: Address,
        stream: Option<usize>,
        streams: &Streams,
    ) -> Result<(), String> {
        let block = self.blocks.get_mut(&start);
        let Some(block) = block.filter(|block| !block.freed) else {
            return Err(format!(
                "use after free: {start:#x} is freed but not allocated"
            ));
        };
        let is_over = |access: &Access| match stream {
            Some(stream) => streams.is_before(access.at, stream),
            None => streams.is_observed(access.at),
        };
        if !block.accesses.iter().all(is_over) {
            return Err(format!(
                "use after free: {start:#x} is freed while work may be using it"
            ));
        }
        block.freed = true;
        self.used -= if block.pinned { 0 } else { block.bytes };
        if stream.is_none() {
            self.blocks.remove(&start);
        }
        Ok(())
    }

    /// Poisons a block and keeps it for reuse, now that its stream has reached the free.
    pub(super) fn reclaim(&mut self, start: Address) {
        if let Some(mut block) = self.blocks.remove(&start) {
            if !block.untouched {
                block.poison();
            }
            self.kept.push(block);
        }
        if self.kept.len() > KEPT_BLOCKS {
            self.kept.remove(0);
        }
    }
}
