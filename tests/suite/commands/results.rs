//! Kernels, copies and fills give the right numbers.

use std::ops::Bound;
use std::sync::Arc;

use cuda_await::{ByValue, Gpu, HostBuffer, LaunchConfig, Owned, Result, Submission, WaitPolicy};

use crate::rig::kernels::{Line, PTX, one};
use crate::rig::*;

#[tokio::test]
async fn owned_and_borrowed_results_under_every_policy() -> Result<()> {
    for policy in [
        WaitPolicy::Adaptive,
        WaitPolicy::Spin,
        WaitPolicy::Sleep,
        WaitPolicy::Reactor,
    ] {
        let rig = Rig::with(Gpu::builder().wait_policy(policy)).await;
        let queue = &rig.queue;
        let kernels = &rig.kernels;
        let mut x = queue.upload(&[1, 2, 3]).await?;
        let mut host = rig.gpu.host_buffer(5).await?;
        for round in 1..=20 {
            let both = queue.run(|s| {
                kernels.add(s, &mut x, 3, 1)?;
                Ok((kernels.sum(s, &x, 3)?, s.download(&x, &mut host)?))
            });
            let (total, view) = both.await?;
            assert_eq!(
                (total, &*view),
                (6 + 3 * round, &[1 + round, 2 + round, 3 + round][..])
            );
        }
        assert_eq!(host.try_read()?, [21, 22, 23, 0, 0]);
    }
    Ok(())
}

#[tokio::test]
async fn payloads_keep_their_shape() -> Result<()> {
    let rig = Rig::new().await;
    let echo = |s: &_, value| rig.kernels.echo(s, value);
    let shaped = rig.queue.run(|s| {
        let nothing = None::<Owned<u8>>;
        Ok((
            [echo(s, 1)?, echo(s, 2)?],
            vec![echo(s, 3)?],
            Some(echo(s, 4)?),
            nothing,
            (Owned::new("five"), 6_usize),
        ))
    });
    assert_eq!(shaped.await?, ([1, 2], vec![3], Some(4), None, ("five", 6)));
    Ok(())
}

#[tokio::test]
async fn copies_go_in_every_direction_and_between_views() -> Result<()> {
    let rig = Rig::new().await;
    let (mut first, mut second): (HostBuffer<u16>, HostBuffer<u16>) =
        rig.gpu.host_buffers((4, 4)).await?;
    first.write().await?.copy_from_slice(&[1, 2, 3, 4]);
    let last = rig.queue.run(|s| {
        let a = s.upload(&first)?;
        let mut b = s.alloc_zeroed(6)?;
        let mut last = s.slot()?;
        s.copy(
            &a.slice(1..)?.slice(..=1)?,
            &mut b.slice_mut(2..)?.slice_mut(1..3)?,
        )?;
        s.copy(&b.slice(2..)?, &mut second)?;
        s.copy(&second, &mut first)?;
        s.copy(&Arc::new(a).slice(3..)?, &mut last)?;
        Ok(last)
    });
    assert_eq!(last.await?, 4);
    assert_eq!(first.try_read()?, [0, 2, 3, 0]);
    Ok(())
}

#[tokio::test]
async fn a_view_may_exclude_its_start() -> Result<()> {
    let rig = Rig::new().await;
    let buffer = rig.queue.upload(&[1, 2, 3, 4]).await?;
    let view = buffer.slice((Bound::Excluded(1), Bound::Unbounded))?;
    assert_eq!(rig.queue.download(&view).await?, [3, 4]);
    Ok(())
}

#[tokio::test]
async fn an_element_may_need_the_largest_alignment() -> Result<()> {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(256))]
    struct Aligned([u8; 256]);

    let rig = Rig::new().await;
    let _odd_sized = rig.gpu.host_buffer::<u8>(1).await?;
    let host = rig.gpu.host_buffer::<Aligned>(2).await?;
    assert!(host.try_read()?.as_ptr().is_aligned());
    Ok(())
}

#[tokio::test]
async fn a_fill_takes_any_element() -> Result<()> {
    async fn check<T: bytemuck::Pod + PartialEq>(rig: &Rig, value: T) -> Result<()> {
        let filled = rig.queue.run(|s| {
            let mut buffer = s.alloc_zeroed(70_002)?;
            s.fill(&mut buffer.slice_mut(1..70_001)?, value)?;
            Ok(buffer)
        });
        let mut expected = vec![value; 70_002];
        (expected[0], expected[70_001]) = (T::zeroed(), T::zeroed());
        assert!(
            rig.queue.download(&filled.await?).await? == expected,
            "{}",
            std::any::type_name::<T>()
        );
        Ok(())
    }
    let rig = Rig::new().await;
    check(&rig, 7_u8).await?;
    check(&rig, 0x0102_u16).await?;
    check(&rig, -1.5_f32).await?;
    check(&rig, std::f64::consts::PI).await?;
    check(&rig, u64::MAX).await?;
    check(&rig, [1_u8, 2, 3]).await?;
    check(&rig, [1_u16, 2, 3]).await
}

