//! Queues with multiprocessors of their own.

use std::collections::BTreeSet;

use cuda_await::ErrorKind::{InvalidInput, Stopped, Unavailable};
use cuda_await::{
    DeviceBuffer, Error, Gpu, LaunchConfig, Owned, Priority, Queue, Result, Submission,
};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use futures::TryStreamExt;

use crate::rig::running::{Batch, Item, Running};
use crate::rig::*;

const SOURCE: &str = r#"
    #include <cuda_await.cuh>
    extern "C" __global__ void locate(unsigned *ids) {
        asm volatile("mov.u32 %0, %%smid;" : "=r"(ids[blockIdx.x]));
        __nanosleep(20000);
    }
    extern "C" __global__ void endless(cuda_await::StopToken token) {
        while (!token.should_stop()) __nanosleep(1000);
    }"#;

#[tokio::test]
async fn a_count_is_rounded_up_and_a_bad_one_says_which_are_possible() -> Result<()> {
    let rig = Rig::new().await;
    let block = LaunchConfig::new(1, 1024);
    let each = rig.kernels.empty.occupancy(block)?;
    let all = rig.kernels.empty.resident_blocks(block)? / each;
    let (small, rest) = rig.gpu.partition(5).await?;
    assert_eq!(
        (small.multiprocessors(), rest.multiprocessors()),
        (8, all - 8)
    );
    let (second, third) = rest.partition(16).await?;
    assert_eq!(
        (second.multiprocessors(), third.multiprocessors()),
        (16, all - 24)
    );
    assert_eq!(small.resident_blocks(&rig.kernels.empty, block)?, 8 * each);
    for count in [0, all, u32::MAX] {
        assert_error(
            rig.gpu.partition(count).await,
            InvalidInput,
            "can are [8, 16, 24",
        );
    }
    assert_error(small.partition(1).await, InvalidInput, "can are []");
    let stream = rig.stream();
    let adopted = match stream {
        Stream::Simulated(stream) => small.queue_builder().adopt(stream),
        Stream::Real(stream) => small.queue_builder().adopt(stream),
    };
    assert_error(adopted, InvalidInput, "cannot be moved into a partition");
    Ok(())
}

#[tokio::test]
async fn a_device_that_cannot_split_is_unavailable_and_stays_usable() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    for call in ["cuDevSmResourceSplitByCount", "cuGreenCtxCreate"] {
        rig.sim().fail_call(call, 0, 801);
        assert_error(rig.gpu.partition(8).await, Unavailable, call);
    }
    rig.assert_usable().await
}

