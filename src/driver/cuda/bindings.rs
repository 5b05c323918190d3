//! Refuses cudarc's bindings for CUDA 11, with one clear message.
//!
//! The assertion below gives the message. But calls of functions that CUDA 11 lacks would bury it
//! under other errors, and they cannot be left out, as cudarc tells no build script which bindings
//! it has. So each such function is called here, beside a fallback of the same name. A glob import
//! shadows the fallback whenever the real function exists.
#![allow(dead_code, non_snake_case, unused_imports)]

use std::ffi::{c_char, c_void};
use std::ptr;

use cudarc::driver::sys::{CUDA_VERSION, CUresult, CUstream};

use super::status::check;
use crate::Result;

const _: () = assert!(
    CUDA_VERSION >= 12_000,
    "cuda-await needs cudarc's bindings for CUDA 12.0 or later, and these are for CUDA 11. Set \
     CUDARC_CUDA_VERSION=12000 or higher, which needs no toolkit, and turn on no `cuda-11xxx` \
     feature of cudarc."
);

/// Calls `cuStreamGetId`.
///
/// # Safety
///
/// The stream is live.
pub(super) unsafe fn stream_id(stream: CUstream, id: &mut u64) -> Result<()> {
    unsafe fn cuStreamGetId(_: CUstream, _: *mut u64) -> CUresult {
        unreachable!()
    }
    {
        use cudarc::driver::sys::*;
        // SAFETY: the caller's promise.
        check("cuStreamGetId", unsafe { cuStreamGetId(stream, id) } as u32)
    }
}

/// Looks up the driver's function `name`, as it was in CUDA `version`. The result may be null.
///
/// # Safety
///
/// The driver is present, and `name` ends with a NUL.
pub(super) unsafe fn address(name: *const c_char, version: i32) -> Result<*mut c_void> {
    type Out<T> = *mut *mut T;
    unsafe fn cuGetProcAddress_v2(
        _: *const c_char,
        _: Out<c_void>,
        _: i32,
        _: u64,
        _: Out<()>,
    ) -> CUresult {
        unreachable!()
    }
    {
        use cudarc::driver::sys::*;
        let mut found = ptr::null_mut();
        // SAFETY: the caller's promise. The status pointer may be null.
        let code = unsafe { cuGetProcAddress_v2(name, &mut found, version, 0, ptr::null_mut()) };
        check("cuGetProcAddress_v2", code as u32).map(|()| found)
    }
}
