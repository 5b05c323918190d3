//! [`StreamCalls`] on CUDA.

use std::ptr;

use cudarc::driver::sys;

use super::safe_call;
use crate::Result;
use crate::driver::cuda::context::Cuda;
use crate::driver::cuda::status::call;
use crate::driver::cuda::{bindings, issue};
use crate::driver::{
    Command, Context, Extent, GreenContext, Stream, StreamCalls, StreamRef, query_outcome,
};

const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;

/// Returns the priority to ask for. Lower is more urgent, and the driver clamps the number to the
/// device's range.
fn stream_priority(is_high: bool) -> i32 {
    if is_high { -100 } else { 0 }
}

impl StreamCalls for Cuda {
    fn create_stream(&self, high_priority: bool) -> Result<Stream> {
        let mut raw = ptr::null_mut();
        let priority = stream_priority(high_priority);
        safe_call!(cuStreamCreateWithPriority(&mut raw, NON_BLOCKING, priority))?;
        Ok(self.own_stream(raw, None))
    }

    fn create_green_stream(&self, green: &GreenContext, high_priority: bool) -> Result<Stream> {
        let priority = stream_priority(high_priority);
        let raw = self.green()?.create_stream(green, NON_BLOCKING, priority)?;
        Ok(self.own_stream(raw, Some(green.raw)))
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.reap_streams(Some(stream))
    }

    fn stream_id(&self, stream: StreamRef<'_>) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the stream is borrowed.
        unsafe { bindings::stream_id(stream.0 as _, &mut id) }.map(|()| id)
    }

    fn priority(&self, stream: StreamRef<'_>) -> Result<i32> {
        let mut priority = 0;
        safe_call!(cuStreamGetPriority(stream.0 as _, &mut priority)).map(|()| priority)
    }

    fn is_capturing(&self, stream: StreamRef<'_>) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        safe_call!(cuStreamIsCapturing(stream.0 as _, &mut status)).map(|()| status != none)
    }

    fn query_stream(&self, stream: StreamRef<'_>) -> Result<bool> {
        // SAFETY: the stream is borrowed.
        let code = unsafe { sys::cuStreamQuery(stream.0 as _) };
        query_outcome("cuStreamQuery", code as u32)
    }

    fn synchronize(&self, stream: StreamRef<'_>) -> Result<()> {
        safe_call!(cuStreamSynchronize(stream.0 as _))
    }

    unsafe fn issue(&self, command: Command<'_>, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { issue::issue(self, command, stream) }
    }

    unsafe fn copy_peer(
        &self,
        to: (Extent, Context),
        from: (Extent, Context),
        on: StreamRef<'_>,
    ) -> Result<()> {
        let (to, target) = to;
        let (from, source) = from;
        let on = on.0 as _;
        let target = target.0 as _;
        let source = source.0 as _;
        // SAFETY: the trait's contract.
        unsafe {
            call!(cuMemcpyPeerAsync(
                to.start, target, from.start, source, to.bytes, on
            ))
        }
    }
}
