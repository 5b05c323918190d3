//! Many futures, tasks and queues at once.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use futures::future::join_all;
use tokio::task::JoinHandle;

use super::Costs;
use crate::cost::Cost;
use crate::rig::Rig;

/// How many slices are downloaded, however many tasks share them. The same memory at both sizes
/// keeps the CPU's caches out of the ratio.
pub const SLICES: usize = 40;
const SLICE_BYTES: usize = 8 << 20;

/// `size` launches in one `join_all`.
pub async fn joined(rig: Arc<Rig>, size: usize) -> Costs {
    let start = Instant::now();
    for result in join_all((0..size).map(|_| rig.queue.run(|s| rig.launch(s)))).await {
        result?;
    }
    Ok(vec![Cost::since("run", start, size)])
}

/// `size` tasks, with one launch each.
pub async fn spawned(rig: Arc<Rig>, size: usize) -> Costs {
    let start = Instant::now();
    let spawn = |_| {
        let rig = Arc::clone(&rig);
        tokio::spawn(async move { rig.gpu.run(|s| rig.launch(s)).await })
    };
    finish((0..size).map(spawn).collect()).await?;
    Ok(vec![Cost::since("spawn and run", start, size)])
}

/// `size` queues, with a task that launches on each.
pub async fn queues(rig: Arc<Rig>, size: usize) -> Costs {
    const LAUNCHES: usize = 10_000;
    const LONE_LAUNCHES: usize = 500;

    let start = Instant::now();
    let mut queues = Vec::new();
    for _ in 0..size {
        queues.push(rig.gpu.queue().await?);
    }
    let create = Cost::since("create", start, size);

    let start = Instant::now();
    let spawn = |queue: &cuda_await::Queue| {
        let rig = Arc::clone(&rig);
        let queue = queue.clone();
        tokio::spawn(async move {
            for _ in 0..LAUNCHES / size {
                queue.run(|s| rig.launch(s)).await?;
            }
            Ok(())
        })
    };
    finish(queues.iter().map(spawn).collect()).await?;
    let busy = Cost::since("run, all busy", start, LAUNCHES);

    let start = Instant::now();
    for _ in 0..LONE_LAUNCHES {
        queues[0].run(|s| rig.launch(s)).await?;
    }
    let lone = Cost::since("run, others idle", start, LONE_LAUNCHES);

    rig.free(queues).await?;
    Ok(vec![create, busy, lone])
}

/// `size` tasks that download to plain slices, and so share the staging memory.
pub async fn downloads(rig: Arc<Rig>, size: usize) -> Costs {
    let mut shares = Vec::new();
    for _ in 0..size {
        let queue = rig.gpu.queue().await?;
        let source = queue.run(|s| s.alloc_zeroed::<u8>(SLICE_BYTES)).await?;
        // Not zeros, so that the pages exist before the clock starts.
        shares.push((queue, source, vec![1_u8; SLICES / size * SLICE_BYTES]));
    }

    let start = Instant::now();
    let tasks = shares.into_iter().map(|(queue, source, mut memory)| {
        tokio::spawn(async move {
            for slice in memory.chunks_mut(SLICE_BYTES) {
                queue.download_into(&source, slice).await?;
            }
            Ok((queue, source, memory))
        })
    });
    let shares = finish(tasks.collect()).await?;
    let time = start.elapsed();
    rig.free(shares).await?;
    Ok(vec![Cost {
        operation: "download",
        value: time.as_secs_f64() * 1e12 / (SLICES * SLICE_BYTES) as f64,
        unit: "ps/byte",
    }])
}

/// Joins the last first, so that the caller is not woken for every task.
pub async fn finish<T>(tasks: Vec<JoinHandle<cuda_await::Result<T>>>) -> Result<Vec<T>> {
    let mut outputs = Vec::with_capacity(tasks.len());
    for task in tasks.into_iter().rev() {
        outputs.push(task.await??);
    }
    Ok(outputs)
}
