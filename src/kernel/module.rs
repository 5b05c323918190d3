//! Loaded code, and the kernels in it.

use std::collections::HashMap;
use std::ffi::CString;
use std::fmt;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::Loader;
use super::variable::Variables;
use crate::driver::{self, Bound, DeclaredVariables, Function, canonical_name, mangled_prefix};
use crate::error::code::NOT_FOUND;
use crate::runtime::{Engine, Role};
use crate::sync::contain;
use crate::timeline::{Access, Point, Resource};
use crate::track::{Marks, Tracked};
use crate::{Error, Result};

/// Code on the device, from [`Gpu::load`](crate::Gpu::load) or
/// [`Gpu::compile`](crate::Gpu::compile).
///
/// Cloning is cheap. The code is unloaded, in the background, once its kernels are gone too.
#[derive(Clone)]
pub struct Module(pub(super) Arc<Code>);

/// A function that [`Submission::launch`](crate::Submission::launch) can run.
///
/// It comes from [`Module::kernel`] or [`Gpu::adopt_function`](crate::Gpu::adopt_function). Cloning
/// is cheap.
#[derive(Clone)]
pub struct Kernel(pub(super) Arc<Entry>);

pub(super) struct Entry {
    pub(super) name: String,
    pub(super) function: Function,
    pub(super) code: Arc<Code>,
}

/// Every launch counts a reference, so the count gets a cache line of its own.
#[repr(align(128))]
pub(super) struct Code {
    pub(super) loader: Arc<Loader>,
    /// Taken only by `drop`.
    pub(super) owner: Option<Owner>,
    /// Found while loading, because asking the driver later would wait for any other load. Absent
    /// if the driver cannot list them.
    pub(super) functions: Option<HashMap<String, Function>>,
    /// The symbol of each kernel or variable that was compiled by its C++ name.
    pub(super) symbols: HashMap<String, String>,
    pub(super) variables: Variables,
    /// A kernel may use any variable, unseen. So kernels count as reading the module, and other
    /// uses of a variable as writing it.
    marks: CachePadded<Marks>,
}

impl Resource for Code {
    fn depend_on(&self, sources: &[Point], access: Access) {
        if access == Access::Read {
            self.kernel_depends_on(sources);
        }
    }
}

impl Tracked for Code {
    fn marks(&self) -> &Marks {
        &self.marks
    }
}

pub(super) enum Owner {
    Ours(driver::Module),
    /// Other code's value, which keeps the module loaded.
    Foreign(Arc<dyn Send + Sync>),
}

impl Code {
    pub(super) fn new(loader: &Arc<Loader>, owner: Owner, variables: DeclaredVariables) -> Self {
        Self {
            loader: Arc::clone(loader),
            owner: Some(owner),
            functions: None,
            symbols: HashMap::new(),
            variables: Variables::new(variables),
            marks: Marks::unborrowed().into(),
        }
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        self.loader.engine()
    }

    /// What the image calls `name`.
    pub(super) fn symbol<'a>(&'a self, name: &'a str) -> &'a str {
        match self.symbols.get(&key(name)) {
            Some(symbol) => symbol,
            None => name,
        }
    }

    fn kernel(self: &Arc<Self>, name: &str, function: Function) -> Kernel {
        let name = name.into();
        let code = Arc::clone(self);
        Kernel(Arc::new(Entry {
            name,
            function,
            code,
        }))
    }
}

/// The same for all spellings of a C++ name.
pub(super) fn key(name: &str) -> String {
    canonical_name(name).trim_start_matches('&').into()
}

/// The C++ kernel of this name, if it is the only one and not a template.
fn sole_overload<'a>(functions: &'a HashMap<String, Function>, name: &str) -> Option<&'a Function> {
    let prefix = mangled_prefix(&key(name));
    // An `I` starts a template's arguments.
    let is_overload =
        |symbol: &str| (symbol.strip_prefix(&prefix)).is_some_and(|rest| !rest.starts_with('I'));
    let mut overloads = functions.iter().filter(|(symbol, _)| is_overload(symbol));
    let (_, first) = overloads.next()?;
    overloads.next().is_none().then_some(first)
}

impl Drop for Code {
    fn drop(&mut self) {
        let owner = self.owner.take();
        if self.engine().health.failure().is_some() {
            // Work that was given up may still be running it.
            return std::mem::forget(owner);
        }
        self.loader.unload(|engine| match owner {
            Some(Owner::Ours(module)) => engine.driver().unload(module),
            Some(Owner::Foreign(value)) => {
                contain(|| drop(value));
                Ok(())
            }
            None => Ok(()),
        });
    }
}

impl Module {
    /// Finds a kernel by name, such as `scale` or `math::scale`.
    ///
    /// A template or an overload must have been named to
    /// [`Gpu::compile_kernels`](crate::Gpu::compile_kernels). With a driver before CUDA 12.4, so
    /// must any other kernel that is not `extern "C"`.
    ///
    /// A kernel with over 2 KiB of local memory for each thread makes the context's stack grow to
    /// that, which takes 264 MiB of an H100 for each KiB. The driver does so only on an idle device,
    /// and new submissions wait until then. So find such a kernel straight after its load.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let engine = self.0.engine();
        let driver = self.0.engine().driver();
        let symbol = self.0.symbol(name);
        let function = match (&self.0.functions, &self.0.owner, CString::new(symbol)) {
            (Some(functions), ..) => {
                let exact = functions.get(symbol);
                exact.or_else(|| sole_overload(functions, name)).cloned()
            }
            (None, Some(Owner::Ours(module)), Ok(symbol)) => {
                match Bound::new(&**driver).and_then(|_bound| driver.function(module, &symbol)) {
                    Err(error) if error.driver_code() == Some(NOT_FOUND) => None,
                    found => Some(found.map_err(|error| engine.observe(error))?),
                }
            }
            _ => None,
        };
        if let Some(function) = &function {
            self.0
                .loader
                .grow_stack_before_next_closure(function.stack_bytes);
        }
        let kernel = function.map(|function| self.0.kernel(name, function));
        kernel.ok_or_else(|| {
            Error::invalid(format!(
                "the module has no kernel {name:?}; if it is a template or an overload, declare it \
                 extern \"C\" __global__, or name it to `Gpu::compile_kernels`"
            ))
        })
    }
}

impl Kernel {
    /// Makes a kernel of other code's function, which `owner` keeps loaded and `ready` describes.
    pub(crate) async fn adopt<F: Send + Sync + 'static>(
        loader: &Arc<Loader>,
        name: &'static str,
        owner: F,
        ready: fn(&Engine, &F) -> Result<Function>,
    ) -> Result<Self> {
        let engine = loader.engine();
        let loader = Arc::clone(loader);
        let owner = Arc::new(owner);
        let adopt = move |engine: &Arc<Engine>| {
            let keeper = Owner::Foreign(Arc::clone(&owner) as _);
            let code = Arc::new(Code::new(&loader, keeper, DeclaredVariables::default()));
            loader.timelines.gate().paused(|| {
                let function = ready(engine, &owner)?;
                loader.grow_stack(function.stack_bytes)?;
                Ok(code.kernel(name, function))
            })
        };
        engine.call(Role::Loader, adopt).await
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
