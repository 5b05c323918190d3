//! Libraries' handles, casts for their types, and closures that warm them.

use std::panic::AssertUnwindSafe;
use std::sync::mpsc;
use std::time::Duration;

use cuda_await::ErrorKind::{Busy, Full, InvalidInput, Other};
use cuda_await::{Error, Gpu, LaunchConfig, Result, Submission};
use cudarc::cufft::CudaFft;
use cudarc::cufft::sys::{cufftType::CUFFT_R2C, double2, float2};
use cudarc::driver::sys;
use futures::FutureExt;
use futures::executor::block_on;

use crate::rig::*;

fn nothing<S>(_stream: S) -> Result<()> {
    Ok(())
}

#[tokio::test]
async fn a_handle_is_lent_only_to_its_own_queue_and_a_local_one_only_on_its_thread() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_queue().await;
    let shared = rig.queue.library(nothing).await?;
    let local = rig.queue.local_library(nothing).await?;

    rig.queue.run(|s| s.library(&shared).map(drop)).await?;
    assert_error(
        other.run(|s| s.library(&shared).map(drop)).await,
        InvalidInput,
        "belongs to queue",
    );
    assert_error(
        rig.queue.run(|s| s.library(&local).map(drop)).await,
        InvalidInput,
        "`offload`",
    );
    let borrow = move |s: &Submission| s.library(&local).map(drop);
    assert_error(
        other.offload(borrow.clone()).await,
        InvalidInput,
        "belongs to queue",
    );
    rig.queue.offload(borrow.clone()).await?;
    rig.queue.exclusive(borrow).await
}

#[tokio::test]
async fn an_exclusive_closure_lets_its_own_queue_serve_until_it_runs_and_then_holds_all()
-> Result<()> {
    let rig = Rig::new().await;
    let busy = rig.another_queue().await;
    let hold = rig.hold_watched(&busy).await;
    let (began, mut has_begun) = tokio::sync::oneshot::channel();
    let (end, ended) = mpsc::channel();
    let kernels = rig.kernels.clone();
    let mut warming = Box::pin(rig.queue.exclusive(move |s| {
        began.send(()).unwrap();
        kernels.echo(s, ended.recv().unwrap())
    }));
    for _ in 0..4 {
        assert_pending(&mut warming);
        rig.settle().await;
        promptly(rig.queue.try_submit(|s| rig.kernels.empty(s))?).await?;
    }
    assert!(has_begun.try_recv().is_err());

    rig.release(hold).await;
    promptly(has_begun).await.unwrap();
    assert_error(busy.try_submit(|_| Ok(())), Full, "no room");
    let mut behind = rig.queue.run(|s| rig.kernels.echo(s, 8));
    assert_pending(&mut behind);
    end.send(7).unwrap();
    assert_eq!(
        promptly(futures::future::try_join(warming, behind)).await?,
        (7, 8)
    );
    Ok(())
}

#[tokio::test]
async fn an_exclusive_closure_waits_for_a_long_one_of_its_queue_and_holds_nobody_meanwhile()
-> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let other = rig.another_queue().await;
    let (began, has_begun) = tokio::sync::oneshot::channel();
    let (end, ended) = mpsc::channel::<()>();
    let mut long = rig.queue.offload(move |_| {
        began.send(()).unwrap();
        ended.recv().map_err(Error::other)
    });
    assert_pending(&mut long);
    has_begun.await.unwrap();

    let mut warming = Box::pin(rig.queue.exclusive(|s| s.download_vec(&s.upload(&[5])?)));
    // The simulator cannot settle beside a closure that blocks, so the section's patience runs out in real time.
    while rig.gpu.stats().waiting == 0 {
        assert_pending(&mut warming);
        tokio::task::yield_now().await;
    }
    other.try_submit(|s| rig.kernels.empty(s))?.await?;
    end.send(()).unwrap();
    assert_eq!(
        promptly(futures::future::try_join(long, warming)).await?.1,
        [5]
    );
    Ok(())
}

