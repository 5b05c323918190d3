//! The bare driver under the hand-made ways: no call that the work does not need.

use std::cell::Cell;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;

use anyhow::Result;
use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::{result, sys};
use workloads::bridge::{PTX, STREAMS, Spin, Spinner};
use workloads::requests::KERNELS;

/// Handles that are never destroyed. A process opens one.
pub struct Driver {
    device: sys::CUdevice,
    context: sys::CUcontext,
    streams: Vec<sys::CUstream>,
    pub spin: sys::CUfunction,
    pub other_spin: sys::CUfunction,
    pub adders: Vec<sys::CUfunction>,
    store: sys::CUfunction,
    fill: sys::CUfunction,
}

// SAFETY: the driver's handles may be used from any thread, and none is ever changed or destroyed.
unsafe impl Sync for Driver {}

impl Driver {
    pub fn open() -> Result<&'static Self> {
        result::init()?;
        let device = result::device::get(0)?;
        let ptx = CString::new(PTX)?;
        // SAFETY: each handle comes from the call before, and `ptx` ends in a NUL.
        let (context, module) = unsafe {
            let context = result::primary_ctx::retain(device)?;
            result::ctx::set_current(context)?;
            (context, result::module::load_data(ptx.as_ptr().cast())?)
        };
        // SAFETY: the module is never unloaded.
        let function = |name| unsafe { result::module::get_function(module, CString::from(name)) };
        // SAFETY: as above.
        let adder =
            |name| Ok(unsafe { result::module::get_function(module, CString::new(name)?) }?);
        let adders = KERNELS.into_iter().map(adder);
        let streams = (0..STREAMS).map(|_| result::stream::create(StreamKind::NonBlocking));
        Ok(Box::leak(Box::new(Self {
            device,
            context,
            streams: streams.collect::<Result<_, _>>()?,
            spin: function(c"spin")?,
            other_spin: function(c"other_spin")?,
            adders: adders.collect::<Result<_>>()?,
            store: function(c"store")?,
            fill: function(c"fill")?,
        })))
    }

    /// Gives a stream, having made the context current if this thread has not yet done so.
    pub fn stream(&self, index: usize) -> Result<sys::CUstream> {
        self.bind()?;
        Ok(self.streams[index])
    }

    pub fn bind(&self) -> Result<()> {
        thread_local!(static BOUND: Cell<bool> = const { Cell::new(false) });
        if !BOUND.get() {
            // SAFETY: the context is never released.
            unsafe { result::ctx::set_current(self.context) }?;
            BOUND.set(true);
        }
        Ok(())
    }

    pub fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<u32> {
        // SAFETY: the device came from the driver.
        Ok(unsafe { result::device::get_attribute(self.device, attribute) }?.try_into()?)
    }

    pub fn spin(&self, stream: usize, mut spin: Spin) -> Result<()> {
        let function = match spin.kernel {
            Spinner::Main => self.spin,
            Spinner::Other => self.other_spin,
        };
        // SAFETY: both kernels take one `u64` and touch no memory.
        unsafe { self.launch(function, stream, &mut [(&raw mut spin.nanos).cast()]) }
    }

    /// # Safety
    ///
    /// `target` must hold a `u32` until the kernel has run.
    pub unsafe fn store(
        &self,
        stream: usize,
        mut target: sys::CUdeviceptr,
        mut value: u32,
    ) -> Result<()> {
        let mut arguments = [(&raw mut target).cast(), (&raw mut value).cast()];
        // SAFETY: the kernel takes an address and a `u32`; the caller vouches for the address.
        unsafe { self.launch(self.store, stream, &mut arguments) }
    }

    /// # Safety
    ///
    /// `target` must hold `count` values until the kernel has run.
    pub unsafe fn fill(
        &self,
        stream: usize,
        mut target: sys::CUdeviceptr,
        mut count: u32,
        mut value: f64,
    ) -> Result<()> {
        const BLOCK: u32 = 256;
        let grid = (count.div_ceil(BLOCK), 1, 1);
        let block = (BLOCK, 1, 1);
        let stream = self.stream(stream)?;
        let mut arguments = [
            (&raw mut target).cast(),
            (&raw mut count).cast(),
            (&raw mut value).cast(),
        ];
        // SAFETY: these are the kernel's arguments, and the caller vouches for the address.
        Ok(unsafe { result::launch_kernel(self.fill, grid, block, 0, stream, &mut arguments) }?)
    }

    pub fn synchronize(&self, stream: usize) -> Result<()> {
        // SAFETY: streams are never destroyed.
        Ok(unsafe { result::stream::synchronize(self.stream(stream)?) }?)
    }

    /// Like `synchronize`, but the thread sleeps. Each thread makes one event, and keeps it.
    pub fn sleep_until_done(&self, stream: usize) -> Result<()> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        const FLAGS: u32 = CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32;
        thread_local!(static EVENT: Cell<sys::CUevent> = const { Cell::new(null_mut()) });

        let stream = self.stream(stream)?;
        let mut event = EVENT.get();
        // SAFETY: the context is current, and neither streams nor events are ever destroyed.
        unsafe {
            if event.is_null() {
                sys::cuEventCreate(&mut event, FLAGS).result()?;
                EVENT.set(event);
            }
            result::event::record(event, stream)?;
            Ok(result::event::synchronize(event)?)
        }
    }

    /// # Safety
    ///
    /// `arguments` must be what `function` takes.
    unsafe fn launch(
        &self,
        function: sys::CUfunction,
        stream: usize,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let stream = self.stream(stream)?;
        // SAFETY: the handles are never destroyed, and the caller vouches for the arguments.
        Ok(unsafe { result::launch_kernel(function, (1, 1, 1), (1, 1, 1), 0, stream, arguments) }?)
    }
}
