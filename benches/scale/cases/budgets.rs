//! Reservations at a memory budget.

use std::sync::Arc;
use std::time::Instant;

use super::Costs;
use super::tasks::finish;
use crate::cost::Cost;
use crate::rig::Rig;

const BYTES: usize = 1 << 20;

/// `size` reservations that need not wait, and then as many tasks that all do.
pub async fn reservations(rig: Arc<Rig>, size: usize) -> Costs {
    let budget = rig.gpu.memory_budget(BYTES)?;
    let start = Instant::now();
    for _ in 0..size {
        drop(budget.reserve(BYTES).await?);
    }
    let at_once = Cost::since("reserve at once", start, size);

    let all = budget.reserve(BYTES).await?;
    let start = Instant::now();
    let spawn = |_| {
        let budget = budget.clone();
        tokio::spawn(async move { budget.reserve(BYTES).await.map(drop) })
    };
    let waiters = (0..size).map(spawn).collect();
    while budget.stats().waiting < size {
        tokio::task::yield_now().await;
    }
    drop(all);
    finish(waiters).await?;
    Ok(vec![at_once, Cost::since("spawn and wait", start, size)])
}
