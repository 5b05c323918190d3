//! Loading modules, and readying their kernels so that a first launch has nothing left to do.
//!
//! A load has three steps, of which the first takes longest, and needs no idle device:
//!
//! 1. `assemble` gives the image to the driver as a *library*, which compiles any PTX. That is the
//!    compiler that `cuModuleLoadData` runs under the driver's lock. The linker would not hold the
//!    lock either, but it compiles each function by itself, which takes more registers.
//! 2. `load` makes the library a module of the context.
//! 3. `ready_next` loads each kernel's code, and asks the driver all that a launch must know of it.

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys::{self, CUfunction, CUfunction_attribute as Attribute};

use super::exit::{self, Call};
use super::library::Optional;
use super::nvrtc::NO_DEVICE_RUNTIME;
use super::stack::with_deep_stack;
use super::status::{call, check};
use crate::driver::{Function, Image, Library, Module, OccupancyCache, UnreadyKernels};
use crate::error::code::NOT_SUPPORTED;
use crate::{Error, Result};

const LOG_BYTES: usize = 16 << 10;

/// Makes a library of an image, and compiles its PTX.
///
/// Under eager loading, the driver would also put the library into the context, and wait for the
/// device to do that. So there the compiling is left to [`load`].
pub(super) fn assemble(optional: &Optional, image: Image) -> Result<Library> {
    let mut library = Library::new(image);
    if loads_lazily(optional) {
        compile(optional, &mut library)?;
    }
    Ok(library)
}

/// Returns whether the driver leaves a library out of the context until it is asked for.
fn loads_lazily(optional: &Optional) -> bool {
    const LAZY: u32 = 2;
    let mut mode = 0;
    // SAFETY: the function only writes the mode.
    _ = optional.loading_mode.map(|get| unsafe { get(&mut mode) });
    // The driver does not report this variable, which overrides the mode for a module's data.
    let data_mode = std::env::var("CUDA_MODULE_DATA_LOADING").unwrap_or_default();
    mode == LAZY && !data_mode.eq_ignore_ascii_case("EAGER")
}

