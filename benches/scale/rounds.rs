//! Runs a case at its two sizes in turn, and takes the medians.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::cases::Case;
use crate::cost::Cost;
use crate::rig::Rig;

/// The most that an operation's cost may grow when the size grows tenfold.
pub const MOST_RATIO: f64 = 1.5;

/// A run that takes longer than this is taken to hang.
const PATIENCE: Duration = Duration::from_secs(60);

/// A case is repeated until either runs out.
#[derive(Clone, Copy)]
pub struct Effort {
    pub repeats: u32,
    pub time: Duration,
}

/// One operation's median cost at each size.
pub struct Row {
    pub operation: &'static str,
    pub unit: &'static str,
    pub usual: f64,
    pub tenfold: f64,
}

impl Row {
    pub fn ratio(&self) -> f64 {
        self.tenfold / self.usual
    }

    pub fn holds(&self) -> bool {
        self.ratio() <= MOST_RATIO
    }
}

pub async fn compare(case: &Case, simulated: bool, effort: Effort) -> Result<Vec<Row>> {
    // A `Gpu` for each size, or pools that the large run had grown would slow the small one too.
    let rigs = [Rig::open(simulated).await?, Rig::open(simulated).await?];
    let rows = repeat(case, &rigs, effort).await;
    for rig in rigs {
        rig.gpu.shutdown(Duration::from_secs(5)).await;
    }
    rows
}

async fn repeat(case: &Case, rigs: &[Arc<Rig>; 2], effort: Effort) -> Result<Vec<Row>> {
    // First-use costs would make the usual size look dear, and so hide growth.
    for rig in rigs {
        run(case, rig, case.usual).await?;
    }
    let start = Instant::now();
    let mut samples = [vec![], vec![]];
    let mut rows = vec![];
    for _ in 0..effort.repeats {
        for ((rig, size), samples) in rigs.iter().zip(case.sizes()).zip(&mut samples) {
            samples.push(run(case, rig, size).await?);
        }
        rows = medians(&samples);
        // A miss gets more time, so that one disturbed run does not decide.
        let allowance = if rows.iter().all(Row::holds) { 1 } else { 3 };
        if start.elapsed() >= effort.time * allowance {
            break;
        }
    }
    Ok(rows)
}

/// In a spawned task, where a service's code runs and Tokio's budget applies.
async fn run(case: &Case, rig: &Arc<Rig>, size: usize) -> Result<Vec<Cost>> {
    let mut task = tokio::spawn((case.run)(Arc::clone(rig), size));
    let ended = tokio::time::timeout(PATIENCE, &mut task).await;
    task.abort();
    let costs = ended.with_context(|| format!("no result at size {size} after {PATIENCE:?}"))??;
    costs.with_context(|| format!("at size {size}"))
}

/// Of two middle values it takes the lower, as disturbances only ever add time.
fn medians([usual, tenfold]: &[Vec<Vec<Cost>>; 2]) -> Vec<Row> {
    let median = |runs: &[Vec<Cost>], index: usize| {
        let mut values: Vec<_> = runs.iter().map(|costs| costs[index].value).collect();
        values.sort_by(f64::total_cmp);
        values[(values.len() - 1) / 2]
    };
    let row = |(index, cost): (usize, &Cost)| Row {
        operation: cost.operation,
        unit: cost.unit,
        usual: median(usual, index),
        tenfold: median(tenfold, index),
    };
    usual[0].iter().enumerate().map(row).collect()
}
