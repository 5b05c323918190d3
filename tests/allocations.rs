//! What the crate allocates on the heap, on any thread.
//!
//! The allocator counts the whole process, so these tests are a program of their own, and take
//! turns.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use cuda_await::sim::Simulator;
use cuda_await::{Gpu, LaunchConfig, Result};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

static LARGE_BYTES: AtomicUsize = AtomicUsize::new(0);
static ZEROED_BYTES: AtomicUsize = AtomicUsize::new(0);
static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

const MIB: usize = 1 << 20;

struct Counting;

// SAFETY: it forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LARGE_BYTES.fetch_add(layout.size() / MIB * MIB, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    /// The simulator's memory comes from here.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        ZEROED_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

async fn open(simulator: &Simulator) -> Result<Gpu> {
    match std::env::var_os("CUDA_AWAIT_TEST_GPU").is_some_and(|value| value == "1") {
        true => Gpu::open(0).await,
        false => Gpu::simulated(simulator).await,
    }
}

#[tokio::test]
async fn reads_that_wait_for_room_put_nothing_on_the_heap() -> anyhow::Result<()> {
    let _turn = TURN.lock().await;
    let simulator = Simulator::new();
    let gpu = open(&simulator).await?;
    let queue = gpu.queue_builder().room(1).create().await?;
    let file = Arc::new(tempfile::tempfile()?);
    file.set_len(MIB as u64)?;
    let mut tensors = queue.alloc_zeroed::<u8>(64 * MIB).await?.into_chunks(MIB)?;
    // A closure that has not returned keeps the queue's turn.
    let busy = queue.offload(|_| {
        std::thread::sleep(Duration::from_millis(100));
        Ok(())
    });
    let before = LARGE_BYTES.load(Relaxed);
    let reads = tensors.iter_mut().map(|it| queue.read_file(&file, 0, it));
    futures::try_join!(busy, futures::future::try_join_all(reads))?;
    assert_eq!(LARGE_BYTES.load(Relaxed) - before, 0);
    Ok(())
}

#[tokio::test]
async fn a_download_does_not_zero_its_vector_first() -> Result<()> {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(32))]
    struct Wide([u8; 32]);

    let _turn = TURN.lock().await;
    let simulator = Simulator::new();
    let queue = open(&simulator).await?.queue().await?;
    let buffer = queue.upload(&vec![Wide([7; 32]); MIB / 8]).await?;
    let before = ZEROED_BYTES.load(Relaxed);
    assert!(
        queue
            .download(&buffer)
            .await?
            .iter()
            .all(|it| it.0 == [7; 32])
    );
    assert!(ZEROED_BYTES.load(Relaxed) - before < MIB);
    Ok(())
}

#[tokio::test]
async fn a_steady_loop_allocates_nothing() -> Result<()> {
    let _turn = TURN.lock().await;
    let simulator = Simulator::new();
    simulator.kernel("store", |launch| {
        launch.slice_mut::<u32>(0)?[0] = launch.value(1)?;
        Ok(())
    });
    let gpu = open(&simulator).await?;
    let real = gpu.context().is_ok();
    let store = gpu
        .load(include_str!("suite/rig/kernels.ptx"))
        .await?
        .kernel("store")?;
    let queue = gpu.queue().await?;
    let config = LaunchConfig::new(1, 1);
    let mut x = queue.upload(&[0_u32]).await?;
    let mut host = gpu.host_buffer(1).await?;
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
