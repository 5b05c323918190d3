//! Pinning host memory.
//!
//! `cuMemHostAlloc` holds the driver's lock for over half a millisecond a MiB. The virtual memory
//! calls hold it for no time at all. Where the driver or the device lacks them, memory is touched
//! first and registered afterwards, which holds the lock for a fifteenth as long. A block must be
//! registered whole, as the driver refuses a copy that spans two registrations.
//!
//! The crate gives the host and the device one address for a block. Not every device can use
//! registered memory that way, and there only `cuMemHostAlloc` will do.

use std::alloc::{self, Layout};
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use cudarc::driver::sys;

use super::status::call;
use crate::driver::{Address, Stalling};
use crate::error::code::OUT_OF_MEMORY;
use crate::{Error, Result};

/// The granule of the virtual memory calls, and a huge page.
const GRANULE: usize = 2 << 20;
/// Two location types and a device attribute, given as numbers because older bindings lack them.
const ON_DEVICE: i32 = 1;
const ON_HOST_NODE: i32 = 3;
const NEAREST_HOST_NODE: i32 = 134;

/// Allocates pinned memory by the best method that the driver has.
pub(super) struct Pinning {
    preferred: Method,
    /// How each block was pinned, which decides how it is freed.
    blocks: Mutex<HashMap<Address, Method>>,
}

/// A method of pinning, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
    /// `cuMemCreate` on a NUMA node of the host, mapped for both the host and the device.
    Virtual { device: sys::CUdevice, node: i32 },
    /// Ordinary memory, pinned afterwards with `cuMemHostRegister`.
    Registered,
    /// `cuMemHostAlloc`.
    HostAlloc,
}

impl Pinning {
    /// Finds the best method by trying the virtual memory calls, as older drivers have no attribute
    /// that says whether those work for host memory.
    pub(super) fn choose(device: sys::CUdevice) -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let nodes = nodes_to_try(attribute(device, NEAREST_HOST_NODE), &status);
        let mut methods = nodes
            .into_iter()
            .map(|node| Method::Virtual { device, node });
        let method = methods.find(|method| method.works());
        Self::new(method.unwrap_or_else(|| Method::without_virtual_calls(device)))
    }

    fn new(preferred: Method) -> Self {
        let blocks = Mutex::default();
        Self { preferred, blocks }
    }

    fn blocks(&self) -> MutexGuard<'_, HashMap<Address, Method>> {
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn allocate(&self, bytes: usize, stalling: Stalling<'_>) -> Result<Address> {
        let bytes = bytes.next_multiple_of(GRANULE);
        let mut method = self.preferred;
        let mut start = method.allocate(bytes, stalling);
        if start.is_err() && method != Method::HostAlloc {
            // One node may be full while the host is not. This takes memory from any.
            method = Method::HostAlloc;
            start = method.allocate(bytes, stalling);
        }
        start.inspect(|&start| _ = self.blocks().insert(start, method))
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
        let method = self.blocks().remove(&start);
        let method = method.ok_or_else(|| Error::invalid("the memory is not pinned"))?;
        // SAFETY: the caller's promise.
        unsafe { method.free(start, bytes.next_multiple_of(GRANULE), stalling) }
    }
}

impl Method {
    fn without_virtual_calls(device: sys::CUdevice) -> Self {
        const REGISTERS_AT_HOST_ADDRESS: i32 = 91;
        let has_one_address =
            attribute(device, REGISTERS_AT_HOST_ADDRESS).is_some_and(|it| it != 0);
        if has_one_address {
            Self::Registered
        } else {
            Self::HostAlloc
        }
    }

    /// Returns whether one granule can be pinned and freed this way.
    fn works(self) -> bool {
        // SAFETY: nothing uses the block.
        let free = |start| unsafe { self.free(start, GRANULE, &mut |call| call()) };
        let start = self.allocate(GRANULE, &mut |call| call());
        start.and_then(free).is_ok()
    }

    fn allocate(self, bytes: usize, stalling: Stalling<'_>) -> Result<Address> {
        match self {
            Self::Virtual { device, node } => map(bytes, device, node),
            Self::Registered => register(bytes, stalling),
            Self::HostAlloc => host_alloc(bytes, stalling),
        }
    }

    /// # Safety
    ///
    /// The block was pinned this way, with this size, and nothing uses it.
    unsafe fn free(self, start: Address, bytes: usize, stalling: Stalling<'_>) -> Result<()> {
        let mut freed = Ok(());
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Virtual { .. } => {
                    call!(cuMemUnmap(start, bytes))?;
                    call!(cuMemAddressFree(start, bytes))
                }
                Self::Registered => {
                    stalling(&mut || freed = call!(cuMemHostUnregister(start as _)));
                    freed?;
                    alloc::dealloc(start as _, layout(bytes)?);
                    Ok(())
                }
                Self::HostAlloc => {
                    stalling(&mut || freed = call!(cuMemFreeHost(start as _)));
                    freed
                }
            }
        }
    }
}