#[tokio::test]
async fn a_cooperative_grid_must_fit_its_partition() -> Result<()> {
    let rig = Rig::new().await;
    let (small, rest) = rig.gpu.partition(8).await?;
    for partition in [small, rest] {
        let queue = partition.queue().await?;
        let empty = &rig.kernels.empty;
        let most = partition.resident_blocks(empty, LaunchConfig::new(1, 256))?;
        let launch = |blocks: u32| {
            let config = LaunchConfig::new(blocks, 256).cooperative();
            // SAFETY: it takes no arguments.
            queue.run(move |s| unsafe { s.launch(empty, config, ()) })
        };
        launch(most).await?;
        assert_error(
            launch(most + 1).await,
            InvalidInput,
            &format!("only {most} fit"),
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_graph_replays_only_where_it_was_captured() -> Result<()> {
    let rig = Rig::new().await;
    let (small, rest) = rig.gpu.partition(8).await?;
    let places = [
        [small.queue().await?, small.queue().await?],
        [rest.queue().await?, rest.queue().await?],
        [rig.queue.clone(), rig.another_queue().await],
    ];
    let mut count = rig.queue.upload(&[0]).await?;
    for (captured_in, [queue, _]) in places.iter().enumerate() {
        let graph = queue
            .capture(|s| rig.kernels.add(s, &mut count, 1, 1))
            .await?;
        for (place, [_, other]) in places.iter().enumerate() {
            match other.run(|s| s.replay(&graph)).await {
                replayed if place == captured_in => replayed?,
                refused => assert_error(refused, InvalidInput, "a graph for each partition"),
            }
        }
    }
    assert_eq!(rig.queue.download(&count).await?, [3]);
    Ok(())
}

#[tokio::test]
async fn buffers_fences_channels_and_tokens_cross_partitions() -> Result<()> {
    let rig = Rig::new().await;
    let running = Running::load(&rig).await?;
    let (small, rest) = rig.gpu.partition(8).await?;
    let first = small
        .queue_builder()
        .priority(Priority::High)
        .create()
        .await?;
    let second = rest.queue().await?;
    drop((small, rest));

    let mut values = first.upload(&[1; 1000]).await?;
    let hold = rig.hold(&first).await;
    let added = first
        .submit(|s| rig.kernels.add(s, &mut values, 1000, 2))
        .await?;
    let fenced = rig.queue.submit(|s| s.after(&added.fence())).await?;
    let mut sum = second.submit(|s| rig.kernels.sum(s, &values, 1000)).await?;
    rig.settle().await;
    assert_pending(&mut sum);
    drop(hold);
    assert_eq!(futures::try_join!(added, fenced, sum)?.2, 3000);

    let (sender, receiver) = rig.gpu.channel::<Item>(64).await?;
    first
        .run(|s| running.send(s, &sender, Batch::of(4, 2)))
        .await?;
    drop(sender);
    assert_eq!(receiver.try_collect::<Vec<_>>().await?.len(), 8);
    let hold = rig.hold(&second).await;
    let glance = second.submit(|s| running.glance(s, &mut values)).await?;
    glance.stop();
    drop(hold);
    assert_error(glance.await, Stopped, "");
    Ok(())
}

#[tokio::test]
async fn a_split_waits_outside_the_driver_and_all_is_freed_in_order() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let other = rig.another_queue().await;
    other.run(|_| Ok(())).await?;
    let hold = rig.hold_watched(&rig.queue).await;
    let mut split = Box::pin(rig.gpu.partition(8));
    for _ in 0..2 {
        assert_pending(&mut split);
        rig.settle().await;
    }
    promptly(other.run(|_| Ok(()))).await?;
    assert_eq!(rig.calls("cuGreenCtxCreate"), Some(0));
    rig.release(hold).await;

    let queue = promptly(split).await?.0.queue().await?;
    let graph = queue.capture(|s| rig.kernels.empty(s)).await?;
    drop(queue);
    eventually(Some(1), || rig.calls("cuGreenCtxDestroy")).await;
    rig.settle().await;
    assert_eq!(
        rig.calls("cuGreenCtxDestroy"),
        Some(1),
        "the graph keeps its own"
    );
    drop(graph);
    eventually(Some(2), || rig.calls("cuGreenCtxDestroy")).await;
    Ok(())
}

#[tokio::test]
async fn only_endless_kernels_that_share_its_multiprocessors_keep_a_high_copy_on_the_engine()
-> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let running = Running::load(&rig).await?;
    let (small, rest) = rig.gpu.partition(8).await?;
    let high = small
        .queue_builder()
        .priority(Priority::High)
        .create()
        .await?;
    let bulk = rig.gpu.host_buffer::<u8>(1 << 20).await?;
    let mut words = rig.queue.alloc_zeroed(1).await?;
    for (queue, is_apart) in [
        (rest.queue().await?, true),
        (rest.partition(8).await?.1.queue().await?, true),
        (small.queue().await?, false),
        (rig.another_queue().await, false),
    ] {
        let holds = [rig.sim().hold(&queue), rig.sim().hold_copy(&rig.queue)];
        let kernel = queue.submit(|s| running.glance(s, &mut words)).await?;
        let upload = rig.queue.submit(|s| s.upload(&bulk)).await?;
        let copy = high.submit(|s| s.upload(&bulk.slice(..8)?)).await?;
        rig.settle().await;
        assert_eq!(copy.fence().is_done()?, is_apart);
        drop(holds);
        futures::try_join!(kernel, upload, copy)?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn kernels_replays_and_chains_keep_to_their_partition() -> Result<()> {
    const BLOCKS: u32 = 4096;
    let rig = Rig::real().await;
    let locate = rig.gpu.compile(SOURCE).await?.kernel("locate")?;
    let (small, rest) = rig.gpu.partition(8).await?;
    let (second, third) = rest.partition(16).await?;
    let mut ids = rig.queue.alloc_zeroed::<u32>(BLOCKS as usize).await?;
    let mut taken = BTreeSet::new();
    for partition in [small, second, third] {
        let queue = partition.queue().await?;
        let launch = |s: &Submission, ids: &mut DeviceBuffer<u32>| {
            // SAFETY: each block writes one number.
            unsafe { s.launch(&locate, LaunchConfig::new(BLOCKS, 1024), (ids,)) }
        };
        queue.run(|s| launch(s, &mut ids)).await?;
        let launched = BTreeSet::from_iter(queue.download(&ids).await?);
        assert_eq!(launched.len() as u32, partition.multiprocessors());
        assert!(launched.is_disjoint(&taken));

        let graph = queue.capture(|s| launch(s, &mut ids)).await?;
        queue
            .run(|s| s.fill(&mut ids, u32::MAX).and(s.replay(&graph)))
            .await?;
        assert_eq!(BTreeSet::from_iter(queue.download(&ids).await?), launched);
        let twice = async || {
            let ids = queue.run(|s| {
                let mut ids = s.alloc_zeroed(BLOCKS as usize)?;
                launch(s, &mut ids).and_then(|()| s.download_vec(&ids))
            });
            assert_eq!(BTreeSet::from_iter(ids.await?), launched);
            Ok(())
        };
        until_chained(&queue, twice).await?;
        taken.extend(launched);
    }
    Ok(())
}

/// A library's kernels cannot be made to read `%smid`. But they can run only where there is room.
#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_cublas_product_and_our_own_kernels_keep_to_their_partition() -> Result<()> {
    const N: usize = 512;
    let rig = Rig::real().await;
    let endless = rig.gpu.compile(SOURCE).await?.kernel("endless")?;
    let (small, rest) = rig.gpu.partition(8).await?;
    let queue = small.queue().await?;
    let ones = queue.upload(&vec![1.0_f32; N * N]).await?;
    let mut product = queue.alloc_zeroed::<f32>(N * N).await?;
    let blas = queue.offload(|s| {
        CudaBlas::new(s.stream()?.clone())
            .map(Owned::new)
            .map_err(Error::other)
    });
    let blas = blas.await?;
    let n = N as i32;
    let config = GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: n,
        n,
        k: n,
        alpha: 1.0,
        lda: n,
        ldb: n,
        beta: 0.0,
        ldc: n,
    };
    let mut work = async |queue: &Queue, is_library: bool| {
        let submitted = queue.submit(|s| match is_library {
            // SAFETY: all three are N by N.
            true => unsafe {
                s.call("sgemm", (&ones, &mut product), |(a, mut c)| {
                    blas.gemm(config, &a, &a, &mut c)
                })
            },
            false => s.fill(&mut product, 7.0),
        });
        submitted.await
    };
    work(&queue, true).await?.await?;

    for is_library in [false, true] {
        for (filled, must_wait) in [(&rest, false), (&small, true)] {
            let full = LaunchConfig::new(
                filled.resident_blocks(&endless, LaunchConfig::new(1, 1024))?,
                1024,
            );
            let other = filled.queue().await?;
            // SAFETY: it takes a token, and touches nothing else.
            let filling = other.submit(|s| unsafe { s.launch(&endless, full, (s.stop_token()?,)) });
            let filling = filling.await?;
            rig.settle().await;
            let work = work(&queue, is_library).await?;
            if must_wait {
                rig.settle().await;
                assert!(!work.fence().is_done()?, "it ran outside its partition");
                filling.stop();
            }
            promptly(work).await?;
        }
    }
    assert!(queue.download(&product).await? == vec![N as f32; N * N]);
    Ok(())
}
