//! Admission, work in flight, and the threads that see it finish.
//!
//! Locks are taken in one order: marks, lane, gate, then the device's room or the schedule. No
//! waker, destructor or other code of a user's runs under any of them.

mod engine;
mod gate;
mod history;
mod lane;
mod marks;
#[cfg(test)]
mod models;
mod point;
mod policy;
mod record;
mod room;
mod schedule;
mod threads;
mod work;
mod worker;

pub(crate) use engine::{Config, Engine, Thread};
pub(crate) use gate::{Gate, Place, Recheck, Supply, Waiter};
pub(crate) use lane::{Lane, LaneStream};
pub(crate) use marks::{Access, Marks, Resource};
pub(crate) use point::{Point, Watcher};
pub use policy::WaitPolicy;
pub(crate) use record::Origin;
pub(crate) use room::{Room, Turn};
pub(crate) use schedule::Timer;
pub(crate) use work::{Captured, Work};
pub(crate) use worker::{Worker, spawn};