#[tokio::test]
async fn an_exclusive_closure_can_make_every_command_but_cannot_wait_for_its_gpu() -> Result<()> {
    let rig = Rig::new().await;
    let (other, kernels) = (rig.another_queue().await, rig.kernels.clone());
    let all = rig.queue.exclusive(move |s| {
        assert_error(block_on(other.run(|_| Ok(()))), Busy, "exclusive");
        s.stop_token()?;
        // These need more pinned memory than the pools start with.
        let inputs: Vec<_> = (0..8)
            .map(|_| s.upload(&vec![1_u32; 1 << 18]))
            .collect::<Result<_>>()?;
        let slots: Vec<_> = (0..300)
            .map(|_| s.slot::<[u8; 4096]>())
            .collect::<Result<_>>()?;
        drop(slots);
        Ok((
            kernels.sum(s, &inputs[7].slice(..100)?, 100)?,
            s.download_vec(&inputs[0].slice(..2)?)?,
        ))
    });
    assert_eq!(promptly(all).await?, (100, vec![1, 1]));

    let panics = rig
        .queue
        .exclusive(|_| -> Result<()> { std::panic::resume_unwind(Box::new(7)) });
    let panic = AssertUnwindSafe(panics).catch_unwind().await.unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&7));
    rig.assert_usable().await
}

#[tokio::test]
async fn the_next_exclusive_closure_waits_for_the_work_of_the_last_and_holds_nobody() -> Result<()>
{
    let rig = Rig::simulated(Gpu::builder()).await;
    let (busy, other) = (rig.another_queue().await, rig.another_queue().await);
    let (gathering, hold) = (rig.hold_watched(&busy).await, rig.hold(&rig.queue).await);
    let (kernels, (ran, has_run)) = (rig.kernels.clone(), mpsc::channel());
    let mut first = Box::pin(rig.queue.exclusive(move |s| kernels.empty(s)));
    let mut second = Box::pin(rig.gpu.exclusive(move || ran.send(()).unwrap()));
    assert_pending(&mut first);
    assert_pending(&mut second);
    let launched = rig.sim().calls().get("cuLaunchKernel").copied();
    rig.release(gathering).await;
    eventually(true, || rig.calls("cuLaunchKernel") > launched.or(Some(0))).await;
    promptly(other.run(|s| rig.kernels.empty(s))).await?;
    assert!(has_run.try_recv().is_err());
    drop(hold);
    promptly(futures::future::try_join(first, second))
        .await
        .map(drop)
}

#[tokio::test]
async fn an_exclusive_closure_that_is_dropped_while_it_waits_never_runs() -> Result<()> {
    let rig = Rig::new().await;
    let (ran, has_run) = mpsc::channel();
    let hold = rig.hold_watched(&rig.queue).await;
    let mut warming = Box::pin(
        rig.queue
            .exclusive(move |_| ran.send(()).map_err(Error::other)),
    );
    assert_pending(&mut warming);
    rig.settle().await;
    drop(warming);
    rig.release(hold).await;
    assert_eq!(
        has_run.recv_timeout(PATIENCE),
        Err(mpsc::RecvTimeoutError::Disconnected)
    );
    rig.assert_usable().await
}

