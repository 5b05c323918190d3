//! Host copies with non-temporal stores, for data that this core will not read again soon.
//!
//! An ordinary store first reads its cache line, which wastes a third of the memory's bandwidth.
//! Non-temporal stores avoid that read, but the C library's `memcpy` uses them only for copies much
//! larger than a piece of a transfer. On processors other than x86-64, these are all ordinary
//! copies.

use std::mem::MaybeUninit;

/// Copies `from` into uninitialised memory with ordinary stores. Panics if the lengths differ.
pub(crate) fn write_through_cache(to: &mut [MaybeUninit<u8>], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    // SAFETY: the two have one length, and one of them is borrowed mutably.
    unsafe { std::ptr::copy_nonoverlapping(from.as_ptr(), to.as_mut_ptr().cast(), from.len()) };
}

/// Copies `from` into `to` with non-temporal stores. Panics if the lengths differ.
pub(crate) fn copy_past_cache(to: &mut [u8], from: &[u8]) {
    // SAFETY: only initialized bytes are written.
    let to = unsafe { &mut *(std::ptr::from_mut(to) as *mut [MaybeUninit<u8>]) };
    write_past_cache(to, from);
}

/// Copies `from` into uninitialised memory with non-temporal stores. Panics if the lengths differ.
#[cfg(target_arch = "x86_64")]
pub(crate) fn write_past_cache(to: &mut [MaybeUninit<u8>], from: &[u8]) {
    use std::arch::x86_64::{
        _MM_HINT_T1, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
    };

    const LINE: usize = 64;
    /// How far ahead to prefetch. The processor's own prefetching stops at the end of each page.
    const AHEAD: usize = 1024;
    /// How many parts are copied side by side. The processor prefetches for each page separately,
    /// so this is a third faster than copying straight through.
    const PARTS: usize = 4;

    assert_eq!(to.len(), from.len());
    // The unaligned head and the leftover tail are copied normally. What lies between them is
    // `PARTS` equal runs of whole cache lines.
    let head = to.as_ptr().align_offset(LINE).min(to.len());
    let part = (to.len() - head) / (PARTS * LINE) * LINE;
    let end = head + PARTS * part;
    write_through_cache(&mut to[..head], &from[..head]);
    write_through_cache(&mut to[end..], &from[end..]);
    let to = to.as_mut_ptr();
    let from = from.as_ptr();
    // SAFETY: every line is between `head` and `end`, and is aligned in `to`. The fence completes
    // the stores before anything else can use them.
    unsafe {
        for first in (head..head + part).step_by(LINE) {
            for line in std::array::from_fn::<_, PARTS, _>(|index| first + index * part) {
                _mm_prefetch(from.wrapping_add(line + AHEAD).cast(), _MM_HINT_T1);
                for at in [line, line + 16, line + 32, line + 48] {
                    _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
                }
            }
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use write_through_cache as write_past_cache;
