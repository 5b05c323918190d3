//! A module's variables, as buffers.

use std::ffi::CString;
use std::sync::Arc;

use bytemuck::Pod;

use super::module::{Code, Module, Owner};
use crate::error::code::{INVALID_VALUE, NOT_FOUND};
use crate::runtime::{Engine, Role};
use crate::track::{Region, Storage, Tracked, cast_len};
use crate::{DeviceBuffer, Error, Result};

/// A variable's memory is its module's, and goes with it.
struct Variable(Arc<Code>);

impl Storage for Variable {
    fn engine(&self) -> &Arc<Engine> {
        self.0.engine()
    }

    fn is_pinned(&self) -> bool {
        false
    }

    fn take_back(self: Arc<Self>, _: &Region) {}

    fn module(&self) -> Option<Arc<dyn Tracked>> {
        Some(Arc::clone(&self.0) as _)
    }
}

impl Module {
    /// Returns a `__device__` or `__constant__` variable, as a buffer that keeps the module loaded.
    ///
    /// Work that uses the buffer is ordered with all of the module's kernels, on any queue, as any
    /// of them may name the variable. To signal a kernel that is running, use an
    /// [`unordered`](DeviceBuffer::unordered) view. Like loading, this may wait for the device, so
    /// do it at start-up.
    ///
    /// One in a namespace must have been named to
    /// [`Gpu::compile_kernels`](crate::Gpu::compile_kernels).
    ///
    /// Every call gives a buffer of the same memory. It has views, but cannot be split.
    ///
    /// # Errors
    ///
    /// Fails if there is no such variable, or it is not a whole number of `T`s.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn variable<T: Pod>(&self, name: &str) -> Result<DeviceBuffer<T>> {
        let code = Arc::clone(&self.0);
        let owned = self.0.symbol(name).to_owned();
        self.0.engine().health.admitting()?;
        let region = self
            .0
            .engine()
            .call(Role::Loader, move |_| code.variable(owned));
        let region = region.await?;
        let len = cast_len::<T>(region.address(), region.bytes());
        let len = len.map_err(|error| error.during(format_args!("the variable {name:?}")))?;
        Ok(DeviceBuffer::new(region, len))
    }
}

impl Code {
    /// Runs on the loader thread. All buffers of one variable share a region, and so its marks.
    fn variable(self: Arc<Self>, name: String) -> Result<Arc<Region>> {
        if let Some(known) = self.variables.lock().get(&name).and_then(|it| it.upgrade()) {
            return Ok(known);
        }
        let unknown = || Error::invalid(format!("the module has no variable {name:?}"));
        let (Some(Owner::Ours(module)), Ok(symbol)) = (&self.owner, CString::new(&*name)) else {
            return Err(unknown());
        };
        let extent = match self
            .loader
            .timelines
            .room()
            .paused(|| self.engine().driver().variable(module, &symbol))
        {
            // The driver calls an empty name invalid.
            Err(error) if matches!(error.driver_code(), Some(NOT_FOUND | INVALID_VALUE)) => {
                return Err(unknown());
            }
            found => found?,
        };
        let storage = Arc::new(Variable(Arc::clone(&self)));
        // SAFETY: the storage keeps the module loaded.
        let region = Arc::new(unsafe { Region::new(extent.start, extent.bytes, storage) });
        self.variables.lock().insert(name, Arc::downgrade(&region));
        Ok(region)
    }
}
