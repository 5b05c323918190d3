//! Opening or adopting a context, and closing it.
//!
//! Opening has two steps. [`Cuda::find`] starts the driver and gets the context's handle. The
//! caller can then see whether another `Gpu` is using that context, and hold its work back, before
//! [`Cuda::open`] makes the calls that stall.

use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cudarc::driver::{CudaContext, CudaFunction, result, sys};

use super::exit::{self, Call, PendingCall};
use super::green::Green;
use super::kernels::Kernels;
use super::library::{self, Optional};
use super::module;
use super::pinned::Pinning;
use super::pool::Pools;
use super::status::call;
use crate::driver::{
    Capabilities, CaptureMode, CodeCalls, Context, Driver, Event, EventCalls, Function,
    GreenContext, OccupancyCache, Stream, StreamCalls,
};
use crate::{Error, ErrorKind, Result};

/// Where a context comes from.
pub(crate) enum ContextSource {
    /// The primary context of the device with this number.
    Ordinal(usize),
    /// A context that the program opened through cudarc.
    Cudarc(Arc<CudaContext>),
    /// A raw `CUcontext`, which its owner has promised to keep alive.
    Raw(Context),
}

/// An open CUDA context, and the objects that the crate keeps in it.
pub(crate) struct Cuda {
    /// Released by hand in `drop`, which skips that if the context was abandoned.
    context: ManuallyDrop<ContextView>,
    /// See [`Cuda::tracking_context`].
    tracking: ContextView,
    pub(super) name: String,
    /// The CUDA version that the driver supports, such as 12040 for 12.4.
    pub(super) version: i32,
    pub(super) capabilities: Capabilities,
    pub(super) optional: Optional,
    /// Set by `create_pool`. It stays empty on a device that has no memory pools.
    pub(super) pools: OnceLock<Pools>,
    pub(super) pinning: Pinning,
    /// Set by `open`, and taken by `drop`.
    own: Option<Own>,
    /// Streams that we are done with, but whose cudarc view someone still holds.
    lent_streams: Mutex<Vec<Stream>>,
    /// Work may still be running, so `drop` must not destroy the crate's objects or release the
    /// context.
    pub(super) abandoned: AtomicBool,
}

/// The objects that this module creates for its own use.
pub(super) struct Own {
    /// The crate's copy and fill kernels. They are PTX, which a driver with no compiler refuses.
    /// The context still opens then, and commands that need them fail with this error.
    kernels: Result<Kernels>,
    /// A stream for housekeeping: trial allocations and copies, and the uploads of graphs.
    pub(super) stream: Stream,
    /// An event that was recorded when the context opened. A query of it fails once the context has
    /// faulted, which makes it the health check.
    pub(super) probe: Event,
}

/// A context that is yet to be opened.
pub(crate) struct Found {
    version: i32,
    context: ContextView,
}

impl Found {
    pub(crate) fn context(&self) -> Context {
        Context(self.context.view.cu_ctx() as usize)
    }
}

impl Cuda {
    /// Starts the driver, and finds the context.
    ///
    /// This blocks, and leaves the thread bound, so call it on a thread made for the purpose.
    /// `_pending` makes an exit of the process wait until it has returned.
    pub(crate) fn find(source: ContextSource, _pending: PendingCall) -> Result<Found> {
        let version = exit::during(Call::Finite, library::init)?;
        let context = exit::during(Call::Finite, || {
            swap_capture_mode(CaptureMode::RELAXED);
            ContextView::open(source)
        })?;
        Ok(Found { version, context })
    }

    /// Creates the crate's objects in the context. Call it on the thread that called `find`.
    /// *Stalls.*
    pub(crate) fn open(Found { version, context }: Found) -> Result<Self> {
        exit::during(Call::Load, || {
            let mut cuda = Self {
                name: result::device::get_name(context.view.cu_device())?,
                version,
                capabilities: capabilities(context.view.cu_device())?,
                tracking: context.with_tracking()?,
                pinning: Pinning::choose(context.view.cu_device()),
                context: ManuallyDrop::new(context),
                optional: Optional::find(version),
                pools: OnceLock::new(),
                own: None,
                lent_streams: Mutex::default(),
                abandoned: false.into(),
            };
            let stream = cuda.create_stream(false)?;
            let probe = cuda.create_event(false)?;
            cuda.record(&probe, stream.borrow())?;
            let kernels = Kernels::load(&cuda.optional).map_err(|error| {
                error
                    .during("this needs the crate's own kernels, which did not load")
                    .with_kind(ErrorKind::Unavailable)
            });
            cuda.own = Some(Own {
                kernels,
                stream,
                probe,
            });
            Ok(cuda)
        })
    }

