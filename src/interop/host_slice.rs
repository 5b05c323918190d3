//! A host buffer as one side of cudarc's copies.
//!
//! cudarc asks for the slice, enqueues its copy, and then records an event that it was handed with
//! the slice. The crate gets no call after the copy, so it does all of its work when the slice is
//! asked for. It makes cudarc's stream wait for conflicting work, and starts a submission that
//! holds the buffer and ends with that event. The event reads as pending until cudarc has recorded
//! it, so the buffer stays busy from then until the copy has ended.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaEvent, CudaStream, DriverError, HostSlice, SyncOnDrop, sys};

use crate::driver::Event;
use crate::encode::Encoder;
use crate::timeline::{Timeline, Trace};
use crate::track::{Tracked, Use};
use crate::{HostBuffer, Result, Signal};

/// Lets cudarc's copies read and write a host buffer.
///
/// The copy is ordered with all other work that uses the buffer, and the buffer is busy until the
/// copy has ended. If the buffer has failed, or the stream is being captured or is of another
/// context, nothing is copied, and cudarc's next call gives an error.
impl<T: Pod> HostSlice<T> for HostBuffer<T> {
    fn len(&self) -> usize {
        self.len()
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        let (slice, end) = self.lend(stream, Use::Read);
        // SAFETY: the caller uses it only on the stream, which now comes after all writers.
        (unsafe { &*slice }, end)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        let (slice, end) = self.lend(stream, Use::Write);
        // SAFETY: the caller uses it only on the stream, which now comes after all other users.
        (unsafe { &mut *slice }, end)
    }
}

/// The event that cudarc records after its copy, and the stream to record it on. Both belong to a
/// view of the context that always tracks events.
struct End {
    event: Arc<CudaEvent>,
    stream: Arc<CudaStream>,
}

impl<T: Pod> HostBuffer<T> {
    /// Returns the memory for a copy on `stream`, with what cudarc must record after the copy.
    ///
    /// cudarc's trait cannot fail. So if the copy cannot be ordered, this reports the error, leaves
    /// one for cudarc's next call, and returns an empty slice.
    fn lend<'a>(&'a self, stream: &'a CudaStream, how: Use) -> (*mut [T], SyncOnDrop<'a>) {
        let ordered = (!self.is_empty()).then(|| self.order(stream, how));
        match ordered {
            Some(Ok(end)) => {
                let all =
                    std::ptr::slice_from_raw_parts_mut(self.region.address() as _, self.len());
                (all, SyncOnDrop::Record(Some((&end.event, &end.stream))))
            }
            refused => {
                if let Some(Err(error)) = refused {
                    self.region.storage().engine().report(error);
                    let code = sys::CUresult::CUDA_ERROR_INVALID_VALUE;
                    stream.context().record_err::<()>(Err(DriverError(code)));
                }
                (&mut [], SyncOnDrop::Record(None))
            }
        }
    }

    /// Makes `stream` wait for conflicting work, and starts the submission that stands for cudarc's
    /// copy.
    fn order<'a>(&'a self, stream: &'a CudaStream, how: Use) -> Result<&'a End> {
        let engine = self.region.storage().engine();
        let driver = &**engine.driver();
        let theirs = stream.describe().stream_in(driver)?;
        let context = driver.real()?.tracking_context();
        let mut encoder = Encoder::foreign(&Timeline::follower(engine), Trace::default())?;
        driver.refuse_capturing(theirs)?;
        for point in self.region.marks().conflicts(how)? {
            point.order_before(theirs, engine)?;
        }
        let end = Arc::new(End {
            event: Arc::new(context.new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))?),
            // SAFETY: the view is used only while cudarc's call borrows the stream.
            stream: unsafe { context.wrap_borrowed_stream(stream.cu_stream()) },
        });
        encoder.end_with(Event::awaiting_record(Arc::clone(&end.event)));
        encoder.hold_unordered(Arc::clone(&self.region) as _, how);
        let copy = encoder.commit()?.own().clone();
        copy.hurry();
        let borrowed = Arc::as_ptr(&end);
        self.cudarc_borrows.keep(end, copy);
        // SAFETY: the buffer keeps `end` until this thread has seen the copy end, and so has returned
        // from cudarc's call.
        Ok(unsafe { &*borrowed })
    }
}
