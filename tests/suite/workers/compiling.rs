//! Compiling CUDA C: headers, templates, and a thread for each compile.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use cuda_await::ErrorKind::{Compile, InvalidInput};
use cuda_await::{Gpu, LaunchConfig, Result, Submission};
use futures::FutureExt;

use crate::rig::*;

const SOURCE: &str = r#"extern "C" __global__ void empty() {}"#;

/// The simulator cannot hold a compile. But one wakes its task before it gives up its thread, so
/// this waker keeps that thread, until the sender is dropped.
struct Trap(Mutex<Option<Receiver<()>>>);

impl Wake for Trap {
    fn wake(self: Arc<Self>) {
        if std::thread::current().name() == Some("gpu-compiler") {
            let released = self.0.lock().unwrap().take();
            _ = released.map(|released| released.recv());
        }
    }
}

#[tokio::test]
async fn a_compile_holds_up_no_queue_capture_or_other_compile() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let (release, released) = channel();
    let trap = Arc::new(Trap(Mutex::new(Some(released))));
    let waker = Waker::from(Arc::clone(&trap));
    let mut compiles = Vec::new();
    // One that ends before its waker is stored escapes, so it is tried until one is caught.
    eventually(true, || {
        let caught = trap.0.lock().unwrap().is_none();
        if !caught {
            let mut compile = rig.gpu.compile(SOURCE).boxed();
            let poll = compile.poll_unpin(&mut Context::from_waker(&waker));
            compiles.extend(poll.is_pending().then_some(compile));
        }
        caught
    })
    .await;

    let queue = promptly(rig.gpu.queue()).await?;
    promptly(queue.capture(|s| rig.kernels.empty(s))).await?;
    // There is a thread for each core.
    if std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1) {
        promptly(rig.gpu.compile(SOURCE)).await?.kernel("empty")?;
    }
    drop(release);
    for module in promptly(futures::future::try_join_all(compiles)).await? {
        module.kernel("empty")?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn cudas_headers_are_found() -> Result<()> {
    let source = r#"
        #include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        namespace cg = cooperative_groups;
        extern "C" __global__ void rounded(float value, float *out) {
            auto warp = cg::tiled_partition<32>(cg::this_thread_block());
            out[0] = __half2float(__float2half(value));
            out[1] = __bfloat162float(__float2bfloat16(value));
            out[2] = cg::reduce(warp, (int)warp.thread_rank(), cg::plus<int>());
        }"#;
    let rig = Rig::real().await;
    let rounded = rig.gpu.compile(source).await?.kernel("rounded")?;
    let mut out = rig.queue.alloc_zeroed::<f32>(3).await?;
    let warp = LaunchConfig::new(1, 32);
    // SAFETY: it writes three floats.
    let launch = |s: &Submission| unsafe { s.launch(&rounded, warp, (1001.2_f32, &mut out)) };
    rig.queue.run(launch).await?;
    assert_eq!(rig.queue.download(&out).await?, [1001.0, 1000.0, 496.0]);

    let missing = rig.gpu.compile("#include <cuda_absent.h>").await;
    assert_error(missing, Compile, "nvidia-cuda-runtime");
    rig.assert_usable().await
}

const TEMPLATE: &str = r#"
    template <class T, int N> __global__ void scale(T *x) { x[threadIdx.x] *= N; }"#;

#[tokio::test]
async fn each_instance_of_a_template_is_a_kernel() -> Result<()> {
    let rig = Rig::new().await;
    rig.twin("scale<float,64>", |launch| {
        launch
            .slice_mut::<f32>(0)?
            .iter_mut()
            .for_each(|x| *x *= 64.0);
        Ok(())
    });
    rig.twin("scale<unsigned int, 3>", |launch| {
        launch.slice_mut::<u32>(0)?.iter_mut().for_each(|x| *x *= 3);
        Ok(())
    });
    let names = ["scale<float, 64>", "scale<unsigned int, 3>"];
    let module = rig.gpu.compile_kernels(TEMPLATE, &names, &[]).await?;
    let by_64 = module.kernel("scale< float,64 >")?;
    let by_3 = module.kernel(names[1])?;
    let mut floats = rig.queue.upload(&[0.5_f32, 2.0]).await?;
    let mut integers = rig.queue.upload(&[5_u32, 7]).await?;
    // SAFETY: there is one thread for each element.
    let scaled = rig.queue.run(|s| unsafe {
        s.launch(&by_64, LaunchConfig::new(1, 2), (&mut floats,))?;
        s.launch(&by_3, LaunchConfig::new(1, 2), (&mut integers,))
    });
    scaled.await?;
    assert_eq!(rig.queue.download(&floats).await?, [32.0, 128.0]);
    assert_eq!(rig.queue.download(&integers).await?, [15, 21]);
    Ok(())
}

#[tokio::test]
async fn an_unknown_template_or_instance_is_refused() -> Result<()> {
    let rig = Rig::new().await;
    let unknown = rig.gpu.compile_kernels(TEMPLATE, &["shift<int>"], &[]);
    assert_error(unknown.await, Compile, "shift<int>");
    let module = rig.gpu.compile_kernels(TEMPLATE, &["scale<int, 2>"], &[]);
    assert_error(
        module.await?.kernel("scale<int, 3>"),
        InvalidInput,
        "scale<int, 3>",
    );
    rig.assert_usable().await
}

/// Runs the kernel `run` of `source`, which writes `N` numbers.
async fn results_of<const N: usize>(rig: &Rig, source: &str) -> Result<Vec<f64>> {
    let kernel = rig.gpu.compile(source).await?.kernel("run")?;
    let mut out = rig.queue.alloc_zeroed::<f64>(N).await?;
    // SAFETY: there is room for all that it writes.
    let launch = |s: &Submission| unsafe { s.launch(&kernel, kernels::one(), (&mut out,)) };
    rig.queue.run(launch).await?;
    rig.queue.download(&out).await
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn the_standard_headers_give_the_right_values() -> Result<()> {
    let source = r#"
        #include <cstdint>
        #include <float.h>
        #include <limits>
        __global__ void run(double *out) {
            out[0] = std::uint32_t(-1);
            out[1] = FLT_MAX;
            out[2] = DBL_MIN;
            out[3] = std::numeric_limits<float>::epsilon();
            out[4] = -INFINITY;
            out[5] = M_PI;
            out[6] = std::isnan(NAN);
            out[7] = fmin(0.5f, 3.0);
        }"#;
    let expected = [
        u32::MAX.into(),
        f32::MAX.into(),
        f64::MIN_POSITIVE,
        f32::EPSILON.into(),
        f64::NEG_INFINITY,
        std::f64::consts::PI,
        1.0,
        0.5,
    ];
    assert_eq!(results_of::<8>(&Rig::real().await, source).await?, expected);
    Ok(())
}

/// The compiler recurses over every arm. As the choice is a constant, it does little else.
#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_long_chain_of_conditions_compiles() -> Result<()> {
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let arm = |arm| format!("if (choice == {arm}) *out = {arm}; else\n");
    let arms: String = (0..13_000).map(arm).collect();
    let source =
        format!("__global__ void run(double *out) {{ const int choice = 12345; {arms}; }}");
    assert_eq!(
        results_of::<1>(&Rig::real().await, &source).await?,
        [12_345.0]
    );
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn the_instructions_of_this_very_device_run() -> Result<()> {
    let source = r#"
        __global__ void run(double *out) {
        #if __CUDA_ARCH__ == 900
            if (blockDim.x == 128) asm volatile("wgmma.fence.sync.aligned;");
        #endif
            *out = 1;
        }"#;
    assert_eq!(results_of::<1>(&Rig::real().await, source).await?, [1.0]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_kernel_that_launches_a_kernel_is_told_what_it_lacks() -> Result<()> {
    let source = "__global__ void child() {} __global__ void run() { child<<<1, 1>>>(); }";
    let rig = Rig::real().await;
    for options in [&[][..], &["-rdc=true"]] {
        let refused = rig.gpu.compile_with(source, options).await;
        assert_error(refused, Compile, "device runtime is not linked");
    }
    rig.assert_usable().await
}

#[tokio::test]
async fn a_cpp_kernel_is_found_unless_its_name_is_shared() -> Result<()> {
    let source = r#"
        #include <stdint.h>
        namespace math { __global__ void run(double *out) { *out = 1; } }
        __global__ void run(double *out) { *out = 2; }
        __global__ void runs(int) {}
        __global__ void runs(float) {}"#;
    let rig = Rig::new().await;
    rig.twin("run", |launch| {
        launch.slice_mut::<f64>(0)?[0] = 2.0;
        Ok(())
    });
    assert_eq!(results_of::<1>(&rig, source).await?, [2.0]);
    let module = rig.gpu.compile(source).await?;
    module.kernel("math::run")?;
    // The simulator takes any word of the source for a kernel.
    let words: &[_] = if on_gpu() { &["runs", "math"] } else { &[] };
    for name in ["ru", ""].iter().chain(words) {
        assert_error(module.kernel(name), InvalidInput, "no kernel");
    }
    Ok(())
}
