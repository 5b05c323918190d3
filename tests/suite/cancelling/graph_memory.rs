//! Captures that allocate, and that use host buffers.

use cuda_await::ErrorKind::{Busy, InvalidInput};
use cuda_await::{Gpu, HostBuffer, Result};

use futures::FutureExt;

use crate::rig::*;

type Pair = (HostBuffer<u32>, HostBuffer<u32>);

#[tokio::test]
async fn each_replay_zeroes_its_scratch_and_marks_its_host_buffers_busy() -> Result<()> {
    let rig = Rig::new().await;
    let (mut input, mut output): Pair = rig.gpu.host_buffers((2, 3)).await?;
    let graph = rig.queue.capture(|s| {
        let mut scratch = s.alloc_zeroed(3)?;
        s.copy(&s.upload(&input)?, &mut scratch.slice_mut(..2)?)?;
        rig.kernels.add(s, &mut scratch, 3, 10)?;
        s.copy(&scratch, &mut output)
    });
    let graph = graph.await?;
    let other = rig.another_queue().await;
    assert_eq!(output.try_read()?, [0; 3]);
    for (round, queue) in (1..).zip([&rig.queue, &other, &rig.queue]) {
        input.try_write()?.copy_from_slice(&[round, 2 * round]);
        let hold = rig.hold(queue).await;
        drop(queue.try_submit(|s| s.replay_with(&graph, (&input, &mut output)))?);
        assert_eq!(input.try_read()?[0], round);
        assert_error(input.try_write(), Busy, "");
        assert_error(output.try_read(), Busy, "");
        drop(hold);
        assert_eq!(output.read().await?, [10 + round, 10 + 2 * round, 10]);
        input.write().await?;
    }
    drop(graph);
    eventually(0, || rig.gpu.stats().device_bytes).await;
    Ok(())
}

#[tokio::test]
async fn a_replay_must_borrow_each_host_buffer() -> Result<()> {
    let rig = Rig::new().await;
    let (input, mut output): Pair = rig.gpu.host_buffers((1, 1)).await?;
    let queue = &rig.queue;
    let graph = queue.capture(|s| s.copy(&input, &mut output)).await?;
    assert_error(
        queue.run(|s| s.replay(&graph)).await,
        InvalidInput,
        "`replay_with`",
    );
    let unread = queue.run(|s| s.replay_with(&graph, (&mut output,)));
    assert_error(unread.await, InvalidInput, "reads a host buffer");
    let shared = queue.run(|s| s.replay_with(&graph, (&input, &output)));
    assert_error(shared.await, InvalidInput, "writes a host buffer");
    rig.assert_usable().await
}

#[tokio::test]
async fn a_capture_reuses_dropped_scratch_and_may_hand_a_buffer_out() -> Result<()> {
    const LEN: usize = 1000;
    let rig = Rig::new().await;
    let mut result = None;
    let graph = rig.queue.capture(|s| {
        let mut layer = s.alloc_zeroed::<u32>(LEN)?;
        for _ in 0..32 {
            let mut next = s.alloc_zeroed(LEN)?;
            s.copy(&layer, &mut next)?;
            rig.kernels.add(s, &mut next, LEN, 1)?;
            layer = next;
        }
        result = Some(layer);
        Ok(())
    });
    let graph = graph.await?;
    let result = result.unwrap();
    assert_eq!(rig.gpu.stats().device_bytes, 2 * 4 * LEN);
    assert_eq!(rig.queue.download(&result).await?, [0; LEN]);
    for _ in 0..3 {
        drop(rig.queue.submit(|s| s.replay(&graph)).await?);
        assert_eq!(rig.queue.download(&result).await?, [32; LEN]);
    }
    Ok(())
}

