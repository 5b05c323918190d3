//! NCCL: whole jobs, which run on both back ends.

mod alone;
mod job;
mod plain;
mod staged;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cuda_await::ErrorKind::Aborted;
use cuda_await::nccl::{Number, Reduce};
use futures::future::join_all;
use half::{bf16, f16};
use rustix::process::Signal;

use crate::rig::*;
use job::{Node, RANKS, VICTIM};

#[tokio::test]
async fn each_operation_gives_the_right_values() -> Result<()> {
    job::run(
        || (),
        async |node| {
            let queue = &node.rig.queue;
            let world = node.join(queue, RANKS).await?;
            let rank = node.rank as u32;
            assert_eq!((world.rank(), world.ranks()), (node.rank, RANKS));
            let ours = async || queue.upload(&[rank + 1, 10 * (rank + 1), 7]).await;

            for (how, expected) in [
                (Reduce::Sum, [6, 60, 21]),
                (Reduce::Product, [6, 6000, 343]),
                (Reduce::Max, [3, 30, 7]),
                (Reduce::Min, [1, 10, 7]),
                (Reduce::Average, [2, 20, 7]),
            ] {
                let mut values = ours().await?;
                world.all_reduce(&mut values, how).await?;
                assert_eq!(queue.download(&values).await?, expected, "{how:?}");
            }

            async fn sum<T: Number + PartialEq>(
                node: &Node,
                world: &cuda_await::nccl::Communicator,
                of: fn(u8) -> T,
            ) -> Result<()> {
                let mut values = node.rig.queue.upload(&[of(node.rank as u8 + 1); 5]).await?;
                world.all_reduce(&mut values, Reduce::Sum).await?;
                let is_right = node.rig.queue.download(&values).await? == [of(6); 5];
                ensure!(is_right, std::any::type_name::<T>());
                Ok(())
            }
            sum(node, &world, |it| -(it as i8)).await?;
            sum(node, &world, |it| it * 40).await?;
            sum(node, &world, |it| -i32::from(it)).await?;
            sum(node, &world, |it| -i64::from(it) << 40).await?;
            sum(node, &world, |it| u64::from(it) << 40).await?;
            sum(node, &world, f16::from).await?;
            sum(node, &world, bf16::from).await?;
            sum(node, &world, f32::from).await?;
            sum(node, &world, f64::from).await?;

            let mut values = ours().await?;
            world.broadcast(&mut values.slice_mut(1..)?, 1).await?;
            assert_eq!(queue.download(&values).await?, [rank + 1, 20, 7]);

            let mut values = ours().await?;
            world.reduce(&mut values, Reduce::Sum, 2).await?;
            let expected = if rank == 2 {
                [6, 60, 21]
            } else {
                [rank + 1, 10 * (rank + 1), 7]
            };
            assert_eq!(queue.download(&values).await?, expected);

            let values = ours().await?;
            let mut all = queue.alloc_zeroed(6).await?;
            world.all_gather(&values.slice(..2)?, &mut all).await?;
            assert_eq!(queue.download(&all).await?, [1, 10, 2, 20, 3, 30]);
            let mut part = queue.alloc_zeroed(1).await?;
            world
                .reduce_scatter(&values, &mut part, Reduce::Sum)
                .await?;
            assert_eq!(queue.download(&part).await?, [[6, 60, 21][node.rank]]);

            let mut theirs = queue.alloc_zeroed::<u32>(3).await?;
            let ring = world.group(|group| {
                group.send(&values, (node.rank + 1) % RANKS);
                group.recv(&mut theirs, (node.rank + 2) % RANKS);
                group.all_reduce(&mut part, Reduce::Max);
            });
            ring.await?;
            assert_eq!(queue.download(&theirs).await?[0], (rank + 2) % 3 + 1);
            assert_eq!(queue.download(&part).await?, [60]);
            match rank {
                0 => world.send(&values, 2).await?,
                2 => world.recv(&mut theirs, 0).await?,
                _ => {}
            }
            assert!(rank != 2 || queue.download(&theirs).await? == [1, 10, 7]);
            world
                .all_reduce(&mut theirs.slice_mut(..0)?, Reduce::Sum)
                .await?;
            world.group(|_| ()).await?;

            // Kernels on another queue come before and after it, with no wait on the host.
            let other = node.rig.another_queue().await;
            let kernels = &node.rig.kernels;
            let mut values = ours().await?;
            let before = other
                .submit(|s| kernels.add(s, &mut values, 3, 100))
                .await?;
            let reduced = world.all_reduce(&mut values, Reduce::Sum).submit().await?;
            let after = other.run(|s| kernels.sum(s, &values, 3));
            assert_eq!(futures::try_join!(before, reduced, after)?.2, 87 + 900);
            Ok(world.close().await?)
        },
    )
    .await
}