#[tokio::test]
async fn a_fill_takes_an_element_wider_than_a_launchs_arguments() -> Result<()> {
    let rig = Rig::new().await;
    let value: [u8; 5003] = std::array::from_fn(|index| (index % 251) as u8);
    for len in [1, 2, 300] {
        let mut buffer = rig.queue.alloc_zeroed(len + 2).await?;
        let fill = rig
            .queue
            .run(|s| s.fill(&mut buffer.slice_mut(1..=len)?, value));
        fill.await?;
        let expected = [vec![[0; 5003]], vec![value; len], vec![[0; 5003]]].concat();
        assert!(rig.queue.download(&buffer).await? == expected, "{len}");
    }
    Ok(())
}

#[tokio::test]
async fn slices_of_any_length_go_through_staging() -> Result<()> {
    let rig = Rig::new().await;
    // Elements of 3 bytes straddle the pieces, and the last length is above all staging.
    for len in [0, 1, 349_525, 349_526, 6_000_001] {
        let mut sent = vec![[0_u8; 3]; len];
        fastrand::Rng::with_seed(len as u64).fill(sent.as_flattened_mut());
        let buffer = rig.queue.upload(&sent).await?;
        assert!(rig.queue.download(&buffer).await?.as_flattened() == sent.as_flattened());
    }
    let mut buffer = rig.queue.upload(&[0; 5]).await?;
    let mut middle = [9; 3];
    rig.queue
        .upload_into(&[1, 2], &mut buffer.slice_mut(2..4)?)
        .await?;
    rig.queue
        .download_into(&buffer.slice(1..4)?, &mut middle)
        .await?;
    assert_eq!(middle, [0, 1, 2]);
    Ok(())
}

#[tokio::test]
async fn empty_buffers_and_closures_just_work() -> Result<()> {
    let rig = Rig::new().await;
    rig.queue.run(|_| Ok(())).await?;
    rig.queue.fence().await?;
    let mut host = rig.gpu.host_buffer::<u32>(0).await?;
    let nothing = rig.queue.run(|s| {
        let mut empty = s.alloc_zeroed::<u32>(0)?;
        s.fill(&mut empty, 1)?;
        rig.kernels.add(s, &mut empty, 0, 1)?;
        Ok((s.download(&empty, &mut host)?, s.slot::<()>()?))
    });
    assert_eq!(nothing.await?, (&mut [][..], ()));
    assert!(host.is_empty() && host.read().await?.is_empty());
    let units = rig.queue.upload(&[(); 3]).await?;
    assert_eq!(rig.queue.download(&units).await?.len(), 3);
    Ok(())
}

#[tokio::test]
async fn kernels_take_structs_views_and_shared_memory() -> Result<()> {
    let rig = Rig::new().await;
    let kernel = |name| rig.kernels.module.kernel(name);
    let evaluate = kernel("evaluate")?;
    let reverse = kernel("reverse")?;
    // More than the 48 KiB that a kernel gets without asking.
    let mut numbers: Vec<u32> = (0..15_001).collect();
    let mut x = rig.queue.upload(&numbers).await?;
    let y = rig.queue.run(|s| {
        let mut y = s.slot::<f32>()?;
        let config = LaunchConfig::new(1, 256);
        let line = Line {
            slope: 2.0,
            offset: 1.0,
            x: 3.0,
        };
        // SAFETY: the arguments are those of kernels.cu.
        unsafe {
            s.launch(&evaluate, one(), (ByValue(line), true, &mut y))?;
            s.launch(
                &reverse,
                config.with_shared_memory(60_000),
                (x.slice_mut(1..)?, 15_000_u32),
            )?;
        }
        Ok(y)
    });
    assert_eq!(y.await?, -7.0);
    numbers[1..].reverse();
    assert!(rig.queue.download(&x).await? == numbers);
    Ok(())
}

async fn assert_stores(rig: &Rig, module: cuda_await::Module) -> Result<()> {
    let mut kernels = rig.kernels.clone();
    kernels.store = module.kernel("store")?;
    drop(module);
    assert_eq!(rig.queue.run(move |s| kernels.echo(s, 5)).await?, 5);
    Ok(())
}

#[tokio::test]
async fn code_loads_however_it_was_saved() -> Result<()> {
    let rig = Rig::new().await;
    let source = include_str!("../rig/kernels.cu").replace("unsigned value)", "\\\nVALUE value)");
    let saved = |text: &str| {
        let utf16 = "\u{feff}".encode_utf16().chain(text.encode_utf16());
        [
            text.replace('\n', "\r\n").into_bytes(),
            format!("\u{feff}{text}").into_bytes(),
            format!("{text}\0").into_bytes(),
            utf16.flat_map(u16::to_le_bytes).collect(),
        ]
    };
    for ptx in saved(PTX) {
        assert_stores(&rig, rig.gpu.load(ptx).await?).await?;
    }
    for source in saved(&source) {
        assert_stores(
            &rig,
            rig.gpu.compile_with(source, &["-DVALUE=unsigned"]).await?,
        )
        .await?;
    }
    assert_stores(
        &rig,
        rig.gpu
            .load(include_bytes!("../rig/kernels.fatbin"))
            .await?,
    )
    .await
}

