//! A module's variables, as buffers, and the failures that they carry.
//!
//! Any kernel may read or write any variable of its module, unseen. So a kernel fails if any
//! variable was made from failed work. In turn, a kernel whose own input fails spoils every variable
//! that it could have written. Each is good again once all of it has been written anew.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytemuck::Pod;

use super::module::{Code, Module, Owner};
use crate::driver::DeclaredVariables;
use crate::error::code::{INVALID_VALUE, NOT_FOUND};
use crate::runtime::{Engine, Role};
use crate::sync::Mutex;
use crate::timeline::Point;
use crate::track::{Marks, Region, Storage, Tracked, cast_len};
use crate::{DeviceBuffer, Error, Result};

/// What a module knows of its variables.
pub(super) struct Variables {
    /// By symbol: those that the image shows to be mutable, and those that the host has asked for.
    known: Mutex<HashMap<String, Known>>,
    constant: Vec<String>,
    /// The sources of all kernels that have run, for a variable that is first asked for later.
    kernel_sources: Marks,
    have_buffers: AtomicBool,
}

struct Known {
    /// Only the sources count here. They outlive the region, as the contents do.
    sources: Marks,
    region: Weak<Region>,
}

impl Known {
    fn new() -> Self {
        Self {
            sources: Marks::new(),
            region: Weak::new(),
        }
    }
}

impl Variables {
    pub(super) fn new(declared: DeclaredVariables) -> Self {
        let mutable = declared
            .mutable
            .into_iter()
            .map(|symbol| (symbol, Known::new()));
        Self {
            known: Mutex::new(mutable.collect()),
            constant: declared.constant,
            kernel_sources: Marks::new(),
            have_buffers: false.into(),
        }
    }

    /// Whether the host has ever asked for one.
    pub(super) fn have_buffers(&self) -> bool {
        self.have_buffers.load(Relaxed)
    }
}

impl Code {
    /// Notes that a kernel ran in a submission that fails if any of these `sources` does.
    pub(super) fn kernel_depends_on(&self, sources: &[Point]) {
        let variables = &self.variables;
        let known = variables.known.lock();
        variables.kernel_sources.add_sources(sources);
        // A region may be the last hold on another `Gpu`, so it is dropped after the lock.
        let mut regions = Vec::new();
        for (_, variable) in known
            .iter()
            .filter(|(symbol, _)| !variables.constant.contains(symbol))
        {
            variable.sources.add_sources(sources);
            self.marks().add_sources(sources);
            regions.extend(variable.region.upgrade());
        }
        drop(known);
        regions
            .iter()
            .for_each(|region| region.marks().add_sources(sources));
    }

    /// Changes the variable `symbol`, and gives the module's kernels the sources of all variables.
    fn change_variable(&self, symbol: &str, change: impl FnOnce(&mut Known)) {
        let variables = &self.variables;
        let mut known = variables.known.lock();
        let variable = known.entry(symbol.into()).or_insert_with_key(|symbol| {
            let variable = Known::new();
            let is_mutable = !variables.constant.contains(symbol);
            variable
                .sources
                .set_sources_from(is_mutable.then_some(&variables.kernel_sources).into_iter());
            variable
        });
        change(variable);
        self.marks()
            .set_sources_from(known.values().map(|variable| &variable.sources));
    }
}

/// A variable's memory is its module's, and goes with it.
struct Variable {
    code: Arc<Code>,
    symbol: String,
}

impl Storage for Variable {
    fn engine(&self) -> &Arc<Engine> {
        self.code.engine()
    }

    fn is_pinned(&self) -> bool {
        false
    }

    fn take_back(self: Arc<Self>, _: &Region) {}

    fn module(&self) -> Option<Arc<dyn Tracked>> {
        Some(Arc::clone(&self.code) as _)
    }

    fn depend_on(&self, sources: &[Point]) {
        self.code.change_variable(&self.symbol, |variable| {
            variable.sources.add_sources(sources)
        });
    }

    fn renew(&self) {
        self.code
            .change_variable(&self.symbol, |variable| variable.sources.renew());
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
    /// If a variable is made from a failed collective or from failed work on another `Gpu`, the
    /// module's kernels fail until all of it is written anew. A kernel that reads such data counts as
    /// writing it to each `__device__` variable.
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
        let known = self
            .variables
            .known
            .lock()
            .get(&name)
            .and_then(|variable| variable.region.upgrade());
        if let Some(known) = known {
            return Ok(known);
        }
        let unknown = || Error::invalid(format!("the module has no variable {name:?}"));
        let (Some(Owner::Ours(module)), Ok(symbol)) = (&self.owner, CString::new(&*name)) else {
            return Err(unknown());
        };
        let extent = match self
            .loader
            .timelines
            .gate()
            .paused(|| self.engine().driver().variable(module, &symbol))
        {
            // The driver calls an empty name invalid.
            Err(error) if matches!(error.driver_code(), Some(NOT_FOUND | INVALID_VALUE)) => {
                return Err(unknown());
            }
            found => found?,
        };
        let storage = Arc::new(Variable {
            code: Arc::clone(&self),
            symbol: name.clone(),
        });
        // SAFETY: the storage keeps the module loaded.
        let region = Arc::new(unsafe { Region::new(extent.start, extent.bytes, storage) });
        self.variables.have_buffers.store(true, Relaxed);
        self.change_variable(&name, |variable| {
            variable.region = Arc::downgrade(&region);
            region
                .marks()
                .set_sources_from(std::iter::once(&variable.sources));
        });
        Ok(region)
    }
}
