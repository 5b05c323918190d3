//! The driver's C structs that cudarc's bindings lack, or spell differently between versions.
//!
//! The crate builds against any bindings from CUDA 12.0 on, so it declares these layouts itself.

use std::ffi::c_void;

/// A `CUlaunchAttribute`, whose fields are named differently across cudarc's bindings.
#[repr(C, align(8))]
pub(super) struct Attribute {
    pub(super) id: u32,
    pub(super) padding: u32,
    pub(super) value: [u32; 16],
}

/// A `CUlaunchConfig`, which `cuLaunchKernelEx` takes.
#[repr(C)]
pub(super) struct Extended {
    pub(super) grid: [u32; 3],
    pub(super) block: [u32; 3],
    pub(super) shared_memory: u32,
    pub(super) stream: usize,
    pub(super) attributes: *const Attribute,
    pub(super) count: u32,
}

/// A `CUDA_KERNEL_NODE_PARAMS` of CUDA 12, which older bindings lack.
#[repr(C)]
pub(super) struct NodeParams {
    pub(super) function: usize,
    pub(super) grid: [u32; 3],
    pub(super) block: [u32; 3],
    pub(super) shared_memory: u32,
    pub(super) arguments: *mut *mut c_void,
    pub(super) extra: usize,
    pub(super) kernel: usize,
    pub(super) context: usize,
}
