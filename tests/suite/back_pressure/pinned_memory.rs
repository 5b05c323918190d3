//! How the pinned pool grows, and what its buffers are good for.

use cuda_await::ErrorKind::{Busy, Faulted, InvalidInput};
use cuda_await::sim::Simulator;
use cuda_await::{Gpu, HostBuffer, Result};

use crate::rig::*;

const MIB: usize = 1 << 20;
const PAGE: usize = 4096;

async fn take(rig: &Rig, count: usize, bytes: usize) -> Result<Vec<HostBuffer<u8>>> {
    futures::future::try_join_all((0..count).map(|_| rig.gpu.host_buffer(bytes))).await
}

fn pinned(rig: &Rig) -> usize {
    rig.gpu.stats().pinned_reserved_bytes
}

#[tokio::test]
async fn an_idle_block_serves_requests_of_any_size() -> Result<()> {
    let rig = Rig::new().await;
    drop(take(&rig, 1, 32 * MIB).await?);
    let before = pinned(&rig);
    for (count, bytes) in [(32, MIB), (2, 16 * MIB), (100, 256), (1, 32 * MIB)] {
        let _buffers = take(&rig, count, bytes).await?;
        assert_eq!(pinned(&rig), before, "{count} of {bytes}");
    }
    Ok(())
}

#[tokio::test]
async fn a_small_request_leaves_a_large_block_to_a_large_one() -> Result<()> {
    let rig = Rig::new().await;
    drop((
        take(&rig, 1, 24 * MIB).await?,
        take(&rig, 1, 8 * MIB).await?,
    ));
    let before = pinned(&rig);
    let _buffers = (take(&rig, 1, MIB).await?, take(&rig, 1, 24 * MIB).await?);
    assert_eq!(pinned(&rig), before);
    Ok(())
}

#[tokio::test]
async fn a_mix_of_large_sizes_settles() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder().pinned_limit(64 * MIB)).await;
    let round = async || {
        for mib in [17, 30, 9, 24, 40, 20, 33] {
            let _both = (
                take(&rig, 1, mib * MIB).await?,
                take(&rig, 1, 18 * MIB).await?,
            );
        }
        Ok::<_, cuda_await::Error>(rig.calls("cuMemHostAlloc"))
    };
    round().await?;
    assert_eq!(round().await?, round().await?);
    Ok(())
}

/// On a GPU, this needs a driver with the virtual memory calls for the host.
#[tokio::test]
async fn growing_and_trimming_wait_for_no_work_and_pause_none() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let before = pinned(&rig);
    let hold = rig.hold_watched(&rig.queue).await;
    let resize = async {
        drop(take(&rig, 1, 16 * MIB).await?);
        assert!(pinned(&rig) >= before + 16 * MIB);
        rig.gpu.trim().await
    };
    let launch = async {
        loop {
            other.try_submit(|s| rig.kernels.empty(s))?.await?;
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        resized = promptly(resize) => resized?,
        refused = launch => return refused,
    }
    assert!(pinned(&rig) <= before);
    rig.release(hold).await;
    Ok(())
}

#[tokio::test]
async fn the_reserve_is_pinned_at_the_start_and_kept_until_a_shutdown() -> Result<()> {
    let rig = Rig::with(Gpu::builder().pinned_reserve(24 * MIB)).await;
    for _ in 0..2 {
        let before = pinned(&rig);
        drop(take(&rig, 1, 24 * MIB).await?);
        drop(take(&rig, 6, 4 * MIB).await?);
        assert_eq!(pinned(&rig), before);
        rig.gpu.trim().await?;
    }
    rig.gpu.shutdown(PATIENCE).await;
    assert!(pinned(&rig) < 24 * MIB);
    Ok(())
}

#[tokio::test]
async fn a_reserve_above_the_limit_is_refused() {
    for reserve in [MIB + 1, usize::MAX] {
        let builder = Gpu::builder().pinned_reserve(reserve).pinned_limit(MIB);
        let opened = builder.simulated(&Simulator::new()).await;
        assert_error(opened, InvalidInput, "above the limit");
    }
}

