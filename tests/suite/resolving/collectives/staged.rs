//! NCCL: what only the simulator can stage.

use std::time::Duration;

use cuda_await::ErrorKind::{Aborted, Busy, Faulted, Full, InvalidInput, Shutdown};
use cuda_await::nccl::{Collective, Communicator, Id, Reduce::Sum};
use cuda_await::{DeviceBuffer, Gpu, Result};
use futures::future::try_join_all;
use static_assertions::assert_impl_all;

use crate::rig::*;

assert_impl_all!(Communicator: Send, Sync, Unpin);
assert_impl_all!(Collective<'static>: Send, Sync, Unpin);

struct Rank {
    rig: Rig,
    world: Communicator,
    values: DeviceBuffer<u32>,
}

impl Rank {
    fn sum(&mut self) -> Collective<'_> {
        self.world.all_reduce(&mut self.values, Sum)
    }

    async fn read(&self) -> Result<Vec<u32>> {
        promptly(self.rig.queue.download(&self.values)).await
    }
}

/// Ranks that have connected. The values of each are its number, counted from 1.
async fn ranks<const N: usize>() -> Result<[Rank; N]> {
    ranks_of(Id::new).await
}

async fn ranks_of<const N: usize>(new_id: impl AsyncFn(&Gpu) -> Result<Id>) -> Result<[Rank; N]> {
    let first = Rig::simulated(Gpu::builder()).await;
    let id = Id::from_bytes(new_id(&first.gpu).await?.as_bytes())?;
    let join = async |rank| {
        let rig = Rig::simulated(Gpu::builder()).await;
        let world = Communicator::join(&rig.queue, id, rank, N).await?;
        world
            .all_reduce(&mut rig.queue.upload(&[0]).await?, Sum)
            .await?;
        let values = rig.queue.upload(&[rank as u32 + 1; 2]).await?;
        Result::<_>::Ok(Rank { rig, world, values })
    };
    let all = promptly(try_join_all((0..N).map(join))).await?;
    Ok(all.try_into().ok().unwrap())
}

#[tokio::test]
async fn an_abort_does_not_wait_for_a_queue_that_is_stuck_through_other_codes_stream() -> Result<()>
{
    let [mut rank, _peer] = ranks().await?;
    let (foreign, joined) = (rank.rig.stream(), rank.rig.another_queue().await);
    let never_ends = rank.sum().submit().await?;
    foreign.wait_for(&never_ends.fence())?;
    let behind = joined.try_submit(|s| foreign.join(s))?;
    rank.world.abort();
    assert_error(promptly(rank.world.close()).await, Aborted, "");
    promptly(behind).await
}

#[tokio::test]
async fn bad_calls_are_refused_before_anything_is_issued() -> Result<()> {
    let [mut rank, mut peer] = ranks().await?;
    let Rank { rig, world, values } = &mut rank;
    let issued = rig.calls("ncclGroupEnd");
    let mut three = rig.queue.alloc_zeroed(3).await?;
    let mut host = rig.gpu.host_buffer::<u32>(2).await?;
    let refused = |outcome, words| assert_error(outcome, InvalidInput, words);
    refused(world.broadcast(values, 2).await, "no rank 2 among 2");
    refused(world.reduce(values, Sum, usize::MAX).await, "no rank");
    refused(
        world.all_gather(values, &mut three).await,
        "has 3 elements, and must have 2 parts of 2",
    );
    refused(
        world.reduce_scatter(&three, values, Sum).await,
        "2 parts of 2",
    );
    refused(
        world.all_reduce(&mut host, Sum).await,
        "only device buffers",
    );
    refused(world.send(&peer.values, 1).await, "of its own Gpu");
    let half_right = world.group(|group| {
        group.all_reduce(values, Sum);
        group.recv(&mut three, 9);
    });
    refused(half_right.await, "no rank 9");
    refused(Id::from_bytes(&[0; 127]).map(drop), "128 bytes, not 127");
    let id = Id::new(&rig.gpu).await?;
    refused(
        Communicator::join(&rig.queue, id, 2, 2).await.map(drop),
        "no rank 2",
    );
    refused(
        Communicator::join(&rig.queue, id, 0, 0).await.map(drop),
        "from 1 to",
    );
    assert_eq!(rig.calls("ncclGroupEnd"), issued);

    futures::try_join!(rank.sum(), peer.sum())?;
    assert_eq!(rank.read().await?, [3, 3]);
    drop(rank.world.send(&rank.values, 7));
    assert_error(
        rank.sum().await,
        Aborted,
        "nobody awaited was refused: there is no rank 7",
    );
    Ok(())
}