#[tokio::test]
async fn calls_keep_their_order_however_they_are_polled_or_dropped() -> Result<()> {
    job::run(
        || (),
        async |node| {
            let queue = node.rig.queue_with_room(1).await;
            let worlds = [
                node.join(&queue, RANKS).await?,
                node.join(&queue, RANKS).await?,
            ];
            let mut rng = fastrand::Rng::with_seed(node.rank as u64);
            for round in 0..12 {
                let mut buffers = Vec::new();
                for index in 0..4 {
                    buffers.push(queue.upload(&[100 * round + index; 8]).await?);
                }
                let hold = node.rig.hold(&queue).await;
                let full = queue.submit(|_| Ok(())).await?;
                let calls = buffers.iter_mut().zip([0, 0, 1, 0]);
                let mut calls: Vec<_> = calls
                    .map(|(it, world)| worlds[world].all_reduce(it, Reduce::Sum))
                    .collect();
                rng.shuffle(&mut calls);
                calls
                    .iter_mut()
                    .filter(|_| rng.bool())
                    .for_each(assert_pending);
                calls.truncate(rng.usize(..=4));
                if rng.u8(..4) == 0 {
                    std::mem::forget(calls.pop());
                }
                drop(hold);
                let (calls, full) = futures::join!(join_all(calls), full);
                calls.into_iter().chain([full]).collect::<Result<(), _>>()?;
                for (buffer, index) in buffers.iter().zip(0..) {
                    assert_eq!(
                        queue.download(buffer).await?,
                        [3 * (100 * round + index); 8]
                    );
                }
            }
            for world in worlds {
                world.close().await?;
            }
            Ok(())
        },
    )
    .await
}

/// The victim dies in the middle of a loop. Each rank has so many `communicators`, on a queue each.
async fn lose_a_rank(
    node: &Node,
    signal: Signal,
    communicators: usize,
    deadlines: [u64; RANKS],
) -> Result<()> {
    const LAST_STEP: u32 = 4;
    let Rig { gpu, queue, .. } = &node.rig;
    let mut worlds = Vec::new();
    let mut buffers = Vec::new();
    for len in [1000, 1 << 16].into_iter().take(communicators) {
        worlds.push(node.join(&node.rig.another_queue().await, RANKS).await?);
        buffers.push(
            queue
                .alloc_zeroed::<u32>(if on_gpu() { len } else { 4 })
                .await?,
        );
    }
    let deadline = Duration::from_secs(deadlines[node.rank]);

    for step in 1.. {
        assert!(
            step <= LAST_STEP + 1,
            "a collective passed without the victim"
        );
        let mut pending = Vec::new();
        let started = Instant::now();
        for (world, values) in worlds.iter().zip(&mut buffers) {
            queue.run(|s| s.fill(values, step << node.rank)).await?;
            pending.push(world.all_reduce(values, Reduce::Sum));
        }
        if node.rank == VICTIM && step == LAST_STEP {
            return node.die(signal, &worlds).await;
        }
        let outcomes = node.through_deadlines(join_all(pending)).await;
        let have_all_failed = outcomes.iter().all(Result::is_err);
        for (outcome, values) in outcomes.into_iter().zip(&buffers) {
            let found = queue.download(values).await;
            match outcome {
                Ok(()) => assert!(found?.iter().all(|&sum| sum == 7 * step), "a wrong Ok"),
                Err(error) => {
                    println!("at step {step}, after {:.2?}: {error}", started.elapsed());
                    assert!(error.kind() == Aborted && step + 1 >= LAST_STEP, "{error}");
                    assert!(found.is_err(), "its output can be read");
                }
            }
        }
        if have_all_failed {
            break;
        }
        node.phase.set("running and aborting");
        worlds.iter().for_each(|world| world.set_deadline(deadline));
    }

    for (world, values) in worlds.into_iter().zip(&mut buffers) {
        assert_error(
            world.all_reduce(values, Reduce::Sum).await,
            Aborted,
            "has failed",
        );
        assert_error(world.close().await, Aborted, "has failed");
    }
    gpu.check_health().await?;
    gpu.load(kernels::PTX).await?;
    let world = node.join(queue, 2).await?;
    let values = &mut buffers[0];
    queue.run(|s| s.fill(values, 5 << node.rank)).await?;
    world.all_reduce(values, Reduce::Sum).await?;
    assert!(queue.download(values).await?.iter().all(|&sum| sum == 15));
    node.phase.set("closing");
    world.close().await?;
    drop(buffers);
    eventually((0, 0), || {
        (gpu.stats().device_bytes, gpu.stats().leaked_bytes)
    })
    .await;
    Ok(())
}

