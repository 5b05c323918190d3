//! Benchmarks whose cases each give a few figures, some with a bound.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use futures::future::LocalBoxFuture;

use crate::filters::{self, Named};

/// Keeps a case that hangs from holding up the rest.
const PATIENCE: Duration = Duration::from_secs(60);

/// A name, and what measures it on a rig of type `R`.
pub struct Case<R>(
    pub &'static str,
    pub fn(&R) -> LocalBoxFuture<'_, Result<Vec<Figure>>>,
);

impl<R> Named for Case<R> {
    fn name(&self) -> &str {
        self.0
    }
}

/// Prints each figure beside its bound, and fails if any is over.
#[derive(Parser)]
struct Options {
    /// Cases to run [default: all]
    cases: Vec<String>,

    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

/// Runs the cases that the command line names. `measure` gives each a rig of its own.
pub async fn run<R>(
    cases: &[Case<R>],
    measure: impl AsyncFn(&Case<R>) -> Result<Vec<Figure>>,
) -> Result<()> {
    let chosen = filters::chosen(cases, &Options::parse().cases)?;
    let start = Instant::now();
    // It keeps the context alive between the cases, which is slow to create.
    let context = cudarc::driver::CudaContext::new(0)?;
    println!("Running on: {}", context.name()?);
    println!("{:17}{:44}{:>9}{:>9}", "case", "figure", "value", "at most");

    let mut failures = Vec::new();
    for case @ &Case(name, _) in chosen {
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

pub struct Figure {
    what: String,
    value: f64,
    decimals: usize,
    bound: Option<f64>,
}

impl Figure {
    pub fn count(what: impl Into<String>, count: usize) -> Self {
        Self {
            what: what.into(),
            value: count as f64,
            decimals: 0,
            bound: None,
        }
    }

    pub fn mib(what: &str, bytes: usize) -> Self {
        Self::count(format!("{what}, MiB"), bytes.div_ceil(1 << 20))
    }

    pub fn millis(what: &str, time: Duration) -> Self {
        Self {
            what: format!("{what}, ms"),
            value: time.as_secs_f64() * 1e3,
            decimals: 2,
            bound: None,
        }
    }

    /// Sets a bound, in the figure's unit.
    pub fn at_most(self, bound: f64) -> Self {
        let bound = Some(bound);
        Self { bound, ..self }
    }

    pub fn is_over(&self) -> bool {
        self.bound.is_some_and(|bound| self.value > bound)
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:44}{:>9.*}", self.what, self.decimals, self.value)?;
        if let Some(bound) = self.bound {
            let verdict = if self.is_over() { "  OVER" } else { "" };
            write!(f, "{bound:>9}{verdict}")?;
        }
        Ok(())
    }
}
