//! A simulated device, on which commands run later, in stream order, on a thread and on real
//! memory.
//!
//! It is stricter than a real driver. What would be a race, a stall or a broken capture on a GPU is
//! refused here and recorded as a *violation*, which fails the test. The public test kit,
//! `crate::sim`, is a thin layer over this module.
//!
//! # How the parts work together
//!
//! The whole device is one `State` under one lock, and three parties change it:
//!
//! - The crate calls the driver trait on a [`Simulated`] context (`calls`, `context`). Each call is
//!   counted and checked (`rules`). A command is also checked for races (`memory`), and is then
//!   added to its stream (`issue`, `streams`).
//! - The device's thread (`thread`) takes commands off the streams and runs them (`command`).
//!   `state` and `sharing` decide which goes next, and `clock` what time it is.
//! - The test steers through the [`Device`] (`device`): it holds streams, injects failures, and
//!   gives each kernel a *twin*, a Rust function that does the kernel's work.
//!
//! Races are found when a command is enqueued, from the order that streams and events guarantee. So
//! a test does not depend on the two commands actually overlapping.
//!
//! `code` and `source` keep track of modules and their kernels, `partitions` of green contexts, and
//! `nccl` of communicators.

mod calls;
mod clock;
mod code;
mod command;
mod context;
mod device;
mod issue;
mod memory;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
mod partitions;
mod rules;
mod sharing;
mod source;
mod state;
mod streams;
#[cfg(test)]
mod tests;
mod thread;

pub(crate) use clock::paused_runtime;
pub(crate) use command::{Command, Step, Twin};
pub(crate) use context::Simulated;
pub(crate) use device::Device;
