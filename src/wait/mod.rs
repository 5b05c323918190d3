//! Deciding when to query the device next, and which thread sleeps until then.
//!
//! The device cannot wake a task cheaply, so the host has to *look*: query an event, or read a
//! channel's ring. Looking without a break costs a core, and sleeping between looks adds delay.
//! This folder balances the two, and keeps two questions apart:
//!
//! - **When is the next look?** `history.rs` forecasts how long the work will take, from earlier
//!   work of its kind. `rule.rs` turns the forecast into *naps*, which are timed sleeps between
//!   looks. Near the expected end it asks for *checking*, which is looking without a break.
//! - **Who sleeps until then?** [`Waiting`], in `state.rs`, chooses between the task itself, on one
//!   of the [`NapTimers`] in its own runtime, and the poller thread. The user's [`WaitPolicy`]
//!   limits that choice.
//!
//! A timeline waits this way for its oldest submission, and a channel for its next item. Nothing
//! here reads a clock or calls the driver: the caller passes the time in, and does the looking.

mod history;
mod policy;
mod rule;
mod state;
mod timers;

pub(crate) use history::{History, Seen};
pub use policy::WaitPolicy;
pub(crate) use rule::Work;
pub(crate) use state::{Away, Waiting};
pub(crate) use timers::NapTimers;
