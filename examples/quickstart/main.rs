//! Awaits two kernels at once, and then gives up on a third.
//!
//! It runs on the first GPU, or on the simulator if there is none.

use std::time::Duration;

use cuda_await::sim::Simulator;
use cuda_await::{ErrorKind, Gpu, LaunchConfig, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let gpu = match Gpu::open(0).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            println!("No GPU: {error}");
            Gpu::simulated(&simulator()).await?
        }
        opened => opened?,
    };
    println!("Running on: {}", gpu.name());

    let module = gpu.load(include_str!("kernels.ptx")).await?;
    let sum = module.kernel("sum")?;
    let square = module.kernel("square")?;
    let left = gpu.queue().await?;
    let right = gpu.queue().await?;

    let numbers: Vec<f32> = (0..10_000).map(|i| (i % 100) as f32).collect();
    let x = left.upload(&numbers).await?;
    let config = LaunchConfig::for_elements(x.len());
    let len = x.len() as u32;
    let mut host = gpu.host_buffer::<f32>(x.len()).await?;

    // An owned result. The closure runs on this task, so it borrows freely.
    let total = left.run(|s| {
        let mut scratch = s.alloc_zeroed::<f32>(1)?;
        let mut total = s.slot::<f32>()?;
        // SAFETY: `sum` reads `len` floats and adds them to one.
        unsafe { s.launch(&sum, config, (&x, &mut scratch, len)) }?;
        s.copy(&scratch, &mut total)?;
        Ok(total)
    });
    // A borrowed result, straight from pinned memory.
    let squares = right.run(|s| {
        let mut squares = s.alloc_zeroed::<f32>(x.len())?;
        // SAFETY: `square` reads and writes `len` floats.
        unsafe { s.launch(&square, config, (&x, &mut squares, len)) }?;
        s.download(&squares, &mut host)
    });
    let (total, squares) = tokio::join!(total, squares);
    let total: f32 = total?;
    let squares: &mut [f32] = squares?;
    println!(
        "The sum is {total}, and the squares start {:?}",
        &squares[..5]
    );

    assert_eq!(total, numbers.iter().sum());
    assert!(numbers.iter().map(|n| n * n).eq(squares.iter().copied()));
    println!("Both match the CPU.");

    // Cancelling is always safe: the work goes on, and keeps what it uses.
    let slow = module.kernel("slow")?;
    // SAFETY: `slow` takes no arguments.
    let work = left.run(|s| unsafe { s.launch(&slow, LaunchConfig::new(1, 1), ()) });
    tokio::select! {
        biased;
        () = tokio::time::sleep(Duration::from_millis(10)) => println!("The timer beat the slow kernel."),
        done = work => panic!("the slow kernel beat the timer: {done:?}"),
    }

    let report = gpu.shutdown(Duration::from_secs(5)).await;
    assert_eq!(report.unfinished, 0);
    Ok(())
}

/// A device with a host twin of each kernel in kernels.cu.
fn simulator() -> Simulator {
    let simulator = Simulator::new();
    simulator.kernel("sum", |launch| {
        launch.slice_mut::<f32>(1)?[0] += launch.slice::<f32>(0)?.iter().sum::<f32>();
        Ok(())
    });
    simulator.kernel("square", |launch| {
        let values = launch.slice::<f32>(0)?;
        let squares = launch.slice_mut::<f32>(1)?;
        for (value, square) in values.iter().zip(squares) {
            *square = value * value;
        }
        Ok(())
    });
    simulator.kernel("slow", |_| Ok(()));
    simulator.set_duration("slow", Duration::from_millis(200));
    simulator
}
