//! Parts of a buffer share its storage, and are ordered apart.

use cuda_await::ErrorKind::{Busy, Faulted};
use cuda_await::{Gpu, Result};

use crate::rig::kernels::one;
use crate::rig::*;

#[tokio::test]
async fn parts_tile_their_buffer_and_copy_nothing() -> Result<()> {
    let rig = Rig::new().await;
    let whole = rig.queue.upload(&[0_u32, 1, 2, 3, 4, 5, 6, 7]).await?;
    let start = whole.address();
    let mut front = whole;
    let mut parts = front.split_off(2)?.into_chunks(2)?;
    let first = front.split_off(0)?;
    let last = parts[2].split_off(2)?;
    assert!(front.is_empty() && last.is_empty());
    parts.insert(0, first);
    assert_eq!(rig.gpu.stats().device_bytes, 32);

    rig.queue.run(|s| s.fill(&mut parts[1], 9)).await?;
    let expected = [[0, 1], [9, 9], [4, 5], [6, 7]];
    for ((part, expected), index) in parts.iter().zip(expected).zip(0..) {
        assert_eq!(part.address(), start + 8 * index);
        assert_eq!(rig.queue.download(part).await?, expected);
    }
    Ok(())
}

#[tokio::test]
async fn work_on_one_device_part_does_not_wait_for_another() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let kernels = &rig.kernels;
    let mut front = rig.queue.upload(&[1, 2]).await?;
    let mut back = front.split_off(1)?;
    let hold = rig.hold_watched(&rig.queue).await;
    let held = rig
        .queue
        .try_submit(|s| kernels.add(s, &mut front, 1, 10))?;
    let free = other.run(|s| {
        kernels.add(s, &mut back, 1, 20)?;
        kernels.sum(s, &back, 1)
    });
    assert_eq!(promptly(free).await?, 22);

    let behind = other.try_submit(|s| kernels.sum(s, &front, 1))?;
    rig.release(hold).await;
    assert_eq!(futures::try_join!(held, behind)?.1, 11);
    Ok(())
}

#[tokio::test]
async fn a_forgotten_future_leaves_only_its_own_host_part_busy() -> Result<()> {
    let rig = Rig::new().await;
    let x = rig.queue.upload(&[7_u32, 8]).await?;
    let mut parts = rig.gpu.host_buffer(6).await?.into_chunks(2)?;
    let hold = rig.hold(&rig.queue).await;
    std::mem::forget(rig.queue.try_submit(|s| s.download(&x, &mut parts[1]))?);
    parts[0].try_write()?.fill(1);
    parts[2].try_write()?.fill(2);
    assert_error(parts[1].try_read(), Busy, "");

    drop(hold);
    for (part, expected) in parts.iter().zip([[1, 1], [7, 8], [2, 2]]) {
        assert_eq!(promptly(part.read()).await?, expected);
    }
    Ok(())
}

#[tokio::test]
async fn parts_and_casts_wait_for_earlier_work_on_the_whole() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let mut x = rig.queue.upload(&[1_u32, 2]).await?;
    let mut host = rig.gpu.host_buffer::<u32>(2).await?;
    let hold = rig.hold(&rig.queue).await;
    drop(rig.queue.try_submit(|s| {
        rig.kernels.add(s, &mut x, 2, 10)?;
        s.copy(&x, &mut host)
    })?);

    let back = x.split_off(1)?;
    let host_back = host.split_off(1)?.cast::<i32>()?;
    assert_error(host.try_read(), Busy, "");
    assert_error(host_back.try_read(), Busy, "");
    let mut sum = other.try_submit(|s| rig.kernels.sum(s, &back, 1))?;
    rig.settle().await;
    assert_pending(&mut sum);
    drop(hold);
    assert_eq!((sum.await?, host_back.read().await?), (12, &[12][..]));
    Ok(())
}

