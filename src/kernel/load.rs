//! From source or an image to a module whose kernels are ready to launch.
//!
//! Compiling takes long and holds nobody, so it runs on the compiler threads. The rest needs an idle
//! device, and goes through the [`Loader`]. A module with hundreds of kernels takes several exclusive
//! sections, so that no queue is held for long.

use std::collections::HashMap;
use std::sync::Arc;

use super::loader::LONGEST_HOLD;
use super::module::{Code, Owner, key};
use super::{Loader, Module};
use crate::driver::cuda::PendingCall;
use crate::driver::{self, Image, Library, Program, UnreadyKernels, canonical_name, source_text};
use crate::runtime::{Engine, Role, span};
use crate::{Error, ErrorKind, Result};

/// A load makes room for stack frames of up to this size, which is twice what a context starts with.
/// That costs little, and finding such a kernel then never holds a queue.
const SMALL_FRAME: usize = 2 << 10;

/// A library that is freed if its load is given up.
struct PendingLibrary {
    /// Taken by the load.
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
        loaded.map_err(|error| match (error.kind(), compiled.mismatch) {
            (ErrorKind::Compile, Some(cause)) => error.with_detail(cause),
            _ => error,
        })
    }

    /// `symbols` has what the image calls each kernel or variable that was compiled by its C++ name.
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

/// A module that is in the context, and those of its kernels that cannot be launched yet.
struct Loading {
    code: Code,
    unready: UnreadyKernels,
}

impl Loading {
    fn begin(mut code: Code) -> Result<Self> {
        let listed = code.engine().driver().list_kernels(code.own_module())?;
        code.functions = listed.is_some().then(HashMap::new);
        Ok(Self {
            code,
            unready: listed.unwrap_or_default(),
        })
    }

    /// Readies as many kernels as fit in one exclusive section, and after the last one grows the stack.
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

    /// The size of stack that a load makes room for.
    ///
    /// That covers the small frames, the kernels that were asked for by name, and the smallest frame,
    /// which any use of the module needs. Other kernels get their stack when they are looked up.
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
