//! A submission while it is open.
//!
//! An [`Encoder`] enqueues commands on one stream, and notes every resource that they use. It is in
//! one of three modes:
//!
//! - **Live.** Commands run. It owns the queue's turn, and ends by recording an event and becoming
//!   an `InFlight`.
//! - **Capture.** Commands go into a graph. It owns the turn, collects what they use instead of
//!   marking it, and ends with nothing in flight.
//! - **Foreign.** Other code has already enqueued the work, on another stream. It takes no
//!   room, and its event is recorded on that stream. The device pool allocates for graphs this way too.
//!
//! The invariant: whatever the device may be using is held by a submission in flight, or is leaked.
//! So a resource is held *before* the command that uses it is enqueued, and an encoder that is
//! dropped, as when its closure fails or panics, still goes in flight.
//!
//! A new kind of command goes in `commands.rs`. It calls `claim` for each operand, and then
//! `issue` with its cost. A live encoder records what a chain can hold, and flushes the record before
//! anything else goes on the stream.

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
