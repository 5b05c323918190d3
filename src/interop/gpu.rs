//! Working in cudarc's contexts, and with its functions.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, sys};

use crate::driver::Context;
use crate::driver::cuda::ContextSource;
use crate::runtime::Engine;
use crate::{Gpu, GpuBuilder, Kernel, Result};

impl GpuBuilder {
    /// Works in a context that the program already has, and changes none of its settings. Only the
    /// stack size grows, when a module needs it, as it would at that module's first launch.
    ///
    /// # Cancel safety
    ///
    /// As for [`open`](Self::open).
    pub async fn adopt(self, context: Arc<CudaContext>) -> Result<Gpu> {
        self.open_real(ContextSource::Cudarc(context)).await
    }

    /// Like [`adopt`](Self::adopt), for a raw `CUcontext`. It is never destroyed by this crate.
    ///
    /// # Safety
    ///
    /// The context must stay live for as long as the `Gpu`, or anything made from it, is in use or
    /// being cleaned up in the background.
    ///
    /// # Cancel safety
    ///
    /// As for [`open`](Self::open).
    pub unsafe fn adopt_raw(
        self,
        context: sys::CUcontext,
    ) -> impl Future<Output = Result<Gpu>> + Send + use<> {
        self.open_real(ContextSource::Raw(Context(context as usize)))
    }
}

impl Gpu {
    /// [Adopts a context](GpuBuilder::adopt) with the default settings.
    ///
    /// # Cancel safety
    ///
    /// As for [`open`](Self::open).
    pub async fn adopt(context: Arc<CudaContext>) -> Result<Self> {
        Self::builder().adopt(context).await
    }

    /// Returns the context, for cudarc's calls. The simulator has none.
    pub fn context(&self) -> Result<&Arc<CudaContext>> {
        Ok(self.engine().driver().real()?.cudarc())
    }

    /// Makes a kernel of a function that cudarc loaded in this context.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the function.
    pub async fn adopt_function(&self, function: CudaFunction) -> Result<Kernel> {
        let ready = |engine: &Engine, it: &_| engine.driver().real()?.adopt_function(it);
        Kernel::adopt(&self.0.loader, "a cudarc function", function, ready).await
    }
}
