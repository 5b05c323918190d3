//! Memory that the crate keeps alive, but does not order or does not own.

use cuda_await::ErrorKind::{Faulted, Shutdown};
use cuda_await::{DeviceBuffer, Gpu, Result};

use crate::rig::*;

/// Adopts a buffer of the crate's own, which stands in for another library's.
async fn adopted(rig: &Rig, values: &[u32], drops: &Drops) -> Result<DeviceBuffer<u32>> {
    let theirs = rig.queue.upload(values).await?;
    let address = theirs.address();
    let owner = (theirs, drops.token());
    // SAFETY: the owner has the values, and nothing else uses them.
    Ok(unsafe { rig.gpu.adopt_raw_memory(address, values.len(), owner) }?)
}

#[tokio::test]
async fn unordered_work_neither_waits_nor_is_waited_for() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let kernels = &rig.kernels;
    let cache = rig.queue.upload(&[1, 2, 3, 4]).await?;
    // SAFETY: the two queues use different elements.
    let (mut held, mut free) = unsafe { (cache.unordered(), cache.unordered()) };
    let hold = rig.hold_watched(&rig.queue).await;
    let behind = rig.queue.try_submit(|s| {
        // Like a kernel with a block table, it is given all and touches only some.
        kernels.sum(s, &held, 1)?;
        kernels.add(s, &mut held.slice_mut(..1)?, 1, 10)?;
        kernels.sum(s, &cache.slice(1..2)?, 1)
    })?;
    let written = other.run(|s| {
        kernels.add(s, &mut free.slice_mut(2..)?, 2, 20)?;
        kernels.sum(s, &cache.slice(2..)?, 2)
    });
    assert_eq!(promptly(written).await?, 47);
    rig.release(hold).await;
    assert_eq!(behind.await?, 2);
    assert_eq!(other.download(&cache).await?, [11, 2, 23, 24]);
    Ok(())
}

