//! Awaits 32 empty kernels, one by one and as a graph. It needs a GPU and NVRTC.

use std::time::{Duration, Instant};

use cuda_await::{Gpu, LaunchConfig, Queue, Result, Submission};

#[tokio::main]
async fn main() -> Result<()> {
    let gpu = Gpu::open(0).await?;
    let module = gpu
        .compile(r#"extern "C" __global__ void empty() {}"#)
        .await?;
    let empty = module.kernel("empty")?;
    let queue = gpu.queue().await?;

    let launch_all = |s: &Submission| {
        // SAFETY: it takes no arguments.
        (0..32).try_for_each(|_| unsafe { s.launch(&empty, LaunchConfig::new(1, 1), ()) })
    };
    let graph = queue.capture(launch_all).await?;

    let one_by_one = median_time(&queue, launch_all).await?;
    let as_graph = median_time(&queue, |s| s.replay(&graph)).await?;
    let ratio = one_by_one.div_duration_f64(as_graph);
    println!("One by one: {one_by_one:.1?}. As a graph: {as_graph:.1?}, {ratio:.2}x as fast.");
    Ok(())
}

async fn median_time(queue: &Queue, work: impl Fn(&Submission) -> Result<()>) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..2000 {
        let start = Instant::now();
        queue.run(&work).await?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 2])
}