#[tokio::test]
async fn a_join_that_lacks_a_rank_can_be_dropped_and_has_a_deadline() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    for (is_dropped, aborts) in [(true, 1), (false, 2)] {
        let id = Id::new(&rig.gpu).await?;
        let mut join = Box::pin(Communicator::join(&rig.queue, id, 0, 2));
        assert_pending(&mut join);
        rig.settle().await;
        rig.assert_usable().await?;
        if is_dropped {
            drop(join);
        } else {
            rig.sim().advance(Duration::from_secs(601)).await;
            assert_error(promptly(join).await, Aborted, "deadline of 600s");
        }
        eventually(Some(aborts), || rig.calls("ncclCommAbort")).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_first_collective_is_covered_only_once_it_has_connected() -> Result<()> {
    let rigs = [
        Rig::simulated(Gpu::builder()).await,
        Rig::simulated(Gpu::builder()).await,
    ];
    let other = rigs[0].another_queue().await;
    for is_aborted in [false, true] {
        let id = Id::new(&rigs[0].gpu).await?;
        let join = |rank: usize| Communicator::join(&rigs[rank].queue, id, rank, 2);
        let (world, peer) = futures::try_join!(join(0), join(1))?;
        let mut values = rigs[0].queue.upload(&[1]).await?;
        let mut submit = Box::pin(world.all_reduce(&mut values, Sum).submit());
        rigs[0].settle().await;
        assert_pending(&mut submit);
        if is_aborted {
            world.abort();
            assert_error(promptly(submit).await, Aborted, "it was aborted");
            assert_error(other.download(&values).await, Aborted, "it was aborted");
        } else {
            let mut theirs = rigs[1].queue.upload(&[2]).await?;
            let (submitted, ()) = futures::try_join!(submit, peer.all_reduce(&mut theirs, Sum))?;
            submitted.await?;
            assert_eq!(rigs[0].queue.download(&values).await?, [3]);
        }
        rigs[0].assert_usable().await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_buffers_of_a_dropped_call_are_kept_from_other_queues_until_it_is_issued() -> Result<()>
{
    let rig = Rig::simulated(Gpu::builder()).await;
    let queue = rig.queue_with_room(1).await;
    let world = Communicator::join(&queue, Id::new(&rig.gpu).await?, 0, 1).await?;
    let from = queue.upload(&[1, 2]).await?;
    let mut to = queue.upload(&[0, 0]).await?;
    let hold = rig.sim().hold(&queue);
    drop(queue.submit(|_| Ok(())).await?);
    drop(world.all_gather(&from, &mut to));

    assert_error(rig.queue.download(&to).await, Busy, "has yet to be issued");
    assert_error(to.split_off(1), Busy, "has yet to be issued");
    assert_error(queue.try_submit(|_| Ok(())), Full, "");
    assert_eq!(rig.queue.download(&from).await?, [1, 2]);
    drop(from);
    let mut download = Box::pin(queue.download(&to));
    assert_pending(&mut download);
    drop(hold);
    assert_eq!(promptly(download).await?, [1, 2]);
    world.close().await
}

#[tokio::test]
async fn failure_travels_with_the_output_until_it_is_written_anew() -> Result<()> {
    let [mut rank, _peer] = ranks().await?;
    let reduced = rank.sum().submit().await?;
    let Rank { rig, world, values } = &mut rank;
    let other = rig.another_queue().await;
    let mut copy = other.alloc_zeroed(2).await?;
    let mut later = other.upload(&[0]).await?;
    let copied = other.submit(|s| s.copy(values, &mut copy)).await?;
    let mut fence = rig.queue.fence();
    rig.sim().advance(Duration::from_secs(599)).await;
    assert_pending(&mut fence);

    rig.sim().advance(Duration::from_secs(2)).await;
    let failed = |outcome| {
        assert_error(
            outcome,
            Aborted,
            "rank 0 of 2 has failed: its deadline of 600s",
        )
    };
    failed(promptly(reduced).await);
    failed(promptly(copied).await);
    failed(promptly(fence).await);
    failed(world.broadcast(&mut later, 1).await);
    for buffer in [values, &mut copy, &mut later] {
        failed(rig.queue.download(buffer).await.map(drop));
        rig.queue.run(|s| s.fill(buffer, 4)).await?;
        assert_eq!(other.download(buffer).await?[0], 4);
    }
    rig.assert_usable().await
}

#[tokio::test]
async fn a_kernel_that_a_peers_abort_ends_gives_no_ok() -> Result<()> {
    let [mut impatient, mut patient, _absent] = ranks().await?;
    drop(impatient.sum().submit().await?);
    let waiting = patient.sum().submit().await?;
    impatient.world.abort();
    assert_error(promptly(waiting).await, Aborted, "a peer has aborted");
    assert_error(patient.read().await, Aborted, "a peer has aborted");
    Ok(())
}

#[tokio::test]
async fn a_send_that_was_not_received_fails() -> Result<()> {
    for is_aborted in [true, false] {
        let [sender, mut receiver] = ranks().await?;
        let sent = sender.world.send(&sender.values, 1).submit().await?;
        if is_aborted {
            receiver.world.abort();
        } else {
            let mut too_short = receiver.values.slice_mut(..1)?;
            assert_error(
                promptly(receiver.world.recv(&mut too_short, 0)).await,
                Aborted,
                "",
            );
        }
        assert_error(
            promptly(sent).await,
            Aborted,
            "a peer has aborted, or has called something else",
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_shutdown_lets_calls_and_a_close_finish_and_ends_a_join() -> Result<()> {
    let [mut first, mut second] = ranks().await?;
    let waiting = second.sum().submit().await?;
    drop(first.sum());
    drop(first.world);
    let report = promptly(first.rig.gpu.shutdown(PATIENCE)).await;
    assert_eq!(
        (report.unfinished, first.rig.calls("ncclCommDestroy")),
        (0, Some(1))
    );
    promptly(waiting).await?;

    let gpu = &second.rig.gpu;
    let mut join = Box::pin(Communicator::join(
        &second.rig.queue,
        Id::new(gpu).await?,
        0,
        2,
    ));
    assert_pending(&mut join);
    gpu.shutdown(PATIENCE).await;
    assert_error(promptly(join).await, Shutdown, "");
    Ok(())
}

#[tokio::test]
async fn closing_beside_long_work_holds_no_other_queue() -> Result<()> {
    let [rank] = ranks().await?;
    let long = rank.rig.another_queue().await;
    let hold = rank.rig.hold_watched(&long).await;
    let mut close = Box::pin(rank.world.close());
    assert_pending(&mut close);
    rank.rig.settle().await;
    assert_eq!(rank.rig.calls("ncclCommDestroy"), Some(0));
    promptly(rank.rig.queue.run(|_| Ok(()))).await?;
    rank.rig.release(hold).await;
    promptly(close).await
}

#[tokio::test]
async fn two_ranks_cannot_share_a_gpu() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let id = Id::new(&rig.gpu).await?;
    let join = |rank| Communicator::join(&rig.queue, id, rank, 2);
    assert_error(
        promptly(try_join_all([join(0), join(1)])).await,
        Aborted,
        "cannot share a Gpu",
    );
    Ok(())
}

#[tokio::test]
async fn wrong_data_is_not_passed_on() -> Result<()> {
    let [first, mut middle, mut last] = ranks().await?;
    let received = middle.world.recv(&mut middle.values, 0).submit().await?;
    let sent = middle.world.send(&middle.values, 2);
    let passed_on = last.world.recv(&mut last.values, 1);
    middle.rig.settle().await;
    // The middle rank's host is slow to see that its receive has gone wrong.
    middle.rig.keep_failing("cuEventQuery", 200, 600);
    first.world.abort();
    let outcomes = promptly(async { futures::join!(received, sent, passed_on) }).await;
    assert!(matches!(outcomes, (Err(_), Err(_), Err(_))), "{outcomes:?}");
    Ok(())
}

#[tokio::test]
async fn ranks_that_are_out_of_step_fail() -> Result<()> {
    let [mut first, mut second] = ranks().await?;
    let other = second
        .world
        .all_reduce(&mut second.values, cuda_await::nccl::Reduce::Max);
    let (first, second) = promptly(async { futures::join!(first.sum(), other) }).await;
    assert_error(first, Aborted, "called something else");
    assert_error(second, Aborted, "called something else");
    Ok(())
}

#[tokio::test]
async fn a_shutdown_or_a_fault_aborts_what_is_stuck() -> Result<()> {
    for kind in [Shutdown, Faulted] {
        let [mut rank, _peer] = ranks().await?;
        let stuck = rank.sum().submit().await?;
        match kind {
            Shutdown => assert_eq!(rank.rig.gpu.shutdown(Duration::ZERO).await.unfinished, 1),
            _ => rank.rig.fault(),
        }
        assert_error(promptly(stuck).await, kind, "");
        eventually(Some(1), || rank.rig.calls("ncclCommAbort")).await;
        assert_error(rank.sum().await, kind, "");
    }
    Ok(())
}

#[tokio::test]
async fn a_dropped_communicator_finishes_its_calls_and_an_idle_one_costs_nothing() -> Result<()> {
    let [mut first, mut second] = ranks().await?;
    first.rig.assert_idle().await;
    drop(first.sum());
    drop(first.world);
    second.sum().await?;
    assert_eq!(
        promptly(first.rig.queue.download(&first.values)).await?,
        [3, 3]
    );
    eventually(Some(1), || first.rig.calls("ncclCommDestroy")).await;
    assert_eq!(first.rig.calls("ncclCommAbort"), Some(0));
    Ok(())
}

#[tokio::test]
async fn each_failing_call_of_nccl_fails_the_communicator_and_nothing_else() -> Result<()> {
    for (call, skip) in [
        ("ncclGroupEnd", 0),
        ("ncclGroupEnd", 1),
        ("ncclCommGetAsyncError", 0),
    ] {
        let [mut rank, mut peer] = ranks().await?;
        rank.rig.settle().await;
        rank.rig.sim().fail_call(call, skip, 1);
        drop(peer.sum());
        assert_error(promptly(rank.sum()).await, Aborted, call);
        assert_error(rank.read().await, Aborted, call);
        assert_error(rank.world.close().await, Aborted, call);
        rank.rig.assert_usable().await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn ranks_of_one_simulator_work_on_a_paused_clock() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let id = Id::new(&rig.gpu).await?;
    let rank = async |rank| {
        let queue = rig.another_gpu().await.queue().await?;
        let world = Communicator::join(&queue, id, rank, 2).await?;
        let mut values = queue.upload(&[4]).await?;
        world.all_reduce(&mut values, Sum).await?;
        world.close().await?;
        queue.download(&values).await
    };
    let started = tokio::time::Instant::now();
    assert_eq!(promptly(try_join_all([rank(0), rank(1)])).await?, [[8]; 2]);
    assert_eq!(started.elapsed(), Duration::ZERO);
    Ok(())
}

#[tokio::test]
async fn a_plain_world_exchanges_only_what_was_called() -> Result<()> {
    for (is_plain, groups) in [(true, 1), (false, 2)] {
        let new_id = async |gpu: &Gpu| {
            if is_plain {
                Id::plain(gpu).await
            } else {
                Id::new(gpu).await
            }
        };
        let [mut first, mut second] = ranks_of(new_id).await?;
        let before = first.rig.calls("ncclGroupEnd").unwrap();
        promptly(try_join_all([first.sum(), second.sum()])).await?;
        assert_eq!(first.read().await?, [3, 3]);
        assert_eq!(first.rig.calls("ncclGroupEnd"), Some(before + groups));
    }
    Ok(())
}

#[tokio::test]
async fn a_plain_world_has_deadlines_and_fails_when_a_peer_is_lost() -> Result<()> {
    let [mut rank, peer] = ranks_of(Id::plain).await?;
    peer.rig.sim().kill_rank(&peer.world);
    assert_error(promptly(rank.sum()).await, Aborted, "was killed");
    assert_error(rank.read().await, Aborted, "was killed");

    let [mut rank, _silent] = ranks_of(Id::plain).await?;
    let sum = rank.sum().submit().await?;
    rank.rig.sim().advance(Duration::from_secs(601)).await;
    assert_error(promptly(sum).await, Aborted, "deadline");
    Ok(())
}

#[tokio::test]
async fn a_rank_needs_no_receipt_from_itself() -> Result<()> {
    let [Rank { rig, world, values }, _peer] = ranks().await?;
    let mut copy = rig.queue.alloc_zeroed::<u32>(2).await?;
    let before = rig.calls("ncclGroupEnd").unwrap();
    let to_self = world.group(|group| {
        group.send(&values, 0);
        group.recv(&mut copy, 0);
    });
    promptly(to_self).await?;
    assert_eq!(rig.queue.download(&copy).await?, [1, 1]);
    assert_eq!(rig.calls("ncclGroupEnd"), Some(before + 1));
    Ok(())
}

#[tokio::test]
async fn closing_beside_a_stopped_peer_holds_the_queues_briefly_and_fails_at_the_deadline()
-> Result<()> {
    let [Rank { rig, world, .. }, peer] = ranks().await?;
    peer.rig.sim().stop_rank(&peer.world);
    let mut close = Box::pin(world.close());
    assert_pending(&mut close);
    eventually(Some(1), || rig.calls("ncclCommDestroy")).await;

    rig.sim().advance(Duration::from_secs(2)).await;
    promptly(rig.queue.run(|_| Ok(()))).await?;
    assert_pending(&mut close);
    rig.sim().advance(Duration::from_secs(600)).await;
    assert_error(
        promptly(close).await,
        Aborted,
        "closing has passed its deadline",
    );
    peer.world.abort();
    Ok(())
}