#[tokio::test]
async fn storage_is_freed_after_the_last_part_and_its_cancelled_work() -> Result<()> {
    let rig = Rig::new().await;
    let in_use = || (rig.gpu.stats().device_bytes, rig.gpu.stats().pinned_bytes);
    for work_comes_first in [false, true] {
        let mut x = rig.queue.alloc_zeroed::<u8>(1024).await?;
        let mut host = rig.gpu.host_buffer::<u8>(1024).await?;
        let hold = rig.hold(&rig.queue).await;
        if work_comes_first {
            drop(rig.queue.try_submit(|s| s.copy(&x, &mut host))?);
        }
        let back = x.split_off(1000)?;
        let mut host_back = host.split_off(1000)?;
        drop((x, host));
        rig.settle().await;
        assert_eq!(in_use(), (1024, 1024));
        if !work_comes_first {
            drop(rig.queue.try_submit(|s| s.copy(&back, &mut host_back))?);
        }
        drop((back, host_back));
        rig.settle().await;
        assert_eq!(in_use(), (1024, 1024));
        drop(hold);
        eventually((0, 0), in_use).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_fault_leaks_the_storage_of_busy_parts_once() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let mut x = rig.queue.alloc_zeroed::<u8>(1024).await?.into_chunks(256)?;
    let mut host = rig.gpu.host_buffer::<u8>(512).await?.into_chunks(256)?;
    let _hold = rig.hold(&rig.queue).await;
    let work = rig.queue.try_submit(|s| {
        s.fill(&mut x[1], 1)?;
        s.copy(&x[0], &mut host[0])
    })?;
    rig.fault();
    assert_error(promptly(work).await, Faulted, "");
    assert_error(host[0].try_read(), Faulted, "");
    assert_error(host[0].split_off(1)?.try_read(), Faulted, "");

    drop((x, host));
    rig.settle().await;
    let stats = rig.gpu.stats();
    assert_eq!(stats.leaked_bytes, 1024 + 512);
    assert_eq!((stats.device_bytes, stats.pinned_bytes), (1024, 512));
    Ok(())
}

#[tokio::test]
async fn one_launch_takes_both_halves_of_a_view() -> Result<()> {
    let rig = Rig::new().await;
    let mut x = rig.queue.upload(&[9_u32, 1, 2, 3, 0, 9]).await?;
    let summed = rig.queue.run(|s| {
        let mut inner = x.slice_mut(1..5)?;
        let (values, mut total) = inner.split_at_mut(3)?;
        // SAFETY: it reads three values and writes one.
        unsafe { s.launch(&rig.kernels.sum, one(), (&values, 3_u32, &mut total)) }
    });
    summed.await?;
    assert_eq!(rig.queue.download(&x).await?, [9, 1, 2, 3, 6, 9]);
    Ok(())
}

#[tokio::test]
async fn a_range_is_copied_within_a_buffer_or_view() -> Result<()> {
    let rig = Rig::new().await;
    let mut x = rig.queue.upload(&[0_u32, 1, 2, 3, 4, 5]).await?;
    let mut host = rig.gpu.host_buffer(6).await?;
    let copied = rig.queue.run(|s| {
        s.copy_within(&mut x, ..2, 2)?;
        s.copy_within(&mut x.slice_mut(3..)?, 2.., 0)?;
        s.copy_within(&mut x, 6.., 6)?;
        s.copy(&x, &mut host)?;
        s.copy_within(&mut host, 3..5, 1)
    });
    copied.await?;
    assert_eq!(rig.queue.download(&x).await?, [0, 1, 0, 5, 4, 5]);
    assert_eq!(host.try_read()?, [0, 5, 4, 5, 4, 5]);
    Ok(())
}

#[tokio::test]
async fn casts_keep_the_bytes() -> Result<()> {
    let rig = Rig::new().await;
    let mut bytes = rig.queue.alloc_zeroed::<u32>(3).await?.cast::<u8>()?;
    let filled = rig.queue.run(|s| {
        s.fill(&mut bytes.slice_mut(8..)?.cast::<u32>()?, 0x0808_0707)?;
        // An array of bytes may start anywhere.
        s.fill(&mut bytes.slice_mut(1..5)?.cast()?, [1_u8, 2, 3, 4])
    });
    filled.await?;
    let halves = rig
        .queue
        .download(&bytes.slice(8..)?.cast::<u16>()?)
        .await?;
    assert_eq!(halves, [0x0707, 0x0808]);

    let mut host = rig.gpu.host_buffer::<u8>(12).await?;
    rig.queue.run(|s| s.copy(&bytes, &mut host)).await?;
    let expected = [[0, 1, 2, 3], [4, 0, 0, 0], [7, 7, 8, 8]];
    assert_eq!(host.cast::<[u8; 4]>()?.try_read()?, expected);
    Ok(())
}
