//! Checks what an engine needs of memory: that parts are ordered apart, that scratch is reused,
//! that dropped memory returns to the system, and that pinning stalls nobody.
//!
//! It needs a GPU with 10 GiB free that nothing else is using, and takes under a minute.

mod cache;
mod pinned;
mod ragged;
mod rig;
mod scratch;
mod steps;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use futures::future::LocalBoxFuture;

use crate::rig::{Figure, Rig};

type Case = fn(&Rig) -> LocalBoxFuture<'_, Result<Vec<Figure>>>;

const CASES: [(&str, Case); 9] = [
    ("step-parts", |rig| Box::pin(steps::parts(rig))),
    ("step-unordered", |rig| Box::pin(steps::unordered(rig))),
    ("scratch-closure", |rig| Box::pin(scratch::closure(rig))),
    ("scratch-queue", |rig| Box::pin(scratch::busy_queue(rig))),
    ("cache-idle", |rig| Box::pin(cache::idle(rig))),
    ("cache-serving", |rig| Box::pin(cache::serving(rig))),
    ("cache-steady", |rig| Box::pin(cache::steady(rig))),
    ("ragged", |rig| Box::pin(ragged::million(rig))),
    ("pinned", |rig| Box::pin(pinned::churn(rig))),
];

/// Keeps a case that hangs from holding up the rest.
const PATIENCE: Duration = Duration::from_secs(60);

/// Prints each figure beside its bound, and fails if any is over.
#[derive(Parser)]
#[command(name = "memory")]
struct Options {
    /// Cases to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(CASES.map(|case| case.0)))]
    cases: Vec<String>,

    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[tokio::main(worker_threads = 4)]
async fn main() -> Result<()> {
    let chosen = Options::parse().cases;
    let start = Instant::now();
    // It keeps the context alive between the cases, which is slow to create.
    let first = cuda_await::Gpu::open(0).await?;
    println!("Running on: {}", first.name());
    println!("{:17}{:44}{:>9}{:>9}", "case", "figure", "value", "at most");

    let mut failures = Vec::new();
    let is_chosen = |name| chosen.is_empty() || chosen.iter().any(|it| it == name);
    for (name, case) in CASES.into_iter().filter(|case| is_chosen(case.0)) {
        let measured = tokio::time::timeout(PATIENCE, measure(case)).await;
        let passed = match measured.context("it hung").flatten() {
            Ok(figures) => {
                figures.iter().for_each(|it| println!("{name:17}{it}"));
                !figures.iter().any(Figure::is_over)
            }
            Err(error) => {
                println!("{name:17}FAILED: {error:#}");
                false
            }
        };
        failures.extend((!passed).then_some(name));
    }
    println!("Took {:.1?}.", start.elapsed());
    ensure!(failures.is_empty(), "missed: {}", failures.join(", "));
    Ok(())
}

/// Each case has a `Gpu` of its own, and so finds the pools empty.
async fn measure(case: Case) -> Result<Vec<Figure>> {
    let rig = Rig::new().await?;
    let figures = case(&rig).await;
    rig.gpu.shutdown(Duration::from_secs(1)).await;
    figures
}
