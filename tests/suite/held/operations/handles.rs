//! Plain methods, and dropping what is in use. Futures are dropped by the program itself.

use anyhow::{Result, ensure};
use cuda_await::ErrorKind;
use futures::FutureExt;

use crate::held::step::Step;
use crate::held::stock::{Device, Host};
use crate::rig::kernels::one;

pub async fn drop_one(step: Step) -> Result<()> {
    match step.below(8) {
        0 | 1 => drop(step.take::<Device>()?),
        2 => drop(step.take::<Host>()?),
        3 => drop(step.fences.take()),
        4 => drop(step.counting.graph.take()),
        5 => drop((step.gpu.clone(), step.kernels.clone())),
        _ => {
            let mut queues = step.queues.borrow_mut();
            let index = step.below(queues.len());
            let is_last = queues.len() == 1;
            drop((!is_last).then(|| queues.remove(index)));
        }
    }
    Ok(())
}

pub async fn observe(step: Step) -> Result<()> {
    let gpu = &step.gpu;
    let stats = gpu.stats();
    let of_queue = step.queue.stats();
    ensure!(of_queue.cancelled <= stats.cancelled, "{of_queue:?}");
    ensure!(stats.failed == 0, "{stats:?}");
    gpu.publish_metrics();
    _ = (gpu.name(), gpu.context(), step.queue.name());
    _ = format!("{gpu:?} {:?} {:?}", step.queue, step.queue.fence());
    let stopped = gpu.faulted().now_or_never();
    stopped.map_or(Ok(()), |error| Err(error.into()))
}

pub async fn check_health(step: Step) -> Result<()> {
    match step.gpu.check_health().await {
        Err(error) if error.kind() == ErrorKind::Full => {
            anyhow::bail!("a healthy device failed its check: {error}")
        }
        checked => Ok(checked?),
    }
}

pub async fn find_kernel(step: Step) -> Result<()> {
    let module = &step.kernels.module;
    ensure!(module.kernel("missing").is_err());
    module.kernel(["empty", "evaluate", "reverse"][step.below(3)])?;
    Ok(())
}

pub async fn occupancy(step: Step) -> Result<()> {
    ensure!(step.kernels.store.occupancy(one())? >= 1);
    Ok(())
}
