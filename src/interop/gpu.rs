//! Working in cudarc's contexts, and with its functions.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, sys};

use crate::driver::Context;
use crate::driver::cuda::ContextSource;
use crate::runtime::Engine;
use crate::{Gpu, GpuBuilder, Kernel, Result};

impl GpuBuilder {
    /// Opens a `Gpu` in a context that the program already has.
    ///
    /// The context's settings stay as they are. Only its stack size grows, when a module needs
    /// that, as it would at the module's first launch.
    ///
    /// # Errors
    ///
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if the driver is older than CUDA 12.0.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting is out of range.
    /// - [`Busy`](crate::ErrorKind::Busy) inside an [exclusive](Gpu::exclusive) closure of the same
    ///   context.
    /// - The driver's own error if it refuses a call, such as
    ///   [`OutOfMemory`](crate::ErrorKind::OutOfMemory) or [`Faulted`](crate::ErrorKind::Faulted).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the new `Gpu` is closed again.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use cuda_await::{Gpu, cudarc::driver::CudaContext};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let context = CudaContext::new(0)?;
    /// let gpu = Gpu::builder().pinned_limit(256 << 20).adopt(context).await?;
    /// # Ok(()) }
    /// ```
    pub async fn adopt(self, context: Arc<CudaContext>) -> Result<Gpu> {
        self.open_real(ContextSource::Cudarc(context)).await
    }

    /// Opens a `Gpu` in a context that is given as a raw `CUcontext`.
    ///
    /// This crate never destroys the context. In all else it is like [`adopt`](Self::adopt).
    ///
    /// # Safety
    ///
    /// The context must stay live for as long as the `Gpu`, or anything made from it, is in use or
    /// being cleaned up in the background.
    ///
    /// # Errors
    ///
    /// The future fails as that of [`adopt`](Self::adopt) does.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the new `Gpu` is closed again.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn context_of_the_host_program() -> cuda_await::cudarc::driver::sys::CUcontext { unimplemented!() }
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let context = context_of_the_host_program();
    /// // SAFETY: the host program never destroys its context.
    /// let gpu = unsafe { cuda_await::Gpu::builder().adopt_raw(context) }.await?;
    /// # Ok(()) }
    /// ```
    pub unsafe fn adopt_raw(
        self,
        context: sys::CUcontext,
    ) -> impl Future<Output = Result<Gpu>> + Send + use<> {
        self.open_real(ContextSource::Raw(Context(context as usize)))
    }
}

impl Gpu {
    /// Opens a `Gpu` with the default settings, in a context that the program already has.
    ///
    /// For other settings, use [`GpuBuilder::adopt`].
    ///
    /// # Errors
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) if the driver is older than CUDA
    /// 12.0, and with [`Busy`](crate::ErrorKind::Busy) inside an [exclusive](Self::exclusive)
    /// closure of the same context. A call that the driver refuses gives its own error, such as
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the new `Gpu` is closed again.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use cuda_await::{Gpu, cudarc::driver::CudaContext};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let context = CudaContext::new(0)?;
    /// let gpu = Gpu::adopt(context.clone()).await?;
    /// assert_eq!(gpu.context()?.cu_ctx(), context.cu_ctx());
    /// # Ok(()) }
    /// ```
    pub async fn adopt(context: Arc<CudaContext>) -> Result<Self> {
        Self::builder().adopt(context).await
    }

    /// Returns this `Gpu`'s context, for making cudarc's own calls in it.
    ///
    /// # Errors
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) on the simulator, which has no
    /// cudarc context.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::open(0).await?;
    /// let stream = gpu.context()?.new_stream()?;
    /// let zeros = stream.alloc_zeros::<f32>(1024)?;
    /// gpu.when(&stream, ()).await?;
    /// # Ok(()) }
    /// ```
    pub fn context(&self) -> Result<&Arc<CudaContext>> {
        Ok(self.engine().driver().real()?.cudarc())
    }

    /// Makes a [`Kernel`] of a function that cudarc loaded in this context.
    ///
    /// The kernel keeps the function, and so its module, loaded. The driver may stall launches
    /// while it readies the function, so the context's queues admit no work until that is done.
    ///
    /// # Errors
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) on the simulator. A call that the
    /// driver refuses gives its own error, such as [`OutOfMemory`](crate::ErrorKind::OutOfMemory)
    /// if there is no room for the stack that the function needs, or
    /// [`Faulted`](crate::ErrorKind::Faulted) after a fault.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the function.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use cuda_await::cudarc::nvrtc::Ptx;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::open(0).await?;
    /// let module = gpu.context()?.load_module(Ptx::from_file("kernels.ptx"))?;
    /// let scale = gpu.adopt_function(module.load_function("scale")?).await?;
    /// # Ok(()) }
    /// ```
    pub async fn adopt_function(&self, function: CudaFunction) -> Result<Kernel> {
        let ready =
            |engine: &Engine, function: &_| engine.driver().real()?.adopt_function(function);
        Kernel::adopt(&self.0.loader, "a cudarc function", function, ready).await
    }
}
