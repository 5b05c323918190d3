//! What all parts of one `Gpu` share: its health, its threads, its timers and its counters.
//!
//! The [`Engine`] holds all of these, and nearly every other type holds an `Arc<Engine>`. Several
//! files add methods to it, each for one job.
//!
//! - **Health.** `health.rs` says whether the `Gpu` still takes work, and counts the work that a
//!   shutdown must wait for. [`Begun`] adds a transfer or a collective to that count.
//! - **The poller.** One thread fires all timers, and so notices finished work. `schedule.rs` has
//!   the timers and the protocol, and `poller.rs` starts the thread and its watchdog.
//! - **Threads that may block.** A *worker*, which is a thread of the user's executor, must never
//!   block. So `jobs.rs` sends slow driver calls and users' destructors to the thread pools of
//!   `pool.rs`, and `task.rs` runs whole futures on such a thread.
//! - **Sharing a worker.** `pace.rs` makes the crate's futures yield to the worker's other tasks.

mod begun;
mod engine;
mod exclusive;
mod health;
mod jobs;
mod pace;
mod peers;
mod poller;
mod pool;
mod priority;
mod schedule;
mod span;
mod task;

pub(crate) use begun::Begun;
pub(crate) use engine::{Config, Engine, cores};
pub(crate) use health::{Phase, Recheck, exclusive_context, refuse_exclusive};
pub(crate) use jobs::Role;
pub(crate) use pace::{Coop, PIECE_BYTES};
pub(crate) use pool::{Pool, spawn};
pub(crate) use priority::HighQueue;
pub use priority::Priority;
#[cfg(all(test, loom_models))]
pub(crate) use schedule::Shift;
pub(crate) use schedule::{Due, Schedule, Timer};
pub(crate) use span::{Span, span};