#[tokio::test]
async fn a_cubin_loads_on_its_own_architecture() -> Result<()> {
    let rig = Rig::new().await;
    let loaded = rig
        .gpu
        .load(include_bytes!("../rig/store.sm_90.cubin"))
        .await;
    match rig
        .gpu
        .context()
        .map(|context| context.compute_capability())
    {
        Ok(Ok((major, _))) if major != 9 => {
            assert_error(loaded, cuda_await::ErrorKind::Compile, "ship PTX")
        }
        _ => assert_stores(&rig, loaded?).await?,
    }
    Ok(())
}

#[tokio::test]
async fn pooled_memory_never_shows_earlier_data() -> Result<()> {
    let rig = Rig::new().await;
    let len = 3 << 20;
    let mut host = rig.gpu.host_buffer::<u8>(len).await?;
    host.try_write()?.fill(0xAB);
    let address = host.try_read()?.as_ptr();
    drop(host);
    let mut again = Box::pin(rig.gpu.host_buffer::<u8>(len));
    // It is zeroed a little at a time.
    assert_pending(&mut again);
    let host = again.await?;
    assert_eq!(host.try_read()?.as_ptr(), address);
    assert!(host.try_read()? == vec![0; len]);

    rig.queue.run(|s| rig.kernels.echo(s, 77)).await?;
    assert_eq!(rig.queue.run(|s| s.slot::<u32>()).await?, 0);
    Ok(())
}

#[tokio::test]
async fn earlier_slots_make_way_for_slots_of_another_size() -> Result<()> {
    async fn take<const BYTES: usize>(rig: &Rig, count: usize) -> Result<usize> {
        let slots = |s: &Submission| (0..count).map(|_| s.slot::<[u8; BYTES]>()).collect();
        Ok(rig.queue.run::<_, Vec<_>>(slots).await?.len())
    }

    let rig = Rig::new().await;
    // Each fills the reserve.
    assert_eq!(take::<4096>(&rig, 1024).await?, 1024);
    assert_eq!(take::<1024>(&rig, 4096).await?, 4096);
    assert_eq!(take::<4096>(&rig, 1024).await?, 1024);
    assert_eq!(take::<0>(&rig, 2).await?, 2);
    Ok(())
}

#[tokio::test]
async fn trimming_returns_idle_pinned_blocks() -> Result<()> {
    let rig = Rig::new().await;
    let reserved = || rig.gpu.stats().pinned_reserved_bytes;
    let before = reserved();
    let kept = rig.gpu.host_buffer::<u8>(1).await?;
    drop(rig.gpu.host_buffer::<u8>(9 << 20).await?);
    assert_eq!(reserved() - before, 17 << 20);
    rig.gpu.trim().await?;
    assert_eq!(reserved() - before, 8 << 20);
    assert_eq!(kept.try_read()?, [0]);
    assert_eq!(
        rig.queue.download(&rig.queue.upload(&[1]).await?).await?,
        [1]
    );
    Ok(())
}

#[tokio::test]
async fn trimming_returns_idle_device_memory() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    drop(rig.queue.upload(&[1]).await?);
    rig.gpu.trim().await?;
    assert_eq!(rig.sim().calls().get("cuMemPoolTrimTo"), Some(&1));
    Ok(())
}

/// The manual's recipe, whose kernel is taken from the page.
#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_filter_returns_only_its_hits_in_one_await() -> Result<()> {
    let mut sources = include_str!("../../../docs/recipes.md")
        .split("r#\"")
        .filter_map(|rest| rest.split_once("\"#"));
    let (source, _) = sources
        .find(|(source, _)| source.contains("void above"))
        .unwrap();
    let rig = Rig::real().await;
    let above = rig.gpu.compile(source).await?.kernel("above")?;
    let values = Vec::from_iter((0..100_000).map(|index| f32::from(index % 1000 == 7)));
    let x = rig.queue.upload(&values).await?;
    let mut hits = rig.gpu.host_buffer::<u32>(128).await?;
    let count = rig.queue.run(|s| {
        let (mut count, mut result) = (s.alloc_zeroed::<u32>(1)?, s.slot::<u32>()?);
        let arguments = (&x, x.len(), 0.5_f32, &mut count, &mut hits, 128_usize);
        // SAFETY: the kernel takes these types, and is told both lengths.
        unsafe {
            s.launch(
                &above,
                cuda_await::LaunchConfig::for_elements(x.len()),
                arguments,
            )
        }?;
        s.copy(&count, &mut result).map(|()| result)
    });
    let count = count.await? as usize;
    let mut found = hits.try_read()?[..count].to_vec();
    found.sort();
    assert_eq!(found, Vec::from_iter((7..100_000).step_by(1000)));
    Ok(())
}
