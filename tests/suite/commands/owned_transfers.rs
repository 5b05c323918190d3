//! Transfers that own their side on the host, and large borrowed ones.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::sync::{Arc, Barrier, Mutex, RwLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use cuda_await::ErrorKind::{Faulted, InvalidInput, Shutdown};
use cuda_await::{Gpu, Result};

use crate::rig::*;

const MIB: usize = 1 << 20;
/// More than all the staging, so a transfer of it cannot end while its queue is held.
const LARGE: usize = 64 * MIB;

/// What has happened to a [`Spied`].
#[derive(Clone, Default)]
struct Spy {
    drops: Drops,
    /// The thread of each read that was made on one of the crate's.
    reads: Arc<Mutex<Vec<ThreadId>>>,
    /// Those threads, as they end.
    exits: Drops,
}

struct Spied {
    bytes: Vec<u8>,
    spy: Spy,
    _token: Token,
}

impl Spy {
    fn on(&self, len: usize) -> Spied {
        Spied {
            bytes: vec![7; len],
            spy: self.clone(),
            _token: self.drops.token(),
        }
    }

    fn pieces(&self) -> usize {
        self.reads.lock().unwrap().len()
    }
}

impl AsRef<[u8]> for Spied {
    fn as_ref(&self) -> &[u8] {
        thread_local!(static EXIT: OnceCell<Token> = const { OnceCell::new() });
        if thread::current().name() == Some("gpu-copier") {
            self.spy.reads.lock().unwrap().push(thread::current().id());
            EXIT.with(|exit| _ = exit.get_or_init(|| self.spy.exits.token()));
        }
        &self.bytes
    }
}

async fn two_threads() -> Rig {
    Rig::with(Gpu::builder().copy_threads(2)).await
}

/// Polls a transfer on a held queue until it has submitted some pieces.
async fn begin(rig: &Rig, transfer: &mut (impl Future + Unpin)) {
    eventually(true, || {
        assert_pending(transfer);
        rig.gpu.stats().in_flight >= 3
    })
    .await;
}

async fn assert_usable(rig: &Rig) -> Result<()> {
    let sent = noise(3 * MIB + 1);
    let (buffer, sent) = promptly(rig.queue.upload_owned(sent)).await?;
    assert!(promptly(rig.queue.download_owned_into(&buffer, vec![0; sent.len()])).await? == sent);
    Ok(())
}

#[tokio::test]
async fn odd_sizes_arrive_and_the_same_vec_comes_back() -> Result<()> {
    let rig = two_threads().await;
    for len in [0, 1, MIB - 1, MIB, MIB + 1, 9 * MIB + 77] {
        let sent = noise(len);
        let received = vec![0; len];
        let starts = [sent.as_ptr(), received.as_ptr()];
        let mut buffer = rig.queue.alloc_zeroed::<u8>(len + 4).await?;
        let sent = rig
            .queue
            .upload_owned_into(sent, &mut buffer.slice_mut(3..3 + len)?)
            .await?;
        let received = rig
            .queue
            .download_owned_into(&buffer.slice(3..3 + len)?, received)
            .await?;
        assert!(received == sent, "{len}");
        assert_eq!([sent.as_ptr(), received.as_ptr()], starts);
        assert!(rig.queue.download(&buffer).await? == [&[0; 3], &sent[..], &[0]].concat());
    }
    Ok(())
}

#[tokio::test]
async fn any_owner_of_any_element_uploads() -> Result<()> {
    let rig = Rig::new().await;
    // A piece ends in the middle of such an element.
    let triples: Arc<[[u8; 3]]> = bytemuck::cast_slice(&noise(3 * MIB)).into();
    let (buffer, triples) = rig.queue.upload_owned(triples).await?;
    assert!(
        rig.queue
            .download_owned_into(&buffer, vec![[0; 3]; MIB])
            .await?
            == *triples
    );
    let (buffer, _) = rig
        .queue
        .upload_owned(bytes::Bytes::from_static(b"abc"))
        .await?;
    assert_eq!(rig.queue.download(&buffer).await?, b"abc");
    Ok(())
}

