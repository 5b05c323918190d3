//! [`CodeCalls`] on CUDA.

use std::ffi::CStr;

use cudarc::driver::sys;

use super::safe_call;
use crate::Result;
use crate::driver::cuda::context::Cuda;
use crate::driver::cuda::{module, nvrtc};
use crate::driver::{
    CodeCalls, Compiled, Extent, Function, Image, Library, Module, OccupancyCache, Program,
    UnreadyKernels,
};

impl CodeCalls for Cuda {
    fn compile(&self, program: &Program) -> Result<Compiled> {
        nvrtc::compile(program, self.capabilities.version, self.version)
    }

    fn assemble(&self, image: Image) -> Result<Library> {
        module::assemble(&self.optional, image)
    }

    fn discard(&self, library: Library) -> Result<()> {
        module::unload(&self.optional, library)
    }

    fn load(&self, library: Library) -> Result<Module> {
        module::load(&self.optional, library)
    }

    fn unload(&self, module: Module) -> Result<()> {
        module::unload(&self.optional, module.library)
    }

    fn list_kernels(&self, module: &Module) -> Result<Option<UnreadyKernels>> {
        module::list(&self.optional, module)
    }

    fn ready_next(
        &self,
        _: &Module,
        kernels: &mut UnreadyKernels,
    ) -> Result<Option<(String, Function)>> {
        // SAFETY: the kernels are of the module, which is borrowed.
        unsafe { module::ready_next(&self.optional, kernels) }
    }

    fn function(&self, module: &Module, name: &CStr) -> Result<Function> {
        let function = module::find(module, name)?;
        // SAFETY: the function is of a module that is borrowed.
        unsafe { module::prepare(&self.optional, function, &mut OccupancyCache::default()) }
    }

    fn variable(&self, module: &Module, name: &CStr) -> Result<Extent> {
        let mut start = 0;
        let mut bytes = 0;
        let module = module.raw as _;
        safe_call!(cuModuleGetGlobal_v2(
            &mut start,
            &mut bytes,
            module,
            name.as_ptr()
        ))?;
        Ok(Extent::new(start, bytes, true))
    }

    fn stack_size(&self) -> Result<usize> {
        let mut bytes = 0;
        safe_call!(cuCtxGetLimit(&mut bytes, sys::CUlimit::CU_LIMIT_STACK_SIZE)).map(|()| bytes)
    }

    fn set_stack_size(&self, bytes: usize) -> Result<()> {
        safe_call!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, bytes))
    }
}
