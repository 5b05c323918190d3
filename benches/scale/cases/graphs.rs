//! Large graphs. Costs are for each node.

use std::sync::Arc;
use std::time::Instant;

use cuda_await::{Result, Submission};

use super::Costs;
use super::buffers::fill_all;
use crate::cost::Cost;
use crate::rig::Rig;

const REPLAYS: usize = 5;

/// A graph of `size` launches.
pub async fn nodes(rig: Arc<Rig>, size: usize) -> Costs {
    measure(&rig, size, |s| (0..size).try_for_each(|_| rig.launch(s))).await
}

/// A graph that fills `size` buffers.
pub async fn buffers(rig: Arc<Rig>, size: usize) -> Costs {
    let mut buffers = rig.small_buffers(size).await?;
    let costs = measure(&rig, size, |s| fill_all(s, &mut buffers)).await?;
    rig.free(buffers).await?;
    Ok(costs)
}

async fn measure(rig: &Rig, size: usize, work: impl FnOnce(&Submission) -> Result<()>) -> Costs {
    let start = Instant::now();
    let graph = rig.queue.capture(work).await?;
    let capture = Cost::since("capture", start, size);

    // The first replay also uploads the graph to the device.
    rig.queue.run(|s| s.replay(&graph)).await?;
    let start = Instant::now();
    for _ in 0..REPLAYS {
        rig.queue.run(|s| s.replay(&graph)).await?;
    }
    let replay = Cost::since("replay", start, REPLAYS * size);
    rig.free(graph).await?;
    Ok(vec![capture, replay])
}