#[tokio::test]
#[ignore = "needs a GPU and cuFFT"]
async fn cufft_writes_our_buffer_through_a_cast_that_fits() -> Result<()> {
    let rig = Rig::real().await;
    let plan = |len| move |stream| CudaFft::plan_1d(len, CUFFT_R2C, 1, stream);
    assert_error(rig.queue.library(plan(-1)).await, Other, "CudaFft");
    let plan = rig.queue.library(plan(4)).await?;
    let spectrum = rig.queue.exclusive(move |s| {
        let signal = s.upload(&[1.0_f32, 2.0, 3.0, 4.0])?;
        let mut spectrum = s.alloc_zeroed::<f32>(6)?;
        assert_error(
            s.device_mut(&mut spectrum)?.cast::<double2>(),
            InvalidInput,
            "whole number",
        );
        assert_error(
            s.device_ref(&spectrum.slice(1..5)?)?.cast::<float2>(),
            InvalidInput,
            "aligned",
        );
        let mut values = s.device_mut(&mut spectrum)?.cast::<float2>()?;
        s.library(&plan)?
            .exec_r2c(&s.device_ref(&signal)?, &mut values)
            .map_err(Error::other)?;
        s.download_vec(&spectrum)
    });
    assert_eq!(spectrum.await?, [10.0, 0.0, -2.0, 2.0, -2.0, 0.0]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_handle_is_dropped_after_its_work_on_its_queues_thread() -> Result<()> {
    let rig = Rig::real().await;
    let drops = Drops::default();
    let token = drops.token();
    let library = rig.queue.library(|_| Result::<_>::Ok(token)).await?;
    let hold = rig.hold(&rig.queue).await;
    drop(rig.queue.try_submit(|s| s.library(&library).map(drop))?);
    drop(library);
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert_eq!(drops.count(), 0);
    drop(hold);
    eventually(vec!["gpu-offload".to_owned()], || drops.threads()).await;
    Ok(())
}

/// The manual's product of matrices that are stored by rows, which the simulator cannot check.
#[tokio::test]
#[ignore = "needs a GPU and cuBLAS"]
async fn cublas_multiplies_rows_when_the_factors_are_swapped() -> Result<()> {
    use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N};
    let rig = Rig::real().await;
    let blas = rig.queue.library(CudaBlas::new).await?;
    let product = rig.queue.exclusive(move |s| {
        let blas = s.library(&blas)?;
        let (a, b) = (
            s.upload(&[1.0_f32, 2.0, 3.0, 4.0])?,
            s.upload(&[1.0_f32, 0.0, 2.0, 0.0, 1.0, 3.0])?,
        );
        let mut product = s.alloc_zeroed(6)?;
        let (m, n, k) = (3, 2, 2);
        let config = GemmConfig {
            transa: CUBLAS_OP_N,
            transb: CUBLAS_OP_N,
            m,
            n,
            k,
            alpha: 1.0,
            lda: m,
            ldb: k,
            beta: 0.0,
            ldc: m,
        };
        // SAFETY: the buffers have those sizes.
        unsafe {
            s.call("gemm", (&a, &b, &mut product), |(a, b, mut c)| {
                blas.gemm(config, &b, &a, &mut c)
            })
        }?;
        s.download_vec(&product)
    });
    assert_eq!(product.await?, [1.0, 2.0, 8.0, 3.0, 4.0, 18.0]);
    Ok(())
}

#[tokio::test]
async fn a_tensor_map_goes_by_value() -> Result<()> {
    let source = r#"
        struct alignas(64) Map { unsigned long long words[16]; };
        extern "C" __global__ void load_tile(unsigned first, const __grid_constant__ Map map, const unsigned *, unsigned *out) {
            __shared__ alignas(128) unsigned tile[8];
            __shared__ alignas(8) unsigned long long barrier;
            unsigned to = __cvta_generic_to_shared(tile), at = __cvta_generic_to_shared(&barrier);
            asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" :: "r"(at) : "memory");
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 32;" :: "r"(at) : "memory");
            asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2}], [%3];"
                :: "r"(to), "l"(&map), "r"(first), "r"(at) : "memory");
            asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra AGAIN; }" :: "r"(at) : "memory");
            for (int i = 0; i < 8; i++) out[i] = tile[i];
        }"#;
    let rig = Rig::new().await;
    let values = rig.queue.upload(&Vec::from_iter(0..64_u32)).await?;
    let mut map = sys::CUtensorMap { opaque: [3; 16] };
    rig.twin("load_tile", |launch| {
        assert_eq!(launch.value::<[u64; 16]>(1)?, [3; 16]);
        let first = launch.value::<u32>(0)? as usize;
        launch
            .slice_mut::<u32>(3)?
            .copy_from_slice(&launch.slice(2)?[first..][..8]);
        Ok(())
    });
    if on_gpu() {
        let (major, _) = rig.gpu.context()?.compute_capability()?;
        assert!(major >= 9, "tensor maps need compute capability 9");
        rig.gpu.context()?.bind_to_thread()?;
        // SAFETY: it describes the 64 values, in tiles of 8.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
                1,
                values.address() as _,
                &64,
                &256,
                &8,
                &1,
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()?;
    }
    let load_tile = rig.gpu.compile(source).await?.kernel("load_tile")?;
    // Later rounds go as a chain.
    for first in (0..56_u32).step_by(4).cycle().take(100) {
        let tile = rig.queue.run(|s| {
            let mut out = s.alloc_zeroed::<u32>(8)?;
            // SAFETY: the tile is inside the values, and `out` has room for it.
            unsafe {
                s.launch(
                    &load_tile,
                    LaunchConfig::new(1, 1),
                    (first, map, &values, &mut out),
                )
            }?;
            s.download_vec(&out)
        });
        assert_eq!(tile.await?, Vec::from_iter(first..first + 8));
    }
    Ok(())
}