#[tokio::test]
async fn buffers_of_a_page_or_more_start_on_one() -> Result<()> {
    let rig = Rig::new().await;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut live = Vec::new();
    for _ in 0..200 {
        let lengths = (rng.usize(1..PAGE), PAGE + rng.usize(..3) * 1000);
        let (small, large): (HostBuffer<u8>, HostBuffer<u8>) =
            rig.gpu.host_buffers(lengths).await?;
        assert!(large.try_read()?.as_ptr().addr().is_multiple_of(PAGE));
        live.extend([small, large]);
        live.swap_remove(rng.usize(..live.len()));
    }
    drop(live);
    assert_eq!(rig.gpu.stats().pinned_bytes, 0);
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs a file system that enforces O_DIRECT"]
async fn a_file_is_read_into_a_buffer_with_o_direct() -> anyhow::Result<()> {
    use std::os::unix::fs::FileExt;

    let contents = noise(2 * PAGE);
    let (_path, direct) = direct::direct_file(&contents);
    let rig = Rig::new().await;
    let _small = take(&rig, 1, 1).await?;
    let mut host = rig.gpu.host_buffer(contents.len()).await?;
    direct.read_exact_at(host.try_write()?, 0)?;
    let x = rig.queue.run(|s| s.upload(&host)).await?;
    assert!(rig.queue.download(&x).await? == contents);
    Ok(())
}

#[tokio::test]
async fn bytes_share_a_buffers_memory_until_their_last_clone() -> Result<()> {
    let rig = Rig::new().await;
    let mut host = rig.gpu.host_buffer::<u16>(128).await?;
    rig.queue.run(|s| s.fill(&mut host, 0x6161)).await?;
    let part = host.split_off(126)?;
    let start = part.try_read()?.as_ptr().addr();
    let bytes = part.into_bytes()?;
    assert_eq!((&bytes[..], bytes.as_ptr().addr()), (&b"aaaa"[..], start));

    let last = bytes.slice(1..);
    drop((host, bytes));
    assert_eq!(rig.gpu.stats().pinned_bytes, 256);
    drop(last);
    assert_eq!(rig.gpu.stats().pinned_bytes, 0);
    assert!(rig.gpu.host_buffer::<u8>(0).await?.into_bytes()?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_buffer_becomes_bytes_while_it_is_read_but_not_while_it_is_written() -> Result<()> {
    let rig = Rig::new().await;
    let (source, mut target): (HostBuffer<u8>, HostBuffer<u8>) =
        rig.gpu.host_buffers((256, 256)).await?;
    let hold = rig.hold(&rig.queue).await;
    std::mem::forget(rig.queue.try_submit(|s| s.copy(&source, &mut target))?);
    drop(source.into_bytes()?);
    assert_eq!(rig.gpu.stats().pinned_bytes, 512);
    let refused = target.into_bytes().unwrap_err();
    assert_eq!(refused.error.kind(), Busy);

    drop(hold);
    promptly(refused.value.read()).await?;
    assert_eq!(refused.value.into_bytes()?.len(), 256);
    Ok(())
}

#[tokio::test]
async fn what_a_fault_left_unfinished_never_becomes_bytes() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let mut host = rig.gpu.host_buffer::<u8>(1).await?;
    let _hold = rig.hold(&rig.queue).await;
    let work = rig.queue.try_submit(|s| s.fill(&mut host, 1))?;
    rig.fault();
    assert_error(promptly(work).await, Faulted, "");
    assert_eq!(host.into_bytes().unwrap_err().error.kind(), Faulted);
    Ok(())
}

#[tokio::test]
async fn buffers_of_one_size_pin_little_more_than_they_take() -> Result<()> {
    for (count, mib) in [(7, 17), (20, 5)] {
        let rig = Rig::new().await;
        let before = pinned(&rig);
        let _buffers = take(&rig, count, mib * MIB).await?;
        assert_eq!((pinned(&rig) - before) / MIB, count * mib);
    }
    Ok(())
}