    pub(super) fn own(&self) -> &Own {
        self.own.as_ref().expect("the context is open")
    }

    pub(super) fn kernels(&self) -> Result<&Kernels, &Error> {
        self.own().kernels.as_ref()
    }

    pub(crate) fn cudarc(&self) -> &Arc<CudaContext> {
        &self.context.view
    }

    /// A private view of the same context in which cudarc always tracks events. A `SyncOnDrop`
    /// made from it records its event whatever the program's own setting is.
    pub(crate) fn tracking_context(&self) -> &Arc<CudaContext> {
        &self.tracking.view
    }

    /// Readies a function that cudarc loaded. *Stalls.*
    pub(crate) fn adopt_function(&self, function: &CudaFunction) -> Result<Function> {
        // SAFETY: the function is borrowed.
        unsafe {
            module::describe(
                &self.optional,
                function.cu_function(),
                &mut OccupancyCache::default(),
            )
        }
    }

    /// Looks up the driver's functions for green contexts, or fails if it is too old to have them.
    pub(super) fn green(&self) -> Result<Green> {
        Green::find(self.version, self.cudarc().cu_device())
    }

    /// Wraps a stream that the crate has just created, together with a cudarc view of it.
    pub(super) fn own_stream(&self, raw: sys::CUstream, green: Option<usize>) -> Stream {
        // SAFETY: `reap_streams` destroys the stream only once the view has no other holder.
        let view = unsafe { self.cudarc().wrap_borrowed_stream(raw) };
        Stream {
            green,
            ..Stream::created(raw as usize, Some(view))
        }
    }

    fn lent_streams(&self) -> MutexGuard<'_, Vec<Stream>> {
        self.lent_streams
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether other code still holds a stream that was made in `green`.
    pub(super) fn has_lent_stream(&self, green: &GreenContext) -> bool {
        self.lent_streams()
            .iter()
            .any(|stream| stream.green == Some(green.raw))
    }

    /// Adds `returned` to the streams that the crate is done with, and destroys each of those whose
    /// cudarc view has no other holder.
    pub(super) fn reap_streams(&self, returned: Option<Stream>) -> Result<()> {
        let mut lent = self.lent_streams();
        lent.extend(returned.filter(|stream| stream.cudarc.is_some()));
        let is_unused =
            |stream: &mut Stream| stream.cudarc.as_mut().and_then(Arc::get_mut).is_some();
        // SAFETY: we created the stream, and this was its last handle.
        let destroy = |stream: Stream| unsafe { call!(cuStreamDestroy_v2(stream.raw as _)) };
        lent.extract_if(.., is_unused)
            .map(destroy)
            .fold(Ok(()), Result::and)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if self.abandoned.load(Ordering::Relaxed) || exit::is_forked() {
            return;
        }
        let own = self.own.take();
        let pools = self.pools.take();
        // Nobody is left to hear of a failure.
        (self as &dyn Driver).in_background(|| {
            if let Some(own) = own {
                let _ = (
                    self.destroy_stream(own.stream),
                    self.destroy_event(own.probe),
                );
                let _ = own.kernels.map(|kernels| self.unload(kernels.module));
            }
            pools.into_iter().for_each(Pools::destroy);
        });
        // SAFETY: this is the field's last use. Releasing the context is a driver call too.
        let release = || unsafe { ManuallyDrop::drop(&mut self.context) };
        exit::during(Call::Plain, release);
    }
}

impl dyn Driver {
    /// Returns the CUDA driver, for code that needs cudarc's types. On the simulator it fails with
    /// `Unavailable`.
    pub(crate) fn real(&self) -> Result<&Cuda> {
        self.downcast().ok_or_else(|| {
            let message = "the simulator has no cudarc context or stream; this needs a real GPU";
            Error::new(ErrorKind::Unavailable, message)
        })
    }
}

