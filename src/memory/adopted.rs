//! Device memory that something else owns.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;

use crate::driver::{Address, Bound};
use crate::runtime::Engine;
use crate::track::{Kept, Region, Storage, Tracked, byte_size};
use crate::{DeviceBuffer, Error, Refused, Result};

struct Adopted {
    engine: Arc<Engine>,
    owner: Arc<Kept>,
}

impl Storage for Adopted {
    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn is_pinned(&self) -> bool {
        false
    }

    /// Dropping the storage drops the owner.
    fn take_back(self: Arc<Self>, region: &Region) {
        self.engine
            .counters
            .device_bytes
            .fetch_sub(region.bytes(), Relaxed);
    }

    fn write_off(&self, _: &Region) {
        self.owner.marks().give_away();
        self.engine.counters.leaked_values.fetch_add(1, Relaxed);
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// # Safety
    ///
    /// See `Gpu::adopt_raw_memory`.
    pub(crate) unsafe fn adopt<O: Send + 'static>(
        engine: &Arc<Engine>,
        address: Address,
        len: usize,
        owner: O,
    ) -> Result<Self, Refused<O>> {
        let bytes = match check::<T>(engine, address, len) {
            Ok(bytes) => bytes,
            Err(error) => return Err(Refused::new(error, owner)),
        };
        let owner = Kept::new(owner).0;
        let engine = Arc::clone(engine);
        owner.held_by(&engine);
        engine.counters.device_bytes.fetch_add(bytes, Relaxed);
        // SAFETY: the caller's promise.
        let region = unsafe { Region::new(address, bytes, Arc::new(Adopted { engine, owner })) };
        Ok(Self::new(Arc::new(region), len))
    }
}

fn check<T>(engine: &Arc<Engine>, address: Address, len: usize) -> Result<usize> {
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
    let _bound = Bound::new(driver)?;
    let last = bytes.checked_sub(1);
    for end in last
        .map(|last| [address, address.saturating_add(last as Address)])
        .into_iter()
        .flatten()
    {
        if !driver
            .is_device_memory(end)
            .map_err(|error| engine.observe(error))?
        {
            let message = format!("{bytes} bytes at {address:#x} are not all device memory");
            return Err(Error::invalid(message));
        }
    }
    Ok(bytes)
}
