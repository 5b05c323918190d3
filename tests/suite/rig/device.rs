//! Holding and faulting a real GPU, as other code would: through cudarc.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaStream, LaunchConfig, PushKernelArg, result, sys,
};

const FLAGS: usize = 1 << 14;

pub const ONE: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (1, 1, 1),
    shared_mem_bytes: 0,
};

/// Opened once, so that the context outlives each test.
pub static DEVICE: LazyLock<Device> = LazyLock::new(|| {
    futures::executor::block_on(cuda_await::Gpu::open(0)).expect("this test needs a GPU");
    let context = CudaContext::new(0).unwrap();
    let module = context.load_module(super::kernels::PTX.into()).unwrap();
    // SAFETY: the memory is zeroed before use, and never freed.
    let flags = unsafe {
        let portable = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let start = result::malloc_host(FLAGS * 4, portable).unwrap();
        start.cast::<u32>().write_bytes(0, FLAGS);
        std::slice::from_raw_parts(start.cast(), FLAGS)
    };
    Device {
        hold: module.load_function("hold").unwrap(),
        crash: module.load_function("crash").unwrap(),
        context,
        module,
        flags,
        flags_used: 0.into(),
    }
});

pub struct Device {
    pub context: Arc<CudaContext>,
    pub module: Arc<CudaModule>,
    hold: CudaFunction,
    crash: CudaFunction,
    flags: &'static [AtomicU32],
    flags_used: AtomicUsize,
}

/// Another cudarc view of the rig's context, with tracking on or off.
pub fn context(tracking: bool) -> Arc<CudaContext> {
    let context = CudaContext::new(0).unwrap();
    if !tracking {
        // SAFETY: these tests order their streams through the crate.
        unsafe { context.disable_event_tracking() };
    }
    context
}

/// Ends a holding kernel when it is dropped.
pub struct Flag(&'static AtomicU32);

impl Drop for Flag {
    fn drop(&mut self) {
        self.0.store(1, SeqCst);
    }
}

impl Device {
    pub fn hold(&self, stream: &CudaStream) -> Flag {
        let flag = &self.flags[self.flags_used.fetch_add(1, SeqCst)];
        let address = flag.as_ptr() as u64;
        // SAFETY: it reads one flag, which is never freed.
        unsafe { stream.launch_builder(&self.hold).arg(&address).launch(ONE) }.unwrap();
        Flag(flag)
    }

    /// Returns once the driver reports the fault.
    pub fn crash(&self, stream: &CudaStream) {
        // SAFETY: it kills the context, and touches no memory of the host's.
        unsafe { stream.launch_builder(&self.crash).arg(&0_u64).launch(ONE) }.unwrap();
        stream.synchronize().unwrap_err();
    }
}