#[tokio::test]
async fn large_borrowed_slices_arrive_at_any_alignment() -> Result<()> {
    let rig = Rig::new().await;
    let sent = noise(6 * MIB);
    for (start, len) in [
        (0, 4 * MIB + 1),
        (1, 5 * MIB - 1),
        (15, 4 * MIB + 16_385),
        (48, 5 * MIB + 63),
    ] {
        let part = start..start + len;
        let mut received = vec![0; sent.len()];
        let buffer = rig.queue.upload(&sent[part.clone()]).await?;
        rig.queue
            .download_into(&buffer, &mut received[part.clone()])
            .await?;
        let mut expected = vec![0; sent.len()];
        expected[part.clone()].copy_from_slice(&sent[part]);
        assert!(received == expected, "{len} at {start}");
    }
    Ok(())
}

#[tokio::test]
async fn bad_lengths_and_thread_counts_are_refused() -> Result<()> {
    let rig = Rig::new().await;
    let mut buffer = rig.queue.upload(&[1, 2]).await?;
    for len in [1, 3] {
        let up = rig.queue.upload_owned_into(vec![9; len], &mut buffer).await;
        let down = rig.queue.download_owned_into(&buffer, vec![9; len]).await;
        for refused in [up.unwrap_err(), down.unwrap_err()] {
            assert_eq!(
                (refused.error.kind(), refused.value),
                (InvalidInput, vec![9; len])
            );
        }
    }
    assert_eq!(rig.queue.download(&buffer).await?, [1, 2]);
    for threads in [0, 65] {
        let opened = Gpu::builder()
            .copy_threads(threads)
            .simulated(&Default::default())
            .await;
        assert_error(opened, InvalidInput, "copy threads");
    }
    Ok(())
}

#[tokio::test]
async fn our_threads_copy_every_piece_in_bounded_memory_and_then_end() -> Result<()> {
    let rig = two_threads().await;
    let spy = Spy::default();
    let (buffer, sent) = rig.queue.upload_owned(spy.on(LARGE)).await?;
    assert_eq!(spy.pieces(), LARGE / MIB);
    rig.queue.download_owned_into(&buffer, sent.bytes).await?;
    let pinned = rig.gpu.stats().pinned_reserved_bytes;
    assert!(pinned < LARGE * 3 / 4, "{pinned}");
    let threads = HashSet::<ThreadId>::from_iter(spy.reads.lock().unwrap().clone());
    eventually(threads.len(), || spy.exits.count()).await;
    assert_usable(&rig).await
}

#[tokio::test]
async fn an_upload_behind_a_held_queue_reads_only_a_few_pieces_ahead() -> Result<()> {
    let rig = two_threads().await;
    let spy = Spy::default();
    let mut buffer = rig.queue.alloc_zeroed::<u8>(LARGE).await?;
    let hold = rig.hold(&rig.queue).await;
    let mut upload = Box::pin(rig.queue.upload_owned_into(spy.on(LARGE), &mut buffer));
    eventually(true, || {
        assert_pending(&mut upload);
        spy.pieces() > 16 && rig.gpu.stats().waiting > 0 || spy.pieces() == LARGE / MIB
    })
    .await;
    assert!(spy.pieces() <= 32, "{}", spy.pieces());
    drop(hold);
    promptly(upload).await?;
    Ok(())
}

#[tokio::test]
async fn a_cancelled_upload_stops_and_drops_its_source_once_off_the_worker() -> Result<()> {
    let rig = two_threads().await;
    let spy = Spy::default();
    let mut buffer = rig.queue.alloc_zeroed::<u8>(LARGE).await?;
    let hold = rig.hold(&rig.queue).await;
    let mut upload = Box::pin(rig.queue.upload_owned_into(spy.on(LARGE), &mut buffer));
    begin(&rig, &mut upload).await;
    let pieces = spy.pieces();
    drop((upload, hold));
    eventually(1, || spy.drops.count()).await;
    assert!(spy.pieces() <= pieces + 4);
    assert!(rig.queue.download(&buffer.slice(LARGE / 2..)?).await? == vec![0; LARGE / 2]);
    assert_usable(&rig).await?;
    assert_eq!(spy.drops.threads(), ["gpu-cleanup"]);
    Ok(())
}

