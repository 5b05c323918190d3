//! Compiling and loading device code. The work itself is done in `crate::kernel`.

use super::Gpu;
use crate::{Module, Result};

impl Gpu {
    /// Loads PTX, a cubin or a fatbin, and readies all its kernels.
    ///
    /// The driver loads only on an idle device, so this waits for all work that is in flight. Each
    /// queue is then held for about as long as its own work takes. Beside a kernel that never ends
    /// it waits for ever, and holds nobody.
    ///
    /// # Errors
    ///
    /// Fails with [`Compile`](crate::ErrorKind::Compile), and the driver's log, for a bad image.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, all queues go on, and the module is not loaded or is unloaded again.
    pub async fn load(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        Module::load(&self.0.loader, image.as_ref().to_vec(), Default::default()).await
    }

    /// Compiles CUDA C for this device with NVRTC, and [loads](Self::load) it.
    ///
    /// CUDA's headers are found beside NVRTC, or in the toolkit that `CUDA_HOME` names.
    /// `<cuda_await.cuh>` is built in, and so is what device code uses of the standard headers,
    /// such as `<stdint.h>` and `<cmath>`. The compiler's warnings are logged with `tracing`.
    /// Several compiles run side by side, each on a thread of its own.
    ///
    /// # Errors
    ///
    /// Fails with [`Compile`](crate::ErrorKind::Compile), and the compiler's log, for bad source,
    /// and with [`Unavailable`](crate::ErrorKind::Unavailable) if there is no NVRTC.
    ///
    /// # Cancel safety
    ///
    /// As for [`load`](Self::load).
    pub async fn compile(&self, source: impl AsRef<[u8]>) -> Result<Module> {
        self.compile_with(source, &[]).await
    }

    /// Like [`compile`](Self::compile), with NVRTC options such as `-DTILE=32`. The source is one whole
    /// program, so `-dlto` changes nothing.
    ///
    /// # Cancel safety
    ///
    /// As for [`load`](Self::load).
    pub async fn compile_with(&self, source: impl AsRef<[u8]>, options: &[&str]) -> Result<Module> {
        self.compile_kernels(source, &[], options).await
    }

    /// Like [`compile_with`](Self::compile_with), and makes these `kernels` available to
    /// [`Module::kernel`] under their C++ names. Templates are instantiated, and no `extern "C"` is
    /// needed. A variable may be named too, for [`Module::variable`].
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
    /// let source = "template <class T, int N> __global__ void scale(T *x) { x[threadIdx.x] *= N; }";
    /// let module = gpu.compile_kernels(source, &["scale<float, 64>"], &[]).await?;
    /// let scale = module.kernel("scale<float, 64>")?;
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
