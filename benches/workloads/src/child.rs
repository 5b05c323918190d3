//! The process that measures one way.
//!
//! It prints [`READY`] once the device is open, then one JSON row for each workload, in order.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tokio::runtime::Runtime;

use crate::bridge::Bridge;
use crate::launches;
use crate::meter::falls_quiet;
use crate::row::{Metrics, Row};
use crate::runtime::{pin, warm_up};
use crate::way::Way;
use crate::workload::{Job, Workload};

pub const READY: &str = "ready";

pub struct Child {
    pub way: Way,
    pub simulated: bool,
    pub workloads: Vec<&'static Workload>,
}

impl Child {
    /// Call this before any thread is started, so that pinning reaches them all.
    pub fn serve<T>(
        self,
        open: impl FnOnce() -> Result<T>,
        measure: impl Fn(&T, &Runtime, &Workload) -> Result<Metrics>,
    ) -> Result<()> {
        let (first, rest) = self.workloads.split_first().context("name a workload")?;
        for other in rest {
            let one = first.name;
            let two = other.name;
            let compatible = first.shares_process_with(other);
            ensure!(compatible, "{one} and {two} cannot share a process");
        }
        if let Some(count) = first.host.cpus() {
            pin(count)?;
        }
        let opened = open().context("opening the device")?;
        println!("{READY}");

        for workload in self.workloads {
            let name = workload.name;
            let way = self.way;
            if !falls_quiet() {
                eprintln!("warning: {way} uses CPU while idle, which will count against {name}");
            }
            // A runtime of its own, so that no task or blocking thread outlives the workload.
            let runtime = workload.host.start()?;
            let mut metrics = measure(&opened, &runtime, workload).context(name)?;
            for value in metrics.values_mut() {
                *value = (*value * 1e3).round() / 1e3;
            }
            let row = Row {
                workload: name.to_owned(),
                way,
                simulated: self.simulated,
                metrics,
            };
            println!("{}", serde_json::to_string(&row)?);
        }
        Ok(())
    }

    /// Serves a way that only launches spinning kernels.
    pub fn serve_launches<B: Bridge>(
        self,
        open: impl FnOnce() -> Result<B>,
        scale: f64,
    ) -> Result<()> {
        let open = || open().map(Arc::new);
        self.serve(open, |bridge, runtime, workload| {
            let Job::Launches(job) = workload.job else {
                bail!("this way cannot run it");
            };
            warm_up(runtime, bridge)?;
            launches::measure(runtime, bridge, job, workload.bystander, scale)
        })
    }
}

/// Parses `--scale`.
pub fn parse_scale(text: &str) -> Result<f64> {
    let scale: f64 = text.parse()?;
    let sensible = (0.001..=1000.0).contains(&scale);
    ensure!(sensible, "it must be from 0.001 to 1000");
    Ok(scale)
}
