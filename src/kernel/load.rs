//! From source or an image to a module whose kernels are ready to launch.
//!
//! Compiling, and readying the kernels, take long and hold nobody, so they run on the compiler
//! threads. Only the short steps that need an idle device go through the [`Loader`].

use std::collections::HashMap;
use std::sync::Arc;

use super::module::{Code, Owner, key};
use super::{Loader, Module};
use crate::driver::cuda::PendingCall;
use crate::driver::{Image, Library, Program, canonical_name, source_text};
use crate::runtime::{Engine, Role, span};
use crate::{Error, ErrorKind, Result};

/// A load makes room for stack frames of up to this size, which is twice what a context starts with.
/// That costs little, and finding such a kernel then never holds a queue.
const SMALL_FRAME: usize = 2 << 10;

/// A library that is freed if its load is given up.
struct Unloaded {
    /// Taken by the load.
    library: Option<Library>,
    engine: Arc<Engine>,
}

impl Drop for Unloaded {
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
        let options = options.iter().map(|&it| it.into()).collect();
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
            Ok((Unloaded { library, engine }, variables))
        };
        let (mut unloaded, variables) = engine
            .call_unless_dropped(Role::Compiler, assemble)?
            .await?;

        let owner = Arc::clone(loader);
        let load = move || {
            let library = unloaded.library.take().expect("it is loaded once");
            let module = unloaded.engine.driver().load(library).map_err(loading)?;
            Ok(Code::new(&owner, Owner::Ours(module), variables))
        };
        let mut code = loader.exclusive(load).await?;
        code.symbols = symbols;

        let ready = move |engine: &Arc<Engine>| {
            let lacking_stack = code.ready_kernels();
            let lacking_stack = lacking_stack.map_err(|error| loading(engine.observe(error)))?;
            Ok((code, lacking_stack))
        };
        let (code, lacking_stack) = engine.call_unless_dropped(Role::Compiler, ready)?.await?;
        if let Some(bytes) = lacking_stack {
            let owner = Arc::clone(loader);
            loader
                .exclusive(move || owner.grow_stack(bytes).map_err(loading))
                .await?;
        }
        Ok(Self(Arc::new(code)))
    }
}

impl Code {
    /// Lists the kernels, and returns the size that the stack must now grow to, if it must.
    ///
    /// That covers the small frames, the kernels that were asked for by name, and the smallest frame,
    /// which any use of the module needs. Other kernels get their stack when they are looked up.
    fn ready_kernels(&mut self) -> Result<Option<usize>> {
        let Some(Owner::Ours(module)) = &self.owner else {
            return Ok(None);
        };
        self.functions = self
            .engine()
            .driver()
            .functions(module)?
            .map(HashMap::from_iter);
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
        let bytes = wanted.max().unwrap_or(0);
        Ok(self.loader.lacks_stack(bytes)?.then_some(bytes))
    }
}
