//! Each mistake gets an error that names it, and leaves the `Gpu` usable.

use cuda_await::ErrorKind::{Compile, Full, InvalidInput, Other, OutOfMemory, Unavailable};
use cuda_await::{Error, Gpu, HostBuffer, LaunchConfig, Result};

use crate::rig::kernels::{PTX, one};
use crate::rig::*;

#[tokio::test]
async fn a_missing_driver_or_device() {
    let error = Gpu::open(4096).await.unwrap_err();
    let names = |words| error.to_string().contains(words);
    assert_eq!(error.kind(), Unavailable);
    assert!(
        names("no CUDA device 4096") || (!on_gpu() && names("Gpu::simulated")),
        "{error}"
    );
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_missing_nvrtc() -> Result<()> {
    let rig = Rig::real().await;
    if child_role().is_none() {
        // The child inherits no library path, through which the tests find NVRTC.
        run_child(|| (), "no-library-path");
        return Ok(());
    }
    // SAFETY: it only opens the library.
    if unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        eprintln!("NVRTC is installed system-wide, so its absence cannot be staged");
        return rig.gpu.compile("__global__ void k() {}").await.map(drop);
    }
    assert_error(
        rig.gpu.compile("__global__ void k() {}").await,
        Unavailable,
        "NVRTC was not found",
    );
    rig.assert_usable().await
}

#[tokio::test]
async fn bad_code() -> Result<()> {
    let rig = Rig::new().await;
    let gpu = &rig.gpu;
    let log = |real, simulated| if on_gpu() { real } else { simulated };
    let cut = &PTX[..PTX.rfind('}').unwrap()];
    assert_error(
        gpu.load(cut).await,
        Compile,
        log("line", "unmatched braces"),
    );
    assert_error(gpu.load("not PTX").await, Compile, "loading a module");
    assert_error(gpu.load("").await, Compile, "is empty");
    assert_error(gpu.load("a\0b").await, Compile, "NUL at byte 1");
    let cubin = &include_bytes!("../rig/store.sm_90.cubin")[..];
    for image in [cubin, include_bytes!("../rig/kernels.fatbin")] {
        for len in [4, 15, 70, image.len() - 1] {
            assert_error(gpu.load(&image[..len]).await, Compile, "cut short");
        }
    }
    assert_error(
        gpu.compile_with("int a;", &["-D\0"]).await,
        InvalidInput,
        "NUL",
    );
    // The simulator does not parse CUDA C.
    if on_gpu() {
        let unclosed = "extern \"C\" __global__ void k() {";
        assert_error(gpu.compile(unclosed).await, Compile, "expected a \"}\"");
        let overloads = "__global__ void k() {} __global__ void k(int) {}";
        let overloaded = gpu.compile(overloads).await?;
        assert_error(overloaded.kernel("k"), InvalidInput, "extern \"C\"");
    }
    assert_error(
        rig.kernels.module.kernel("absent"),
        InvalidInput,
        "no kernel \"absent\"",
    );
    assert_error(
        rig.kernels.module.kernel("a\0\n"),
        InvalidInput,
        r#"no kernel "a\0\n""#,
    );
    rig.assert_usable().await
}

#[tokio::test]
async fn wrong_arguments_and_shapes() -> Result<()> {
    let rig = Rig::new().await;
    let store = &rig.kernels.store;
    let empty = &rig.kernels.empty;
    // SAFETY: no launch is accepted.
    let tried = rig.queue.run(|s| unsafe {
        let mut slot = s.slot::<u32>()?;
        let refused = |result, words| assert_error(result, InvalidInput, words);
        refused(
            s.launch(store, one(), (&mut slot,)),
            "\"store\": it takes 2 arguments, and was given 1",
        );
        refused(
            s.launch(store, one(), (&mut slot, 1_u64)),
            "argument 1 (counted from 0) must have 4 bytes, and u64 has 8",
        );
        refused(
            s.launch(empty, LaunchConfig::new(0, 1), ()),
            "grid is 0 x 1 x 1",
        );
        refused(
            s.launch(empty, LaunchConfig::new((1, 65_536), 1), ()),
            "grid is 1 x 65536",
        );
        refused(
            s.launch(empty, LaunchConfig::for_elements(usize::MAX), ()),
            "grid",
        );
        refused(
            s.launch(empty, LaunchConfig::new(1, 1025), ()),
            "block is 1025",
        );
        refused(
            s.launch(empty, LaunchConfig::new(1, (1, 1, 65)), ()),
            "block is 1 x 1 x 65",
        );
        refused(
            s.launch(empty, LaunchConfig::new(1, (32, 16, 3)), ()),
            "1536 threads",
        );
        refused(
            s.launch(empty, one().with_shared_memory(1 << 20), ()),
            "shared memory",
        );
        Ok(slot)
    });
    assert_eq!(tried.await?, 0);
    rig.assert_usable().await
}

