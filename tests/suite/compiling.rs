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
    let (waker, mut compiles) = (Waker::from(Arc::clone(&trap)), Vec::new());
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
    let (mut out, warp) = (
        rig.queue.alloc_zeroed::<f32>(3).await?,
        LaunchConfig::new(1, 32),
    );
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
    let (by_64, by_3) = (
        module.kernel("scale< float,64 >")?,
        module.kernel(names[1])?,
    );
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
