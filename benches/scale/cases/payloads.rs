//! Payloads of many parts. Costs are for each part.

use std::sync::Arc;
use std::time::Instant;

use cuda_await::{Deliver, Owned, Result};

use super::Costs;
use crate::cost::Cost;
use crate::rig::Rig;

/// How many parts are delivered in a run, whatever the size of one payload.
const PARTS: usize = 100_000;

/// `size` values of the user's own.
pub async fn values(rig: Arc<Rig>, size: usize) -> Costs {
    let start = Instant::now();
    for _ in 0..PARTS / size {
        let values = (0..size).map(Owned::new);
        deliver(&rig, values.collect::<Vec<_>>()).await?;
    }
    Ok(vec![Cost::since("deliver", start, PARTS)])
}

/// `size` device buffers.
pub async fn buffers(rig: Arc<Rig>, size: usize) -> Costs {
    let mut buffers = rig.small_buffers(size).await?;
    let start = Instant::now();
    for _ in 0..PARTS / size {
        buffers = deliver(&rig, buffers).await?;
    }
    let cost = Cost::since("deliver", start, PARTS);
    rig.free(buffers).await?;
    Ok(vec![cost])
}

/// `size` result slots.
pub async fn slots(rig: Arc<Rig>, size: usize) -> Costs {
    let start = Instant::now();
    for _ in 0..PARTS / size {
        let work = rig.queue.run(|s| {
            rig.launch(s)?;
            (0..size)
                .map(|_| s.slot::<u32>())
                .collect::<Result<Vec<_>>>()
        });
        work.await?;
    }
    Ok(vec![Cost::since("take and deliver", start, PARTS)])
}

async fn deliver<D: Deliver>(rig: &Rig, payload: D) -> Result<D::Output> {
    rig.queue.run(|s| rig.launch(s).map(|()| payload)).await
}
