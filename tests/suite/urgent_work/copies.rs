//! `High` queues beside others' copies: staging, copy threads and the copy engines.

use std::sync::{Arc, Barrier};

use cuda_await::{DeviceBuffer, Gpu, HostBuffer, LaunchConfig, Queue, Result, Submission};

use crate::rig::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Both sides of a copy.
struct Pair {
    host: HostBuffer<u8>,
    device: DeviceBuffer<u8>,
}

impl Pair {
    async fn new(rig: &Rig, bytes: usize) -> Result<Self> {
        Ok(Self {
            host: rig.gpu.host_buffer(bytes).await?,
            device: rig.queue.alloc_zeroed(bytes).await?,
        })
    }

    fn copy(&mut self, s: &Submission, upload: bool) -> Result<()> {
        match upload {
            true => s.copy(&self.host, &mut self.device),
            false => s.copy(&self.device, &mut self.host),
        }
    }

    async fn submit(&mut self, queue: &Queue, upload: bool) -> Result<()> {
        queue.submit(|s| self.copy(s, upload)).await.map(drop)
    }
}

/// Holds an idle queue in its next copy. A GPU can only be held before that, with its engine free.
async fn hold_copy(rig: &Rig, queue: &Queue) -> Hold {
    match &rig.simulator {
        Some(simulator) => Box::new(simulator.hold_copy(queue)),
        None => rig.hold(queue).await,
    }
}

#[tokio::test]
async fn a_source_that_stalls_every_copy_thread_delays_no_high_transfer() -> Result<()> {
    /// Meets the test twice on a copy thread.
    struct Stalling(Arc<Barrier>);
    impl AsRef<[u8]> for Stalling {
        fn as_ref(&self) -> &[u8] {
            if std::thread::current().name() == Some("gpu-copier") {
                self.0.wait();
                self.0.wait();
            }
            &[7]
        }
    }

    let rig = Rig::with(Gpu::builder().copy_threads(1)).await;
    let high = rig.high_queue().await;
    let gate = Arc::new(Barrier::new(2));
    let mut target = rig.queue.alloc_zeroed::<u8>(1).await?;
    let source = Stalling(Arc::clone(&gate));
    let stalled = rig.queue.upload_owned_into(source, &mut target);
    let mut stalled = Box::pin(tokio::task::unconstrained(stalled));
    assert_pending(&mut stalled);
    gate.wait();

    let (buffer, sent) = promptly(high.upload_owned(noise(MIB + 1))).await?;
    let file = Arc::new(tempfile::tempfile().unwrap());
    promptly(high.write_file(&file, 0, &buffer)).await?;
    let mut read = high.alloc_zeroed::<u8>(sent.len()).await?;
    promptly(high.read_file(&file, 0, &mut read)).await?;
    assert!(promptly(high.download_owned_into(&read, vec![0; sent.len()])).await? == sent);
    gate.wait();
    promptly(stalled).await?;
    Ok(())
}

#[tokio::test]
async fn a_high_transfer_has_all_its_staging_while_normal_ones_hold_theirs() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let high = rig.high_queue().await;
    let source = rig.queue.alloc_zeroed::<u8>(4 * MIB).await?;
    let _holds = [rig.hold(&rig.queue).await, rig.hold(&high).await];
    let queues = [&rig.queue, &rig.queue, &rig.queue, &rig.queue, &high];
    let mut downloads = queues.map(|queue| Box::pin(queue.download(&source)));
    downloads.iter_mut().for_each(assert_pending);
    assert_eq!(rig.gpu.stats().in_flight, 5 * 4);
    Ok(())
}

