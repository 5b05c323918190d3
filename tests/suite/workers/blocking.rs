//! Calls that the driver would make wait for the device return while work is held.
//!
//! The simulator refuses a call that would block. On a GPU, `Rig::release` finds that one did.

use bytemuck::Pod;
use cuda_await::ErrorKind::{Full, InvalidInput};
use cuda_await::{ByValue, DeviceBuffer, HostBuffer, Kernel, Result, Submission};
use futures::future::try_join_all;

use crate::rig::kernels::{LARGE_PTX, Table, one};
use crate::rig::*;

#[tokio::test]
async fn a_copy_between_host_buffers_of_any_length_and_alignment() -> Result<()> {
    const LEN: usize = (1 << 20) + 64;
    let rig = Rig::new().await;
    let sent: Vec<u8> = (0..LEN).map(|index| (index % 251) as u8 + 1).collect();
    let mut source = rig.gpu.host_buffer(LEN).await?;
    source.try_write()?.copy_from_slice(&sent);
    let mut cases = Vec::new();
    for (from, to) in [(0, 0), (1, 1), (0, 3), (2, 6), (4, 8), (8, 16), (13, 0)] {
        for len in [0, 1, 3, 16, 31, 4097, (1 << 20) + 5] {
            cases.push((from, to, len, rig.gpu.host_buffer(to + len + 32).await?));
        }
    }

    let hold = rig.hold_watched(&rig.queue).await;
    let copies = rig.queue.try_submit(|s| {
        cases.iter_mut().try_for_each(|(from, to, len, target)| {
            let part = source.slice(*from..*from + *len)?;
            s.copy(&part, &mut target.slice_mut(*to..*to + *len)?)
        })
    })?;
    rig.release(hold).await;
    copies.await?;
    for (from, to, len, target) in cases {
        let expected = [&vec![0; to], &sent[from..from + len], &[0; 32]].concat();
        assert!(target.try_read()? == expected, "{len} from {from} to {to}");
    }
    Ok(())
}

#[tokio::test]
async fn a_copy_between_a_host_buffer_and_a_slot_keeps_its_place_in_the_queue() -> Result<()> {
    let rig = Rig::new().await;
    let (mut first, mut second): (HostBuffer<u32>, HostBuffer<u32>) =
        rig.gpu.host_buffers((1, 1)).await?;
    let hold = rig.hold_watched(&rig.queue).await;
    let copied = rig.queue.try_submit(|s| {
        let mut slot = s.slot()?;
        s.fill(&mut first, 5)?;
        s.copy(&first, &mut slot)?;
        s.fill(&mut first, 6)?;
        s.copy(&rig.kernels.echo(s, 7)?, &mut second)?;
        Ok(slot)
    })?;
    rig.release(hold).await;
    assert_eq!((copied.await?, second.try_read()?), (5, &[7][..]));
    Ok(())
}

#[tokio::test]
async fn a_long_fill_of_wide_elements_is_one_command() -> Result<()> {
    async fn check<T: Pod>(rig: &Rig, value: T) -> Result<()> {
        const LEN: usize = 10_000_000;
        // The hold takes one command and the fill another, which leaves one.
        let queue = rig.queue_with_room(3).await;
        let mut buffer = queue.run(|s| s.alloc_zeroed(LEN + 2)).await?;
        let hold = rig.hold_watched(&queue).await;
        drop(queue.try_submit(|s| s.fill(&mut buffer.slice_mut(1..=LEN)?, value))?);
        let last = queue.try_submit(|_| Ok(()))?;
        assert_error(queue.try_submit(|_| Ok(())), Full, "no room");
        rig.release(hold).await;
        last.await?;

        let filled = queue.download(&buffer).await?;
        let filled = bytemuck::cast_slice::<T, u8>(&filled);
        let element = size_of::<T>();
        let (before, rest) = filled.split_at(element);
        let (middle, after) = rest.split_at(LEN * element);
        assert!(middle == bytemuck::bytes_of(&value).repeat(LEN));
        assert!(before.iter().chain(after).all(|&byte| byte == 0));
        Ok(())
    }
    let rig = Rig::new().await;
    check(&rig, std::f64::consts::PI).await?;
    check(&rig, [1.0_f32, 2.0, 3.0]).await?;
    check(&rig, [1_u8, 2, 3]).await
}

/// Replays a graph of 10 fills and 10 kernels 120 times on a held queue. Returns how many of the
/// replays had to wait for room.
async fn replay_fills(
    rig: &Rig,
    fill: impl Fn(&Submission, &mut DeviceBuffer<u32>) -> Result<()>,
) -> Result<usize> {
    let queue = &rig.queue;
    let mut scratch = queue.upload(&[0; 64]).await?;
    let mut count = queue.upload(&[0]).await?;
    let graph = queue.capture(|s| {
        (0..10).try_for_each(|_| {
            fill(s, &mut scratch)?;
            rig.kernels.add(s, &mut count, 1, 1)
        })
    });
    let graph = graph.await?;

    let hold = rig.hold_watched(queue).await;
    let mut replays: Vec<_> = (0..120).map(|_| queue.run(|s| s.replay(&graph))).collect();
    replays.iter_mut().for_each(assert_pending);
    let waiting = rig.gpu.stats().waiting;
    rig.release(hold).await;
    promptly(try_join_all(replays)).await?;
    assert_eq!(queue.download(&count).await?, [1200]);
    Ok(waiting)
}

