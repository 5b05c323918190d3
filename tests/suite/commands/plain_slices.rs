//! Whole requests in one closure, from plain memory and back.

use cuda_await::ErrorKind::{Full, InvalidInput, OutOfMemory};
use cuda_await::{Gpu, Result};
use futures::future::try_join_all;

use crate::rig::*;

const MIB: usize = 1 << 20;

#[tokio::test]
async fn a_slice_of_any_size_up_to_the_limit_goes_there_and_back() -> Result<()> {
    let rig = Rig::new().await;
    for len in [0, 1, 255, 4097, 256 << 10, MIB] {
        let input = noise(len);
        let output = rig
            .queue
            .run(|s| s.download_vec(&s.upload(&input)?))
            .await?;
        assert!(output == input, "{len}");
    }
    let parts = rig.queue.run(|s| {
        let (array, slice) = (s.upload(&[1_u16, 2, 3])?, s.upload(&[4.0_f64, 5.0][1..])?);
        Ok((s.download_vec(&array.slice(1..)?)?, s.download_vec(&slice)?))
    });
    assert_eq!(parts.await?, (vec![2, 3], vec![5.0]));
    Ok(())
}

#[tokio::test]
async fn a_slice_is_copied_at_once_and_stays_unborrowed() -> Result<()> {
    let rig = Rig::new().await;
    let hold = rig.hold_watched(&rig.queue).await;
    let mut input = vec![1_u32; 100];
    let work = rig
        .queue
        .submit(|s| s.download_vec(&s.upload(&input)?))
        .await?;
    input.fill(2);
    rig.release(hold).await;
    assert_eq!(work.await?, [1; 100]);
    Ok(())
}

#[tokio::test]
async fn a_larger_slice_or_a_capture_is_told_which_call_to_use() -> Result<()> {
    let rig = Rig::new().await;
    let input = noise(MIB + 1);
    assert_error(
        rig.queue.run(|s| s.upload(&input)).await,
        InvalidInput,
        "`Queue::upload`",
    );
    let large = rig.queue.upload(&input).await?;
    assert_error(
        rig.queue.run(|s| s.download_vec(&large)).await,
        InvalidInput,
        "`Queue::download`",
    );
    assert_error(
        rig.queue.capture(|s| s.upload(&[1_u8]).map(drop)).await,
        InvalidInput,
        "`HostBuffer`",
    );
    rig.assert_usable().await
}

#[tokio::test]
async fn room_bounds_the_pinned_memory_of_slices_and_of_results_that_nobody_takes() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let pinned = || rig.gpu.stats().pinned_reserved_bytes;
    let (before, input) = (pinned(), noise(200 << 10));
    let mut results = Vec::new();
    for _ in 0..8 {
        let hold = rig.hold(&rig.queue).await;
        let request = || rig.queue.try_submit(|s| s.download_vec(&s.upload(&input)?));
        results.extend(std::iter::from_fn(|| request().ok()));
        assert_error(request(), Full, "no room");
        drop(hold);
        rig.queue.fence().await?;
        assert!(pinned() <= before + 40 * MIB);
    }
    assert!(results.len() * input.len() > 40 * MIB);
    assert!(try_join_all(results).await?.iter().all(|it| *it == input));
    for _ in 0..4 {
        rig.sim()
            .advance(std::time::Duration::from_millis(500))
            .await;
    }
    assert_eq!(pinned(), before);
    Ok(())
}

#[tokio::test]
async fn a_budget_counts_buffers_that_are_not_zeroed() -> Result<()> {
    let rig = Rig::new().await;
    let grant = rig.gpu.memory_budget(1000)?.reserve(1000).await?;
    let queue = rig.queue.charged_to(&grant);
    // SAFETY: nothing reads the elements.
    let allocate = |len| queue.run(move |s| unsafe { s.alloc_uninit::<u8>(len) });
    let _first = allocate(600).await?;
    assert_error(
        allocate(401).await,
        OutOfMemory,
        "only 400 of the grant's 1000 bytes",
    );
    assert!(rig.calls("cuMemsetAsync").is_none_or(|fills| fills == 0));
    Ok(())
}

#[tokio::test]
async fn a_small_upload_and_a_small_download_each_take_one_submission() -> Result<()> {
    let rig = Rig::new().await;
    let input = noise(256 << 10);
    assert!(rig.queue.download(&rig.queue.upload(&input).await?).await? == input);
    assert_eq!(rig.queue.stats().completed, 2);
    Ok(())
}
