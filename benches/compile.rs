//! Times four compiles through a `Gpu` against four plain threads, and captures meanwhile.
//!
//! It needs a GPU, NVRTC and four cores. It fails if the `Gpu` takes over 1.5 times as long, or the
//! median capture takes 10 ms. The longest capture may have waited for a module to load.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cuda_await::{DeviceBuffer, Gpu, Queue};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use futures::future::try_join_all;

const MODULES: usize = 4;
const ROUNDS: usize = 3;
const MOST_RATIO: f64 = 1.5;
const CAPTURE_LIMIT: Duration = Duration::from_millis(10);
const CAPTURE_PERIOD: Duration = Duration::from_millis(20);

/// It takes a few tenths of a second to compile, and is new each time, so that no cache has it.
fn source() -> String {
    let salt = fastrand::u32(..);
    format!(
        r#"extern "C" __global__ void mix(float *x) {{
            float value = x[threadIdx.x] + {salt}u;
            #pragma unroll
            for (int i = 0; i < 40; i++) value = sinf(value) * x[i] + logf(value + i);
            x[threadIdx.x] = value;
        }}"#
    )
}

/// With a real architecture NVRTC makes a cubin too, as it does for the `Gpu`.
fn on_threads(target: &str) -> Result<Duration> {
    let compile = || {
        let options = CompileOptions {
            options: vec![target.into()],
            ..Default::default()
        };
        compile_ptx_with_opts(source(), options).map(drop)
    };
    let start = Instant::now();
    std::thread::scope(|scope| {
        let threads = [(); MODULES].map(|()| scope.spawn(compile));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("NVRTC is installed"))
    })?;
    Ok(start.elapsed())
}

async fn through_gpu(gpu: Gpu) -> Result<Duration> {
    let start = Instant::now();
    let _modules = try_join_all((0..MODULES).map(|_| gpu.compile(source()))).await?;
    Ok(start.elapsed())
}

async fn capture(queue: &Queue, buffer: &mut DeviceBuffer<u32>) -> Result<Duration> {
    let start = Instant::now();
    let _graph = queue.capture(|s| s.fill(buffer, 1)).await?;
    Ok(start.elapsed())
}

fn median(times: &mut [Duration]) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

#[tokio::main]
async fn main() -> Result<()> {
    let gpu = Gpu::open(0).await?;
    println!("Running on: {}", gpu.name());
    let (major, minor) = gpu.context()?.compute_capability()?;
    let target = format!("--gpu-architecture=sm_{major}{minor}");
    let queue = gpu.queue().await?;
    let mut buffer = queue.alloc_zeroed(1).await?;
    // The first of each pays for starting up.
    gpu.compile(source()).await?;
    capture(&queue, &mut buffer).await?;

    let mut plain = Vec::new();
    let mut ours = Vec::new();
    let mut captures = Vec::new();
    for _ in 0..ROUNDS {
        plain.push(on_threads(&target)?);
        let mut compiles = tokio::spawn(through_gpu(gpu.clone()));
        ours.push(loop {
            tokio::select! {
                took = &mut compiles => break took??,
                () = tokio::time::sleep(CAPTURE_PERIOD) => {
                    captures.push(capture(&queue, &mut buffer).await?);
                }
            }
        });
    }
    ensure!(
        !captures.is_empty(),
        "the compiles ended before any capture"
    );

    let plain = median(&mut plain);
    let ours = median(&mut ours);
    let typical = median(&mut captures);
    let ratio = ours.div_duration_f64(plain);
    let longest = captures[captures.len() - 1];
    println!("{MODULES} modules on plain threads: {plain:.0?}");
    println!(
        "{MODULES} modules through the Gpu, loading included: {ours:.0?}, {ratio:.2}x as long"
    );
    println!(
        "{} captures meanwhile: median {typical:.2?}, longest {longest:.2?}",
        captures.len()
    );
    ensure!(
        ratio <= MOST_RATIO,
        "the Gpu took over {MOST_RATIO}x as long"
    );
    ensure!(
        typical < CAPTURE_LIMIT,
        "a capture is not under {CAPTURE_LIMIT:?}"
    );
    Ok(())
}