/// The NUMA nodes that have memory for this process, with the `nearest` first. Some drivers crash
/// when they are asked for memory of any other node.
///
/// Linux lists them in the process's `status`, as in `Mems_allowed_list: 0-1,4`. With no such line
/// the system has one node.
fn nodes_to_try(nearest: Option<i32>, status: &str) -> Vec<i32> {
    /// Each node costs one failed call where the virtual memory calls are missing.
    const MOST_TRIED: usize = 8;
    let list = status
        .lines()
        .find_map(|line| line.strip_prefix("Mems_allowed_list:"));
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<i32>().ok()?..=last.parse().ok()?)
    };
    let ranges = list.unwrap_or("0").trim().split(',').filter_map(range);
    let mut nodes: Vec<_> = ranges.flatten().collect();
    nodes.sort_by_key(|&node| Some(node) != nearest);
    nodes.truncate(MOST_TRIED);
    nodes
}

/// Reads a device attribute by its number, which cudarc's enum may not have.
fn attribute(device: sys::CUdevice, name: i32) -> Option<i32> {
    type Get = unsafe extern "C" fn(*mut i32, i32, sys::CUdevice) -> u32;
    let mut value = 0;
    // SAFETY: that is the function's type. An unknown attribute is a plain error.
    unsafe {
        let get = super::library::find::<Get>(c"cuDeviceGetAttribute", 12_000)?;
        (get(&mut value, name, device) == 0).then_some(value)
    }
}

/// Pins memory with the virtual memory calls. A step that fails undoes the steps before it.
fn map(bytes: usize, device: sys::CUdevice, node: i32) -> Result<Address> {
    const READ_WRITE: i32 = 3;
    let mut start = 0;
    let mut memory = 0;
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

/// Allocates ordinary memory and touches each page, and only then makes the call that stalls.
fn register(bytes: usize, stalling: Stalling<'_>) -> Result<Address> {
    let layout = layout(bytes)?;
    let mut registered = Ok(());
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

fn host_alloc(bytes: usize, stalling: Stalling<'_>) -> Result<Address> {
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    let mut start = ptr::null_mut();
    let mut allocated = Ok(());
    // SAFETY: the pointer is to a local.
    stalling(&mut || allocated = unsafe { call!(cuMemHostAlloc(&mut start, bytes, flags)) });
    allocated?;
    // SAFETY: the memory is ours, and of this size.
    unsafe { start.cast::<u8>().write_bytes(0, bytes) };
    Ok(start as Address)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::cuda::{ContextSource, Cuda, PendingCall};
    use crate::driver::{Command, Extent, MemoryCalls, Route, StreamCalls};

    #[test]
    fn only_nodes_with_memory_are_tried_and_the_nearest_first() {
        let status = "Name:\tserver\nMems_allowed_list:\t0-1,4\nThreads:\t3\n";
        assert_eq!(nodes_to_try(Some(4), status), [4, 0, 1]);
        assert_eq!(nodes_to_try(Some(2), status), [0, 1, 4]);
        assert_eq!(nodes_to_try(Some(-1), ""), [0]);
    }

    /// Has a kernel, and then a copy engine, use two blocks at the host's addresses.
    fn assert_pins(method: fn(sys::CUdevice) -> Method) -> Result<()> {
        const BYTES: usize = 3 << 20;
        let cuda = Cuda::open(Cuda::find(ContextSource::Ordinal(0), PendingCall::new())?)?;
        let pinning = Pinning::new(method(cuda.cudarc().cu_device()));
        let stream = cuda.own().stream.borrow();
        let mut stalls = 0;
        let stalling: Stalling<'_> = &mut |call| {
            stalls += 1;
            call();
        };
        let first = Extent::new(pinning.allocate(BYTES, stalling)?, BYTES, true);
        let second = Extent::new(pinning.allocate(BYTES, stalling)?, BYTES, true);
        let device = Extent::new(cuda.allocate(BYTES, stream)?, BYTES, true);
        // SAFETY: each block has `BYTES`, and is read and freed only once the stream is idle.
        unsafe {
            cuda.issue(Command::fill(first, &[7]), stream)?;
            cuda.issue(Command::copy(device, first, Route::Engine), stream)?;
            cuda.issue(Command::copy(second, device, Route::Engine), stream)?;
            cuda.synchronize(stream)?;
            let bytes = std::slice::from_raw_parts(second.start as *const u8, BYTES);
            assert!(bytes.iter().all(|&byte| byte == 7));
            cuda.free(device.start, stream)?;
            pinning.free(first.start, BYTES, stalling)?;
            pinning.free(second.start, BYTES, stalling)?;
        }
        assert_eq!(stalls, 4);
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn memory_is_pinned_without_the_virtual_calls() -> Result<()> {
        assert_pins(Method::without_virtual_calls)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn memory_is_pinned_without_registering() -> Result<()> {
        assert_pins(|_| Method::HostAlloc)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn memory_is_pinned_though_its_node_is_refused() -> Result<()> {
        assert_pins(|device| Method::Virtual { device, node: 1000 })
    }
}
