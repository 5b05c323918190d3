//! [`EventCalls`] on CUDA.

use std::ptr;
use std::time::Duration;

use cudarc::driver::sys;

use super::safe_call;
use crate::driver::cuda::context::Cuda;
use crate::driver::handles::EventOwner;
use crate::driver::{Event, EventCalls, EventRef, StreamRef, query_outcome};
use crate::error::code::{INVALID_HANDLE, NOT_SUPPORTED};
use crate::{Error, Result};

impl EventCalls for Cuda {
    fn create_event(&self, timed: bool) -> Result<Event> {
        let mut raw = ptr::null_mut();
        let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        safe_call!(cuEventCreate(&mut raw, if timed { 0 } else { untimed }))?;
        Ok(Event(raw as usize, EventOwner::Ours))
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        match event.1 {
            EventOwner::Ours => safe_call!(cuEventDestroy_v2(event.0 as _)),
            _ => Ok(()),
        }
    }

    fn record(&self, event: &Event, stream: StreamRef<'_>) -> Result<()> {
        safe_call!(cuEventRecord(event.0 as _, stream.0 as _))
    }

    fn wait(&self, stream: StreamRef<'_>, event: EventRef<'_>) -> Result<()> {
        safe_call!(cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    fn query(&self, event: &Event) -> Result<bool> {
        // A query says "done" of an event that was never recorded, but timing such an event is an
        // error. So timing tells whether cudarc has recorded its event yet.
        let is_unrecorded = |error: Error| error.driver_code() == Some(INVALID_HANDLE);
        let awaits_record = matches!(event.1, EventOwner::Recorder { .. });
        if awaits_record && self.elapsed(event, event).is_err_and(is_unrecorded) {
            return Ok(false);
        }
        // SAFETY: the event is borrowed.
        let code = unsafe { sys::cuEventQuery(event.0 as _) };
        query_outcome("cuEventQuery", code as u32)
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        let mut millis = 0.0;
        let code = self.optional.elapsed.map_or(NOT_SUPPORTED, |elapsed| {
            // SAFETY: the events are borrowed.
            unsafe { elapsed(&mut millis, start.0 as _, end.0 as _) }
        });
        // `query` expects this call to fail at times, so skip `check`, which would read the
        // driver's log.
        if code != 0 {
            return Err(Error::driver("cuEventElapsedTime", code));
        }
        Ok(Duration::try_from_secs_f32(millis / 1000.0).unwrap_or_default())
    }
}
