//! Compiling and loading device code. The work itself is done in `crate::kernel`.

use super::Gpu;
use crate::{Module, Result};

impl Gpu {
    /// Loads PTX, a cubin or a fatbin as a [`Module`], and makes its kernels ready to launch.
    ///
    /// The driver loads code only on an idle device, so the load runs in an [exclusive
    /// section](Self::exclusive). It first waits for the work in flight, while queues go on
    /// serving. Each queue is then paused for about as long as its own work takes. If a kernel
    /// never ends, the load waits for ever without pausing any queue, so give it a timeout.
    ///
    /// # Errors
    ///
    /// Fails with [`Compile`](crate::ErrorKind::Compile) if the image is not valid or has no code
    /// for this device. The message includes the driver's log. Fails with
    /// [`Shutdown`](crate::ErrorKind::Shutdown) or [`Faulted`](crate::ErrorKind::Faulted) if the
    /// `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, all queues resume. The module is not loaded, or is unloaded again.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// const PTX: &str = "
    ///     .version 7.0
    ///     .target sm_70
    ///     .address_size 64
    ///     .visible .entry nothing() { ret; }";
    ///
    /// let module = gpu.load(PTX).await?;
    /// assert!(module.kernel("nothing").is_ok());
    /// # Ok(()) }
    /// ```
    pub async fn load(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        Module::load(&self.0.loader, image.as_ref().to_vec(), Default::default()).await
    }

    /// Compiles CUDA C for this device with NVRTC, and [loads](Self::load) the result.
    ///
    /// Declare each kernel `extern "C"`, so that [`Module::kernel`] finds it by its name. For
    /// templates and other C++ names, use [`compile_kernels`](Self::compile_kernels).
    ///
    /// CUDA's headers are found beside NVRTC, or in the toolkit that `CUDA_HOME` names.
    /// `<cuda_await.cuh>` is built in, and so are the parts of standard headers that device code
    /// uses, such as `<stdint.h>` and `<cmath>`. The compiler's warnings are logged with `tracing`.
    /// Several compiles can run side by side, each on a background thread of its own.
    ///
    /// # Errors
    ///
    /// Fails with [`Compile`](crate::ErrorKind::Compile) if the source does not compile. The
    /// message includes the compiler's log. Fails with
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if NVRTC is not installed. Fails with
    /// [`Shutdown`](crate::ErrorKind::Shutdown) or [`Faulted`](crate::ErrorKind::Faulted) if the
    /// `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, all queues resume. The module is not loaded, or is unloaded again.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let source = r#"extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }"#;
    /// let module = gpu.compile(source).await?;
    /// assert!(module.kernel("twice").is_ok());
    /// # Ok(()) }
    /// ```
    pub async fn compile(&self, source: impl AsRef<[u8]>) -> Result<Module> {
        self.compile_with(source, &[]).await
    }

    /// Compiles CUDA C with NVRTC options, such as `-DTILE=32`, and loads the result.
    ///
    /// In all else it is [`compile`](Self::compile). The source is compiled as one whole program,
    /// so `-dlto` changes nothing.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if an option contains a NUL, and
    /// otherwise as [`compile`](Self::compile) does.
    ///
    /// # Cancel safety
    ///
    /// As for [`load`](Self::load).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let source = r#"extern "C" __global__ void scale(float *x) { x[threadIdx.x] *= BY; }"#;
    /// let module = gpu.compile_with(source, &["-DBY=3", "--use_fast_math"]).await?;
    /// assert!(module.kernel("scale").is_ok());
    /// # Ok(()) }
    /// ```
    pub async fn compile_with(&self, source: impl AsRef<[u8]>, options: &[&str]) -> Result<Module> {
        self.compile_kernels(source, &[], options).await
    }

    /// Compiles and loads CUDA C++, and makes the listed `kernels` available under their C++ names.
    ///
    /// Each name is what you would write in C++, and is also what [`Module::kernel`] then takes.
    /// Templates are instantiated, and no `extern "C"` is needed. The list may name variables too,
    /// for [`Module::variable`]. `options` go to NVRTC, as in [`compile_with`](Self::compile_with).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if a name or an option contains
    /// a NUL, and otherwise as [`compile`](Self::compile) does.
    ///
    /// # Cancel safety
    ///
    /// As for [`load`](Self::load).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let source = "template <class T, int N> __global__ void scale(T *x) { *x *= N; }";
    /// let module = gpu.compile_kernels(source, &["scale<float, 64>"], &[]).await?;
    /// assert!(module.kernel("scale<float, 64>").is_ok());
    /// # Ok(()) }
    /// ```
    pub async fn compile_kernels(
        &self,
        source: impl AsRef<[u8]>,
        kernels: &[&str],
        options: &[&str],
    ) -> Result<Module> {
        Module::compile(&self.0.loader, source.as_ref().to_vec(), kernels, options).await
    }
}
