//! Measures tasks that launch a spinning kernel, await it, and repeat.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use fastrand::Rng;
use tokio::runtime::Runtime;

use crate::bridge::Bridge;
use crate::durations::{Step, US};
use crate::meter::{self, micros};
use crate::neighbours::Neighbours;
use crate::row::{Metric, Metrics, delay_metrics};
use crate::workload::{Launches, WARM_UP, scaled};

const SEED: u64 = 0x5EED;

/// Gives the delay of a lone task, or the throughput of many: their delay is mostly the wait for
/// each other's kernels.
pub fn measure<B: Bridge>(
    runtime: &Runtime,
    bridge: &Arc<B>,
    launches: Launches,
    bystander: bool,
    scale: f64,
) -> Result<Metrics> {
    let mut rng = Rng::with_seed(SEED);
    let warm_up = plans(launches, scale * WARM_UP, &mut rng);
    let plans = plans(launches, scale, &mut rng);
    let count: usize = plans.iter().map(Vec::len).sum();

    let neighbours = launches.load.map(|load| Neighbours::start(runtime, load));
    runtime.block_on(run_all(bridge, launches.streams, warm_up))?;
    if let Some(neighbours) = &neighbours {
        neighbours.take_cpu_time();
    }
    let work = run_all(bridge, launches.streams, plans);
    let measured = meter::measure(runtime, bystander, work)?;

    let mut metrics = measured.metrics;
    if let Some(neighbours) = neighbours {
        let share = neighbours.take_cpu_time().as_secs_f64() / measured.seconds;
        metrics.insert(Metric::NeighboursCpuPct, 100.0 * share);
    }
    if launches.tasks == 1 {
        metrics.extend(delay_metrics(measured.output.concat()));
    } else {
        metrics.insert(Metric::OpsPerS, count as f64 / measured.seconds);
    }
    Ok(metrics)
}

/// One plan for each task. Where tasks launch only once, it is their number that scales.
fn plans(launches: Launches, scale: f64, rng: &mut Rng) -> Vec<Vec<Step>> {
    let (tasks, rounds) = match launches.rounds {
        1 => (scaled(launches.tasks, scale), 1),
        rounds => (launches.tasks, scaled(rounds, scale)),
    };
    (0..tasks)
        .map(|_| launches.durations.plan(rounds, rng))
        .collect()
}

async fn run_all<B: Bridge>(
    bridge: &Arc<B>,
    streams: usize,
    plans: Vec<Vec<Step>>,
) -> Result<Vec<Vec<f64>>> {
    let tasks: Vec<_> = plans
        .into_iter()
        .enumerate()
        .map(|(task, plan)| tokio::spawn(run(Arc::clone(bridge), task % streams, plan)))
        .collect();
    let mut delays = Vec::with_capacity(tasks.len());
    // Last first, so that this thread is not woken for every task.
    for task in tasks.into_iter().rev() {
        delays.push(task.await??);
    }
    Ok(delays)
}

/// Gives the delays that count, in microseconds.
async fn run<B: Bridge>(bridge: Arc<B>, stream: usize, plan: Vec<Step>) -> Result<Vec<f64>> {
    let mut delays = Vec::with_capacity(plan.len());
    for step in plan {
        if let Some(pause) = step.pause {
            tokio::time::sleep(pause).await;
        }
        let start = Instant::now();
        bridge.spin(stream, step.spin).await?;
        let elapsed = start.elapsed();
        if step.counts {
            delays.push(micros(elapsed) - step.spin.nanos as f64 / US as f64);
        }
    }
    Ok(delays)
}
