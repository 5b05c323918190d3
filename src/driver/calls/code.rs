//! The driver's calls for compiling and loading code.

use std::ffi::CStr;

use crate::Result;
use crate::driver::{
    Compiled, DeclaredVariables, Extent, Function, Image, Library, Module, OccupancyCache, Program,
};

/// The kernels of a module whose code is not yet on the device.
#[derive(Default)]
pub(crate) struct UnreadyKernels {
    /// The kernels that `ready_next` has yet to return. It takes them from the back.
    pub(in crate::driver) handles: Vec<usize>,
    /// Lets kernels with the same needs share their occupancy tables, which are slow to measure.
    pub(in crate::driver) occupancies: OccupancyCache,
}

impl UnreadyKernels {
    pub(crate) fn is_empty(&self) -> bool {
        self.handles.is_empty()
    }
}

/// Turns source text into kernels that can be launched.
///
/// The steps are separate calls, so that the slow ones need not hold up other work:
///
/// 1. `compile` turns CUDA C into an image. PTX, a cubin or a fatbin is an image already.
/// 2. `assemble` has the driver compile the image's PTX, which gives a [`Library`].
/// 3. `load` puts the library into the context, which gives a [`Module`].
/// 4. `list_kernels` and `ready_next` send each kernel's code to the device, which gives a
///    [`Function`].
pub(crate) trait CodeCalls {
    /// Compiles CUDA C to an image. *Blocks.*
    fn compile(&self, program: &Program) -> Result<Compiled>;

    /// Returns the variables that an image declares, as far as it shows them.
    fn declared_variables(&self, image: &Image) -> DeclaredVariables {
        DeclaredVariables::of(image)
    }

    /// Compiles any PTX in an image, so that `load` has little left to do. *Blocks.*
    fn assemble(&self, image: Image) -> Result<Library>;

    /// Frees a library that was never loaded.
    fn discard(&self, library: Library) -> Result<()>;

    /// Loads a library into the context. *Stalls.*
    fn load(&self, library: Library) -> Result<Module>;

    /// Unloads a module. *Blocks*, and makes some calls of other threads wait too.
    fn unload(&self, module: Module) -> Result<()>;

    /// Lists a module's kernels, or returns `None` if this driver cannot list them.
    fn list_kernels(&self, module: &Module) -> Result<Option<UnreadyKernels>>;

    /// Sends the code of the next of `kernels` to the device, and returns that kernel with its
    /// name. Returns `None` when all are ready.
    ///
    /// The call itself returns at once, but counts as one that *stalls*: its copy waits behind
    /// kernels that fill the device, and later launches of all streams wait for the copy.
    fn ready_next(
        &self,
        module: &Module,
        kernels: &mut UnreadyKernels,
    ) -> Result<Option<(String, Function)>>;

    /// Finds and readies one kernel by name, in a module whose kernels cannot be listed.
    fn function(&self, module: &Module, name: &CStr) -> Result<Function>;

    /// Returns the memory of a module's `__device__` or `__constant__` variable. *Stalls.*
    fn variable(&self, module: &Module, name: &CStr) -> Result<Extent>;

    /// Returns the kernel that the simulator launches in place of the library call `name`. A real
    /// device returns `None`, and the library itself is called.
    fn stand_in(&self, _name: &str) -> Option<Function> {
        None
    }

    /// Returns the bytes of stack that each thread on the device has.
    fn stack_size(&self) -> Result<usize>;

    /// Sets the bytes of stack that each thread on the device has. *Stalls.*
    fn set_stack_size(&self, bytes: usize) -> Result<()>;
}
