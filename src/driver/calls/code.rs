//! The driver's calls for compiling and loading code.

use std::ffi::CStr;

use crate::Result;
use crate::driver::{
    Compiled, DeclaredVariables, Extent, Function, Image, Library, Module, OccupancyCache, Program,
};

/// The kernels of a module whose code is not yet on the device.
#[derive(Default)]
pub(crate) struct UnreadyKernels {
    pub(in crate::driver) handles: Vec<usize>,
    /// Kernels of one module mostly share their answers about occupancy.
    pub(in crate::driver) occupancies: OccupancyCache,
}

impl UnreadyKernels {
    pub(crate) fn is_empty(&self) -> bool {
        self.handles.is_empty()
    }
}

pub(crate) trait CodeCalls {
    /// Compiles CUDA C to an image. *Blocks.*
    fn compile(&self, program: &Program) -> Result<Compiled>;

    fn declared_variables(&self, image: &Image) -> DeclaredVariables {
        DeclaredVariables::of(image)
    }

    /// Compiles any PTX in an image, so that it then loads at once. *Blocks.*
    fn assemble(&self, image: Image) -> Result<Library>;

    /// Frees a library that was never loaded.
    fn discard(&self, library: Library) -> Result<()>;

    /// *Stalls.*
    fn load(&self, library: Library) -> Result<Module>;

    /// *Blocks*, and makes some calls of other threads wait too.
    fn unload(&self, module: Module) -> Result<()>;

    /// Lists a module's kernels, if this driver can tell them.
    fn list_kernels(&self, module: &Module) -> Result<Option<UnreadyKernels>>;

    /// Sends the next kernel's code to the device, and returns it with its name. Later launches of all
    /// streams wait for that copy, which itself waits behind kernels that fill the device. So this counts
    /// as a call that *stalls*.
    fn ready_next(
        &self,
        module: &Module,
        kernels: &mut UnreadyKernels,
    ) -> Result<Option<(String, Function)>>;

    /// Readies one kernel of a module whose kernels cannot be listed.
    fn function(&self, module: &Module, name: &CStr) -> Result<Function>;

    /// *Stalls.*
    fn variable(&self, module: &Module, name: &CStr) -> Result<Extent>;

    /// What to launch in place of the library call `name`, unless the device is real.
    fn stand_in(&self, _name: &str) -> Option<Function> {
        None
    }

    /// The stack that each thread on the device has, in bytes.
    fn stack_size(&self) -> Result<usize>;

    /// *Stalls.*
    fn set_stack_size(&self, bytes: usize) -> Result<()>;
}
