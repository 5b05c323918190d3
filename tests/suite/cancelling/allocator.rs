//! The cache of device memory.

use cuda_await::ErrorKind::{Full, OutOfMemory};
use cuda_await::{DeviceBuffer, Gpu, Graph, Queue, Result, Submission};
use fastrand::Rng;
use futures::FutureExt;
use futures::future::join_all;

use crate::rig::*;

const MIB: usize = 1 << 20;

/// A length of up to `2^bits`, with each number of bits equally likely.
fn ragged(rng: &mut Rng, bits: u32) -> usize {
    let bits = rng.u32(..=bits);
    rng.usize(1..=1 << bits)
}

#[tokio::test]
async fn a_thousand_warm_requests_of_ragged_sizes_neither_allocate_nor_free() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let mut rng = Rng::with_seed(1);
    let mut serve = async |requests| {
        for _ in 0..requests {
            let input = vec![7_u32; ragged(&mut rng, 14)];
            let output = rig.queue.run(|s| {
                let mut second = s.alloc_zeroed(input.len())?;
                s.copy(&s.upload(&input)?, &mut second)?;
                s.download_vec(&second)
            });
            assert!(output.await? == input);
        }
        let mut calls = rig.sim().calls();
        calls.retain(|name, _| {
            name.starts_with("cuMem") && !matches!(*name, "cuMemcpyAsync" | "cuMemsetAsync")
        });
        Ok::<_, cuda_await::Error>(calls)
    };
    assert_eq!(serve(300).await?, serve(1000).await?);
    Ok(())
}

/// Buffers, each with the value that all of its elements must have.
type Live = Vec<(DeviceBuffer<u32>, u32)>;

/// Checks that a new buffer is zeroed, and gives it a value of its own.
fn allocate(rig: &Rig, s: &Submission, len: usize, value: u32) -> Result<(DeviceBuffer<u32>, u32)> {
    let mut buffer = s.alloc_zeroed(len)?;
    rig.kernels
        .add(s, &mut buffer, len, value)
        .map(|()| (buffer, value))
}

async fn run_random_program(seed: u64) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let cache = rng.choice([0, 1 << 16, 1 << 30]).unwrap();
    let rig = &Rig::simulated(Gpu::builder().device_cache(cache)).await;
    let queues = join_all((0..3).map(|_| rig.another_queue())).await;
    let budget = rig.gpu.memory_budget(MIB / 4)?;
    let mut handles: Vec<Queue> = queues.clone();
    let mut holds = [None, None, None];
    let mut live = Live::new();
    let mut graphs: Vec<Graph> = Vec::new();
    let mut sums = Vec::new();
    for value in 1..200 {
        let (index, len) = (rng.usize(..3), ragged(&mut rng, 13));
        let queue = &handles[index];
        let outcome = match rng.u32(..20) {
            // Its future is dropped, so it is cancelled.
            0..7 => queue
                .try_submit(|s| allocate(rig, s, len, value).map(|it| live.push(it)))
                .map(drop),
            7..9 => queue
                .try_submit(|s| allocate(rig, s, len, value).map(drop))
                .map(drop),
            9..14 if !live.is_empty() => {
                let (buffer, value) = live.swap_remove(rng.usize(..live.len()));
                let sum = queue.try_submit(|s| rig.kernels.sum(s, &buffer, buffer.len()));
                sum.map(|sum| sums.push((sum, value * buffer.len() as u32)))
            }
            14 => {
                handles[index] = queues[index].clone();
                budget
                    .try_reserve(16 * len)
                    .map(|grant| handles[index] = queues[index].charged_to(&grant))
            }
            15 => {
                graphs.truncate(1);
                let capture = rig
                    .queue
                    .capture(|s| allocate(rig, s, len, value).map(drop));
                capture.await.map(|graph| graphs.insert(0, graph))
            }
            16 => graphs
                .iter()
                .try_for_each(|graph| queue.try_submit(|s| s.replay(graph)).map(drop)),
            choice => {
                holds[index] = (choice == 17).then(|| rig.sim().hold(&queues[index]));
                Ok(())
            }
        };
        if let Err(error) = outcome {
            assert!(matches!(error.kind(), Full | OutOfMemory), "{error}");
        }
    }

    let range = |(buffer, _): &(DeviceBuffer<u32>, u32)| {
        (buffer.address(), buffer.address() + 4 * buffer.len() as u64)
    };
    let mut ranges: Vec<_> = live.iter().map(range).collect();
    ranges.sort_unstable();
    assert!(
        ranges.is_sorted_by(|first, second| first.1 <= second.0),
        "seed {seed}"
    );
    drop(holds);
    for (sum, expected) in sums {
        assert_eq!(sum.await?, expected, "seed {seed}");
    }
    for (buffer, value) in live.drain(..) {
        assert!(
            rig.queue.download(&buffer).await? == vec![value; buffer.len()],
            "seed {seed}"
        );
    }
    drop((graphs, handles));
    eventually((0, 0), || {
        (rig.gpu.stats().device_bytes, budget.stats().used)
    })
    .await;
    Ok(())
}