#[tokio::test]
async fn copies_of_any_alignment_pass_bulk_that_goes_the_same_way() -> Result<()> {
    let rig = Rig::new().await;
    let high = rig.high_queue().await;
    let other = rig.another_queue().await;
    let mut up = Pair::new(&rig, MIB).await?;
    let mut down = Pair::new(&rig, MIB).await?;
    let mut small = Pair::new(&rig, 2 * MIB).await?;
    let sent = noise(2 * MIB);
    small.host.try_write()?.copy_from_slice(&sent);
    let mut back = rig.gpu.host_buffer::<u8>(2 * MIB).await?;
    let _holds = [
        hold_copy(&rig, &rig.queue).await,
        hold_copy(&rig, &other).await,
    ];
    up.submit(&rig.queue, true).await?;
    down.submit(&other, false).await?;
    for len in [1, 15, 17, 64 * KIB, MIB + 3] {
        for (from, to) in [(0, 0), (3, 3), (4, 8), (1, 2)] {
            let there_and_back = high.run(|s| {
                s.fill(&mut back, 0)?;
                let mut on_device = small.device.slice_mut(to..to + len)?;
                s.copy(&small.host.slice(from..from + len)?, &mut on_device)?;
                s.copy(&on_device, &mut back.slice_mut(from..from + len)?)
            });
            promptly(there_and_back).await?;
            let expected = [&vec![0; from], &sent[from..from + len], &[0; 32]].concat();
            assert!(back.try_read()?.starts_with(&expected), "{len} at {from}");
        }
    }
    let uploaded = promptly(high.upload(&sent)).await?;
    assert!(promptly(high.download(&uploaded)).await? == sent);
    assert!(!rig.queue.fence().is_done()? && !other.fence().is_done()?);
    Ok(())
}

#[tokio::test]
async fn many_pieces_and_replays_count_as_bulk() -> Result<()> {
    let rig = Rig::new().await;
    let high = rig.high_queue().await;
    let other = rig.another_queue().await;
    let mut piece = Pair::new(&rig, 128 * KIB).await?;
    let mut bulk = Pair::new(&rig, MIB).await?;
    let mut small = Pair::new(&rig, KIB).await?;
    let graph = rig.queue.capture(|s| bulk.copy(s, false)).await?;
    let _holds = [
        hold_copy(&rig, &rig.queue).await,
        hold_copy(&rig, &other).await,
    ];
    for _ in 0..8 {
        piece.submit(&rig.queue, true).await?;
    }
    let replay = |s: &Submission| s.replay_with(&graph, (&mut bulk.host,));
    drop(other.submit(replay).await?);
    for upload in [true, false] {
        promptly(high.run(|s| small.copy(s, upload))).await?;
    }
    assert!(!rig.queue.fence().is_done()? && !other.fence().is_done()?);
    Ok(())
}

