//! Loading modules, and readying their kernels so that a first launch has nothing left to do.

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys::{self, CUfunction, CUfunction_attribute as Attribute};

use super::exit::{self, Call};
use super::library::Optional;
use super::nvrtc::NO_DEVICE_RUNTIME;
use super::{call, check};
use crate::driver::{Function, Image, Module, Occupancy};
use crate::error::code::{NOT_FOUND, UNKNOWN};
use crate::{ErrorKind, Result};

pub(super) fn load(image: &Image) -> Result<Module> {
    with_log(image, |options, values| {
        let mut module = ptr::null_mut();
        let image = image.0.as_ptr().cast();
        // SAFETY: the image was checked to be whole, and there are two options.
        unsafe { call!(cuModuleLoadDataEx(&mut module, image, 2, options, values)) }?;
        Ok(Module(module as usize))
    })
}

/// The driver's linker runs the compiler that a load would, and does not wait for the device.
pub(super) fn assemble(ptx: Image) -> Result<Image> {
    with_log(&ptx, |options, values| {
        let kind = sys::CUjitInputType::CU_JIT_INPUT_PTX;
        let text = ptx.0.as_ptr().cast_mut().cast();
        let len = ptx.0.len();
        let mut link = ptr::null_mut();
        let mut cubin = ptr::null_mut();
        let mut size = 0;
        // SAFETY: the options outlive the link, the text is only read, and the cubin is copied
        // before the link that owns it is destroyed.
        unsafe {
            call!(cuLinkCreate_v2(2, options, values, &mut link))?;
            let name = c"PTX".as_ptr();
            let image = call!(cuLinkAddData_v2(
                link, kind, text, len, name, 0, options, values
            ))
            .and_then(|()| call!(cuLinkComplete(link, &mut cubin, &mut size)))
            .map(|()| Image(std::slice::from_raw_parts(cubin.cast(), size).to_vec()));
            call!(cuLinkDestroy(link)).and(image)
        }
    })
}

/// Gives `call` two options, which have the driver's compiler log its errors about `image`.
fn with_log<T>(
    image: &Image,
    call: impl FnOnce(*mut sys::CUjit_option, *mut *mut c_void) -> Result<T>,
) -> Result<T> {
    let mut log = vec![0_u8; 16 << 10];
    let mut options = [
        sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
        sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ];
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), (log.len() - 1) as _];
    let has = |text: &[u8]| image.0.windows(text.len()).any(|bytes| bytes == text);
    let called = exit::during(Call::Load, || {
        call(options.as_mut_ptr(), values.as_mut_ptr())
    });
    let called = called.map_err(|error| match error.driver_code() {
        Some(NOT_FOUND | UNKNOWN) if has(b"LaunchDevice") => error.with_detail(NO_DEVICE_RUNTIME),
        _ => error,
    });
    called.map_err(|error| match CStr::from_bytes_until_nul(&log) {
        Ok(log) if !log.is_empty() => {
            let error = error.with_detail(log.to_string_lossy().trim_end());
            // The linker has no code for an undefined symbol.
            match error.driver_code() {
                Some(UNKNOWN) => error.with_kind(ErrorKind::Compile),
                _ => error,
            }
        }
        _ => error,
    })
}

pub(super) fn find(module: &Module, name: &CStr) -> Result<CUfunction> {
    let mut function = ptr::null_mut();
    let module = module.0 as _;
    // SAFETY: the module is live.
    unsafe { call!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
    Ok(function)
}

/// Drivers before CUDA 12.4 cannot list a module's kernels.
pub(super) fn list(
    optional: &Optional,
    module: &Module,
) -> Result<Option<Vec<(String, Function)>>> {
    let (Some(count), Some(enumerate), Some(name_of)) =
        (optional.count, optional.enumerate, optional.name)
    else {
        return Ok(None);
    };
    let mut length = 0;
    let module = module.0 as _;
    // SAFETY: the module is live, the list has room for `length` handles, and a name lives as long
    // as its module.
    unsafe {
        check("cuModuleGetFunctionCount", count(&mut length, module))?;
        let mut functions = vec![ptr::null_mut(); length as usize];
        if length > 0 {
            let code = enumerate(functions.as_mut_ptr(), length, module);
            check("cuModuleEnumerateFunctions", code)?;
        }
        let named = |function| {
            let mut name = ptr::null();
            let ready = prepare(optional, function)?;
            check("cuFuncGetName", name_of(&mut name, function))?;
            Ok((CStr::from_ptr(name).to_string_lossy().into(), ready))
        };
        functions
            .into_iter()
            .map(named)
            .collect::<Result<_>>()
            .map(Some)
    }
}

/// Describes a kernel of ours, after letting it use all shared memory and the largest clusters.
///
/// # Safety
///
/// The function is live.
pub(super) unsafe fn prepare(optional: &Optional, raw: CUfunction) -> Result<Function> {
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
        describe(optional, raw)
    }
}

/// Finishes loading a kernel, and describes it.
///
/// # Safety
///
/// The function is live.
pub(super) unsafe fn describe(optional: &Optional, raw: CUfunction) -> Result<Function> {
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
        let max_threads = get(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
        let max_shared_memory = get(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?;
        let ask = |threads, bytes| blocks_that_fit(raw, threads, bytes);
        Ok(Function {
            raw: raw as usize,
            stack_bytes: get(Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)? as usize,
            param_sizes,
            registers: get(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?,
            max_threads,
            max_shared_memory,
            occupancy: Occupancy::measure(max_threads, max_shared_memory, ask),
        })
    }
}

/// A first launch would otherwise do this.
unsafe fn finish_loading(optional: &Optional, function: CUfunction) -> Result<()> {
    // SAFETY: the function is live.
    let code = optional.load.map_or(0, |load| unsafe { load(function) });
    check("cuFuncLoad", code)
}

/// None do if the driver refuses the shape, which must not fail the load: nobody may ever use it.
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
