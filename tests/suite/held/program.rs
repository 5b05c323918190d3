//! One program, from its set-up to the check of its results.

use std::rc::Rc;

use anyhow::{Context, anyhow};
use fastrand::Rng;
use tokio::task::yield_now;

use super::kernels::Demanding;
use super::operations::{Class, Operation};
use super::plan::Plan;
use super::step::Step;
use super::tasks::{Failure, Task, Tasks};
use super::watchdog::Watchdog;
use super::world::World;
use crate::rig::{Rig, on_gpu, promptly};

pub async fn run(rig: &Rig, demanding: &Demanding, plan: &Plan) -> Result<(), Failure> {
    let mut rng = plan.rng.clone();
    let earlier_errors = rig.errors().len();
    let world = promptly(World::new(rig, demanding, plan, &mut rng)).await;
    let world = Rc::new(world.context("setting up")?);
    let held = promptly(world.hold(rig, &mut rng)).await;
    let (holds, end_of_hold) = held.context("holding the device")?;

    let watchdog = Watchdog::start(holds);
    let mut tasks = Tasks::new(&world, &watchdog);
    let returned = while_held(rig, &world, plan, &mut tasks, &mut rng).await;
    let ended_early = matches!(end_of_hold.is_done(), Ok(true));
    watchdog.release();
    if returned.is_err() {
        let names: Vec<_> = plan.steps.iter().map(|step| step.0.name).collect();
        eprintln!(
            "with a graph of {} nodes: {}",
            world.counting.nodes,
            names.join(" ")
        );
    }
    returned?;
    if ended_early {
        return Err(anyhow!("the hold ended before the program did").into());
    }

    tasks.finish().await?;
    promptly(world.check(rig)).await.context("at the end")?;
    let mut unawaited = rig.errors().into_iter().skip(earlier_errors);
    // The handler runs on another thread, so an earlier program's `Full` may arrive only now.
    let is_full = |error: &cuda_await::Error| error.kind() == cuda_await::ErrorKind::Full;
    match unawaited.find(|error| !is_full(error) && !world.allows(error)) {
        Some(error) => Err(anyhow!("the handler was given: {error}").into()),
        None => Ok(()),
    }
}

async fn while_held(
    rig: &Rig,
    world: &Rc<World>,
    plan: &Plan,
    tasks: &mut Tasks<'_>,
    rng: &mut Rng,
) -> Result<(), Failure> {
    let mut lock_is_new = true;
    for &(operation, seed) in &plan.steps {
        start(world, tasks, operation, seed)?;
        if operation.class == Class::LocksDriver && std::mem::take(&mut lock_is_new) && on_gpu() {
            // Lets the crate's thread get into the driver before the calls that it could stall.
            rig.settle().await;
        }
        // Tokio delivers some wake-ups only when this task yields.
        yield_now().await;
        tasks.poll_some(rng)?;
        if rng.u8(..4) == 0 {
            tasks.cancel_one(rng)?;
        }
    }
    // Transfers and large host buffers take a poll for each piece.
    for _ in 0..16 {
        yield_now().await;
        tasks.poll_some(rng)?;
    }
    Ok(())
}

/// Starts an operation, or a burst of them.
fn start(
    world: &Rc<World>,
    tasks: &mut Tasks<'_>,
    operation: &'static Operation,
    seed: u64,
) -> Result<(), Failure> {
    /// A submission with its task, in launches.
    const COST: f64 = 4.0;
    match operation.class {
        Class::BehindLock if world.may_be_locked.get() => return Ok(()),
        Class::LocksDriver => world.may_be_locked.set(true),
        _ => {}
    }
    let mut rng = Rng::with_seed(seed);
    let spread = rng.u8(..3) == 0;
    let first_aim = rng.u64(..);
    let times = Step::new(world, operation, first_aim, rng.u64(..)).size(operation.burst, COST);
    (0..times).try_for_each(|_| {
        let aim = if spread { rng.u64(..) } else { first_aim };
        let step = Step::new(world, operation, aim, rng.u64(..));
        tasks.poll(Task::new(operation, (operation.start)(step)))
    })
}
