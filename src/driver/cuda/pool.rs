//! The driver's pool of stream-ordered device memory.

use std::{mem, ptr};

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};

use super::call;
use crate::driver::{PoolSize, StreamRef};
use crate::error::code::NOT_SUPPORTED;
use crate::{Error, ErrorKind, Result};

/// Makes a pool that has been seen to allocate, on an idle `stream`.
///
/// A pool reserves far more addresses than the device has memory, when it is made or first used.
/// Under a limit on those, as from `ulimit -v`, only plain allocation works, so the answer is then
/// that of a device with no pools.
pub(super) fn open(device: sys::CUdevice, stream: StreamRef<'_>) -> Result<sys::CUmemoryPool> {
    let try_out = |pool| {
        let mut start = 0;
        // SAFETY: the pool is new, the stream is borrowed, and nothing uses the byte.
        unsafe {
            call!(cuMemAllocFromPoolAsync(&mut start, 1, pool, stream.0 as _))
                .and_then(|()| call!(cuMemFreeAsync(start, stream.0 as _)))
                .and_then(|()| call!(cuStreamSynchronize(stream.0 as _)))
                .inspect_err(|_| _ = sys::cuMemPoolDestroy(pool))
                .map(|()| pool)
        }
    };
    match create(device).and_then(try_out) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {
            tracing::warn!(
                target: "cuda_await",
                "no memory pool can be had, perhaps under `ulimit -v`, so frees wait for the device"
            );
            Err(Error::driver("making a memory pool", NOT_SUPPORTED))
        }
        opened => opened,
    }
}

/// The pool keeps all that is freed, until it is trimmed.
pub(super) fn create(device: sys::CUdevice) -> Result<sys::CUmemoryPool> {
    let mut pool = ptr::null_mut();
    let mut kept = u64::MAX;
    let threshold = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: zero is the default of every property. The location's fields are named differently
    // across cudarc's bindings, but always begin with a type and a device, of 32 bits each.
    unsafe {
        let mut properties = mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
        let properties = properties.as_mut_ptr();
        let kept = (&raw mut kept).cast();
        let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
        let location = (&raw mut (*properties).location).cast::<[i32; 2]>();
        location.write([on_device, device]);
        (*properties).allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        call!(cuMemPoolCreate(&mut pool, properties))?;
        call!(cuMemPoolSetAttribute(pool, threshold, kept))?;
    }
    Ok(pool)
}

/// # Safety
///
/// The pool is live.
pub(super) unsafe fn size(pool: sys::CUmemoryPool) -> Result<PoolSize> {
    let get = |name| {
        let mut bytes = 0_u64;
        // SAFETY: the caller's promise. Both attributes have 64 bits.
        unsafe { call!(cuMemPoolGetAttribute(pool, name, (&raw mut bytes).cast())) }?;
        Ok::<_, Error>(bytes as usize)
    };
    let reserved = get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
    let cached = reserved.saturating_sub(get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?);
    Ok(PoolSize { reserved, cached })
}

/// Bytes that `ours` and the device's default pool hold, and that nobody uses. The driver takes
/// them back when memory runs short.
///
/// # Safety
///
/// The pool is live.
pub(super) unsafe fn cached(ours: sys::CUmemoryPool, device: sys::CUdevice) -> Result<usize> {
    let mut default = ptr::null_mut();
    // SAFETY: the caller's promise.
    unsafe {
        // There may be addresses for only one pool. The other then holds nothing.
        let theirs = match call!(cuDeviceGetDefaultMemPool(&mut default, device)) {
            Ok(()) => size(default)?.cached,
            Err(_) => 0,
        };
        Ok(size(ours)?.cached + theirs)
    }
}
