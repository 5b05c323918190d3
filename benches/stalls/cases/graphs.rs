//! Making a graph, and replaying one more often than a stream has places for its nodes.

use anyhow::Result;
use cuda_await::{DeviceBuffer, Graph, Submission};
use futures::future::try_join_all;

use crate::rig::Rig;

const REPLAYS: usize = 120;

type Fill = fn(&Submission, &mut DeviceBuffer<u32>) -> cuda_await::Result<()>;

const OUR_FILL: Fill = |s, buffer| s.fill(buffer, 7);

/// A memset in a graph takes two of the stream's places at each replay.
const MEMSET: Fill = |s, buffer| Ok(s.stream()?.memset_zeros(&mut s.device_mut(buffer)?)?);

pub async fn replay_fills(rig: &Rig) -> Result<()> {
    replay(rig, OUR_FILL).await
}

pub async fn replay_memsets(rig: &Rig) -> Result<()> {
    replay(rig, MEMSET).await
}

pub async fn capture(rig: &Rig) -> Result<()> {
    let mut buffer = rig.queue.alloc_zeroed(64).await?;
    let graph = fills_and_kernels(rig, OUR_FILL, &mut buffer);
    rig.while_spinning(graph).await??;
    Ok(())
}

async fn replay(rig: &Rig, fill: Fill) -> Result<()> {
    let mut buffer = rig.queue.alloc_zeroed(64).await?;
    let graph = fills_and_kernels(rig, fill, &mut buffer).await?;
    let replays = (0..REPLAYS).map(|_| rig.queue.run(|s| s.replay(&graph)));
    rig.while_spinning(try_join_all(replays)).await??;
    Ok(())
}

/// Captures 10 fills and 10 kernels.
async fn fills_and_kernels(rig: &Rig, fill: Fill, buffer: &mut DeviceBuffer<u32>) -> Result<Graph> {
    let graph = rig.queue.capture(|s| {
        (0..10).try_for_each(|_| {
            fill(s, buffer)?;
            rig.launch(s)
        })
    });
    Ok(graph.await?)
}
