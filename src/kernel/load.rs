//! Turns source code or an image into a module whose kernels are ready to launch.
//!
//! 1. CUDA C is compiled to an image, and the image is assembled into a library. Both can take
//!    long, but stall nobody else, so they run on the compiler threads.
//! 2. The library is loaded into the context. This needs an idle device, so it goes through the
//!    [`Loader`].
//! 3. Each kernel is loaded and its attributes are read, which needs an idle device too. A module
//!    with hundreds of kernels takes several exclusive sections, so that no queue is held for long.
//! 4. The device's stack is grown for the kernels that are likely to be used.
//!
//! The future may be dropped between any two steps. Each intermediate value cleans up after itself.

use std::collections::HashMap;
use std::sync::Arc;

use super::loader::LONGEST_HOLD;
use super::module::{Code, Owner, key};
use super::{Loader, Module};
use crate::driver::cuda::PendingCall;
use crate::driver::{self, Image, Library, Program, UnreadyKernels, canonical_name, source_text};
use crate::runtime::{Engine, Role, span};
use crate::{Error, ErrorKind, Result};

/// A load grows the stack for all kernels with frames of up to this size, which is twice what a
/// context starts with. That costs little memory, and looking such a kernel up then never holds a
/// queue.
const SMALL_FRAME: usize = 2 << 10;

/// A library that has been assembled but not loaded. Dropping it frees the library on the loader
/// thread.
struct PendingLibrary {
    /// `None` once the load has taken the library.
    library: Option<Library>,
    engine: Arc<Engine>,
}

impl Drop for PendingLibrary {
    fn drop(&mut self) {
        if let Some(library) = self.library.take() {
            self.engine
                .defer(Role::Loader, |engine| engine.driver().discard(library));
        }
    }
}

impl Module {
    /// Compiles CUDA C and loads the result. `kernels` are the C++ names, such as instances of
    /// templates, whose symbols the compiler must report.
    pub(crate) async fn compile(
        loader: &Arc<Loader>,
        source: Vec<u8>,
        kernels: &[&str],
        options: &[&str],
    ) -> Result<Self> {
        if let Some(text) = options
            .iter()
            .chain(kernels)
            .find(|text| text.contains('\0'))
        {
            return Err(Error::invalid(format!(
                "the option or name {text:?} has a NUL"
            )));
        }
        let engine = loader.engine();
        // Makes the process's exit hook wait for the compile.
        let pending = PendingCall::new();
        engine.health.admitting()?;
        let names: Vec<_> = kernels.iter().map(|name| canonical_name(name)).collect();
        let span = span!("compile", source_bytes = source.len());
        let kernels = names.clone();
        let options = options.iter().map(|&option| option.into()).collect();
        let compile = move |engine: &Arc<Engine>| {
            let driver = engine.driver();
            let _pending = pending;
            let source = source_text(&source, "CUDA C")?;
            driver.compile(&Program {
                source,
                options,
                kernels,
            })
        };
        let compiled = engine.call_unless_dropped(Role::Compiler, compile)?.await?;
        drop(span);

        let symbols = names.iter().map(|name| key(name)).zip(compiled.symbols);
        let loaded = Self::load(loader, compiled.image, symbols.collect()).await;
        // If the driver cannot compile NVRTC's output, add what is known about a mismatch between
        // the two.
        loaded.map_err(|error| match (error.kind(), compiled.mismatch) {
            (ErrorKind::Compile, Some(cause)) => error.with_detail(cause),
            _ => error,
        })
    }

    /// Loads an image. `symbols` maps the C++ name of each kernel or variable that was named to the
    /// compiler to its symbol in the image.
    pub(crate) async fn load(
        loader: &Arc<Loader>,
        image: Vec<u8>,
        symbols: HashMap<String, String>,
    ) -> Result<Self> {
        let loading = |error: Error| error.during("loading a module");
        let engine = loader.engine();
        engine.health.admitting()?;

        let assemble = move |engine: &Arc<Engine>| {
            let image = Image::check(image)?;
            let variables = engine.driver().declared_variables(&image);
            let library = engine.driver().assemble(image);
            let library = Some(library.map_err(|error| loading(engine.observe(error)))?);
            let engine = Arc::clone(engine);
            Ok((PendingLibrary { library, engine }, variables))
        };
        let (mut pending, variables) = engine
            .call_unless_dropped(Role::Compiler, assemble)?
            .await?;

        let owner = Arc::clone(loader);
        let load = move || {
            let library = pending.library.take().expect("it is loaded once");
            let module = pending.engine.driver().load(library).map_err(loading)?;
            let mut code = Code::new(&owner, Owner::Ours(module), variables);
            code.symbols = symbols;
            Loading::begin(code)
                .and_then(Loading::ready_batch)
                .map_err(loading)
        };
        let mut progress = loader.exclusive(load).await?;
        while !progress.unready.is_empty() {
            progress = loader
                .exclusive(move || progress.ready_batch().map_err(loading))
                .await?;
        }
        Ok(Self(Arc::new(progress.code)))
    }
}

/// A module that is in the context, with the list of its kernels that cannot be launched yet.
struct Loading {
    code: Code,
    unready: UnreadyKernels,
}

impl Loading {
    /// Lists the module's kernels. If the driver cannot list them, each is readied when it is
    /// looked up.
    fn begin(mut code: Code) -> Result<Self> {
        let listed = code.engine().driver().list_kernels(code.own_module())?;
        code.functions = listed.is_some().then(HashMap::new);
        Ok(Self {
            code,
            unready: listed.unwrap_or_default(),
        })
    }

    /// Readies as many kernels as fit in one exclusive section, and grows the stack after the last
    /// kernel.
    fn ready_batch(mut self) -> Result<Self> {
        let engine = Arc::clone(self.code.engine());
        let end = engine.now() + LONGEST_HOLD;
        while !self.unready.is_empty() {
            let ready = engine
                .driver()
                .ready_next(self.code.own_module(), &mut self.unready)?;
            self.code.functions.get_or_insert_default().extend(ready);
            if engine.now() > end {
                break;
            }
        }
        if self.unready.is_empty() {
            self.code.loader.grow_stack(self.code.stack_at_load())?;
        }
        Ok(self)
    }
}

impl Code {
    fn own_module(&self) -> &driver::Module {
        match &self.owner {
            Some(Owner::Ours(module)) => module,
            _ => unreachable!("only our own modules are loaded"),
        }
    }

    /// Returns the stack size that loading this module should provide.
    ///
    /// It covers all small frames, the kernels that were named to the compiler, and the module's
    /// smallest frame, which any use of the module needs. Other kernels get their stack when they
    /// are looked up.
    fn stack_at_load(&self) -> usize {
        let functions = self.functions.iter();
        let frames = functions
            .clone()
            .flat_map(HashMap::values)
            .map(|function| function.stack_bytes);
        let named =
            functions.flat_map(|all| self.symbols.values().filter_map(|symbol| all.get(symbol)));
        let small = frames.clone().filter(|&bytes| bytes <= SMALL_FRAME);
        let wanted = small
            .chain(named.map(|function| function.stack_bytes))
            .chain(frames.min());
        wanted.max().unwrap_or(0)
    }
}
