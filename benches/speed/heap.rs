//! Counts the growth of the heap, on request. At other times an allocation pays only for reading
//! one flag that nobody writes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

static COUNTING: AtomicBool = AtomicBool::new(false);
static GROWTH: AtomicIsize = AtomicIsize::new(0);

pub fn start_counting() {
    GROWTH.store(0, Relaxed);
    COUNTING.store(true, Relaxed);
}

/// Gives the bytes that all threads allocated since [`start_counting`], less those they freed.
pub fn stop_counting() -> isize {
    COUNTING.store(false, Relaxed);
    GROWTH.load(Relaxed)
}

fn count(allocated: usize, freed: usize) {
    if COUNTING.load(Relaxed) {
        GROWTH.fetch_add(allocated.cast_signed() - freed.cast_signed(), Relaxed);
    }
}

struct Counter;

#[global_allocator]
static ALLOCATOR: Counter = Counter;

// SAFETY: every method passes its arguments to `System` unchanged, and returns what it returns.
unsafe impl GlobalAlloc for Counter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size, layout.size());
        // SAFETY: the caller's contract is the same, and `block` came from `System`.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(0, layout.size());
        // SAFETY: the caller's contract is the same, and `block` came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}