#[tokio::test]
async fn a_cancelled_download_stops() -> Result<()> {
    let rig = two_threads().await;
    let buffer = rig.queue.alloc_zeroed::<u8>(LARGE).await?;
    let hold = rig.hold(&rig.queue).await;
    let before = rig.gpu.stats().completed;
    let mut download = Box::pin(rig.queue.download_owned_into(&buffer, vec![0; LARGE]));
    begin(&rig, &mut download).await;
    drop((download, hold));
    rig.queue.fence().await?;
    assert!(rig.gpu.stats().completed <= before + 8);
    assert_usable(&rig).await
}

#[tokio::test]
async fn forgotten_transfers_leak_their_values_and_stop_no_others() -> Result<()> {
    let rig = two_threads().await;
    let spy = Spy::default();
    let mut buffer = rig.queue.alloc_zeroed::<u8>(LARGE).await?;
    // Together they take more than all the staging.
    for _ in 0..4 {
        let hold = rig.hold(&rig.queue).await;
        let mut upload = Box::pin(rig.queue.upload_owned_into(spy.on(LARGE), &mut buffer));
        begin(&rig, &mut upload).await;
        std::mem::forget(upload);
        drop(hold);
        rig.queue.fence().await?;
        let hold = rig.hold(&rig.queue).await;
        let mut download = Box::pin(rig.queue.download_owned_into(&buffer, vec![0; LARGE]));
        assert_pending(&mut download);
        std::mem::forget(download);
        drop(hold);
        assert_usable(&rig).await?;
    }
    assert_eq!(spy.drops.count(), 0);
    drop(buffer);
    // The forgotten transfers never end, so there is no point in waiting for them.
    promptly(rig.gpu.shutdown(Duration::ZERO)).await;
    Ok(())
}

#[tokio::test]
async fn a_fault_gives_the_values_back() -> Result<()> {
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let rig = two_threads().await;
    let spy = Spy::default();
    let mut to = rig.queue.alloc_zeroed::<u8>(LARGE).await?;
    let from = rig.queue.alloc_zeroed::<u8>(LARGE).await?;
    let _hold = rig.hold(&rig.queue).await;
    let mut upload = Box::pin(rig.queue.upload_owned_into(spy.on(LARGE), &mut to));
    let mut download = Box::pin(rig.queue.download_owned_into(&from, vec![0; LARGE]));
    begin(&rig, &mut upload).await;
    assert_pending(&mut download);
    rig.fault();
    let (up, down) = promptly(async { tokio::join!(upload, download) }).await;
    let up = up.err().unwrap();
    let down = down.err().unwrap();
    assert_eq!([up.error.kind(), down.error.kind()], [Faulted; 2]);
    assert_eq!([up.value.bytes.len(), down.value.len()], [LARGE; 2]);
    assert_eq!(spy.drops.count(), 0);
    Ok(())
}

#[tokio::test]
async fn a_shutdown_drains_an_upload_or_gives_its_value_back() -> Result<()> {
    for drains in [true, false] {
        let rig = two_threads().await;
        let spy = Spy::default();
        let mut buffer = rig.queue.alloc_zeroed::<u8>(LARGE).await?;
        let hold = rig.hold(&rig.queue).await;
        let mut upload = Box::pin(rig.queue.upload_owned_into(spy.on(LARGE), &mut buffer));
        begin(&rig, &mut upload).await;
        let mut shutdown = Box::pin(rig.gpu.shutdown(if drains {
            Duration::MAX
        } else {
            Duration::from_millis(20)
        }));
        assert_pending(&mut shutdown);
        let late = rig.queue.upload_owned(vec![1]).await.unwrap_err();
        assert_eq!((late.error.kind(), late.value), (Shutdown, vec![1]));
        let _hold = (!drains).then_some(hold);
        let (outcome, _) = promptly(async { tokio::join!(upload, shutdown) }).await;
        assert_eq!(spy.drops.count(), 0);
        assert_eq!(
            outcome.err().map(|it| it.error.kind()),
            (!drains).then_some(Shutdown)
        );
        assert_eq!(spy.drops.count(), 1);
    }
    Ok(())
}

