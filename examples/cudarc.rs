//! A plain cudarc program in which only the wait has changed. It needs a GPU and NVRTC.
//!
//! The runtime has one thread, and a second task keeps ticking while a 200 ms kernel runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use cuda_await::Gpu;
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};

const SOURCE: &str = r#"
extern "C" __global__ void slow_double(float *values) {
    for (int i = 0; i < 400; i++) __nanosleep(500000);
    values[threadIdx.x] *= 2;
}"#;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let context = CudaContext::new(0)?;
    let gpu = Gpu::adopt(context.clone()).await?; // New.
    let stream = context.default_stream();
    let module = context.load_module(cudarc::nvrtc::compile_ptx(SOURCE)?)?;
    let slow_double = module.load_function("slow_double")?;
    let mut values = stream.clone_htod(&[1.0_f32, 2.0, 3.0])?;

    let ticks = Arc::new(AtomicU32::new(0));
    let counter = Arc::clone(&ticks);
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_millis(10)).await;
            counter.fetch_add(1, Relaxed);
        }
    });

    let config = LaunchConfig {
        grid_dim: (1, 1, 1),
        block_dim: (3, 1, 1),
        shared_mem_bytes: 0,
    };
    let mut launch = stream.launch_builder(&slow_double);
    // SAFETY: each of the three threads changes one float.
    unsafe { launch.arg(&mut values).launch(config) }?;
    gpu.when(&stream, ()).await?; // In place of `stream.synchronize()?`.

    let doubled = stream.clone_dtoh(&values)?;
    let ticks = ticks.load(Relaxed);
    println!("Got {doubled:?}. The other task ticked {ticks} times meanwhile.");
    assert_eq!(doubled, [2.0, 4.0, 6.0]);
    assert!(ticks > 0);
    Ok(())
}
