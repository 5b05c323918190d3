//! [`CodeCalls`] on the simulated device.

use std::ffi::CStr;

use crate::driver::sim::code::Contents;
use crate::driver::sim::context::Simulated;
use crate::driver::sim::source;
use crate::driver::sim::source::Declaration;
use crate::driver::{
    CodeCalls, Compiled, DeclaredVariables, Extent, Function, Image, Library, Module, Program,
    UnreadyKernels,
};
use crate::{Error, Result};

impl CodeCalls for Simulated {
    fn compile(&self, program: &Program) -> Result<Compiled> {
        self.call("nvrtcCompileProgram", |state| {
            source::compile(program, |name| {
                state.twins.contains_key(name) || state.code.variables.contains_key(name)
            })
        })
    }

    fn declared_variables(&self, _image: &Image) -> DeclaredVariables {
        DeclaredVariables {
            mutable: self
                .device
                .0
                .lock()
                .code
                .variables
                .keys()
                .cloned()
                .collect(),
            constant: Vec::new(),
        }
    }

    fn assemble(&self, image: Image) -> Result<Library> {
        Ok(Library::new(image))
    }

    fn discard(&self, _library: Library) -> Result<()> {
        Ok(())
    }

    fn load(&self, library: Library) -> Result<Module> {
        self.call("cuModuleLoadDataEx", |_| Ok(()))?;
        self.device.0.wait_for_work(self.id());
        let mut state = self.device.0.lock();
        let handle = state.new_handle();
        state.code.load(handle, &library.image.0)?;
        Ok(Module::new(handle, library))
    }

    fn unload(&self, module: Module) -> Result<()> {
        self.call("cuModuleUnload", |state| {
            state.code.modules.remove(&module.raw);
            Ok(())
        })
    }

    fn list_kernels(&self, module: &Module) -> Result<Option<UnreadyKernels>> {
        self.call("cuModuleEnumerateFunctions", |state| {
            Ok(match &state.code.modules[&module.raw] {
                Contents::Listed(kernels) => Some(UnreadyKernels {
                    handles: (0..kernels.len()).rev().collect(),
                    ..UnreadyKernels::default()
                }),
                Contents::Text(_) | Contents::Unknown => None,
            })
        })
    }

    fn ready_next(
        &self,
        module: &Module,
        kernels: &mut UnreadyKernels,
    ) -> Result<Option<(String, Function)>> {
        self.call("cuFuncLoad", |state| {
            Ok(
                match (&state.code.modules[&module.raw], kernels.handles.pop()) {
                    (Contents::Listed(all), Some(index)) => Some(all[index].clone()),
                    _ => None,
                },
            )
        })
    }

    fn function(&self, module: &Module, name: &CStr) -> Result<Function> {
        let kernel = Declaration {
            name: source::twin_name(&name.to_string_lossy()),
            param_sizes: None,
            stack_bytes: 0,
        };
        self.call("cuModuleGetFunction", |state| {
            let has_twin = state.twins.contains_key(&kernel.name);
            if let Contents::Text(text) = &state.code.modules[&module.raw]
                && !source::has_kernel(text, &kernel.name, has_twin)
            {
                return Err(Error::driver("cuModuleGetFunction", 500));
            }
            Ok(state.code.declare(module.raw, kernel).1)
        })
    }

    fn variable(&self, _module: &Module, name: &CStr) -> Result<Extent> {
        self.call("cuModuleGetGlobal", |state| {
            let extent = state.code.variables.get(&*name.to_string_lossy()).copied();
            let code = if name.is_empty() { 1 } else { 500 };
            extent.ok_or_else(|| Error::driver("cuModuleGetGlobal", code))
        })
    }

    fn stand_in(&self, name: &str) -> Option<Function> {
        Some(self.device.0.lock().code.library_call(name))
    }

    fn stack_size(&self) -> Result<usize> {
        self.call("cuCtxGetLimit", |state| Ok(state.code.stack_size()))
    }

    fn set_stack_size(&self, bytes: usize) -> Result<()> {
        self.call("cuCtxSetLimit", |_| Ok(()))?;
        self.device.0.wait_for_work(self.id());
        self.device.0.lock().code.reserved_stack = bytes;
        Ok(())
    }
}
