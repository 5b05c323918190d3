//! Checks that an operation costs about the same when a size that the user chooses grows tenfold.
//!
//! `cargo bench -p benches --bench scale -- --help` lists the options, and `cases/mod.rs` the
//! sizes.

mod cases;
mod cost;
mod rig;
mod rounds;

use std::time::Duration;

use anyhow::{Result, ensure};
use benches::filters::{case_names, chosen};
use clap::{Parser, ValueEnum, value_parser};
use cuda_await::{ErrorKind, Gpu};

use crate::cases::{CASES, Case};
use crate::rounds::{Effort, MOST_RATIO};

/// Compares the cost of each operation at a usual size and at ten times that. Fails if a ratio is
/// over 1.5.
#[derive(Parser)]
#[command(name = "scale", after_help = format!("Cases: {}", case_names(CASES)))]
struct Options {
    /// Cases to run; `when` means `when-stream` and `when-events` [default: all]
    cases: Vec<String>,

    /// The most times to measure each size; the median counts
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u32).range(1..))]
    repeats: u32,

    /// How long a case may go on starting repeats; three times that while a ratio is over the limit
    #[arg(long, default_value_t = 700)]
    millis: u32,

    /// What to measure on
    #[arg(long, default_value = "auto")]
    device: Device,

    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Device {
    /// The first GPU if there is one, or else the simulator
    Auto,
    Gpu,
    Simulator,
}

#[tokio::main(worker_threads = 4)]
async fn main() -> Result<()> {
    let options = Options::parse();
    let cases = chosen(CASES, &options.cases)?;
    let effort = Effort {
        repeats: options.repeats,
        time: Duration::from_millis(options.millis.into()),
    };
    // This keeps the context alive, so that the cases need not start the driver again.
    let gpu = open(options.device).await?;
    match &gpu {
        Some(gpu) => println!("Running on: {}", gpu.name()),
        None => println!("Running on: simulator. The times include its own work."),
    }

    print_line([
        "case",
        "operation",
        "sizes",
        "usual",
        "tenfold",
        "unit",
        "ratio",
        "",
    ]);
    let mut failures = Vec::new();
    for case in cases {
        match rounds::compare(case, gpu.is_none(), effort).await {
            Ok(rows) => {
                for row in rows {
                    print_row(case, &row);
                    if !row.holds() {
                        failures.push(format!("{} ({})", case.name, row.operation));
                    }
                }
            }
            Err(error) => {
                println!("{:16}FAILED: {error:#}", case.name);
                failures.push(format!("{} (failed)", case.name));
            }
        }
    }
    ensure!(
        failures.is_empty(),
        "not within {MOST_RATIO}x: {}",
        failures.join(", ")
    );
    Ok(())
}

/// Gives `None` for the simulator.
async fn open(device: Device) -> Result<Option<Gpu>> {
    if device == Device::Simulator {
        return Ok(None);
    }
    match Gpu::open(0).await {
        Err(error) if device == Device::Auto && error.kind() == ErrorKind::Unavailable => {
            println!("No GPU: {error}");
            Ok(None)
        }
        opened => Ok(Some(opened?)),
    }
}

fn print_row(case: &Case, row: &rounds::Row) {
    let [usual, tenfold] = case.sizes();
    print_line([
        case.name,
        row.operation,
        &format!("{usual}/{tenfold}"),
        &format!("{:.1}", row.usual),
        &format!("{:.1}", row.tenfold),
        row.unit,
        &format!("{:.2}", row.ratio()),
        if row.holds() { "" } else { "  OVER" },
    ]);
}

/// Lines are printed as they come, so that a run which is cut short still tells something.
fn print_line([case, operation, sizes, usual, tenfold, unit, ratio, verdict]: [&str; 8]) {
    println!(
        "{case:16}{operation:22}{sizes:>13}{usual:>11}{tenfold:>11} {unit:9}{ratio:>7}{verdict}"
    );
}
