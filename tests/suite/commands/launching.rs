//! Cooperative, cluster and programmatic launches, and a kernel's limits.

use cuda_await::ErrorKind::{InvalidInput, Unavailable};
use cuda_await::{Gpu, LaunchConfig, Result, Submission};

use crate::rig::kernels::one;
use crate::rig::*;

async fn launch_empty(rig: &Rig, config: LaunchConfig) -> Result<()> {
    // SAFETY: it takes no arguments.
    let launch = |s: &Submission| unsafe { s.launch(&rig.kernels.empty, config, ()) };
    rig.queue.run(launch).await
}

#[tokio::test]
async fn the_largest_cooperative_grid_sums_across_a_barrier() -> Result<()> {
    let source = r#"
        #include <cooperative_groups.h>
        extern "C" __global__ void sum_all(unsigned *parts, unsigned *totals) {
            if (threadIdx.x == 0) parts[blockIdx.x] = blockIdx.x + 1;
            cooperative_groups::this_grid().sync();
            if (threadIdx.x == 0)
                for (unsigned i = 0; i < gridDim.x; i++) totals[blockIdx.x] += parts[i];
        }"#;
    let rig = Rig::new().await;
    rig.twin("sum_all", |launch| {
        assert!(launch.config().cooperative);
        launch
            .slice_mut::<u32>(1)?
            .fill((1..=launch.config().grid.x).sum());
        Ok(())
    });
    let kernel = rig.gpu.compile(source).await?.kernel("sum_all")?;
    let blocks = kernel.resident_blocks(LaunchConfig::new(1, 256))?;
    let totals = rig.queue.run(|s| {
        let mut parts = s.alloc_zeroed::<u32>(blocks as usize)?;
        let mut totals = s.alloc_zeroed::<u32>(blocks as usize)?;
        let config = LaunchConfig::new(blocks, 256).cooperative();
        // SAFETY: each buffer has an element for each block.
        unsafe { s.launch(&kernel, config, (&mut parts, &mut totals)) }.map(|()| totals)
    });
    let totals = rig.queue.download(&totals.await?).await?;
    assert_eq!(totals, vec![blocks * (blocks + 1) / 2; blocks as usize]);
    Ok(())
}

#[tokio::test]
async fn a_block_reads_the_shared_memory_of_the_next_in_its_cluster() -> Result<()> {
    let source = r#"
        #include <cooperative_groups.h>
        extern "C" __global__ void neighbour(unsigned *out) {
            __shared__ unsigned mine;
            auto cluster = cooperative_groups::this_cluster();
            mine = blockIdx.x;
            cluster.sync();
            unsigned next = (cluster.block_rank() + 1) % cluster.num_blocks();
            out[blockIdx.x] = *cluster.map_shared_rank(&mine, next);
            cluster.sync();
        }"#;
    let rig = Rig::new().await;
    rig.twin("neighbour", |launch| {
        let size = launch.config().cluster.map_or(1, |cluster| cluster.x);
        for (block, out) in (0..).zip(launch.slice_mut::<u32>(0)?) {
            *out = block / size * size + (block + 1) % size;
        }
        Ok(())
    });
    let kernel = rig.gpu.compile(source).await?.kernel("neighbour")?;
    let mut out = rig.queue.alloc_zeroed::<u32>(16).await?;
    for size in [4, 8, 16] {
        let mut expected: Vec<u32> = (0..16).collect();
        (expected.chunks_mut(size as usize)).for_each(|cluster| cluster.rotate_left(1));
        let config = LaunchConfig::new(16, 1).with_cluster(size);
        // SAFETY: there is an element for each block.
        let launch = |s: &Submission| unsafe { s.launch(&kernel, config, (&mut out,)) };
        rig.queue.run(launch).await?;
        assert_eq!(rig.queue.download(&out).await?, expected);
    }
    Ok(())
}

