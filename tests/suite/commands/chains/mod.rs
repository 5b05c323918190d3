//! Closures that go to the driver as one graph.

mod fallbacks;
mod memory;

use std::time::Duration;

use cuda_await::ErrorKind::{Full, Stopped};
use cuda_await::{DeviceBuffer, DownloadVec, Gpu, LaunchConfig, Queue, Result, Rows, Submission};
use futures::TryStreamExt;
use futures::future::{join_all, try_join_all};

use crate::rig::running::{Batch, GLANCERS, Item, Running, STARTED};
use crate::rig::*;

const PATCH: &str = "cuGraphExecKernelNodeSetParams";
const LAUNCH: &str = "cuGraphLaunch of a chain";
const MAKE: &str = "cuGraphAddKernelNode";

/// Uploads `input`, adds `amount` to it with each of so many `kernels`, and downloads it.
fn add_up(
    rig: &Rig,
    s: &Submission,
    input: &[u32],
    kernels: u32,
    amount: u32,
) -> Result<DownloadVec<u32>> {
    let mut values = s.upload(input)?;
    (0..kernels).try_for_each(|_| rig.kernels.add(s, &mut values, input.len(), amount))?;
    s.download_vec(&values)
}

async fn request(rig: &Rig, queue: &Queue, len: u32, kernels: u32, amount: u32) -> Result<()> {
    let input: Vec<_> = (0..len).collect();
    let output = queue
        .run(|s| add_up(rig, s, &input, kernels, amount))
        .await?;
    assert!(
        output
            .into_iter()
            .eq(kernels * amount..len + kernels * amount)
    );
    Ok(())
}

async fn warm(rig: &Rig, queue: &Queue, kernels: u32) -> Result<()> {
    let chained = until_chained(queue, async || request(rig, queue, 100, kernels, 1).await);
    assert_eq!(chained.await?, u64::from(kernels) + 2);
    Ok(())
}

fn empties(rig: &Rig, s: &Submission, count: usize) -> Result<()> {
    (0..count).try_for_each(|_| rig.kernels.empty(s))
}

#[tokio::test]
async fn a_closure_that_repeats_goes_as_one_chain_on_every_kind_of_queue() -> Result<()> {
    let rig = &Rig::new().await;
    let grant = rig.gpu.memory_budget(1 << 20)?.reserve(1 << 20).await?;
    let partitioned = rig.gpu.partition(8).await?.0.queue().await?;
    let charged = rig.another_queue().await.charged_to(&grant);
    for queue in [&rig.queue, &rig.high_queue().await, &partitioned, &charged] {
        warm(rig, queue, 5).await?;
        for (len, amount) in [(1, 7), (3000, 7), (3000, 8), (8000, 0), (17, 1)] {
            let before = queue.stats().chained;
            request(rig, queue, len, 5, amount).await?;
            assert_eq!(queue.stats().chained - before, 7);
        }
    }
    rig.assert_usable().await
}

#[tokio::test]
async fn only_the_nodes_that_differ_are_patched() -> Result<()> {
    let rig = &Rig::simulated(Gpu::builder()).await;
    let mut x = rig.queue.upload(&[0_u32]).await?;
    let mut add = async |last| {
        let amounts = [1, 2, 3, last];
        rig.queue
            .run(|s| {
                amounts
                    .iter()
                    .try_for_each(|&it| rig.kernels.add(s, &mut x, 1, it))
            })
            .await
    };
    until_chained(&rig.queue, async || add(4).await).await?;
    for (last, patches) in [(4, 0), (5, 1), (5, 0)] {
        let before = rig.calls(PATCH).unwrap();
        add(last).await?;
        assert_eq!(rig.calls(PATCH), Some(before + patches));
    }
    Ok(())
}

#[tokio::test]
async fn a_request_that_allocates_gets_the_same_addresses_and_needs_no_patch() -> Result<()> {
    let rig = &Rig::simulated(Gpu::builder()).await;
    warm(rig, &rig.queue, 8).await?;
    let before = rig.calls(PATCH);
    for _ in 0..20 {
        request(rig, &rig.queue, 100, 8, 1).await?;
    }
    assert_eq!(rig.calls(PATCH), before);
    Ok(())
}

