//! Opening or adopting a context, and closing it.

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

pub(crate) enum ContextSource {
    Ordinal(usize),
    Cudarc(Arc<CudaContext>),
    /// Its owner keeps it alive.
    Raw(Context),
}

pub(crate) struct Cuda {
    context: ManuallyDrop<ContextView>,
    tracking: ContextView,
    pub(super) name: String,
    /// The driver's, such as 12040.
    pub(super) version: i32,
    pub(super) capabilities: Capabilities,
    pub(super) optional: Optional,
    /// Absent on a device that has none.
    pub(super) pools: OnceLock<Pools>,
    pub(super) pinning: Pinning,
    /// Set by `open`, and taken by `drop`.
    own: Option<Own>,
    /// Streams that we are done with, but whose cudarc view someone still holds.
    lent_streams: Mutex<Vec<Stream>>,
    pub(super) abandoned: AtomicBool,
}

/// The objects that the driver's own calls need.
pub(super) struct Own {
    /// They are PTX, which a driver with no compiler refuses.
    kernels: Result<Kernels>,
    /// It carries only the pool's trial, and the uploads of graphs.
    pub(super) stream: Stream,
    /// It happened long ago, so a query can only say whether the context is dead.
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
    /// Blocks, and leaves the thread bound: call it on a thread made for the purpose.
    pub(crate) fn find(source: ContextSource, _pending: PendingCall) -> Result<Found> {
        let version = exit::during(Call::Finite, library::init)?;
        let context = exit::during(Call::Finite, || {
            swap_capture_mode(CaptureMode::RELAXED);
            ContextView::open(source)
        })?;
        Ok(Found { version, context })
    }

    /// Follows `find`, on the same thread. *Stalls.*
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

    pub(super) fn green(&self) -> Result<Green> {
        Green::find(self.version, self.cudarc().cu_device())
    }

    /// Takes a stream that has just been created.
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

    pub(super) fn has_lent_stream(&self, green: &GreenContext) -> bool {
        self.lent_streams()
            .iter()
            .any(|it| it.green == Some(green.raw))
    }

    /// Destroys those of our streams, `returned` among them, that nobody else can still use.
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
    /// The real driver, which all that meets cudarc needs.
    pub(crate) fn real(&self) -> Result<&Cuda> {
        self.downcast().ok_or_else(|| {
            let message = "the simulator has no cudarc context or stream; this needs a real GPU";
            Error::new(ErrorKind::Unavailable, message)
        })
    }
}

pub(super) fn swap_capture_mode(mut mode: CaptureMode) -> CaptureMode {
    // SAFETY: the mode is a 32-bit enum, and ours hold only the driver's values. The call fails
    // only when the driver is gone, and then the mode no longer matters.
    unsafe { sys::cuThreadExchangeStreamCaptureMode((&raw mut mode.0).cast()) };
    mode
}

/// cudarc's value for a context.
struct ContextView {
    view: ManuallyDrop<Arc<CudaContext>>,
    /// The context is someone else's, and the view's destructor would destroy it.
    borrowed: bool,
}

impl ContextView {
    /// Also makes the context current.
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

    /// cudarc tracks events only once it has counted a stream. So one is made, while that does not
    /// synchronize, and destroyed without being uncounted.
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
