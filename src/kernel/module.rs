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

/// Device code that has been loaded, and from which [`Kernel`]s are looked up.
///
/// Create one with [`Gpu::compile`](crate::Gpu::compile) or [`Gpu::load`](crate::Gpu::load).
/// Cloning is cheap. The code is unloaded in the background once the module, its kernels and its
/// variables have all been dropped, and the work that uses them has ended.
///
/// # Examples
///
/// ```
/// const SOURCE: &str = r#"
///     extern "C" __global__ void clear(int *x) { x[threadIdx.x] = 0; }
///     extern "C" __global__ void negate(int *x) { x[threadIdx.x] *= -1; }"#;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let module = gpu.compile(SOURCE).await?;
/// let (clear, negate) = (module.kernel("clear")?, module.kernel("negate")?);
///
/// // The kernels keep the code loaded.
/// drop(module);
/// assert!(negate.max_threads() > 0);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Module(pub(super) Arc<Code>);

/// A device function that [`Submission::launch`](crate::Submission::launch) can run.
///
/// Get one from [`Module::kernel`] or [`Gpu::adopt_function`](crate::Gpu::adopt_function). It keeps
/// its module loaded, and cloning is cheap.
///
/// # Examples
///
/// ```
/// use cuda_await::LaunchConfig;
///
/// const SOURCE: &str = r#"extern "C" __global__ void negate(int *x) { x[threadIdx.x] *= -1; }"#;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # simulator.kernel("negate", |launch| Ok(launch.slice_mut::<i32>(0)?.iter_mut().for_each(|x| *x *= -1)));
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// let negate = gpu.compile(SOURCE).await?.kernel("negate")?;
/// let mut x = queue.upload(&[1, 2, 3]).await?;
/// // SAFETY: the kernel takes an `int*`, and there is one thread for each element.
/// queue.run(|s| unsafe { s.launch(&negate, LaunchConfig::new(1, 3), (&mut x,)) }).await?;
/// assert_eq!(queue.download(&x).await?, [-1, -2, -3]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Kernel(pub(super) Arc<Entry>);

/// The shared part of a `Kernel`: one entry point of a module.
pub(super) struct Entry {
    /// The name by which the user asked for the kernel, for messages.
    pub(super) name: String,
    pub(super) function: Function,
    pub(super) code: Arc<Code>,
}

/// A loaded module, shared by its handles and by the submissions that run its kernels.
///
/// Launches on all threads update its reference count, so the alignment gives that count a cache
/// line of its own.
#[repr(align(128))]
pub(super) struct Code {
    pub(super) loader: Arc<Loader>,
    /// Always `Some`, until `drop` passes it to the loader.
    pub(super) owner: Option<Owner>,
    /// All kernels by symbol, or `None` if the driver cannot list them. They are found while
    /// loading, because asking the driver later would block behind any other load.
    pub(super) functions: Option<HashMap<String, Function>>,
    /// The symbol of each kernel or variable that was compiled by its C++ name.
    pub(super) symbols: HashMap<String, String>,
    pub(super) variables: Variables,
    /// Orders the module's kernels with other uses of its variables. A kernel may use any variable
    /// without being passed it, so kernels count as reading the module, and other uses of a
    /// variable count as writing it.
    marks: CachePadded<Marks>,
}

impl Resource for Code {
    /// Passes the sources of a submission that ran a kernel, and so read the module, on to the
    /// variables.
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

/// What keeps a module loaded.
pub(super) enum Owner {
    /// A module that this crate loaded, and must unload.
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

    /// Returns the symbol for a C++ name that was given to the compiler, and otherwise `name`
    /// itself.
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

/// Returns the key of a C++ name in `Code::symbols`, which is the same for all spellings of the
/// name.
pub(super) fn key(name: &str) -> String {
    canonical_name(name).trim_start_matches('&').into()
}

/// Finds the C++ kernel called `name` by its mangled symbol, if there is exactly one that is not a
/// template.
fn sole_overload<'a>(functions: &'a HashMap<String, Function>, name: &str) -> Option<&'a Function> {
    let prefix = mangled_prefix(&key(name));
    // In a mangled symbol, an `I` after the name starts a template's arguments.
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
            // Work that was given up may still be running this code, so it stays loaded.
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
    /// An instance of a template, or one of several overloads, is found only if it was named to
    /// [`Gpu::compile_kernels`](crate::Gpu::compile_kernels). With a driver older than CUDA 12.4,
    /// that goes for every kernel that is not `extern "C"`.
    ///
    /// Looking up a kernel that needs over 2 KiB of local memory for each thread grows the
    /// context's stack to that size, which takes 264 MiB of an H100 for each KiB. The driver can do
    /// so only on an idle device, and new submissions wait until it has. So look such a kernel up
    /// straight after loading its module.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the module has no such
    /// kernel, or the name is ambiguous. A driver older than CUDA 12.4 is asked for the kernel in
    /// this call, and its errors are passed on.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::ErrorKind;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let module = gpu.compile(r#"extern "C" __global__ void scale(float *x) {}"#).await?;
    /// let scale = module.kernel("scale")?;
    /// assert_eq!(module.kernel("shift").unwrap_err().kind(), ErrorKind::InvalidInput);
    /// # Ok(()) }
    /// ```
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let engine = self.0.engine();
        let driver = self.0.engine().driver();
        let symbol = self.0.symbol(name);
        let function = match (&self.0.functions, &self.0.owner, CString::new(symbol)) {
            (Some(functions), ..) => {
                let exact = functions.get(symbol);
                exact.or_else(|| sole_overload(functions, name)).cloned()
            }
            // The driver could not list the kernels when the module was loaded, so ask it now.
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
    /// Makes a kernel of a function that other code loaded. `owner` keeps the function loaded, and
    /// `ready` prepares it and reads its attributes. That can stall the driver, so it runs on the
    /// loader thread, in a pause.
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
