//! Opens or adopts a context.

use std::sync::Arc;
use std::{mem, ptr};

use cudarc::driver::{CudaContext, result, sys};

use super::{Cuda, call, exit, library};
use crate::driver::{CaptureMode, Context};
use crate::{Error, ErrorKind, Result};

/// Freed device memory that the pool keeps even when the program synchronizes.
const KEPT_BYTES: u64 = 1 << 30;

pub(crate) enum Target {
    Ordinal(usize),
    Cudarc(Arc<CudaContext>),
    /// Its owner keeps it alive.
    Raw(Context),
}

impl Cuda {
    /// Blocks, and leaves the thread bound: call it on a thread made for the purpose.
    pub(crate) fn open(target: Target) -> Result<Self> {
        let version = library::init()?;
        super::calls::swap_capture_mode(CaptureMode::RELAXED);
        let context = match target {
            Target::Ordinal(ordinal) => primary_context(ordinal)?,
            Target::Cudarc(context) => context,
            // SAFETY: whoever made the target promised that the context outlives us.
            Target::Raw(raw) => unsafe {
                call!(cuCtxSetCurrent(raw.0 as _))?;
                let mut device = 0;
                call!(cuCtxGetDevice(&mut device))?;
                borrow_context(device as usize, device, raw.0 as _)?
            },
        };
        exit::install();
        // SAFETY: `context` keeps the handle alive.
        unsafe { call!(cuCtxSetCurrent(context.cu_ctx())) }?;
        Ok(Self {
            name: result::device::get_name(context.cu_device())?,
            tracking_context: tracking_view(&context)?,
            pool: create_pool(context.cu_device())? as usize,
            optional: library::Optional::find(version),
            lent_streams: Default::default(),
            abandoned: false.into(),
            context: mem::ManuallyDrop::new(context),
        })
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

/// A cudarc view of a context that never destroys it, at the price of a few bytes for good.
///
/// # Safety
///
/// `raw` is a context on `device`, and outlives every use of the view.
unsafe fn borrow_context(
    ordinal: usize,
    device: sys::CUdevice,
    raw: sys::CUcontext,
) -> Result<Arc<CudaContext>> {
    // SAFETY: the caller's promise; the view's destructor never runs.
    let view = unsafe { CudaContext::from_raw_context(ordinal, device, raw) }?;
    mem::forget(Arc::clone(&view));
    Ok(view)
}

fn tracking_view(context: &CudaContext) -> Result<Arc<CudaContext>> {
    // SAFETY: the view is used only beside `context`, and no slice depends on its tracking. cudarc
    // tracks only once it has counted a stream: one is made, while that does not synchronize, and
    // destroyed without being uncounted.
    unsafe {
        let view = borrow_context(context.ordinal(), context.cu_device(), context.cu_ctx())?;
        view.disable_event_tracking();
        let counted = mem::ManuallyDrop::new(view.new_stream()?);
        view.enable_event_tracking();
        call!(cuStreamDestroy_v2(counted.cu_stream()))?;
        Ok(view)
    }
}

fn create_pool(device: sys::CUdevice) -> Result<sys::CUmemoryPool> {
    let mut pool = ptr::null_mut();
    let mut kept = KEPT_BYTES;
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: zero is the default of every property. The location's fields are named differently
    // across cudarc's bindings, but always begin with a type and a device, of 32 bits each.
    unsafe {
        let mut properties = mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
        let properties = properties.as_mut_ptr();
        let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
        (&raw mut (*properties).location)
            .cast::<[i32; 2]>()
            .write([on_device, device]);
        (*properties).allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        call!(cuMemPoolCreate(&mut pool, properties))
            .map_err(|error| error.during("creating a stream-ordered memory pool"))?;
        call!(cuMemPoolSetAttribute(
            pool,
            threshold,
            (&raw mut kept).cast()
        ))?;
    }
    Ok(pool)
}
