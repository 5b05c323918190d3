//! A module's global variables as buffers, and how failures spread through them.
//!
//! Data can derive from a *source* that may still fail while this `Gpu` stays healthy: a
//! collective, or work on another `Gpu`. For ordinary buffers, a kernel's arguments show where such
//! data goes. But a kernel can read or write any variable of its module without being passed it, so
//! this file assumes the worst:
//!
//! - A kernel fails if any variable of its module was made from failed work.
//! - A kernel whose own input fails spoils every variable that it could have written, which is all
//!   but the `__constant__` ones.
//! - A variable is good again once all of it has been overwritten.
//!
//! To that end, each variable has its own list of sources, and the module's marks carry the union
//! of those lists.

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
    /// The variables by symbol: those that the image declares as mutable, and those that the host
    /// has asked for.
    known: Mutex<HashMap<String, Known>>,
    /// The symbols of the `__constant__` variables, which kernels cannot write.
    constant: Vec<String>,
    /// The sources of all kernels that have run. A mutable variable that becomes known later starts
    /// with these.
    kernel_sources: Marks,
    /// Whether the host has ever asked for a variable as a buffer.
    have_buffers: AtomicBool,
}

/// The record of one variable.
struct Known {
    /// The sources of the variable's contents; the rest of the marks is unused. They are kept here
    /// because the contents outlive any region.
    sources: Marks,
    /// The region that all the variable's buffers share, while any exists.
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

    /// Returns whether the host has ever asked for a variable as a buffer.
    pub(super) fn have_buffers(&self) -> bool {
        self.have_buffers.load(Relaxed)
    }
}

impl Code {
    /// Adds `sources` to every mutable variable, because a kernel ran in a submission that depends
    /// on them.
    pub(super) fn kernel_depends_on(&self, sources: &[Point]) {
        let variables = &self.variables;
        let known = variables.known.lock();
        variables.kernel_sources.add_sources(sources);
        // Dropping a region may drop the last reference to another `Gpu`, so the regions are
        // collected here, and dropped after the lock is released.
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

    /// Applies `change` to the record of `symbol`, creating it if necessary, and then recomputes
    /// the module's sources from those of all variables.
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

/// The storage of a variable's region. The memory is part of the module, so this frees nothing, and
/// only keeps the module loaded.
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
    /// Returns a `__device__` or `__constant__` variable of the module as a buffer.
    ///
    /// The buffer keeps the module loaded. Every call gives a buffer of the same memory, which can
    /// be sliced into views but not split. A variable in a namespace is found only if it was named
    /// to [`Gpu::compile_kernels`](crate::Gpu::compile_kernels). Like loading, the lookup may wait
    /// for the device, so do it at start-up.
    ///
    /// Any kernel of the module may use the variable, so work that uses the buffer is ordered with
    /// all of those kernels, on any queue. To signal a kernel while it is running, use an
    /// [`unordered`](DeviceBuffer::unordered) view.
    ///
    /// Failures spread in the same way. If the variable is written with the output of a failed
    /// collective, or of failed work on another `Gpu`, the module's kernels fail until the whole
    /// variable is overwritten. A kernel that reads such output counts as writing it to every
    /// `__device__` variable.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such variable, if its size
    ///   is not a whole number of `T`s, or if it is not aligned for `T`.
    /// - [`Faulted`](crate::ErrorKind::Faulted) or [`Shutdown`](crate::ErrorKind::Shutdown) if the
    ///   `Gpu` has faulted or is shutting down.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # simulator.variable("weights", &[1.0_f32, 1.0]);
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// let module = gpu.compile("__constant__ float weights[2] = {1, 1};").await?;
    /// let mut weights = module.variable::<f32>("weights").await?;
    /// assert_eq!(queue.download(&weights).await?, [1.0, 1.0]);
    ///
    /// // The module's kernels see the new values from now on.
    /// queue.upload_into(&[0.25, 0.75], &mut weights).await?;
    /// # Ok(()) }
    /// ```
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
    /// Returns the region of the variable whose symbol is `name`. All buffers of a variable share
    /// one region, so that its marks order them. This runs on the loader thread, because the
    /// driver's lookup can stall.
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
            // For an empty name, the driver reports an invalid value instead of a missing symbol.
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