#[tokio::test]
async fn wrong_lengths_and_sizes() -> Result<()> {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(512))]
    struct Overaligned([u8; 512]);

    let rig = Rig::with(Gpu::builder().pinned_limit(1024)).await;
    let gpu = &rig.gpu;
    let queue = &rig.queue;
    let mut three = queue.upload(&[1, 2, 3]).await?;
    let mut two = gpu.host_buffer(2).await?;
    assert_error(
        queue.run(|s| s.copy(&three, &mut two)).await,
        InvalidInput,
        "has 3 elements and the target 2",
    );
    assert_error(
        queue.run(|s| s.download(&three, &mut two)).await,
        InvalidInput,
        "only 2",
    );
    assert_error(
        queue.upload_into(&[1], &mut three).await,
        InvalidInput,
        "target 3",
    );
    assert_error(
        queue.download_into(&three, &mut [0; 4]).await,
        InvalidInput,
        "target 4",
    );
    assert_error(
        three.slice(2..4),
        InvalidInput,
        "2..4 is outside a buffer of 3",
    );
    assert_error(three.slice(4..), InvalidInput, "outside");
    assert_error(three.slice_mut(..=usize::MAX), InvalidInput, "outside");

    assert_error(
        queue.run(|s| s.alloc_zeroed::<u32>(usize::MAX / 2)).await,
        InvalidInput,
        "overflows",
    );
    for len in [isize::MAX as usize, usize::MAX] {
        assert_error(gpu.host_buffer::<u8>(len).await, InvalidInput, "overflows");
    }
    assert_error(
        queue.run(|s| s.alloc_zeroed::<u8>(1 << 42)).await,
        OutOfMemory,
        "4398046511104 bytes",
    );
    assert_error(
        gpu.host_buffer::<u8>(1025).await,
        InvalidInput,
        "above the limit of 1024",
    );
    let together = gpu.host_buffers::<(HostBuffer<u8>, HostBuffer<u8>)>((1000, 1));
    assert_error(together.await, InvalidInput, "above the limit");
    assert_error(
        gpu.host_buffer::<Overaligned>(1).await,
        InvalidInput,
        "alignment",
    );
    assert_error(
        queue.run(|s| s.slot::<[u8; 4097]>()).await,
        InvalidInput,
        "4096 bytes",
    );
    assert_error(
        queue.run(|s| s.slot::<Overaligned>()).await,
        InvalidInput,
        "aligned",
    );
    assert_eq!(queue.download(&three).await?, [1, 2, 3]);
    rig.assert_usable().await
}

#[tokio::test]
async fn what_belongs_to_another_gpu() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_gpu().await;
    let mut buffer = rig.queue.upload(&[1]).await?;
    let graph = rig.queue.capture(|_| Ok(())).await?;
    let refused = |result, words| assert_error(result, InvalidInput, words);
    refused(
        other.run(|s| s.fill(&mut buffer, 2)).await,
        "buffer belongs to another Gpu",
    );
    refused(
        other.run(|s| rig.kernels.empty(s)).await,
        "kernel belongs to another Gpu",
    );
    refused(
        other.run(|s| s.replay(&graph)).await,
        "graph belongs to another Gpu",
    );
    refused(rig.stream().when(&other, ()).await, "another context");
    refused(rig.stream().adopt(&other).map(drop), "another context");

    let elsewhere = Gpu::simulated(&Default::default()).await?;
    refused(
        elsewhere.run(|s| s.after(&rig.queue.fence())).await,
        "simulator",
    );
    refused(
        rig.stream().record().when(&elsewhere, ()).await,
        "simulator",
    );
    assert_error(
        elsewhere.run(|s| s.stream().map(drop)).await,
        Unavailable,
        "real GPU",
    );
    assert_eq!(rig.queue.download(&buffer).await?, [1]);
    other.shutdown(std::time::Duration::MAX).await;
    rig.assert_usable().await
}

#[tokio::test]
async fn settings_and_closures_past_their_limits() -> Result<()> {
    let rig = Rig::new().await;
    for room in [0, 513] {
        assert_error(
            rig.gpu.queue_builder().room(room).create().await,
            InvalidInput,
            "1 to 512",
        );
    }
    for room in [0, 4097] {
        let builder = Gpu::builder().room(room);
        assert_error(
            builder.simulated(&Default::default()).await,
            InvalidInput,
            "1 to 4096",
        );
    }
    let launches = |count| {
        let kernels = &rig.kernels;
        rig.queue
            .run(move |s| (0..count).try_for_each(|_| kernels.empty(s)))
    };
    launches(872).await?;
    assert_error(launches(873).await, InvalidInput, "at most 872 commands");

    let slots = |count| {
        rig.queue.run(move |s| {
            (0..count)
                .map(|_| s.slot::<[u8; 4096]>())
                .collect::<Result<Vec<_>>>()
        })
    };
    assert_error(slots(1025).await, Full, "slots");
    assert_eq!(slots(1024).await?.len(), 1024);
    rig.assert_usable().await
}

#[tokio::test]
async fn a_closure_carries_out_an_error_of_its_own() -> Result<()> {
    let rig = Rig::new().await;
    let failed = rig
        .queue
        .run(|_| Err::<(), _>(Error::other(std::fmt::Error)));
    let error = failed.await.unwrap_err();
    assert_eq!(
        (error.kind(), error.downcast_ref()),
        (Other, Some(&std::fmt::Error))
    );
    rig.assert_usable().await
}

#[tokio::test]
async fn a_setting_that_comes_too_late_for_its_future_panics() -> Result<()> {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    let rig = Rig::new().await;
    let _hold = rig.hold(&rig.queue).await;
    let submitted = || {
        let mut run = rig.queue.run(|_| Ok(()));
        assert_pending(&mut run);
        run
    };
    let message = |set: &dyn Fn()| {
        *catch_unwind(AssertUnwindSafe(set))
            .unwrap_err()
            .downcast::<String>()
            .unwrap()
    };
    assert!(message(&|| drop(submitted().room(900))).contains("`room` was called after"));
    assert!(message(&|| drop(submitted().label("late"))).contains("`label` was called after"));
    let offloaded = || {
        let mut offload = rig.queue.offload(|_| Ok(()));
        assert_pending(&mut offload);
        drop(offload.label("late"));
    };
    assert!(message(&offloaded).contains("`label` was called after"));
    Ok(())
}