/// Sets this thread's capture mode, and returns the previous one. It needs no context.
pub(super) fn swap_capture_mode(mut mode: CaptureMode) -> CaptureMode {
    // SAFETY: the mode is a 32-bit enum, and ours hold only the driver's values. The call fails
    // only when the driver is gone, and then the mode no longer matters.
    unsafe { sys::cuThreadExchangeStreamCaptureMode((&raw mut mode.0).cast()) };
    mode
}

/// cudarc's `CudaContext` for a context, which it may own or only borrow.
struct ContextView {
    view: ManuallyDrop<Arc<CudaContext>>,
    /// Whether the context is someone else's. cudarc's destructor would destroy it, and so must not
    /// run.
    borrowed: bool,
}

impl ContextView {
    /// Gets a view of the context, and makes the context current on this thread.
    fn open(source: ContextSource) -> Result<Self> {
        let owning = |view| Self {
            view: ManuallyDrop::new(view),
            borrowed: false,
        };
        let context = match source {
            ContextSource::Ordinal(ordinal) => owning(primary_context(ordinal)?),
            ContextSource::Cudarc(view) => owning(view),
            // SAFETY: whoever gave us the context promised that it outlives us.
            ContextSource::Raw(raw) => unsafe {
                let mut device = 0;
                call!(cuCtxSetCurrent(raw.0 as _))?;
                call!(cuCtxGetDevice(&mut device))?;
                Self::borrow(device as usize, device, raw.0 as _)?
            },
        };
        // SAFETY: the view keeps the handle alive.
        unsafe { call!(cuCtxSetCurrent(context.view.cu_ctx())) }?;
        Ok(context)
    }

    /// # Safety
    ///
    /// `raw` is a context on `device`, and outlives every use of the view.
    unsafe fn borrow(ordinal: usize, device: sys::CUdevice, raw: sys::CUcontext) -> Result<Self> {
        // SAFETY: the caller's promise; the view's destructor never runs.
        let view = unsafe { CudaContext::from_raw_context(ordinal, device, raw) }?;
        Ok(Self {
            view: ManuallyDrop::new(view),
            borrowed: true,
        })
    }

    /// Makes a second view of the context, in which cudarc always tracks events.
    ///
    /// cudarc tracks events only once it has counted a stream in the view. So this creates a
    /// stream, and destroys it behind cudarc's back so that the count stays. Tracking is off
    /// meanwhile, as cudarc would otherwise synchronize the context.
    fn with_tracking(&self) -> Result<Self> {
        let context = &self.view;
        // SAFETY: the new view is used only beside this one, and no slice depends on its tracking.
        // The stream's destructor never runs, so its share of the view is given up here.
        unsafe {
            let tracking = Self::borrow(context.ordinal(), context.cu_device(), context.cu_ctx())?;
            tracking.view.disable_event_tracking();
            if let Some(counted) = Arc::into_inner(tracking.view.new_stream()?) {
                let counted = ManuallyDrop::new(counted);
                drop(std::ptr::read(counted.context()));
                call!(cuStreamDestroy_v2(counted.cu_stream()))?;
            }
            tracking.view.enable_event_tracking();
            Ok(tracking)
        }
    }
}

impl Drop for ContextView {
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let view = unsafe { ManuallyDrop::take(&mut self.view) };
        if self.borrowed {
            // This frees the view, unless the program still has a clone. Then our share must stay
            // for good, or the last clone would destroy the context.
            mem::forget(Arc::try_unwrap(view));
        }
    }
}

fn primary_context(ordinal: usize) -> Result<Arc<CudaContext>> {
    let count = result::device::get_count()?;
    if ordinal >= count as usize {
        return Err(Error::new(
            ErrorKind::Unavailable,
            format!("there is no CUDA device {ordinal}: {count} visible, counted from 0"),
        ));
    }
    Ok(CudaContext::new(ordinal)?)
}

fn capabilities(device: sys::CUdevice) -> Result<Capabilities> {
    use sys::CUdevice_attribute as Attribute;
    // SAFETY: the device is that of a live context.
    let get = |name| unsafe { result::device::get_attribute(device, name) }.map(|it| it as u32);
    let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(Capabilities {
        version: major * 10 + get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        cooperative: get(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0,
        // SAFETY: as above.
        memory: unsafe { result::device::total_mem(device) }?,
        shares_memory: get(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
    })
}
