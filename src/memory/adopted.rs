//! Buffers over device memory or pinned memory that other code allocated.
//!
//! The user supplies an *owner*: any value that keeps the memory valid, such as a tensor. The
//! region's storage holds the owner, so it is dropped only after the buffer and all work that uses
//! it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;

use crate::driver::{Address, Bound};
use crate::runtime::Engine;
use crate::track::{Kept, Region, Storage, Tracked, byte_size};
use crate::{DeviceBuffer, Error, HostBuffer, Refused, Result};

/// The storage of one adopted region.
struct Adopted {
    engine: Arc<Engine>,
    /// The user's value that keeps the memory valid. `Kept` drops it on the cleanup thread.
    owner: Arc<Kept>,
    is_pinned: bool,
}

impl Storage for Adopted {
    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    /// Only updates the statistics. The memory is released when the storage drops, and the owner
    /// with it.
    fn take_back(self: Arc<Self>, region: &Region) {
        if !self.is_pinned {
            self.engine
                .counters
                .device_bytes
                .fetch_sub(region.bytes(), Relaxed);
        }
    }

    /// Leaks the owner, because the device may still be using its memory.
    fn write_off(&self, _: &Region) {
        self.owner.marks().give_away();
        self.engine.counters.leaked_values.fetch_add(1, Relaxed);
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// Wraps `len` elements of device memory at `address`, or gives `owner` back with the error.
    ///
    /// # Safety
    ///
    /// See `Gpu::adopt_raw_memory`.
    pub(crate) unsafe fn adopt<O: Send + 'static>(
        engine: &Arc<Engine>,
        address: Address,
        len: usize,
        owner: O,
    ) -> Result<Self, Refused<O>> {
        // SAFETY: the caller's promise.
        let region = unsafe { adopt::<T, O>(engine, address, len, owner, false) }?;
        engine
            .counters
            .device_bytes
            .fetch_add(region.bytes(), Relaxed);
        Ok(Self::new(region, len))
    }
}

impl<T: Pod> HostBuffer<T> {
    /// Wraps `len` elements of pinned memory at `start`, or gives `owner` back with the error.
    ///
    /// # Safety
    ///
    /// See `Gpu::adopt_raw_host_memory`.
    pub(crate) unsafe fn adopt<O: Send + 'static>(
        engine: &Arc<Engine>,
        start: *mut T,
        len: usize,
        owner: O,
    ) -> Result<Self, Refused<O>> {
        let address = start.expose_provenance() as Address;
        // SAFETY: the caller's promise.
        let region = unsafe { adopt::<T, O>(engine, address, len, owner, true) }?;
        Ok(Self::new(region, len))
    }
}

/// Checks the memory, and makes a region of it that keeps `owner` alive.
///
/// # Safety
///
/// If the driver recognises the memory, it must stay valid until `owner` is dropped.
unsafe fn adopt<T, O: Send + 'static>(
    engine: &Arc<Engine>,
    address: Address,
    len: usize,
    owner: O,
    is_pinned: bool,
) -> Result<Arc<Region>, Refused<O>> {
    let bytes = match check::<T>(engine, address, len, is_pinned) {
        Ok(bytes) => bytes,
        Err(error) => return Err(Refused::new(error, owner)),
    };
    let owner = Kept::new(owner).0;
    let engine = Arc::clone(engine);
    owner.held_by(&engine);
    let storage = Arc::new(Adopted {
        engine,
        owner,
        is_pinned,
    });
    // SAFETY: the caller promises that the memory lives as long as the owner, which the storage
    // holds. `check` has confirmed that it is pinned or on the device, as the storage says.
    Ok(Arc::new(unsafe { Region::new(address, bytes, storage) }))
}

/// Checks that the memory is aligned for `T` and of the expected kind, and returns its size in
/// bytes.
fn check<T>(engine: &Arc<Engine>, address: Address, len: usize, is_pinned: bool) -> Result<usize> {
    let bytes = byte_size::<T>(len)?;
    let driver = &**engine.driver();
    engine.health.admitting()?;
    if !address.is_multiple_of(align_of::<T>() as Address) {
        let name = std::any::type_name::<T>();
        let align = align_of::<T>();
        let message =
            format!("the address {address:#x} is not aligned to {align} bytes, for {name}");
        return Err(Error::invalid(message));
    }
    if bytes == 0 {
        return Ok(0);
    }
    let _bound = Bound::new(driver)?;
    let end = address.saturating_add(bytes as Address);
    let (is_right, expected) = if is_pinned {
        (
            driver.is_pinned_memory(address..end),
            "one allocation of pinned memory; pin it with cuMemHostRegister, or copy it with `Queue::upload`",
        )
    } else {
        let is_on_device =
            || Ok(driver.is_device_memory(address)? && driver.is_device_memory(end - 1)?);
        (is_on_device(), "all device memory")
    };
    if !is_right.map_err(|error| engine.observe(error))? {
        return Err(Error::invalid(format!(
            "{bytes} bytes at {address:#x} are not {expected}"
        )));
    }
    Ok(bytes)
}
