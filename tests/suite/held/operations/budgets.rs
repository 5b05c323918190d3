//! Reserving device memory, and allocating against it.

use anyhow::{Result, ensure};
use cuda_await::ErrorKind;
use futures::FutureExt;

use crate::held::step::Step;

/// Later reservations wait for the release, as held work has the bytes of earlier ones.
pub async fn reserve(step: Step) -> Result<()> {
    let bytes = step.size(step.memory_budget.stats().limit, 0.001);
    let grant = match step.memory_budget.try_reserve(bytes) {
        Err(error) if error.kind() == ErrorKind::Full => {
            step.queue.reserve(&step.memory_budget, bytes).await?
        }
        grant => grant?,
    };
    let queue = step.queue.charged_to(&grant);
    match step.below(3) {
        0 => step.expect(step.submit(|s| Ok(_ = s.keep(grant))).await?, ()),
        1 => drop(queue.upload(&vec![0_u8; bytes]).await?),
        _ => drop(queue.submit(|s| s.alloc_zeroed::<u8>(bytes)).await?),
    }
    Ok(())
}

pub async fn ask(step: Step) -> Result<()> {
    step.memory_budget.wanted().now_or_never().transpose()?;
    let memory = step.gpu.memory().await?;
    ensure!(memory.free <= memory.total, "{memory:?}");
    Ok(())
}