/// Hands the image to the driver, on a thread whose stack is deep enough for the PTX compiler.
fn compile(optional: &Optional, library: &mut Library) -> Result<()> {
    let mut context = ptr::null_mut();
    // SAFETY: the call only writes the handle.
    unsafe { call!(cuCtxGetCurrent(&mut context)) }?;
    let context = context as usize;
    library.log = vec![0; LOG_BYTES];
    let compile = || {
        let mut options = [
            sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values: [*mut c_void; 2] = [library.log.as_mut_ptr().cast(), (LOG_BYTES - 1) as _];
        let image = library.image.0.as_ptr();
        // SAFETY: the calling thread keeps the context alive. The image was checked to be whole,
        // there are two options, and the log lives as long as the library.
        unsafe {
            call!(cuCtxSetCurrent(context as _))?;
            let code = optional.load_library.map_or(NOT_SUPPORTED, |load| {
                let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
                load(&mut library.raw, image, options, values, 2, 0, 0, 0)
            });
            check("cuLibraryLoadData", code)
        }
    };
    let compiled = exit::during(Call::Load, || with_deep_stack(compile))?;
    compiled.map_err(|error| explain(error, library))
}

/// Makes a library a module of the current context. The driver reports the errors of its compiler
/// only at this step.
pub(super) fn load(optional: &Optional, mut library: Library) -> Result<Module> {
    if library.raw == 0 {
        compile(optional, &mut library)?;
    }
    let mut raw = 0;
    let get = || {
        // SAFETY: the library is live.
        let get = |get: unsafe extern "C" fn(&mut usize, usize) -> u32| unsafe {
            get(&mut raw, library.raw)
        };
        check(
            "cuLibraryGetModule",
            optional.module_of.map_or(NOT_SUPPORTED, get),
        )
    };
    if let Err(error) = exit::during(Call::Load, get) {
        let error = explain(error, &library);
        return unload(optional, library).and(Err(error));
    }
    Ok(Module::new(raw, library))
}

/// Unloads a library, together with its module if it has one.
pub(super) fn unload(optional: &Optional, library: Library) -> Result<()> {
    let unload = optional.unload_library.filter(|_| library.raw != 0);
    // SAFETY: the library is owned.
    let code = unload.map_or(0, |unload| unsafe { unload(library.raw) });
    check("cuLibraryUnload", code)
}

/// Adds the compiler's log to an error, and the likely cause if a kernel launches a kernel.
fn explain(mut error: Error, library: &Library) -> Error {
    let log = CStr::from_bytes_until_nul(&library.log).unwrap_or_default();
    if !log.is_empty() {
        error = error.with_detail(log.to_string_lossy().trim_end());
    }
    let launch = b"LaunchDevice";
    if library
        .image
        .0
        .windows(launch.len())
        .any(|bytes| bytes == launch)
    {
        error = error.with_detail(NO_DEVICE_RUNTIME);
    }
    error
}

pub(super) fn find(module: &Module, name: &CStr) -> Result<CUfunction> {
    let mut function = ptr::null_mut();
    let module = module.raw as _;
    // SAFETY: the module is live.
    unsafe { call!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
    Ok(function)
}

/// Lists a module's kernels. Returns `None` on drivers before CUDA 12.4, which cannot.
pub(super) fn list(optional: &Optional, module: &Module) -> Result<Option<UnreadyKernels>> {
    let (Some(count), Some(enumerate), Some(_)) =
        (optional.count, optional.enumerate, optional.name)
    else {
        return Ok(None);
    };
    let mut length = 0;
    let module = module.raw as _;
    let mut kernels = UnreadyKernels::default();
    // SAFETY: the module is live, and the list has room for `length` handles.
    unsafe {
        check("cuModuleGetFunctionCount", count(&mut length, module))?;
        kernels.handles.resize(length as usize, 0);
        if length > 0 {
            let code = enumerate(kernels.handles.as_mut_ptr().cast(), length, module);
            check("cuModuleEnumerateFunctions", code)?;
        }
    }
    Ok(Some(kernels))
}

/// Prepares the next of `kernels`, and returns it with its name.
///
/// # Safety
///
/// The module of the `kernels` is live.
pub(super) unsafe fn ready_next(
    optional: &Optional,
    kernels: &mut UnreadyKernels,
) -> Result<Option<(String, Function)>> {
    let Some((handle, name_of)) = kernels.handles.pop().zip(optional.name) else {
        return Ok(None);
    };
    let mut name = ptr::null();
    // SAFETY: the caller's promise. A name lives as long as its module.
    unsafe {
        let function = prepare(optional, handle as _, &mut kernels.occupancies)?;
        check("cuFuncGetName", name_of(&mut name, handle as _))?;
        Ok(Some((
            CStr::from_ptr(name).to_string_lossy().into(),
            function,
        )))
    }
}

/// Lets a kernel use all shared memory and the largest clusters, and then describes it. This is
/// only for kernels that the crate loaded, as it changes their attributes.
///
/// # Safety
///
/// The function is live.
pub(super) unsafe fn prepare(
    optional: &Optional,
    raw: CUfunction,
    occupancies: &mut OccupancyCache,
) -> Result<Function> {
    let limit = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
    let dynamic = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    let large_clusters = Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
    let mut device = 0;
    let mut all = 0;
    // SAFETY: the caller's promise.
    unsafe {
        finish_loading(optional, raw)?;
        call!(cuCtxGetDevice(&mut device))?;
        call!(cuDeviceGetAttribute(&mut all, limit, device))?;
        let left = all as u32 - attribute(raw, Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        call!(cuFuncSetAttribute(raw, dynamic, left as i32))?;
        // A device with no clusters refuses this, and loses nothing by it.
        sys::cuFuncSetAttribute(raw, large_clusters, 1);
        describe(optional, raw, occupancies)
    }
}

/// Finishes loading a kernel, and describes it.
///
/// # Safety
///
/// The function is live.
pub(super) unsafe fn describe(
    optional: &Optional,
    raw: CUfunction,
    occupancies: &mut OccupancyCache,
) -> Result<Function> {
    // SAFETY: the caller's promise. Asking past the last parameter is a plain error.
    unsafe {
        finish_loading(optional, raw)?;
        let param_sizes = optional.param.map(|param| {
            let mut offset = 0;
            let mut size = 0;
            let size_of = |index| (param(raw, index, &mut offset, &mut size) == 0).then_some(size);
            (0..).map_while(size_of).collect()
        });
        let get = |name| attribute(raw, name);
        let registers = get(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?;
        let max_threads = get(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
        let max_shared_memory = get(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?;
        let mut cluster_width = 0;
        // A driver with no clusters refuses this.
        sys::cuFuncGetAttribute(
            &mut cluster_width,
            Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
            raw,
        );
        let ask = |threads, bytes| blocks_that_fit(raw, threads, bytes);
        Ok(Function {
            raw: raw as usize,
            id: Function::new_id(),
            has_cluster: cluster_width > 0,
            stack_bytes: get(Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)? as usize,
            param_sizes,
            registers,
            max_threads,
            max_shared_memory,
            occupancy: occupancies.get(registers, max_threads, max_shared_memory, ask),
        })
    }
}

/// Sends a live function's code to the device, which its first launch would otherwise do.
unsafe fn finish_loading(optional: &Optional, function: CUfunction) -> Result<()> {
    // SAFETY: the function is live.
    let code = optional.load.map_or(0, |load| unsafe { load(function) });
    check("cuFuncLoad", code)
}

/// Returns how many blocks of this shape fit on a multiprocessor.
///
/// A shape that the driver refuses gives zero. It must not fail the load, as nobody may ever launch
/// that shape.
unsafe fn blocks_that_fit(function: CUfunction, threads: u32, shared_memory: u32) -> u32 {
    let mut blocks = 0;
    let threads = threads as i32;
    let bytes = shared_memory as usize;
    // SAFETY: the function is live.
    let asked = unsafe {
        call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
            &mut blocks,
            function,
            threads,
            bytes
        ))
    };
    asked.map_or(0, |()| blocks as u32)
}

unsafe fn attribute(function: CUfunction, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the function is live.
    unsafe { call!(cuFuncGetAttribute(&mut value, attribute, function)) }?;
    Ok(value as u32)
}
