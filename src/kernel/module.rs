//! Loaded code, and the kernels in it.

use std::ffi::CString;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaFunction;

use super::image;
use crate::driver::{self, Bound, Function, FunctionInfo};
use crate::poller::{Engine, Resource, Thread};
use crate::{Error, Result};

/// Code on the device, from [`Gpu::load`](crate::Gpu::load) or
/// [`Gpu::compile`](crate::Gpu::compile).
///
/// Cloning is cheap. The code is unloaded, in the background, when its kernels and all work that
/// launched them are gone too.
#[derive(Clone)]
pub struct Module(Arc<Code>);

/// A function that [`Submission::launch`](crate::Submission::launch) can run.
///
/// It comes from [`Module::kernel`] or [`Gpu::adopt_function`](crate::Gpu::adopt_function). Cloning
/// is cheap.
#[derive(Clone)]
pub struct Kernel(pub(super) Arc<Entry>);

/// Every launch counts a reference, so the count gets a cache line of its own.
#[repr(align(128))]
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) function: Function,
    pub(super) info: FunctionInfo,
    pub(super) code: Arc<Code>,
}

impl Resource for Entry {}

pub(super) struct Code {
    pub(super) engine: Arc<Engine>,
    /// Taken only by `drop`.
    origin: Option<Origin>,
}

enum Origin {
    Ours(driver::Module),
    /// It keeps its module loaded.
    Cudarc(CudaFunction),
}

impl Code {
    fn new(engine: &Arc<Engine>, origin: Origin) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            origin: Some(origin),
        })
    }

    /// The context is bound, and `function` is part of this code.
    unsafe fn kernel(self: &Arc<Self>, name: &str, function: Function) -> Result<Kernel> {
        Ok(Kernel(Arc::new(Entry {
            name: name.into(),
            function,
            // SAFETY: the caller's promise.
            info: unsafe { self.engine.driver().describe(function) }?,
            code: Arc::clone(self),
        })))
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        let origin = self.origin.take();
        if self.engine.failure().is_some() {
            // Work that was given up may still be running it.
            return std::mem::forget(origin);
        }
        self.engine.defer(Thread::Loader, |engine| match origin {
            // SAFETY: every kernel and every work that launched one held this.
            Some(Origin::Ours(module)) => unsafe { engine.driver().unload(module) },
            Some(Origin::Cudarc(function)) => {
                drop(function);
                Ok(())
            }
            None => Ok(()),
        });
    }
}

impl Module {
    pub(crate) async fn load(engine: &Arc<Engine>, image: Vec<u8>) -> Result<Self> {
        engine.admitting()?;
        let load = |engine: &Arc<Engine>| Self::load_here(engine, image);
        engine.call(Thread::Loader, load).await
    }

    pub(crate) async fn compile(
        engine: &Arc<Engine>,
        source: Vec<u8>,
        options: Vec<String>,
    ) -> Result<Self> {
        engine.admitting()?;
        if let Some(option) = options.iter().find(|option| option.contains('\0')) {
            return Err(Error::invalid(format!("the option {option:?} has a NUL")));
        }
        let compile = move |engine: &Arc<Engine>| {
            let source = image::text(&source, "CUDA C")?;
            Self::load_here(engine, engine.driver().compile(&source, &options)?)
        };
        engine.call(Thread::Loader, compile).await
    }

    /// Blocks.
    fn load_here(engine: &Arc<Engine>, image: Vec<u8>) -> Result<Self> {
        let image = image::prepare(image)?;
        // SAFETY: the image was checked to be whole.
        let module = unsafe { engine.driver().load(&image) };
        let module = module.map_err(|error| error.during("loading a module"))?;
        Ok(Self(Code::new(engine, Origin::Ours(module))))
    }

    /// Finds a kernel by name. One written in CUDA C must be declared `extern "C"`.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        const NOT_FOUND: u32 = 500;
        let unknown = || {
            Error::invalid(format!(
                "the module has no kernel {name:?}; in CUDA C, declare it extern \"C\" __global__"
            ))
        };
        let (Some(Origin::Ours(module)), Ok(symbol)) = (&self.0.origin, CString::new(name)) else {
            return Err(unknown());
        };
        let (engine, driver) = (&self.0.engine, self.0.engine.driver());
        let find = || {
            let _bound = Bound::new(driver)?;
            // SAFETY: we keep the module loaded, and the function is part of it.
            unsafe { self.0.kernel(name, driver.function(*module, &symbol)?) }
        };
        find().map_err(|error| match error.driver_code() {
            Some(NOT_FOUND) => unknown(),
            _ => engine.observe(error),
        })
    }
}

impl Kernel {
    pub(crate) async fn adopt(engine: &Arc<Engine>, function: CudaFunction) -> Result<Self> {
        let raw = Function(function.cu_function() as usize);
        let code = Code::new(engine, Origin::Cudarc(function));
        let adopt = move |engine: &Arc<Engine>| {
            // SAFETY: `code` keeps the function loaded, and the loader thread is bound.
            unsafe {
                engine.driver().real()?.load_function(raw)?;
                code.kernel("a cudarc function", raw)
            }
        };
        engine.call(Thread::Loader, adopt).await
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").finish_non_exhaustive()
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.0.name).finish()
    }
}
