//! What the benchmarks share.

pub mod bystander;
pub mod figures;
pub mod filters;
pub mod polls;
pub mod product;

use std::time::Duration;

use cuda_await::{Kernel, LaunchConfig, Result, Submission};

/// Launches the kernel `spin` of [`workloads::bridge::PTX`].
pub fn launch_spin(s: &Submission, spin: &Kernel, time: Duration) -> Result<()> {
    // SAFETY: the kernel takes one `u64` and touches no memory.
    unsafe { s.launch(spin, LaunchConfig::new(1, 1), (time.as_nanos() as u64,)) }
}