#[tokio::test]
async fn a_new_kind_borrows_the_chain_that_is_most_like_it() -> Result<()> {
    let rig = &Rig::new().await;
    warm(rig, &rig.queue, 12).await?;
    for kernels in [10, 12, 11, 12] {
        let before = rig.queue.stats().chained;
        request(rig, &rig.queue, 100, kernels, 1).await?;
        assert_eq!(rig.queue.stats().chained - before, u64::from(kernels) + 2);
    }
    Ok(())
}

#[tokio::test]
async fn fills_and_copies_of_rows_and_ranges_are_nodes_too() -> Result<()> {
    let rig = &Rig::new().await;
    let mut round = 0;
    let mut request = async || {
        round += 1;
        let output = rig.queue.run(|s| {
            let mut wide = s.alloc_zeroed::<[u32; 3]>(2)?;
            s.fill(&mut wide, [round, 2, 3])?;
            let words = wide.slice(..)?.cast::<u32>()?;
            let mut target = s.alloc_zeroed::<u32>(6)?;
            s.copy_2d(&words, &mut target, Rows::new(2, 1).source_pitch(3))?;
            s.copy_ranges(&words, &mut target, [(1..3, 4)])?;
            s.download_vec(&target)
        });
        assert_eq!(output.await?, [round, round, 0, 0, 2, 3]);
        Ok(())
    };
    for _ in 0..3 {
        assert_eq!(until_chained(&rig.queue, &mut request).await?, 6);
    }
    Ok(())
}

#[tokio::test]
async fn a_test_sees_the_same_launches_and_calls_either_way() -> Result<()> {
    let mut seen = Vec::new();
    for are_on in [true, false] {
        let rig = &Rig::simulated(Gpu::builder().chains(are_on)).await;
        for round in 0..20 {
            request(rig, &rig.queue, 1 + 300 * round, 3 + round % 2, round).await?;
            rig.settle().await;
        }
        assert_eq!(rig.queue.stats().chained > 0, are_on);
        seen.push((
            rig.sim().launches(),
            ["cuLaunchKernel", "cuMemcpyAsync"].map(|it| rig.calls(it)),
        ));
    }
    assert_eq!(seen[0], seen[1]);
    Ok(())
}