/// A small upload is held in the copy engine, so another that waits for it is the engine's too.
#[tokio::test]
async fn every_other_copy_is_left_to_the_copy_engine() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let high = rig.high_queue().await;
    let normal = rig.another_queue().await;
    let mut bulk = Pair::new(&rig, MIB).await?;
    let mut blocker = Pair::new(&rig, KIB).await?;
    let mut small = Pair::new(&rig, KIB).await?;
    // Bulk that has ended, bulk that goes the other way, and bulk beside a normal queue.
    for (queue, upload, ended) in [
        (&high, true, true),
        (&high, false, false),
        (&normal, true, false),
    ] {
        if ended {
            rig.queue.run(|s| bulk.copy(s, upload)).await?;
        }
        let hold = rig.sim().hold_copy(&rig.queue);
        blocker.submit(&rig.queue, true).await?;
        if !ended {
            bulk.submit(&rig.queue, upload).await?;
        }
        let mut copy = queue.submit(|s| small.copy(s, true)).await?;
        rig.settle().await;
        assert_pending(&mut copy);
        drop(hold);
        promptly(copy).await?;
        rig.queue.fence().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_high_queues_graph_passes_bulk_at_each_replay_that_meets_some() -> Result<()> {
    let rig = Rig::new().await;
    let high = rig.high_queue().await;
    let mut bulk = Pair::new(&rig, MIB).await?;
    for bytes in [KIB, 2 * MIB] {
        let mut pair = Pair::new(&rig, bytes).await?;
        let graph = high.capture(|s| pair.copy(s, true)).await?;
        for (value, meets_bulk) in [(1, true), (2, false), (3, true)] {
            pair.host.try_write()?.fill(value);
            let hold = hold_copy(&rig, &rig.queue).await;
            if meets_bulk {
                bulk.submit(&rig.queue, true).await?;
            }
            promptly(high.run(|s| s.replay_with(&graph, (&pair.host,)))).await?;
            assert!(promptly(high.download(&pair.device)).await? == vec![value; bytes]);
            drop(hold);
            rig.queue.fence().await?;
        }
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_high_queues_graph_copies_beside_an_endless_kernel_that_fills_the_device() -> Result<()> {
    const SOURCE: &str = r#"
        #include <cuda_await.cuh>
        extern "C" __global__ void endless(cuda_await::StopToken token) {
            while (!token.should_stop()) __nanosleep(1000);
        }"#;
    let rig = Rig::real().await;
    let high = rig.high_queue().await;
    let endless = rig.gpu.compile(SOURCE).await?.kernel("endless")?;
    let mut small = Pair::new(&rig, KIB).await?;
    let graph = high.capture(|s| small.copy(s, true)).await?;
    let blocks = endless.resident_blocks(LaunchConfig::new(1, 1024))?;
    let config = LaunchConfig::new(blocks, 1024);
    // SAFETY: it takes a token, and touches nothing else.
    let filling = rig
        .queue
        .submit(|s| unsafe { s.launch(&endless, config, (s.stop_token()?,)) });
    let filling = filling.await?;
    rig.settle().await;
    promptly(high.run(|s| s.replay_with(&graph, (&small.host,)))).await?;
    assert!(!filling.fence().is_done()?);
    Ok(())
}

/// A kernel might never get a multiprocessor, while the engine is sure to come free.
#[tokio::test]
async fn a_copy_keeps_to_the_engine_while_kernels_that_can_be_told_to_end_may_fill_the_device()
-> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let running = running::Running::load(&rig).await?;
    let high = rig.high_queue().await;
    let other = rig.another_queue().await;
    let mut bulk = Pair::new(&rig, MIB).await?;
    let mut small = Pair::new(&rig, KIB).await?;
    let graph = high.capture(|s| small.copy(s, true)).await?;
    let mut words = other.alloc_zeroed(MIB).await?;
    let (sender, _receiver) = rig.gpu.channel::<running::Item>(8).await?;
    let ways = [
        ("token", true),
        ("receiver", true),
        ("unordered view", true),
        ("unordered view, in one block", false),
    ];
    for ((by, is_told), is_replay) in ways.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let endless = rig.sim().hold(&other);
        let kernel = other.submit(|s| {
            // SAFETY: nothing else uses the words meanwhile.
            let mut flags = unsafe { words.unordered() };
            let batch = running::Batch::of(32 * 1024, 0);
            match by {
                "token" => running.glance(s, &mut words),
                "receiver" => running.send(s, &sender, batch).map(drop),
                "unordered view" => rig.kernels.add(s, &mut flags, MIB, 1),
                _ => rig.kernels.add(s, &mut flags.slice_mut(..1)?, 1, 1),
            }
        });
        let kernel = kernel.await?;
        let hold = rig.sim().hold_copy(&rig.queue);
        bulk.submit(&rig.queue, true).await?;
        let copy = high.submit(|s| match is_replay {
            true => s.replay_with(&graph, (&small.host,)),
            false => small.copy(s, true),
        });
        let copy = copy.await?;
        rig.settle().await;
        assert_eq!(copy.fence().is_done()?, !is_told, "told by {by}");
        drop((hold, endless));
        promptly(async { futures::try_join!(copy, kernel, rig.queue.fence()) }).await?;
    }
    Ok(())
}

/// It may be the signal that a kernel which fills the device is waiting for.
#[tokio::test]
async fn a_copy_to_or_from_an_unordered_view_keeps_to_the_engine() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let high = rig.high_queue().await;
    let mut bulk = Pair::new(&rig, MIB).await?;
    let mut small = Pair::new(&rig, KIB).await?;
    for upload in [true, false] {
        let hold = rig.sim().hold_copy(&rig.queue);
        bulk.submit(&rig.queue, upload).await?;
        // SAFETY: nothing else uses the buffer meanwhile.
        let mut flag = unsafe { small.device.unordered() };
        let signal = high.submit(|s| match upload {
            true => s.copy(&small.host, &mut flag),
            false => s.copy(&flag, &mut small.host),
        });
        let mut signal = signal.await?;
        rig.settle().await;
        assert_pending(&mut signal);
        drop(hold);
        promptly(signal).await?;
    }
    Ok(())
}
