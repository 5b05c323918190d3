//! A simulated device: commands run later, in stream order, on a thread and on real memory.
//!
//! It is stricter than a real driver. What would there be a race, a stall or a broken capture is
//! here refused and noted as a violation.

mod calls;
mod clock;
mod context;
mod device;
mod memory;
mod rules;
mod source;
mod streams;
#[cfg(test)]
mod tests;

pub(crate) use clock::paused_runtime;
pub(crate) use context::Simulated;
pub(crate) use device::{Device, LAUNCH_LOG};
pub(crate) use streams::Command;