#[tokio::test]
async fn stop_tokens_and_channels_work_in_a_chain() -> Result<()> {
    let rig = &Rig::new().await;
    let running = Running::load(rig).await?;
    let send = async || {
        let (sender, receiver) = rig.gpu.channel::<Item>(8).await?;
        let work = rig
            .queue
            .run(|s| running.send_last(s, sender, Batch::of(1, 5)));
        assert_eq!(work.await?, [5, 0]);
        assert_eq!(receiver.try_collect::<Vec<_>>().await?.len(), 5);
        Ok(())
    };
    let stop = async || {
        let (sender, mut news) = rig.gpu.channel(4).await?;
        let mut ran: Option<DeviceBuffer<u32>> = None;
        let work = rig.queue.submit(|s| {
            let ran = ran.insert(s.alloc_zeroed(1)?);
            running.glance(s, ran)?;
            running.until_stopped(s, sender)?;
            running.glance(s, ran)
        });
        let work = work.await?;
        assert_eq!(promptly(news.try_next()).await?, Some(STARTED));
        work.stop_handle().stop();
        assert_error(promptly(work).await, Stopped, "");
        assert_eq!(rig.queue.download(&ran.unwrap()).await?, [GLANCERS]);
        Ok(())
    };
    for _ in 0..3 {
        until_chained(&rig.queue, &send).await?;
        until_chained(&rig.queue, &stop).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_chain_takes_little_room_and_its_patches_never_fill_the_drivers_queue() -> Result<()> {
    let rig = &Rig::simulated(Gpu::builder()).await;
    let mut x = rig.queue.upload(&[0_u32]).await?;
    let mut adds =
        |s: &Submission, amount| (0..100).try_for_each(|_| rig.kernels.add(s, &mut x, 1, amount));
    until_chained(&rig.queue, async || rig.queue.run(|s| adds(s, 0)).await).await?;
    for (step, expected) in [(0_u32, 128), (1, 7)] {
        let hold = rig.hold(&rig.queue).await;
        let submit = |round: u32| rig.queue.try_submit(|s| adds(s, round * step)).ok();
        let admitted: Vec<_> = (1..).map_while(submit).collect();
        assert_eq!(admitted.len(), expected);
        assert_error(rig.queue.try_submit(|_| Ok(())), Full, "no room");
        drop(hold);
        try_join_all(admitted).await?;
    }
    assert_eq!(rig.queue.download(&x).await?, [100 * (1..=7).sum::<u32>()]);
    Ok(())
}

#[tokio::test]
async fn one_chain_blocks_no_hardware_queue() -> Result<()> {
    for are_on in [true, false] {
        let rig = &Rig::simulated(Gpu::builder().chains(are_on)).await;
        let queues = join_all((0..24).map(|_| rig.another_queue())).await;
        for queue in queues.iter().filter(|_| are_on) {
            until_chained(queue, async || queue.run(|s| empties(rig, s, 16)).await).await?;
        }
        let holds: Vec<_> = queues.iter().map(|it| rig.sim().hold(it)).collect();
        let busy = try_join_all(queues.iter().map(|it| it.submit(|s| empties(rig, s, 16)))).await?;
        let urgent = rig.queue.submit(|s| rig.kernels.empty(s)).await?;
        rig.settle().await;
        assert_eq!(urgent.fence().is_done()?, are_on);
        drop(holds);
        try_join_all(busy).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_closure_is_cut_up_only_while_it_changes_and_its_kernels_are_short() -> Result<()> {
    for (duration, changes, is_cut) in [(0, true, true), (0, false, false), (100, true, false)] {
        let rig = &Rig::simulated(Gpu::builder()).await;
        let mut x = rig.queue.upload(&[0_u32]).await?;
        rig.sim()
            .set_duration("add", Duration::from_micros(duration));
        let (mut amount, mut total) = (1, 0);
        let mut chains_launched = async || {
            amount += u32::from(changes);
            total += 45 * amount;
            let before = rig.calls(LAUNCH).unwrap();
            let adds =
                |s: &Submission| (0..45).try_for_each(|_| rig.kernels.add(s, &mut x, 1, amount));
            // The simulator runs it while this thread waits, so it is seen to be as short as it is.
            let work = rig.queue.submit(adds).await?;
            if duration == 0 {
                rig.settle().await;
            }
            work.await.map(|()| rig.calls(LAUNCH).unwrap() - before)
        };
        let mut latest = 0;
        for round in 0.. {
            latest = chains_launched().await?;
            if round >= 20 && (latest > 1 || !is_cut || round == 2000) {
                break;
            }
        }
        assert_eq!(latest > 1, is_cut, "{duration} µs, and {latest} chains");
        assert_eq!(rig.queue.download(&x).await?, [total]);
    }
    Ok(())
}

#[tokio::test]
async fn copies_keep_to_the_engine_if_they_are_large_or_a_kernel_fills_the_device() -> Result<()> {
    let rig = &Rig::simulated(Gpu::builder()).await;
    let chained = async |len| {
        until_chained(&rig.queue, async || {
            request(rig, &rig.queue, len, 4, 1).await
        })
        .await
    };
    assert_eq!((chained(65_536).await?, chained(65_537).await?), (6, 4));

    let other = rig.another_queue().await;
    let hold = rig.hold(&other).await;
    let full = LaunchConfig::new(
        rig.kernels
            .empty
            .resident_blocks(LaunchConfig::new(1, 1024))?,
        1024,
    );
    // SAFETY: it takes no arguments.
    let filling = other
        .submit(|s| unsafe { s.launch(&rig.kernels.empty, full, ()) })
        .await?;
    assert_eq!(chained(8).await?, 4);
    drop(hold);
    filling.await?;
    assert_eq!(chained(8).await?, 6);
    Ok(())
}
