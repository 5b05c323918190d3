//! What all parts of one `Gpu` share: its health, its threads, its timers and its counters.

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
