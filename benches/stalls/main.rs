//! Checks that no poll waits for the device, whatever its task does while a long kernel runs.
//!
//! It needs a GPU that nothing else is using, NVRTC, cuBLAS and cuFFT.
//! `cargo bench -p benches --bench stalls -- --help` lists the cases, and `cases/mod.rs` says how
//! to add one.

mod cases;
mod rig;

use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use benches::filters::{case_names, chosen};
use clap::Parser;
use cuda_await::{Gpu, Kernel};
use futures::FutureExt;
use workloads::bridge::PTX;

use crate::cases::{CASES, Case};
use crate::rig::{Figures, Rig};

/// A case takes about a second, unless it has to read a large library from a slow disk.
const PATIENCE: Duration = Duration::from_secs(8);

/// Prints the longest poll of a caller, and of a bystander that keeps launching, while a kernel
/// spins. Fails if either reaches 20 ms, or 2 ms while a library's handle is made, warmed or dropped.
#[derive(Parser)]
#[command(name = "stalls", after_help = format!("Cases: {}", case_names(CASES)))]
struct Options {
    /// Cases to run; `copy` means `copy-buffer` and `copy-slot` [default: all]
    cases: Vec<String>,

    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

// The caller runs on the main thread and the bystander on the worker, so only the driver can make
// one wait for the other.
#[tokio::main(worker_threads = 1)]
async fn main() -> Result<()> {
    let cases = chosen(CASES, &Options::parse().cases)?;
    // One `Gpu` serves all cases, as closing one would stall the launches of the next.
    let gpu = Gpu::open(0).await?;
    let spin = gpu.load(PTX).await?.kernel("spin")?;
    println!("Running on: {}", gpu.name());
    print_line([
        "case",
        "caller ms",
        "bystander ms",
        "launches",
        "stalls",
        "took s",
        "",
    ]);

    let mut failures = Vec::new();
    for case in cases {
        let start = Instant::now();
        match within_patience(measure(&gpu, &spin, case)).await {
            Ok(figures) => {
                let longest = figures.caller.max(figures.bystander);
                let is_over = case.limit.map(|limit| longest >= limit);
                let verdict = match is_over {
                    None => "  exempt",
                    Some(true) => "  OVER",
                    Some(false) => "",
                };
                print_row(case, figures, start.elapsed(), verdict);
                if is_over == Some(true) {
                    failures.push(case.name.to_owned());
                }
            }
            Err(error) => {
                println!("{:20}FAILED: {error:#}", case.name);
                failures.push(format!("{} (failed)", case.name));
            }
        }
    }
    ensure!(
        failures.is_empty(),
        "not under the limit: {}",
        failures.join(", ")
    );
    Ok(())
}

async fn measure(gpu: &Gpu, spin: &Kernel, case: &Case) -> Result<Figures> {
    let rig = Rig::new(gpu, spin).await?;
    let outcome = AssertUnwindSafe((case.run)(&rig)).catch_unwind().await;
    let figures = rig.finish().await;
    // cudarc panics if a library is missing.
    outcome.map_err(|_| anyhow!("it panicked"))??;
    figures
}

/// Keeps a case that hangs from holding up the rest.
async fn within_patience(case: impl Future<Output = Result<Figures>>) -> Result<Figures> {
    let outcome = tokio::time::timeout(PATIENCE, case).await;
    outcome.with_context(|| format!("not done after {PATIENCE:?}"))?
}

fn print_row(case: &Case, figures: Figures, took: Duration, verdict: &str) {
    let millis = |time: Duration| format!("{:.2}", time.as_secs_f64() * 1e3);
    print_line([
        case.name,
        &millis(figures.caller),
        &millis(figures.bystander),
        &figures.launches.to_string(),
        &figures.stalls.to_string(),
        &format!("{:.1}", took.as_secs_f64()),
        verdict,
    ]);
}

/// Lines are printed as they come, so that a run which is cut short still tells something.
fn print_line([case, caller, bystander, launches, stalls, took, verdict]: [&str; 7]) {
    println!("{case:20}{caller:>10}{bystander:>14}{launches:>10}{stalls:>8}{took:>8}{verdict}");
}
