//! A steady stream of operations allocates nothing, on any thread.
//!
//! The allocator counts the whole process, so this test is a program of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cuda_await::sim::Simulator;
use cuda_await::{Gpu, LaunchConfig, Result};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[tokio::test]
async fn a_steady_loop_allocates_nothing() -> Result<()> {
    let simulator = Simulator::new();
    simulator.kernel("store", |launch| {
        launch.slice_mut::<u32>(0)?[0] = launch.value(1)?;
        Ok(())
    });
    let real = std::env::var_os("CUDA_AWAIT_TEST_GPU").is_some_and(|value| value == "1");
    let gpu = if real {
        Gpu::open(0).await?
    } else {
        Gpu::simulated(&simulator).await?
    };
    let store = gpu
        .load(include_str!("suite/rig/kernels.ptx"))
        .await?
        .kernel("store")?;
    let (queue, config) = (gpu.queue().await?, LaunchConfig::new(1, 1));
    let (mut x, mut host) = (queue.upload(&[0_u32]).await?, gpu.host_buffer(1).await?);
    let simulated = (!real).then(|| simulator.stream(&gpu)).transpose()?;
    let legacy = gpu.context().map(|context| context.default_stream());

    // Pools grow to the most that was ever in use at once, which timing decides. So a round may
    // still allocate after any warm-up, but a leak of one allocation per operation never gives
    // zero.
    let mut counts = Vec::with_capacity(20);
    while counts.last() != Some(&0) {
        assert!(counts.len() < 20, "allocations in each round: {counts:?}");
        let before = ALLOCATIONS.load(Relaxed);
        for mut value in 0..1000_u32 {
            let work = queue.run(|s| {
                let mut slot = s.slot::<u32>()?;
                // SAFETY: each launch writes one `u32`.
                unsafe {
                    s.launch(&store, config, (&mut slot, value))?;
                    s.launch(&store, config, (&mut x, value))?;
                }
                Ok((slot, s.download(&x, &mut host)?))
            });
            assert_eq!(work.await?, (value, &mut [value][..]));
            match &simulated {
                Some(stream) => gpu.when(stream, &mut value).await?,
                None => gpu.when(legacy.as_ref().unwrap(), &mut value).await?,
            };
        }
        counts.push(ALLOCATIONS.load(Relaxed) - before);
    }
    Ok(())
}