#[tokio::test]
async fn no_two_live_buffers_overlap_and_none_is_reused_too_soon() -> Result<()> {
    for seed in 0..40 {
        run_random_program(seed).await?;
    }
    Ok(())
}

#[tokio::test]
async fn with_no_cache_a_buffer_is_a_whole_allocation_of_the_drivers() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder().device_cache(0)).await;
    let before = rig.gpu.memory().await?.free;
    drop(rig.queue.alloc_zeroed::<u8>(1001).await?);
    let _buffer = rig.queue.alloc_zeroed::<u8>(1000).await?;
    assert_eq!(before - rig.gpu.memory().await?.free, 1000);
    Ok(())
}

#[tokio::test]
async fn how_a_grant_is_divided_does_not_depend_on_whether_earlier_work_has_ended() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig
        .queue
        .charged_to(&rig.gpu.memory_budget(2 * MIB)?.reserve(2 * MIB).await?);
    let hold = rig.hold_watched(&queue).await;
    drop(queue.submit(|s| s.alloc_zeroed::<u8>(2 * MIB)).await?);
    let mut both = Box::pin(async {
        let first = queue.alloc_zeroed::<u8>(MIB).await?;
        queue
            .alloc_zeroed::<u8>(MIB)
            .await
            .map(|second| (first, second))
    });
    assert_pending(&mut both);
    rig.release(hold).await;
    promptly(both).await.map(drop)
}

#[tokio::test]
async fn bytes_that_are_on_their_way_back_are_not_wanted_again() -> Result<()> {
    let rig = Rig::new().await;
    let budget = rig.gpu.memory_budget(64 * MIB)?;
    let mut cache = Vec::new();
    for _ in 0..64 {
        cache.push(
            rig.queue
                .charged_to(&budget.reserve(MIB).await?)
                .alloc_zeroed::<u32>(MIB / 4)
                .await?,
        );
    }
    let hold = rig.hold_watched(&rig.queue).await;
    let step = rig.queue.submit(|s| {
        cache
            .iter()
            .try_for_each(|it| rig.kernels.sum(s, it, 1).map(drop))
    });
    let step = step.await?;
    let mut waiter = Box::pin(budget.reserve(MIB));
    assert_pending(&mut waiter);
    while let Some(wanted) = tokio::task::unconstrained(budget.wanted()).now_or_never() {
        cache.truncate(cache.len() - wanted?.div_ceil(MIB));
    }
    assert_eq!(cache.len(), 63);
    rig.release(hold).await;
    drop(promptly(waiter).await?);
    step.await
}

#[tokio::test]
async fn a_high_queues_reservation_goes_before_a_large_one_that_waits() -> Result<()> {
    let rig = Rig::new().await;
    let high = rig.high_queue().await;
    let budget = rig.gpu.memory_budget(100)?;
    let _taken = budget.reserve(60).await?;
    let mut batch = Box::pin(budget.reserve(90));
    assert_pending(&mut batch);
    assert_pending(&mut Box::pin(rig.queue.reserve(&budget, 10)));
    promptly(high.reserve(&budget, 10)).await.map(drop)
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn what_a_budget_grants_can_be_allocated_after_small_results_outlive_large_inputs()
-> Result<()> {
    let rig = Rig::real().await;
    let limit = rig.gpu.memory().await?.free / 10 * 9;
    let budget = rig.gpu.memory_budget(limit)?;
    let mut rng = Rng::with_seed(1);
    let (mut inputs, mut results) = (Vec::new(), Vec::new());
    loop {
        let sizes = [64, 4].map(|most| rng.usize(1..most * MIB));
        let Ok(grant) = budget.try_reserve(sizes[0] + sizes[1]) else {
            break;
        };
        let queue = rig.queue.charged_to(&grant);
        inputs.push(queue.alloc_zeroed::<u8>(sizes[0]).await?);
        results.push(queue.alloc_zeroed::<u8>(sizes[1]).await?);
    }
    drop(inputs);
    let queue = rig
        .queue
        .charged_to(&promptly(budget.reserve(limit / 2)).await?);
    queue.alloc_zeroed::<u8>(limit / 2).await.map(drop)
}