#[tokio::test]
async fn a_capture_does_not_reuse_scratch_that_another_graph_holds() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let mut inner = None;
    let mut result = None;
    let outer = rig.queue.capture(|s| {
        let mut lent = s.alloc_zeroed::<u32>(1)?;
        // The first poll runs the closure, which drops the buffer.
        let capture = other.capture(move |s| s.fill(&mut lent, 7));
        inner.insert(capture.shared()).clone().now_or_never();
        result = Some(s.alloc_zeroed::<u32>(1)?);
        Ok(())
    });
    let _outer = outer.await?;
    let inner = inner.unwrap().await?;
    other.run(|s| s.replay(&inner)).await?;
    assert_eq!(other.download(&result.unwrap()).await?, [0]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_slice_that_cudarc_allocates_in_a_capture_serves_every_replay() -> Result<()> {
    let _turn = Rig::real().await;
    for tracking in [false, true] {
        let gpu = Gpu::adopt(device::context(tracking)).await?;
        let queue = gpu.queue().await?;
        let mut input = queue.upload(&[0_u32]).await?;
        let mut output = queue.upload(&[0]).await?;
        let graph = queue.capture(|s| {
            let stream = s.stream()?;
            let mut slice = stream.alloc_zeros::<u32>(1)?;
            stream.memcpy_dtod(&s.device_ref(&input)?, &mut slice)?;
            stream.memcpy_dtod(&slice, &mut s.device_mut(&mut output)?)?;
            s.keep(slice);
            Ok(())
        });
        let graph = graph.await?;
        for round in 1..=3 {
            queue.upload_into(&[round], &mut input).await?;
            queue.run(|s| s.replay(&graph)).await?;
            assert_eq!(
                queue.download(&output).await?,
                [round],
                "tracking: {tracking}"
            );
        }
        drop(graph);
        gpu.check_health().await?;
        gpu.shutdown(PATIENCE).await;
    }
    Ok(())
}

const SCRATCH: usize = 16 << 10;

#[tokio::test]
async fn a_refused_upload_leaves_its_memory_to_one_buffer() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_gpu().await;
    let theirs = other.queue().await?.upload(&[1_u32; SCRATCH]).await?;
    let ours = rig.queue.upload(&[2_u32; SCRATCH]).await?;
    let mut made = Vec::new();
    // Only memory whose allocation is still in flight was offered twice.
    let hold = (!on_gpu()).then(|| rig.sim().hold_all());
    let graph = rig.queue.capture(|s| {
        assert_error(s.upload(&theirs), InvalidInput, "another Gpu");
        made.push(s.upload(&ours)?);
        made.push(s.alloc_zeroed(SCRATCH)?);
        s.fill(&mut made[1], 3)
    });
    let graph = graph.await?;
    drop(hold);
    rig.queue.run(|s| s.replay(&graph)).await?;
    assert!(rig.queue.download(&made[0]).await? == [2; SCRATCH]);
    assert!(rig.queue.download(&made[1]).await? == [3; SCRATCH]);
    other.shutdown(PATIENCE).await;
    Ok(())
}

#[tokio::test]
async fn a_capture_enqueues_nothing_however_much_it_allocates() -> Result<()> {
    let rig = Rig::new().await;
    let mut made = Vec::new();
    let hold = (!on_gpu()).then(|| rig.sim().hold_all());
    let graph = rig.queue.capture(|s| {
        for _ in 0..1200 {
            made.push(s.alloc_zeroed::<u32>(4)?);
        }
        Ok(())
    });
    let _graph = graph.await?;
    drop(hold);
    assert_eq!(rig.queue.download(&made[1199]).await?, [0; 4]);
    Ok(())
}

