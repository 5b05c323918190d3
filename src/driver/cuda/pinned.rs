//! Pinning host memory.
//!
//! `cuMemHostAlloc` holds the driver's lock for over half a millisecond a MiB. The virtual memory
//! calls hold it for no time at all. Where the driver or the device lacks them, memory is touched
//! first and registered afterwards, which holds the lock for a fifteenth as long. A block must be
//! registered whole, as the driver refuses a copy that spans two registrations.

use std::alloc::{self, Layout};
use std::{mem, ptr};

use cudarc::driver::sys;

use super::call;
use crate::driver::{Address, Stalling};
use crate::{Error, Result};

/// The granule of the virtual memory calls, and a huge page.
const GRANULE: usize = 2 << 20;
/// These are numbers because older bindings lack them.
const ON_DEVICE: i32 = 1;
const ON_HOST_NODE: i32 = 3;
const NEAREST_HOST_NODE: i32 = 134;

pub(super) enum Pinning {
    /// With the device, and its nearest NUMA node.
    Virtual(sys::CUdevice, i32),
    Registered,
}

impl Pinning {
    /// Tries the virtual memory calls once, as no attribute of older drivers tells.
    pub(super) fn choose(device: sys::CUdevice) -> Self {
        type Get = unsafe extern "C" fn(*mut i32, i32, sys::CUdevice) -> u32;
        let mut node = 0;
        // SAFETY: that is the function's type. An unknown attribute is a plain error.
        unsafe {
            let get = super::library::find::<Get>(c"cuDeviceGetAttribute", 12_000);
            get.map(|get| get(&mut node, NEAREST_HOST_NODE, device));
        }
        let (mapped, inline) = (
            Self::Virtual(device, node.max(0)),
            &mut |call: &mut dyn FnMut()| call(),
        );
        // SAFETY: nothing uses the block.
        let free = |start| unsafe { mapped.free(start, GRANULE, &mut |call| call()) };
        match mapped.allocate(GRANULE, inline).and_then(free) {
            Ok(()) => mapped,
            Err(_) => Self::Registered,
        }
    }

    pub(super) fn allocate(&self, bytes: usize, stalling: Stalling<'_>) -> Result<Address> {
        let bytes = bytes.next_multiple_of(GRANULE);
        match *self {
            Self::Virtual(device, node) => map(bytes, device, node),
            Self::Registered => register(bytes, stalling),
        }
    }

    /// # Safety
    ///
    /// The block came from `allocate`, with this size, and nothing uses it.
    pub(super) unsafe fn free(
        &self,
        start: Address,
        bytes: usize,
        stalling: Stalling<'_>,
    ) -> Result<()> {
        let (bytes, mut freed) = (bytes.next_multiple_of(GRANULE), Ok(()));
        // SAFETY: the caller's promise.
        unsafe {
            if let Self::Virtual(..) = self {
                call!(cuMemUnmap(start, bytes))?;
                return call!(cuMemAddressFree(start, bytes));
            }
            stalling(&mut || freed = call!(cuMemHostUnregister(start as _)));
            freed?;
            alloc::dealloc(start as _, layout(bytes)?);
        }
        Ok(())
    }
}

fn map(bytes: usize, device: sys::CUdevice, node: i32) -> Result<Address> {
    const READ_WRITE: i32 = 3;
    let (mut start, mut memory) = (0, 0);
    // The fields of a location are named differently across cudarc's bindings, but are always a
    // type and an id. An access is a location and its flags.
    let access = [
        [ON_HOST_NODE, node, READ_WRITE],
        [ON_DEVICE, device, READ_WRITE],
    ];
    const { assert!(size_of::<sys::CUmemAccessDesc>() == size_of::<[i32; 3]>()) };
    // SAFETY: zero is the default of every property. The mapping keeps the memory alive.
    unsafe {
        let mut properties = mem::MaybeUninit::<sys::CUmemAllocationProp>::zeroed();
        let properties = properties.as_mut_ptr();
        (*properties).type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        let location = (&raw mut (*properties).location).cast::<[i32; 2]>();
        location.write([ON_HOST_NODE, node]);
        call!(cuMemCreate(&mut memory, bytes, properties, 0))?;
        let mapped = call!(cuMemAddressReserve(&mut start, bytes, 0, 0, 0)).and_then(|()| {
            call!(cuMemMap(start, bytes, 0, memory, 0))
                .and_then(|()| {
                    call!(cuMemSetAccess(start, bytes, access.as_ptr().cast(), 2))
                        .inspect_err(|_| _ = sys::cuMemUnmap(start, bytes))
                })
                .inspect_err(|_| _ = sys::cuMemAddressFree(start, bytes))
        });
        sys::cuMemRelease(memory);
        mapped?;
        // Mapping each page now spares a worker the faults.
        (0..bytes)
            .step_by(4096)
            .for_each(|at| ptr::write_volatile((start as *mut u8).add(at), 0));
    }
    Ok(start)
}

fn layout(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes, GRANULE).map_err(Error::other)
}

fn register(bytes: usize, stalling: Stalling<'_>) -> Result<Address> {
    const OUT_OF_MEMORY: u32 = 2;
    let (layout, mut registered) = (layout(bytes)?, Ok(()));
    let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: the layout is not empty, and the memory is ours until it is freed.
    unsafe {
        let start = alloc::alloc(layout);
        if start.is_null() {
            return Err(Error::driver("the allocation", OUT_OF_MEMORY));
        }
        #[cfg(target_os = "linux")]
        libc::madvise(start.cast(), bytes, libc::MADV_HUGEPAGE);
        start.write_bytes(0, bytes);
        stalling(&mut || registered = call!(cuMemHostRegister_v2(start.cast(), bytes, flags)));
        registered.inspect_err(|_| alloc::dealloc(start, layout))?;
        Ok(start as Address)
    }
}