#[tokio::test]
async fn a_replay_of_our_fills_takes_one_place() -> Result<()> {
    let rig = Rig::new().await;
    assert_eq!(replay_fills(&rig, |s, x| s.fill(x, 7)).await?, 0);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn replays_of_a_librarys_memsets_wait_for_room() -> Result<()> {
    let rig = Rig::real().await;
    let memset = |s: &Submission, x: &mut DeviceBuffer<u32>| {
        Ok(s.stream()?.memset_zeros(&mut s.device_mut(x)?)?)
    };
    assert_eq!(replay_fills(&rig, memset).await?, 113);
    Ok(())
}

#[tokio::test]
async fn replays_at_alternating_priorities_wait_for_room() -> Result<()> {
    let rig = Rig::new().await;
    let high = rig.gpu.queue_builder().priority(cuda_await::Priority::High);
    let queues = [rig.queue.clone(), high.create().await?];
    let mut count = rig.queue.upload(&[0]).await?;
    let graph = rig
        .queue
        .capture(|s| (0..4000).try_for_each(|_| rig.kernels.add(s, &mut count, 1, 1)));
    let graph = graph.await?;

    let hold = rig.hold_watched(&rig.queue).await;
    let replay = |index: usize| queues[index % 2].run(|s| s.replay(&graph));
    let mut replays: Vec<_> = (0..14).map(replay).collect();
    replays.iter_mut().for_each(assert_pending);
    assert_ne!(rig.gpu.stats().waiting, 0);
    rig.release(hold).await;
    promptly(try_join_all(replays)).await?;
    assert_eq!(rig.queue.download(&count).await?, [14 * 4000]);
    Ok(())
}

/// Adds 1 to `total`, with 4 KiB of arguments.
fn add_last(s: &Submission, kernel: &Kernel, total: &mut DeviceBuffer<u32>) -> Result<()> {
    let mut table: Table = [0; _];
    table[table.len() - 1] = 1;
    // SAFETY: the arguments are those of large.cu.
    unsafe { s.launch(kernel, one(), (ByValue(table), total)) }
}

#[tokio::test]
async fn launches_with_large_arguments_take_more_room() -> Result<()> {
    let rig = Rig::new().await;
    let kernel = rig.gpu.load(LARGE_PTX).await?.kernel("add_last")?;
    let queue = rig.queue_with_room(512).await;
    let mut total = queue.upload(&[0]).await?;

    let hold = rig.hold_watched(&queue).await;
    let mut admitted = 0;
    let refusal = loop {
        match queue.try_submit(|s| add_last(s, &kernel, &mut total)) {
            Ok(_) => admitted += 1,
            refusal => break refusal,
        }
    };
    assert_error(refusal, Full, "no room");
    assert!((1..=256).contains(&admitted), "{admitted} were admitted");
    rig.release(hold).await;
    assert_eq!(queue.download(&total).await?, [admitted]);
    Ok(())
}

#[tokio::test]
async fn a_closure_of_launches_with_large_arguments_is_cut_short_before_it_blocks() -> Result<()> {
    let rig = Rig::new().await;
    let kernel = rig.gpu.load(LARGE_PTX).await?.kernel("add_last")?;
    let mut total = rig.queue.upload(&[0]).await?;

    let hold = rig.hold_watched(&rig.queue).await;
    let mut launched = 0;
    let flood = rig.queue.try_submit(|s| {
        (0..1000).try_for_each(|_| add_last(s, &kernel, &mut total).map(|()| launched += 1))
    });
    assert_error(flood, InvalidInput, "offload");
    rig.release(hold).await;
    assert_eq!(rig.queue.download(&total).await?, [launched]);
    Ok(())
}

#[tokio::test]
async fn the_first_launch_of_a_kernel_with_a_large_stack() -> Result<()> {
    // A context keeps the stack that an earlier test made it grow.
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let rig = Rig::new().await;
    let module = rig.gpu.load(LARGE_PTX).await?;
    let other = rig.another_queue().await;
    let hold = rig.hold_watched(&rig.queue).await;
    let square = module.kernel("square")?;
    let squared = other.try_submit(|s| {
        let mut slot = s.slot::<u32>()?;
        // SAFETY: it writes one `u32`, and the root is under 512.
        unsafe { s.launch(&square, one(), (&mut slot, 500_u32)) }?;
        Ok(slot)
    })?;
    rig.release(hold).await;
    assert_eq!(squared.await?, 250_000);
    Ok(())
}

#[tokio::test]
async fn waits_for_a_pending_event_create_no_stream() -> Result<()> {
    let rig = Rig::new().await;
    let _queues = (rig.another_queue().await, rig.another_queue().await);
    let stream = rig.stream();
    let hold = rig.hold_watched(&rig.queue).await;
    stream.wait_for(&rig.queue.fence())?;
    let event = stream.record();
    let before = rig.calls("cuStreamCreate");
    let mut waits: Vec<_> = (0..64).map(|_| event.when(&rig.gpu, ())).collect();
    rig.settle().await;
    waits.iter_mut().for_each(assert_pending);
    assert_eq!(rig.calls("cuStreamCreate"), before);
    rig.release(hold).await;
    promptly(try_join_all(waits)).await.map(drop)
}