#[tokio::test]
async fn a_graphs_buffer_is_zero_by_every_route_before_its_first_replay() -> Result<()> {
    let rig = Rig::new().await;
    drop(rig.queue.upload(&[7_u32; 1024]).await?);
    let mut made = Vec::new();
    let unused = rig.queue.capture(|s| {
        made = (0..4)
            .map(|_| s.alloc_zeroed::<u32>(2))
            .collect::<Result<_>>()?;
        Ok(())
    });
    drop(unused.await?);
    let [mut in_part, mut by_graph, mut split, mut refused] = made.try_into().unwrap();
    let queue = &rig.queue;
    queue
        .run(|s| s.fill(&mut in_part.slice_mut(..1)?, 1))
        .await?;
    assert_eq!(queue.download(&in_part).await?, [1, 0]);

    let add = queue
        .capture(|s| rig.kernels.add(s, &mut by_graph, 2, 5))
        .await?;
    queue.run(|s| s.replay(&add).and(s.replay(&add))).await?;
    assert_eq!(queue.download(&by_graph).await?, [10, 10]);

    assert_eq!(queue.download(&split.split_off(1)?).await?, [0]);
    assert_eq!(queue.download(&split).await?, [0]);

    if !on_gpu() {
        rig.sim().fail_call("cuMemsetAsync", 0, 1);
        assert!(queue.run(|s| s.fill(&mut refused, 9)).await.is_err());
    }
    assert_eq!(queue.download(&refused).await?, [0, 0]);
    Ok(())
}

#[tokio::test]
async fn a_value_that_a_capture_owns_is_dropped_with_the_graph() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let graph = rig
        .queue
        .capture(|s| {
            let _ = s.own(drops.token());
            Ok(())
        })
        .await?;
    rig.settle().await;
    assert_eq!(drops.count(), 0);
    drop(graph);
    assert_eq!(rig.gpu.stats().leaked_values, 0);
    eventually(1, || drops.count()).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_capture_is_refused_if_cudarc_copies_host_memory_that_it_does_not_hold() -> Result<()> {
    let rig = Rig::real().await;
    let mut x = rig.queue.upload(&[7_u32; 4]).await?;
    let mut plain = [0_u32; 4];
    let mut host = rig.gpu.host_buffer::<u32>(4).await?;
    for slice in [&mut plain[..], host.write().await?] {
        let down = rig
            .queue
            .capture(|s| Ok(s.stream()?.memcpy_dtoh(&s.device_ref(&x)?, slice)?));
        assert_error(down.await, InvalidInput, "writes 16 bytes of host memory");
        let up = rig
            .queue
            .capture(|s| Ok(s.stream()?.memcpy_htod(slice, &mut s.device_mut(&mut x)?)?));
        assert_error(up.await, InvalidInput, "reads 16 bytes of host memory");
    }
    // The graph holds this buffer, but only to read it.
    let half_held = rig.queue.capture(|s| {
        s.copy(&host, &mut x)?;
        Ok(s.stream()?
            .memcpy_dtoh(&s.device_ref(&x)?, host.try_write()?)?)
    });
    assert_error(half_held.await, InvalidInput, "writes 16 bytes");
    rig.assert_usable().await
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_slice_that_a_capture_kept_is_dropped_with_no_error_for_cudarcs_next_call() -> Result<()>
{
    let rig = Rig::real().await;
    let mut x = rig.queue.upload(&[7_u32; 4]).await?;
    for (fails, replays) in [(false, 0), (false, 2), (true, 0)] {
        let drops = Drops::default();
        let graph = rig.queue.capture(|s| {
            let stream = s.stream()?;
            let (zeros, _) = s.keep((stream.alloc_zeros::<u32>(4)?, drops.token()));
            stream.memcpy_dtod(zeros, &mut s.device_mut(&mut x)?)?;
            if fails {
                Err(cuda_await::Error::other("given up"))
            } else {
                Ok(())
            }
        });
        let graph = graph.await;
        for _ in 0..replays {
            rig.queue.run(|s| s.replay(graph.as_ref().unwrap())).await?;
        }
        drop(graph);
        eventually(1, || drops.count()).await;
        rig.settle().await;
        rig.gpu.context()?.check_err()?;
        let expected = if replays > 0 || fails { 0 } else { 7 };
        assert_eq!(rig.queue.download(&x).await?, [expected; 4]);
    }
    rig.assert_usable().await
}
