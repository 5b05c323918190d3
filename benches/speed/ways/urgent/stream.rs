//! Streams and events of the bare driver, which are destroyed when dropped.
//!
//! A thread must have called [`Driver::bind`](crate::ways::driver::Driver::bind) to use them.

use std::ptr::null_mut;

use anyhow::Result;
use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
use cudarc::driver::{result, sys};

/// Dropping it waits for its work.
pub struct Stream(sys::CUstream);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    pub fn normal() -> Result<Self> {
        Ok(Self(result::stream::create(StreamKind::NonBlocking)?))
    }

    pub fn high_priority() -> Result<Self> {
        let (_, highest) = result::stream::get_priority_range()?;
        let stream = result::stream::create_with_priority(StreamKind::NonBlocking, highest)?;
        Ok(Self(stream))
    }

    /// # Safety
    ///
    /// `function` must be loaded until it has run, take eight bytes, and be sound with `argument`.
    pub unsafe fn launch(
        &self,
        function: sys::CUfunction,
        blocks: u32,
        threads: u32,
        mut argument: u64,
    ) -> Result<()> {
        let grid = (blocks, 1, 1);
        let block = (threads, 1, 1);
        let arguments = &mut [(&raw mut argument).cast()];
        // SAFETY: this value owns the stream, and the caller vouches for the kernel.
        Ok(unsafe { result::launch_kernel(function, grid, block, 0, self.0, arguments) }?)
    }

    /// # Safety
    ///
    /// Both sides must have `len` bytes, and be left alone until the copy has ended.
    pub unsafe fn upload(&self, from: *const u8, to: sys::CUdeviceptr, len: usize) -> Result<()> {
        // SAFETY: this value owns the stream, and the caller vouches for the memory.
        Ok(unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.cast(), len, self.0) }.result()?)
    }

    /// # Safety
    ///
    /// As for [`upload`](Self::upload).
    pub unsafe fn download(&self, from: sys::CUdeviceptr, to: *mut u8, len: usize) -> Result<()> {
        // SAFETY: this value owns the stream, and the caller vouches for the memory.
        Ok(unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from, len, self.0) }.result()?)
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        Ok(unsafe { result::event::record(event.0, self.0) }?)
    }

    /// Sleeps until all that has been enqueued has ended.
    pub fn wait(&self) -> Result<()> {
        let event = Event::for_sleeping()?;
        self.record(&event)?;
        event.wait()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this value owns the stream. On an error it leaks.
        let _ = unsafe {
            result::stream::synchronize(self.0).and_then(|()| result::stream::destroy(self.0))
        };
    }
}

/// It counts as done until it is first recorded.
pub struct Event(sys::CUevent);

impl Event {
    pub fn for_polling() -> Result<Self> {
        Self::new(CU_EVENT_DISABLE_TIMING as u32)
    }

    /// A thread that waits for it leaves its core to others.
    pub fn for_sleeping() -> Result<Self> {
        Self::new(CU_EVENT_DISABLE_TIMING as u32 | CU_EVENT_BLOCKING_SYNC as u32)
    }

    fn new(flags: u32) -> Result<Self> {
        let mut event = null_mut();
        // SAFETY: the driver only writes the handle.
        unsafe { sys::cuEventCreate(&mut event, flags) }.result()?;
        Ok(Self(event))
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: this value owns the event.
        match unsafe { sys::cuEventQuery(self.0) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => Ok(code.result().map(|()| true)?),
        }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: this value owns the event.
        Ok(unsafe { result::event::synchronize(self.0) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this value owns the event, which may be pending. On an error it leaks.
        let _ = unsafe { result::event::destroy(self.0) };
    }
}
