//! No call waits for the device: seeded random programs, run while the device is held.
//!
//! Only the test can end the hold, and it does so after the program's last call has returned. So a
//! call that waits for the device never returns, until the watchdog steps in and names it. After
//! the release, all that the program started must finish with the right result.
//!
//! | Variable | Sets |
//! |---|---|
//! | `CUDA_AWAIT_TEST_SEEDS` | how many programs run |
//! | `CUDA_AWAIT_TEST_FIRST_SEED` | the seed of the first, by default 0 |
//! | `CUDA_AWAIT_TEST_SKIP` | operations to leave out, separated by commas |
//!
//! To add an operation, see [`operations`].

mod kernels;
mod operations;
mod plan;
mod program;
mod step;
mod stock;
mod tasks;
mod watchdog;
mod world;

use std::time::Instant;

use crate::rig::{Rig, on_gpu};
use kernels::Demanding;
use plan::Plan;

/// Each blocked call costs the watchdog's whole patience.
const MOST_FAILURES: usize = 6;

const SIMULATED_SEEDS: u64 = 20;

fn number(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |number| number.parse().unwrap())
}

#[test]
fn the_usual_seeds_have_every_operation() {
    let steps: Vec<_> = (0..SIMULATED_SEEDS)
        .flat_map(|seed| Plan::new(seed, &[]).steps)
        .collect();
    for operation in operations::OPERATIONS {
        assert!(
            steps.iter().any(|(step, _)| step.name == operation.name),
            "no program has {}",
            operation.name
        );
    }
}

#[tokio::test]
async fn every_call_returns_while_the_device_is_held() -> anyhow::Result<()> {
    let first = number("CUDA_AWAIT_TEST_FIRST_SEED", 0);
    let count = number(
        "CUDA_AWAIT_TEST_SEEDS",
        if on_gpu() { 60 } else { SIMULATED_SEEDS },
    );
    let skip = std::env::var("CUDA_AWAIT_TEST_SKIP").unwrap_or_default();
    let mut skipped: Vec<_> = skip.split_terminator(',').map(operations::named).collect();

    let mut seeds = first..first + count;
    let mut failures = Vec::new();
    while !seeds.is_empty() && failures.len() < MOST_FAILURES {
        let rig = Rig::with(plan::builder(seeds.start)).await;
        let demanding = Demanding::load(&rig).await?;
        for seed in seeds.by_ref() {
            let plan = Plan::new(seed, &skipped);
            let start = Instant::now();
            let outcome = program::run(&rig, &demanding, &plan).await;
            println!("{plan}: {:.0?}", start.elapsed());
            if let Err(failure) = outcome {
                let report = format!("{plan}: {failure}");
                // The simulator panics when it is dropped after a violation, and names no seed.
                assert!(on_gpu(), "{report}");
                // Go on without the operation, so that one run finds several that block.
                eprintln!("{report}");
                failures.push(report);
                skipped.extend(failure.operation);
                break;
            }
            if plan.locks_driver {
                break;
            }
        }
        kernels::shrink_stack()?;
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
