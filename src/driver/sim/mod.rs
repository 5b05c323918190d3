//! A simulated device: commands run later, in stream order, on a thread and on real memory.
//!
//! It is stricter than a real driver. What would there be a race, a stall or a broken capture is
//! here refused and noted as a violation.
//!
//! All of it is one `State` under one lock. The crate's calls add commands to it through a
//! `Simulated` context, the device's thread runs them, and a test steers through the `Device`.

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
