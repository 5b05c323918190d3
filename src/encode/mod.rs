//! A submission while it is open: from the start of its closure until it goes in flight.
//!
//! An [`Encoder`] enqueues commands on one stream, and notes every resource that they use. It is in
//! one of three modes:
//!
//! - **Live.** Commands run. The encoder owns the queue's turn, and ends by recording an event and
//!   becoming an `InFlight`.
//! - **Capture.** Commands go into a graph. The encoder owns the turn, collects what the commands
//!   use instead of marking it, and ends with nothing in flight.
//! - **Foreign.** Other code has already enqueued the work, on another stream. The submission takes
//!   no room, and its event is recorded on that stream. The device pool allocates for graphs this
//!   way too.
//!
//! # The invariant
//!
//! Whatever the device may be using is held by a submission in flight, or is leaked. So a resource
//! is held *before* the command that uses it is enqueued. And an encoder that is dropped, as when
//! its closure fails or panics, still goes in flight.
//!
//! # The path of a command
//!
//! 1. A method in `commands.rs`, `ranges.rs` or `replay.rs` checks the arguments. A new kind of
//!    command goes in `commands.rs`.
//! 2. It *claims* each [`Operand`]. `uses.rs` holds and marks the memory, and `order.rs` makes the
//!    stream wait for conflicting work on other timelines.
//! 3. It passes the command and its [`Cost`] to `issue.rs`. That checks the closure's limit, and
//!    either adds the command to the timeline's record, to go out later in a chain, or flushes the
//!    record and calls the driver.
//!
//! Beside this path, `route.rs` chooses whether a copy is made by the copy engine or by a kernel.
//! It decides from the counts in `traffic.rs`, which `counting.rs` keeps up to date. `capture.rs`
//! runs a capture, and `captured.rs` has its result.

mod capture;
mod captured;
mod commands;
mod cost;
mod counting;
mod encoder;
mod issue;
mod operand;
mod order;
mod ranges;
mod replay;
mod route;
mod traffic;
mod uses;

pub(crate) use commands::require_same_len;
pub(crate) use cost::Cost;
pub(crate) use encoder::Encoder;
pub(crate) use operand::ForeignMemory;
pub use operand::Operand;
pub use ranges::Rows;
pub(crate) use replay::{Replayable, Uninstantiated};
pub(crate) use traffic::{Scope, Traffic, TrafficCounts};
