//! Loading and compiling cost no more than they do under cudarc, and need no more of the driver.

use std::time::Duration;

use cuda_await::ErrorKind::Unavailable;
use cuda_await::{Gpu, Result, Rows};
use cudarc::driver::sys::{CUlimit, cuCtxGetLimit};

use crate::rig::device::DEVICE;
use crate::rig::kernels::one;
use crate::rig::*;

const PTX: &str = include_str!("../rig/loading.ptx");
const CUBE_FRAME: usize = 16 << 10;

/// Returns `true` if the test has run in a child, with this role.
async fn ran_as(marker: impl Fn(), role: &str) -> bool {
    let is_parent = child_role().is_none();
    if is_parent {
        let _turn = TURN.lock().await;
        run_child(marker, role);
    }
    is_parent
}

fn has_grown_the_stack(rig: &Rig) -> Result<bool> {
    if let Some(calls) = rig.calls("cuCtxSetLimit") {
        return Ok(calls > 0);
    }
    let mut bytes = 0;
    DEVICE.context.bind_to_thread()?;
    // SAFETY: it only writes the number.
    unsafe { cuCtxGetLimit(&mut bytes, CUlimit::CU_LIMIT_STACK_SIZE) }.result()?;
    Ok(bytes >= CUBE_FRAME)
}

#[tokio::test]
async fn a_large_frame_takes_memory_only_once_its_kernel_is_found_and_blocks_no_worker()
-> Result<()> {
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let rig = Rig::new().await;
    rig.twin("cube", |launch| {
        launch.slice_mut::<u32>(0)?[0] = launch.value::<u32>(1)?.pow(3);
        Ok(())
    });
    let other = rig.another_queue().await;
    let module = rig.gpu.load(PTX).await?;
    module.kernel("divide")?;
    rig.settle().await;
    assert!(!has_grown_the_stack(&rig)?);

    let hold = rig.hold_watched(&rig.queue).await;
    let cube = module.kernel("cube")?;
    let mut cubed = other.run(|s| {
        let mut slot = s.slot::<u32>()?;
        // SAFETY: it writes one `u32`, and the root is under 4,096.
        unsafe { s.launch(&cube, one(), (&mut slot, 5_u32)) }?;
        Ok(slot)
    });
    assert_pending(&mut cubed);
    rig.release(hold).await;
    assert_eq!(promptly(cubed).await?, 125);
    assert!(has_grown_the_stack(&rig)?);
    Ok(())
}

