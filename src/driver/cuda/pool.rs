//! The driver's pool of stream-ordered device memory.

use std::{mem, ptr};

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};

use super::call;
use crate::Result;

/// The pool keeps all that is freed, until it is trimmed.
pub(super) fn create(device: sys::CUdevice) -> Result<sys::CUmemoryPool> {
    let (mut pool, mut kept) = (ptr::null_mut(), u64::MAX);
    let threshold = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: zero is the default of every property. The location's fields are named differently
    // across cudarc's bindings, but always begin with a type and a device, of 32 bits each.
    unsafe {
        let mut properties = mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
        let (properties, kept) = (properties.as_mut_ptr(), (&raw mut kept).cast());
        let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
        let location = (&raw mut (*properties).location).cast::<[i32; 2]>();
        location.write([on_device, device]);
        (*properties).allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        call!(cuMemPoolCreate(&mut pool, properties))?;
        call!(cuMemPoolSetAttribute(pool, threshold, kept))?;
        grant_peers(pool, device);
    }
    Ok(pool)
}

/// Lets every device that can reach this one use the pool's memory, for direct copies and for NCCL.
/// Where that fails, the driver copies through the host instead.
unsafe fn grant_peers(pool: sys::CUmemoryPool, device: sys::CUdevice) {
    const READ_WRITE: i32 = 3;
    let (mut count, on_device) = (
        0,
        sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32,
    );
    // SAFETY: the pool is live. An access is a location and its flags, of 32 bits each.
    unsafe {
        sys::cuDeviceGetCount(&mut count);
        for peer in (0..count).filter(|&peer| peer != device) {
            let (mut can, access) = (0, [on_device, peer, READ_WRITE]);
            sys::cuDeviceCanAccessPeer(&mut can, peer, device);
            if can != 0 {
                sys::cuMemPoolSetAccess(pool, access.as_ptr().cast(), 1);
            }
        }
    }
}

/// Bytes that `ours` and the device's default pool hold, and that nobody uses. The driver takes
/// them back when memory runs short.
///
/// # Safety
///
/// The pool is live.
pub(super) unsafe fn cached(ours: sys::CUmemoryPool, device: sys::CUdevice) -> Result<usize> {
    let (mut default, mut cached) = (ptr::null_mut(), 0);
    // SAFETY: the caller's promise. Both attributes have 64 bits.
    unsafe {
        call!(cuDeviceGetDefaultMemPool(&mut default, device))?;
        for pool in [ours, default] {
            let get = |name| {
                let mut bytes = 0_u64;
                call!(cuMemPoolGetAttribute(pool, name, (&raw mut bytes).cast())).map(|()| bytes)
            };
            let reserved = get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
            cached += reserved.saturating_sub(get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?);
        }
    }
    Ok(cached as usize)
}