/// `first` waits for `second` to start, for up to a second, and only then writes its result.
#[tokio::test]
async fn a_programmatic_launch_starts_early_and_still_sees_the_result() -> Result<()> {
    let source = r#"
        struct Shared { unsigned started, overlapped, result, doubled; };
        extern "C" __global__ void first(volatile Shared *shared) {
            cudaTriggerProgrammaticLaunchCompletion();
            for (int i = 0; i < 10000 && !shared->started; i++) __nanosleep(100000);
            shared->overlapped = shared->started;
            shared->result = 21;
        }
        extern "C" __global__ void second(volatile Shared *shared) {
            shared->started = 1;
            __threadfence();
            cudaGridDependencySynchronize();
            shared->doubled = 2 * shared->result;
        }"#;
    let rig = Rig::new().await;
    rig.twin("first", |launch| {
        launch.slice_mut::<u32>(0)?[2] = 21;
        Ok(())
    });
    rig.twin("second", |launch| {
        let shared = launch.slice_mut::<u32>(0)?;
        let early = launch.config().programmatic;
        shared.copy_from_slice(&[1, early.into(), shared[2], 2 * shared[2]]);
        Ok(())
    });
    let module = rig.gpu.compile(source).await?;
    let first = module.kernel("first")?;
    let second = module.kernel("second")?;
    let mut shared = rig.queue.alloc_zeroed::<u32>(4).await?;
    // SAFETY: both keep to the four elements, and mean to race on the first.
    let both = rig.queue.run(|s| unsafe {
        s.launch(&first, one(), (&mut shared,))?;
        s.launch(&second, one().programmatic(), (&mut shared,))
    });
    both.await?;
    let shared = rig.queue.download(&shared).await?;
    assert_eq!(shared[3], 42);
    assert_eq!(shared[1], 1, "the second kernel did not start early");
    Ok(())
}

#[tokio::test]
async fn a_kernel_runs_at_the_limits_that_it_tells_and_not_past_them() -> Result<()> {
    let rig = Rig::new().await;
    let reverse = rig.kernels.module.kernel("reverse")?;
    let threads = reverse.max_threads();
    let bytes = reverse.max_shared_memory();
    let largest = LaunchConfig::new(1, threads).with_shared_memory(bytes);
    assert!((1..=255).contains(&reverse.registers()));
    assert_eq!(reverse.occupancy(largest)?, 1);
    assert!(reverse.occupancy(LaunchConfig::new(1, 32))? >= 16);
    assert_error(
        reverse.occupancy(largest.with_shared_memory(bytes + 1)),
        InvalidInput,
        "shared memory",
    );
    assert_error(
        reverse.occupancy(LaunchConfig::new(1, (threads, 2))),
        InvalidInput,
        "threads",
    );

    let len = bytes / 4;
    let mut values = rig.queue.upload(&Vec::from_iter(0..len)).await?;
    // SAFETY: the buffer and the shared memory both have `len` values.
    let launch = |s: &Submission| unsafe { s.launch(&reverse, largest, (&mut values, len)) };
    rig.queue.run(launch).await?;
    assert!(
        rig.queue
            .download(&values)
            .await?
            .into_iter()
            .eq((0..len).rev())
    );
    Ok(())
}

#[tokio::test]
async fn a_bad_cluster_or_cooperative_grid_is_refused() -> Result<()> {
    let rig = Rig::new().await;
    for (cluster, words) in [
        (
            (3, 1),
            "cluster of 3 x 1 x 1 must divide the grid of 16 x 2 x 1",
        ),
        ((1, 4), "must divide"),
        ((0, 1), "cluster of 0 x 1 x 1"),
        ((16, 2), "at most 16 blocks"),
    ] {
        let config = LaunchConfig::new((16, 2), 1).with_cluster(cluster);
        assert_error(launch_empty(&rig, config).await, InvalidInput, words);
    }
    let most = rig
        .kernels
        .empty
        .resident_blocks(LaunchConfig::new(1, 128))?;
    let too_many = LaunchConfig::new(most + 1, 128).cooperative();
    assert_error(
        launch_empty(&rig, too_many).await,
        InvalidInput,
        &format!("only {most} fit"),
    );
    rig.assert_usable().await
}

#[tokio::test]
async fn a_feature_that_the_device_lacks_is_refused() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.sim().set_compute_capability(8, 6);
    for (config, words) in [
        (one().with_cluster(1), "8.6, has no clusters"),
        (one().programmatic(), "8.6, has no programmatic"),
    ] {
        assert_error(launch_empty(&rig, config).await, Unavailable, words);
    }
    launch_empty(&rig, one().cooperative()).await?;
    rig.assert_usable().await
}