#[tokio::test]
async fn loads_that_take_long_together_let_the_queues_go_in_between() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let foreign = rig.stream();
    // The first load waits in the driver for other code's work, while the clock moves on.
    let in_driver = foreign.hold();
    let hold = rig.hold_watched(&rig.queue).await;
    let loaded_before = rig.calls("cuModuleLoadDataEx").unwrap();
    let mut loads = [(); 2].map(|()| Box::pin(rig.gpu.load(PTX)));
    for _ in 0..2 {
        loads.iter_mut().for_each(assert_pending);
        rig.settle().await;
    }
    rig.release(hold).await;
    eventually(Some(loaded_before + 1), || rig.calls("cuModuleLoadDataEx")).await;
    rig.sim().advance(Duration::from_millis(20)).await;

    // On a busy machine the task may not run before the next section, so its waker does the counting.
    struct CountLoads(cuda_await::sim::Simulator, std::sync::mpsc::Sender<u64>);
    impl std::task::Wake for CountLoads {
        fn wake(self: std::sync::Arc<Self>) {
            _ = self.1.send(self.0.calls()["cuModuleLoadDataEx"]);
        }
    }
    let (counted, loads_at_wake) = std::sync::mpsc::channel();
    let waker = std::sync::Arc::new(CountLoads(rig.sim().clone(), counted)).into();
    let mut held = tokio::task::unconstrained(rig.queue.run(|_| Ok(())));
    assert!(
        std::pin::Pin::new(&mut held)
            .poll(&mut std::task::Context::from_waker(&waker))
            .is_pending()
    );
    drop(in_driver);
    assert_eq!(loads_at_wake.recv_timeout(PATIENCE), Ok(loaded_before + 1));
    promptly(held).await?;
    promptly(futures::future::try_join_all(loads))
        .await
        .map(drop)
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn ptx_becomes_the_same_code_as_under_cudarc() -> Result<()> {
    for role in ["CUDA_MODULE_LOADING=LAZY", "CUDA_MODULE_LOADING=EAGER"] {
        if !ran_as(|| (), role).await {
            let rig = Rig::real().await;
            let ours = rig.gpu.load(PTX).await?.kernel("divide")?;
            let theirs = DEVICE
                .context
                .load_module(PTX.into())?
                .load_function("divide")?;
            assert_eq!(ours.registers(), theirs.num_regs()? as u32);
            assert_eq!(ours.max_threads(), theirs.max_threads_per_block()? as u32);
            break;
        }
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn cubins_run_on_a_driver_with_no_ptx_compiler() -> Result<()> {
    if ran_as(|| (), "CUDA_DISABLE_PTX_JIT CUDA_CACHE_DISABLE").await {
        return Ok(());
    }
    let gpu = Gpu::open(0).await?;
    let queue = gpu.queue().await?;
    let source = r#"extern "C" __global__ void next(unsigned *x) { x[0] = x[1] + 1; }"#;
    let next = gpu.compile(source).await?.kernel("next")?;
    let mut x = queue.alloc_zeroed::<u32>(3).await?;
    let filled = queue.run(|s| {
        s.fill(&mut x.slice_mut(1..2)?, 0x0102)?;
        // SAFETY: it uses two values.
        unsafe { s.launch(&next, one(), (&mut x,)) }
    });
    filled.await?;
    assert_eq!(queue.download(&x).await?, [0x0103, 0x0102, 0]);

    let mut y = queue.upload(&[0_u32; 3]).await?;
    let rows = queue.run(|s| s.copy_2d(&x, &mut y, Rows::new(1, 3))).await;
    assert_error(rows, Unavailable, "PTX compiler");
    assert_error(gpu.load(PTX).await, Unavailable, "PTX compiler");
    Ok(())
}

/// A source that takes NVRTC about a second, and megabytes of stack.
fn deep_source() -> String {
    let arms: String = (0..4000)
        .map(|arm| format!("if (*x == {arm}) *x = x[{arm}]; else "))
        .collect();
    format!(r#"extern "C" __global__ void choose(int *x) {{ {arms} *x = 0; }}"#)
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs a GPU, and the right to lock memory"]
async fn compilers_lock_no_deep_stacks() -> anyhow::Result<()> {
    use rustix::mm::{MlockAllFlags, mlockall};
    if ran_as(|| (), "locked").await {
        return Ok(());
    }
    let peak_mib = || {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))
            .unwrap();
        anyhow::Ok(line.trim().trim_end_matches(" kB").parse::<usize>()? >> 10)
    };
    let gpu = Gpu::open(0).await?;
    let compile = || gpu.compile(r#"extern "C" __global__ void empty() {}"#);
    compile().await?;
    mlockall(MlockAllFlags::FUTURE)?;
    let before = peak_mib()?;
    futures::future::try_join_all([(); 4].map(|()| compile())).await?;
    let grown = peak_mib()? - before;
    assert!(grown < 200, "{grown} MiB");
    gpu.compile(deep_source()).await?.kernel("choose")?;
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_thread_ends_while_the_compile_that_it_gave_up_goes_on() -> Result<()> {
    let rig = Rig::real().await;
    let mut kept = Box::pin(rig.gpu.compile(deep_source()));
    assert_pending(&mut kept);
    let gpu = rig.gpu.clone();
    let give_up = move || assert_pending(&mut Box::pin(gpu.compile(deep_source())));
    std::thread::spawn(give_up).join().unwrap();
    // A thread that had waited for the compiles would have left this one only its load to do.
    for _ in 0..5 {
        rig.settle().await;
        assert_pending(&mut kept);
    }
    kept.await.map(drop)
}
