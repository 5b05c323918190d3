//! What a timeline remembers about whether yielding before a query pays. `crowd.rs` uses it.

use std::sync::atomic::{AtomicBool, AtomicU8};

/// An exponential backoff on yielding. Tasks update it with no lock, as a lost update only costs or
/// saves one yield.
#[derive(Default)]
pub(super) struct Backoff {
    /// How many more watchers begin without yielding.
    pub(super) to_skip: AtomicU8,
    /// What `to_skip` was last set to. It doubles each time that a yield was in vain.
    pub(super) last_skipped: AtomicU8,
    /// Whether the latest closure kept its worker for long.
    pub(super) is_slow: AtomicBool,
}