#[tokio::test]
async fn unordered_work_keeps_its_memory_when_cancelled_or_forgotten() -> Result<()> {
    let rig = Rig::new().await;
    for lose in [drop, std::mem::forget] {
        let cache = rig.queue.alloc_zeroed::<u8>(1024).await?;
        let hold = rig.hold(&rig.queue).await;
        // SAFETY: nothing else uses it.
        let mut view = unsafe { cache.unordered() };
        lose(rig.queue.try_submit(|s| s.fill(&mut view, 1))?);
        drop(cache);
        rig.settle().await;
        assert_eq!(rig.gpu.stats().device_bytes, 1024);
        drop(hold);
        eventually(0, || rig.gpu.stats().device_bytes).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_graph_keeps_the_memory_of_an_unordered_view() -> Result<()> {
    let rig = Rig::new().await;
    let cache = rig.queue.alloc_zeroed::<u8>(1024).await?;
    // SAFETY: nothing else uses it.
    let mut view = unsafe { cache.unordered() };
    let graph = rig.queue.capture(|s| s.fill(&mut view, 1)).await?;
    drop(cache);
    rig.queue.run(|s| s.replay(&graph)).await?;
    assert_eq!(rig.gpu.stats().device_bytes, 1024);
    drop(graph);
    eventually(0, || rig.gpu.stats().device_bytes).await;
    Ok(())
}

#[tokio::test]
async fn adopted_memory_is_a_buffer_like_any_other() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let drops = Drops::default();
    let mut x = adopted(&rig, &[1, 2, 3], &drops).await?;
    assert_eq!(x.slice(2..)?.address(), x.address() + 8);
    let hold = rig.hold(&rig.queue).await;
    drop(
        rig.queue
            .try_submit(|s| rig.kernels.add(s, &mut x, 3, 10))?,
    );
    let sum = other.try_submit(|s| rig.kernels.sum(s, &x, 3))?;
    drop(hold);
    assert_eq!((sum.await?, drops.count()), (36, 0));

    drop((x, adopted(&rig, &[], &drops).await?));
    eventually((2, 0), || (drops.count(), rig.gpu.stats().device_bytes)).await;
    Ok(())
}

#[tokio::test]
async fn an_owner_drops_off_the_workers_after_the_last_part_and_its_work() -> Result<()> {
    let rig = Rig::new().await;
    for lose in [drop, std::mem::forget] {
        let drops = Drops::default();
        let mut front = adopted(&rig, &[1, 2], &drops).await?;
        let mut back = front.split_off(1)?;
        let hold = rig.hold(&rig.queue).await;
        lose(rig.queue.try_submit(|s| s.fill(&mut back, 7))?);
        drop((front, back));
        rig.settle().await;
        assert_eq!(drops.count(), 0);
        drop(hold);
        eventually(vec!["gpu-cleanup".to_owned()], || drops.threads()).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_fault_leaks_unordered_memory_and_owners_that_are_in_use() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let busy = Drops::default();
    let idle = Drops::default();
    let mut x = adopted(&rig, &[1], &busy).await?;
    let unused = adopted(&rig, &[1], &idle).await?;
    let cache = rig.queue.alloc_zeroed::<u8>(1024).await?;
    let _hold = rig.hold(&rig.queue).await;
    let work = rig.queue.try_submit(|s| {
        s.fill(&mut x, 1)?;
        // SAFETY: nothing else uses it.
        s.fill(&mut unsafe { cache.unordered() }, 1)
    })?;
    rig.fault();
    assert_error(promptly(work).await, Faulted, "");
    drop((x, unused, cache));
    rig.settle().await;
    let stats = rig.gpu.stats();
    assert_eq!((stats.leaked_bytes, stats.leaked_values), (4 + 1024, 1));
    assert_eq!((busy.count(), idle.count()), (0, 1));
    Ok(())
}

#[tokio::test]
async fn a_bad_address_or_length_gives_the_owner_back() -> Result<()> {
    let rig = Rig::new().await;
    let x = rig.queue.upload(&[1_u32, 2]).await?;
    let pinned = rig.gpu.host_buffer::<u32>(1).await?;
    let pageable = [0_u32];
    // SAFETY: each is refused.
    let adopt = |address, len| unsafe { rig.gpu.adopt_raw_memory::<u32, _>(address, len, 7) };
    for (address, len, words) in [
        (x.address() + 1, 1, "aligned"),
        (x.address(), usize::MAX, "overflows"),
        (x.address(), 1 << 58, "device memory"),
        (0, 1, "device memory"),
        (u64::MAX - 3, 2, "device memory"),
        (pageable.as_ptr() as u64, 1, "device memory"),
        (pinned.address(), 1, "device memory"),
    ] {
        println!("{len} elements at {address:#x}");
        assert_eq!(given_back(adopt(address, len), words), 7);
    }
    rig.gpu.shutdown(PATIENCE).await;
    assert_eq!(adopt(x.address(), 2).unwrap_err().error.kind(), Shutdown);
    Ok(())
}

/// Copies through adopted pinned memory in both directions, and has a kernel use it.
async fn exercise(rig: &Rig, mut host: cuda_await::HostBuffer<u32>, drops: &Drops) -> Result<()> {
    let len = host.len();
    host.write().await?.fill(1);
    let back = rig.queue.run(|s| {
        let mut x = s.upload(&host)?;
        rig.kernels.add(s, &mut x, len, 2)?;
        s.download(&x, &mut host)
    });
    assert!(back.await?.iter().all(|&value| value == 3));

    let before = drops.count();
    let hold = rig.hold(&rig.queue).await;
    let total = rig.queue.try_submit(|s| {
        rig.kernels.add(s, &mut host, len, 4)?;
        rig.kernels.sum(s, &host, len)
    })?;
    assert_error(
        host.try_read(),
        cuda_await::ErrorKind::Busy,
        "using the buffer",
    );
    drop(host);
    rig.settle().await;
    assert_eq!(drops.count(), before);
    drop(hold);
    assert_eq!(total.await?, 7 * len as u32);
    eventually(before + 1, || drops.count()).await;
    Ok(())
}

#[tokio::test]
async fn adopted_pinned_memory_is_a_host_buffer_whose_owner_outlives_its_work() -> Result<()> {
    let (rig, drops) = (Rig::new().await, Drops::default());
    let mut theirs = rig.gpu.host_buffer::<u32>(1000).await?;
    let start = theirs.try_write()?[1..].as_mut_ptr();
    // SAFETY: the owner has these elements, and nothing else uses them.
    let host = unsafe {
        rig.gpu
            .adopt_raw_host_memory(start, 999, (theirs, drops.token()))
    }?;
    assert_eq!(rig.gpu.stats().device_bytes, 0);
    exercise(&rig, host, &drops).await
}

#[tokio::test]
async fn memory_that_is_not_all_pinned_is_refused_and_its_owner_given_back() -> Result<()> {
    let rig = Rig::new().await;
    let mut pageable = vec![7_u32; 1024];
    let mut pinned = rig.gpu.host_buffer::<u32>(1024).await?;
    let pinned = pinned.try_write()?.as_mut_ptr();
    let on_device = rig.queue.upload(&pageable).await?;
    for (start, len, words) in [
        (pageable.as_mut_ptr(), 1024, "pinned memory"),
        (on_device.address() as *mut u32, 1024, "pinned memory"),
        (std::ptr::null_mut(), 1, "pinned memory"),
        (pinned, 1 << 32, "pinned memory"),
        (pinned, usize::MAX, "overflows"),
        (pinned.wrapping_byte_add(1), 1, "not aligned"),
    ] {
        // SAFETY: each is refused.
        let adopted = unsafe { rig.gpu.adopt_raw_host_memory(start, len, "owner") };
        assert_eq!(given_back(adopted, words), "owner");
    }
    rig.assert_usable().await
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn memory_that_other_code_pinned_or_registered_can_be_adopted() -> Result<()> {
    use cudarc::driver::{result, sys};
    const LEN: usize = 1 << 16;
    let (rig, drops) = (Rig::real().await, Drops::default());
    rig.gpu.context()?.bind_to_thread()?;
    // SAFETY: neither is ever freed, and each has `LEN` zeroed elements.
    unsafe {
        let allocated = result::malloc_host(4 * LEN, 0)?.cast::<u32>();
        allocated.write_bytes(0, LEN);
        let registered = vec![0_u32; LEN].leak().as_mut_ptr();
        sys::cuMemHostRegister_v2(registered.cast(), 4 * LEN, 0).result()?;
        for start in [allocated, registered] {
            given_back(
                rig.gpu.adopt_raw_host_memory(start, 1 << 28, ()),
                "pinned memory",
            );
            exercise(
                &rig,
                rig.gpu
                    .adopt_raw_host_memory(start.add(1), LEN - 1, drops.token())?,
                &drops,
            )
            .await?;
        }
    }
    Ok(())
}
