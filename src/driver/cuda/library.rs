//! Finds the driver, and those of its functions that not every driver has.

use std::ffi::{CStr, c_char, c_void};

use cudarc::driver::sys::{self, CUevent, CUfunction, CUjit_option, CUmodule};

use super::abi::{Extended, NodeParams};
use super::status::call;
use super::{bindings, log};
use crate::{Error, ErrorKind, Result};

/// Defines a function that tells whether cudarc can load a library.
///
/// `is_culib_present` exists only when cudarc loads at run time. Then the glob import shadows the
/// fallback; otherwise the library is linked, and so present.
macro_rules! presence_probe {
    ($name:ident, $library:ident) => {
        #[allow(dead_code, unused_imports)]
        pub(super) fn $name() -> bool {
            unsafe fn is_culib_present() -> bool {
                true
            }
            {
                use cudarc::$library::sys::*;
                // SAFETY: it only opens NVIDIA's library, as the first call would.
                unsafe { is_culib_present() }
            }
        }
    };
}
presence_probe!(has_driver, driver);
presence_probe!(has_nvrtc, nvrtc);

/// Starts the driver, and returns its version.
pub(super) fn init() -> Result<i32> {
    let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message);
    let advice = "to run without a GPU, use `Gpu::simulated`";
    if !has_driver() {
        return Err(unavailable(format!(
            "no CUDA driver was found (libcuda); install NVIDIA's driver or, {advice}"
        )));
    }
    let mut version = 0;
    // SAFETY: the library is present, and every driver has both functions.
    unsafe { call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut version))) }
        .map_err(|error| error.with_detail(advice).with_kind(ErrorKind::Unavailable))?;
    if version < 12_000 {
        return Err(unavailable(format!(
            "the driver supports CUDA {}.{}, and 12.0 is needed; update it",
            version / 1000,
            version % 1000 / 10
        )));
    }
    // SAFETY: `log::Dump` is the function's signature as of `log::VERSION`.
    if let Some(dump) = unsafe { find(c"cuLogsDumpToMemory", version.min(log::VERSION)) } {
        log::open(dump);
    }
    Ok(version)
}

type Args = *mut *mut c_void;

/// The last three arguments are the library's own options, of which we give none.
type LoadLibrary = unsafe extern "C" fn(
    &mut usize,
    *const u8,
    *mut CUjit_option,
    Args,
    u32,
    usize,
    usize,
    u32,
) -> u32;

/// The driver's functions that are looked up by name, each `None` if the driver lacks it.
///
/// cudarc's bindings may not have these functions, and where they do, a call panics if the driver
/// is too old. [`Optional::find`] shows which function each field is.
pub(super) struct Optional {
    pub(super) elapsed: Option<unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> u32>,
    pub(super) count: Option<unsafe extern "C" fn(*mut u32, CUmodule) -> u32>,
    pub(super) enumerate: Option<unsafe extern "C" fn(*mut CUfunction, u32, CUmodule) -> u32>,
    pub(super) name: Option<unsafe extern "C" fn(*mut *const c_char, CUfunction) -> u32>,
    pub(super) launch: Option<unsafe extern "C" fn(*const Extended, CUfunction, Args, Args) -> u32>,
    pub(super) load: Option<unsafe extern "C" fn(CUfunction) -> u32>,
    pub(super) loading_mode: Option<unsafe extern "C" fn(&mut u32) -> u32>,
    pub(super) load_library: Option<LoadLibrary>,
    pub(super) module_of: Option<unsafe extern "C" fn(&mut usize, usize) -> u32>,
    pub(super) unload_library: Option<unsafe extern "C" fn(usize) -> u32>,
    pub(super) add_node:
        Option<unsafe extern "C" fn(&mut usize, usize, *const usize, usize, &NodeParams) -> u32>,
    pub(super) patch_node: Option<unsafe extern "C" fn(usize, usize, &NodeParams) -> u32>,
    pub(super) context_of_green: Option<unsafe extern "C" fn(&mut usize, usize) -> u32>,
    pub(super) param:
        Option<unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> u32>,
}

impl Optional {
    pub(super) fn find(driver_version: i32) -> Self {
        let version = driver_version.min(12_040);
        // SAFETY: each field's type is the signature of its function in CUDA 12.0 to 12.4.
        unsafe {
            Self {
                elapsed: find(c"cuEventElapsedTime", version),
                count: find(c"cuModuleGetFunctionCount", version),
                enumerate: find(c"cuModuleEnumerateFunctions", version),
                name: find(c"cuFuncGetName", version),
                launch: find(c"cuLaunchKernelEx", version),
                load: find(c"cuFuncLoad", version),
                loading_mode: find(c"cuModuleGetLoadingMode", version),
                load_library: find(c"cuLibraryLoadData", version),
                module_of: find(c"cuLibraryGetModule", version),
                unload_library: find(c"cuLibraryUnload", version),
                add_node: find(c"cuGraphAddKernelNode", version),
                patch_node: find(c"cuGraphExecKernelNodeSetParams", version),
                context_of_green: find(c"cuCtxFromGreenCtx", version),
                param: find(c"cuFuncGetParamInfo", version),
            }
        }
    }
}

/// Looks up one of the driver's functions, as it was in CUDA `version`.
///
/// # Safety
///
/// `F` is the function pointer type of `name` as of `version`.
pub(super) unsafe fn find<F>(name: &CStr, version: i32) -> Option<F> {
    // SAFETY: the caller vouches for `F`.
    unsafe {
        let found = bindings::address(name.as_ptr(), version).ok()?;
        (!found.is_null()).then(|| std::mem::transmute_copy(&found))
    }
}
