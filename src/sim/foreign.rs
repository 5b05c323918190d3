//! Stand-ins for the streams and events of other code.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::CUstreamCaptureMode;

use super::{Hold, Simulator};
use crate::driver::sim::{Command, Device, Simulated};
use crate::driver::{
    self, Bound, CaptureMode, Driver, EventCalls, EventKeeper, Foreign, GraphCalls, Handle,
    StreamRef,
};
use crate::{ForeignStream, Gpu, Result, Signal};

/// A stream that stands in for one of cudarc's, from [`Simulator::stream`].
///
/// Cloning gives another handle to the same stream.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    device: Arc<Device>,
    driver: Arc<dyn Driver>,
    /// Taken only by `drop`.
    raw: Option<driver::Stream>,
}

/// An event that stands in for one of cudarc's, from [`Stream::record_event`].
pub struct Event {
    driver: Arc<dyn Driver>,
    /// Taken only by `drop`.
    raw: Option<driver::Event>,
}

impl Simulator {
    /// Creates a stream in `gpu`'s context, as other code would.
    ///
    /// # Panics
    ///
    /// Panics if `gpu` is not of this simulator.
    pub fn stream(&self, gpu: &Gpu) -> Result<Stream> {
        let driver = Arc::clone(gpu.engine().driver());
        self.require_own(driver.family());
        let raw = Some(driver.in_background(|| driver.create_stream(false))?);
        let device = Arc::clone(self.device());
        Ok(Stream(Arc::new(Inner {
            device,
            driver,
            raw,
        })))
    }
}

impl Stream {
    fn raw(&self) -> StreamRef<'_> {
        self.0.raw.as_ref().expect("it is not dropped").borrow()
    }

    fn call<T>(&self, call: impl FnOnce(&Simulated, StreamRef<'_>) -> Result<T>) -> Result<T> {
        let _bound = Bound::new(&*self.0.driver)?;
        call(
            self.0.driver.downcast().expect("it is simulated"),
            self.raw(),
        )
    }

    /// Stops this stream.
    pub fn hold(&self) -> Hold {
        Hold::new(&self.0.device, Some(self.raw()), false)
    }

    /// Enqueues `work`, which stands in for a kernel and runs on the simulator's thread.
    pub fn launch(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let work = Mutex::new(Some(work));
        let once = move || {
            let work = work.lock().unwrap_or_else(PoisonError::into_inner).take();
            work.into_iter().for_each(|work| work());
        };
        self.call(|driver, raw| driver.submit("cuLaunchKernel", raw, Command::Call(Arc::new(once))))
    }

    /// Records a new event after all that is now on this stream.
    pub fn record_event(&self) -> Result<Event> {
        let event = Event {
            raw: Some(self.call(|driver, _| driver.create_event(false))?),
            driver: Arc::clone(&self.0.driver),
        };
        event.record(self).map(|()| event)
    }

    /// Starts a graph capture on this thread. What is launched meanwhile does not run.
    pub fn begin_capture(&self, mode: CUstreamCaptureMode) -> Result<()> {
        self.call(|driver, raw| driver.begin_capture_in(raw, CaptureMode(mode as u32)))
    }

    /// Ends the capture and launches its graph. Fails if anything broke the capture.
    pub fn end_capture_and_replay(&self) -> Result<()> {
        self.call(|driver, raw| {
            let capture = driver.end_capture(raw)?;
            let graph = self.0.driver.in_background(|| driver.instantiate(&capture));
            let mut graph = driver.destroy_capture(capture).and(graph)?;
            // SAFETY: the simulator checks all memory that a graph names.
            unsafe { driver.launch_graph(&mut graph, raw) }.and(driver.destroy_graph(graph))
        })
    }
}

impl Event {
    fn raw(&self) -> &driver::Event {
        self.raw.as_ref().expect("it is not dropped")
    }

    /// Records this event again, on a stream of the same `Gpu`.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        stream.call(|driver, raw| driver.record(self.raw(), raw))
    }
}

/// As with cudarc's streams and events, a failure in `drop` has nobody to go to.
impl Drop for Inner {
    fn drop(&mut self) {
        let _bound = Bound::new(&*self.driver);
        let _ = self.raw.take().map(|raw| self.driver.destroy_stream(raw));
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _bound = Bound::new(&*self.driver);
        let _ = self.raw.take().map(|raw| self.driver.destroy_event(raw));
    }
}

fn describe<'a>(driver: &dyn Driver, handle: Handle<'a>) -> Foreign<'a> {
    Foreign {
        family: driver.family(),
        context: Some(driver.context()),
        handle,
    }
}

impl Signal for Stream {
    fn describe(&self) -> Foreign<'_> {
        describe(&*self.0.driver, Handle::Stream(self.raw()))
    }
}

impl ForeignStream for Stream {}

impl Signal for Event {
    fn describe(&self) -> Foreign<'_> {
        describe(&*self.driver, Handle::Event(self.raw().borrow()))
    }

    fn into_owner(self) -> Result<EventKeeper, Self> {
        Ok(EventKeeper(Box::new(self)))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").finish_non_exhaustive()
    }
}
