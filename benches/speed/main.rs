//! Compares ways for a Tokio task to wait for the GPU: their delay, throughput and CPU.
//!
//! `cargo bench -p benches --bench speed -- --help` lists the options, and
//! `workloads/src/workload.rs` the workloads.

mod heap;
mod idle;
mod moves;
mod options;
mod report;
mod supervisor;
mod transfers;
mod waiters;
mod ways;

use anyhow::{Result, ensure};
use clap::Parser;
use workloads::child::Child;
use workloads::workload;

use crate::options::{Device, Options};
use crate::report::Report;

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(way) = options.child {
        let child = Child {
            way,
            simulated: options.device == Device::Simulator,
            workloads: workload::exactly(&options.workloads)?,
        };
        return ways::serve(child, options.scale);
    }

    let named = workload::matching(&options.workloads)?;
    let simulated = match options.device {
        Device::Gpu => false,
        Device::Simulator => true,
        Device::Auto => !ways::ours::finds_gpu()?,
    };
    if simulated {
        eprintln!("Measuring the bridge's own overhead on the simulator. These are not GPU times.");
    }

    let batches = options.batches(named, simulated)?;
    let mut report = Report::new(options.json);
    let failures = supervisor::run(&options, simulated, batches, &mut report)?;
    report.finish()?;
    ensure!(failures.is_empty(), "failed: {}", failures.join(", "));
    Ok(())
}
