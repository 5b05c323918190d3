//! Waiting for the device, which cannot wake anybody.
//!
//! Somebody has to look, and two questions are kept apart. One rule says *when* to look next: it
//! sleeps through most of what a [`History`] forecasts, and checks without a break near the end.
//! One state, [`Waiting`], says *who* sleeps until then: the task, on a timer in its own runtime, or
//! the poller. The policy only chooses between those two.
//!
//! A timeline waits this way for its oldest submission, and a channel for its next item. Nothing
//! here reads a clock or calls the driver.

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
