//! The command line, and what it asks to have run.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use workloads::child::parse_scale;
use workloads::way::Way;
use workloads::workload::{self, EXTRA, MIXES, STANDARD, Workload};

/// Compares ways for a Tokio task to wait for the GPU.
#[derive(Parser)]
#[command(name = "speed", after_help = list_workloads())]
pub struct Options {
    /// Workloads to run; `slice` means `slice-up` and `slice-down` [default: the standard ones]
    pub workloads: Vec<String>,

    /// Run the extra workloads and the mixes as well as the standard ones
    #[arg(long, conflicts_with = "workloads")]
    all: bool,

    /// Ways to run, separated by commas [default: all]
    #[arg(long, value_delimiter = ',')]
    ways: Vec<Way>,

    /// How many times to measure each; the ways take turns
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    pub repeats: u32,

    /// Multiplies the length of each run
    #[arg(long, default_value_t = 1.0, value_parser = parse_scale)]
    pub scale: f64,

    /// The binary built from benches/cuda-async, which adds the way `cuda-async`
    #[arg(long, value_name = "PATH")]
    pub rival: Option<PathBuf>,

    /// Print a JSON line for each measurement, in place of tables of medians
    #[arg(long)]
    pub json: bool,

    /// What to measure on
    #[arg(long, default_value = "auto")]
    pub device: Device,

    /// Seconds that one workload may take before its process is killed; grows with --scale
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    pub timeout: u32,

    /// Measure this way in this process
    #[arg(long, hide = true)]
    pub child: Option<Way>,

    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Device {
    /// The first GPU if there is one, or else the simulator
    Auto,
    Gpu,
    Simulator,
}

/// What one child process measures.
pub struct Batch {
    pub way: Way,
    pub workloads: Vec<&'static Workload>,
}

impl Options {
    /// The processes of one repeat, given the workloads that the command line `named`.
    pub fn batches(&self, named: Vec<&'static Workload>, simulated: bool) -> Result<Vec<Batch>> {
        let workloads = self.chosen_workloads(named, simulated);
        let mut batches: Vec<Batch> = Vec::new();
        for way in self.chosen_ways(simulated)? {
            for &workload in workloads.iter().filter(|w| w.ways.contains(&way)) {
                let fits = |b: &Batch| b.way == way && b.workloads[0].shares_process_with(workload);
                match batches.iter().position(fits) {
                    Some(index) => batches[index].workloads.push(workload),
                    None => batches.push(Batch {
                        way,
                        workloads: vec![workload],
                    }),
                }
            }
        }
        ensure!(
            !batches.is_empty(),
            "none of these ways runs any of these workloads on this device"
        );
        Ok(batches)
    }

    fn chosen_workloads(
        &self,
        named: Vec<&'static Workload>,
        simulated: bool,
    ) -> Vec<&'static Workload> {
        let can_run = |workload: &&Workload| workload.on_simulator || !simulated;
        if self.all {
            return workload::all().filter(can_run).collect();
        }
        if named.is_empty() {
            return STANDARD.iter().filter(can_run).collect();
        }
        let (chosen, skipped): (Vec<_>, Vec<_>) = named.into_iter().partition(can_run);
        if !skipped.is_empty() {
            eprintln!("Skipping what needs a GPU: {}", names(skipped));
        }
        chosen
    }

    fn chosen_ways(&self, simulated: bool) -> Result<Vec<Way>> {
        match &self.rival {
            Some(path) => ensure!(path.is_file(), "--rival: no file {}", path.display()),
            None => ensure!(
                !self.ways.contains(&Way::CudaAsync),
                "the way cuda-async needs --rival, with the binary built from benches/cuda-async"
            ),
        }
        let ways = Way::value_variants().iter().copied();
        Ok(ways
            .filter(|way| self.ways.is_empty() || self.ways.contains(way))
            .filter(|way| way.runs_on_simulator() || !simulated)
            .filter(|&way| way != Way::CudaAsync || self.rival.is_some())
            .collect())
    }
}

fn names<'a>(workloads: impl IntoIterator<Item = &'a Workload>) -> String {
    let names: Vec<_> = workloads.into_iter().map(|w| w.name).collect();
    names.join(", ")
}

fn list_workloads() -> String {
    let standard = names(STANDARD);
    let extra = names(EXTRA);
    let mixes = names(MIXES);
    format!("Standard workloads: {standard}\nExtra workloads: {extra}\n`mixes` means: {mixes}")
}