#[tokio::test]
async fn a_value_on_its_way_back_is_dropped_off_the_worker_too() -> Result<()> {
    /// A copier meets the test as it begins to read, and again before it goes on.
    struct Gated(Arc<Barrier>, Spied);
    impl AsRef<[u8]> for Gated {
        fn as_ref(&self) -> &[u8] {
            let bytes = self.1.as_ref();
            if thread::current().name() == Some("gpu-copier") {
                self.0.wait();
                self.0.wait();
            }
            bytes
        }
    }

    let rig = Rig::simulated(Gpu::builder()).await;
    let spy = Spy::default();
    let gate = Arc::new(Barrier::new(2));
    let mut buffer = rig.queue.alloc_zeroed::<u8>(1).await?;
    let value = Gated(Arc::clone(&gate), spy.on(1));
    let mut upload = Box::pin(rig.queue.upload_owned_into(value, &mut buffer));
    assert_pending(&mut upload);
    gate.wait();
    rig.fault();
    assert_error(rig.gpu.check_health().await, Faulted, "");
    // The transfer has failed, and only waits for the copier to let go.
    assert_pending(&mut upload);
    gate.wait();
    rig.settle().await;
    drop(upload);
    eventually(1, || spy.drops.count()).await;
    assert_eq!(spy.drops.threads(), ["gpu-cleanup"]);
    Ok(())
}

/// A source whose reads on a copier wait while a lock is held.
struct Stalling(Arc<RwLock<()>>, Spied);

impl AsRef<[u8]> for Stalling {
    fn as_ref(&self) -> &[u8] {
        let bytes = self.1.as_ref();
        if thread::current().name() == Some("gpu-copier") {
            drop(self.0.read());
        }
        bytes
    }
}

#[tokio::test]
#[allow(clippy::await_holding_lock, reason = "that is the stall")]
async fn a_shutdown_waits_for_a_source_that_stalls() -> Result<()> {
    let rig = Rig::new().await;
    let spy = Spy::default();
    let gate = Arc::<RwLock<()>>::default();
    let stall = gate.write().unwrap();
    let queue = rig.queue.clone();
    let source = Stalling(gate.clone(), spy.on(MIB));
    let upload = tokio::spawn(async move { queue.upload_owned(source).await.map(drop) });
    eventually(1, || spy.pieces()).await;
    // A shutdown gives up on a transfer that nobody polls after one second of real time.
    let shutdown = rig.gpu.shutdown(PATIENCE);
    assert!(
        tokio::time::timeout(Duration::from_millis(1200), shutdown)
            .await
            .is_err()
    );
    drop(stall);
    Ok(promptly(upload).await.unwrap()?)
}

#[tokio::test]
#[allow(clippy::await_holding_lock, reason = "that is the stall")]
async fn a_fault_reaches_a_transfer_behind_one_that_stalls() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder().copy_threads(1)).await;
    let spy = Spy::default();
    let gate = Arc::<RwLock<()>>::default();
    let _stall = gate.write().unwrap();
    let mut stalled = Box::pin(rig.queue.upload_owned(Stalling(gate.clone(), spy.on(MIB))));
    assert_pending(&mut stalled);
    eventually(1, || spy.pieces()).await;
    let mut behind = Box::pin(rig.queue.upload_owned(vec![1_u8; MIB]));
    assert_pending(&mut behind);
    rig.fault();
    assert_error(rig.gpu.check_health().await, Faulted, "");
    assert_eq!(promptly(behind).await.unwrap_err().error.kind(), Faulted);
    Ok(())
}

#[tokio::test]
async fn uploads_that_nobody_polls_lose_their_staging_and_are_still_right() -> Result<()> {
    let rig = two_threads().await;
    let sent = Arc::<[u8]>::from(noise(5 * MIB));
    let mut sleeping = [(); 8].map(|()| Box::pin(rig.queue.upload_owned(Arc::clone(&sent))));
    sleeping.iter_mut().for_each(assert_pending);
    assert_usable(&rig).await?;
    for upload in sleeping {
        let (buffer, _) = promptly(upload).await?;
        assert!(promptly(rig.queue.download(&buffer)).await? == *sent);
    }
    Ok(())
}
