//! What a timeline remembers about whether yielding before a query pays. `crowd.rs` uses it.

use std::sync::atomic::{AtomicBool, AtomicU8};

/// Tasks update it with no lock. A lost update costs or saves one yield.
#[derive(Default)]
pub(super) struct Backoff {
    pub(super) to_skip: AtomicU8,
    pub(super) last_skipped: AtomicU8,
    /// The latest closure was slow.
    pub(super) is_slow: AtomicBool,
}