#[tokio::test]
async fn survivors_of_a_killed_rank_get_an_error_and_go_on() -> Result<()> {
    job::run(
        || (),
        async |node| lose_a_rank(node, Signal::KILL, 1, [2; 3]).await,
    )
    .await
}

#[tokio::test]
async fn survivors_of_a_stopped_rank_get_an_error_and_go_on() -> Result<()> {
    job::run(
        || (),
        async |node| lose_a_rank(node, Signal::STOP, 1, [2; 3]).await,
    )
    .await
}

#[tokio::test]
async fn survivors_with_two_communicators_get_errors_and_go_on() -> Result<()> {
    job::run(
        || (),
        async |node| lose_a_rank(node, Signal::STOP, 2, [2; 3]).await,
    )
    .await
}

#[tokio::test]
async fn a_survivor_that_still_waits_when_the_other_aborts_gets_no_wrong_ok() -> Result<()> {
    job::run(
        || (),
        async |node| lose_a_rank(node, Signal::STOP, 1, [1, 4, 4]).await,
    )
    .await
}

#[tokio::test]
async fn a_communicator_that_fails_beside_a_long_kernel_stops_no_other_queue() -> Result<()> {
    job::run(
        || (),
        async |node| {
            let rig = &node.rig;
            let [busy, other, behind, further] = join_all([(); 4].map(|()| rig.another_queue()))
                .await
                .try_into()
                .unwrap();

            let world = node.join(&rig.queue, RANKS).await?;
            let mut values = rig.queue.upload(&[1_u32]).await?;
            // A first receive would wait for its peer to connect, and never reach the device.
            let (from, to) = ((node.rank + 1) % RANKS, (node.rank + 2) % RANKS);
            let ours = rig.queue.upload(&[1_u32]).await?;
            let ring = world.group(|group| {
                group.send(&ours, to);
                group.recv(&mut values, from);
            });
            ring.await?;

            node.phase.set("failing");
            let hold = rig.hold_watched(&busy).await;

            let never_sent = world.recv(&mut values, from).submit().await?;
            // Only the abort can end the work on these two queues, so it must not wait for them.
            let stuck = rig.queue.try_submit(|s| rig.kernels.empty(s))?.fence();
            let waits = behind.try_submit(|s| s.after(&stuck))?.fence();
            let waits_too = further.try_submit(|s| s.after(&waits))?;

            world.abort();
            assert_error(never_sent.await, Aborted, "");
            for _ in 0..40 {
                rig.settle().await;
                other.try_submit(|s| rig.kernels.empty(s))?.await?;
            }
            assert!(rig.calls("ncclCommAbort").is_none_or(|calls| calls == 0));

            rig.release(hold).await;
            assert_error(promptly(world.close()).await, Aborted, "");
            promptly(waits_too).await.ok();
            assert!(rig.calls("ncclCommAbort").is_none_or(|calls| calls == 1));
            Ok(())
        },
    )
    .await
}
