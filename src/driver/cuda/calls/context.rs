//! [`ContextCalls`] on CUDA.

use std::ptr;
use std::sync::atomic::Ordering;

use cudarc::driver::sys;

use super::safe_call;
use crate::Result;
use crate::driver::cuda::context::Cuda;
use crate::driver::cuda::exit::Call;
use crate::driver::cuda::status::call;
use crate::driver::cuda::{context, exit};
use crate::driver::{
    Capabilities, CaptureMode, Context, ContextCalls, DEFAULT_HARDWARE_QUEUES, EventCalls,
};

impl ContextCalls for Cuda {
    fn name(&self) -> &str {
        &self.name
    }

    #[cfg(feature = "metrics")]
    fn ordinal(&self) -> Option<usize> {
        Some(self.cudarc().ordinal())
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn context(&self) -> Context {
        Context(self.cudarc().cu_ctx() as usize)
    }

    fn family(&self) -> usize {
        0
    }

    fn hardware_queues(&self) -> usize {
        let setting = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or_default();
        let number = setting.trim().parse().unwrap_or(DEFAULT_HARDWARE_QUEUES);
        number.clamp(1, 32)
    }

    fn swap_context(&self, context: Context) -> Result<Context> {
        let mut current = ptr::null_mut();
        safe_call!(cuCtxGetCurrent(&mut current))?;
        if current as usize != context.0 {
            // SAFETY: the context is ours, none, or the one that was current on this thread.
            unsafe { call!(cuCtxSetCurrent(context.0 as _)) }?;
        }
        Ok(Context(current as usize))
    }

    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        context::swap_capture_mode(mode)
    }

    fn background(&self, calls: &mut dyn FnMut()) {
        exit::during(Call::Plain, calls);
    }

    fn abandon(&self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }

    fn probe(&self) -> Result<()> {
        self.query(&self.own().probe).map(drop)
    }

    fn without_stored_errors(&self, drop_value: &mut dyn FnMut()) {
        let context = self.cudarc();
        // `check_err` takes the stored error. Set the program's own aside, and put it back
        // afterwards.
        let earlier = context.check_err();
        drop_value();
        _ = context.check_err();
        context.record_err(earlier);
    }
}
