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

/// A simulated stream that stands in for one of cudarc's, from [`Simulator::stream`].
///
/// Use it to test code that waits for other code's work, as with [`Gpu::when`],
/// [`Gpu::adopt_stream`] or [`Submission::join`](crate::Submission::join). Cloning gives another
/// handle to the same stream.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// let stream = simulator.stream(&gpu)?;
/// let (sender, receiver) = std::sync::mpsc::channel();
/// stream.launch(move || sender.send("ran").unwrap())?;
///
/// gpu.when(&stream, ()).await?;
/// assert_eq!(receiver.try_recv(), Ok("ran"));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    device: Arc<Device>,
    driver: Arc<dyn Driver>,
    /// Taken only by `drop`.
    raw: Option<driver::Stream>,
}

/// A simulated event that stands in for one of cudarc's, from [`Stream::record_event`].
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// let event = simulator.stream(&gpu)?.record_event()?;
/// assert_eq!(gpu.when(&event, cuda_await::Owned::new(7)).await?, 7);
/// # Ok(()) }
/// ```
pub struct Event {
    driver: Arc<dyn Driver>,
    /// Taken only by `drop`.
    raw: Option<driver::Event>,
}

impl Simulator {
    /// Creates a stream in `gpu`'s context, as other code would.
    ///
    /// See [`Stream`] for an example.
    ///
    /// # Errors
    ///
    /// Fails with [`Faulted`](crate::ErrorKind::Faulted) if the device has faulted.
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

    /// Runs `call` with the stream's context current, as cudarc would.
    fn call<T>(&self, call: impl FnOnce(&Simulated, StreamRef<'_>) -> Result<T>) -> Result<T> {
        let _bound = Bound::new(&*self.0.driver)?;
        call(
            self.0.driver.downcast().expect("it is simulated"),
            self.raw(),
        )
    }

    /// Stops this stream until the returned [`Hold`] is released or dropped.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let stream = simulator.stream(&gpu)?;
    /// let hold = stream.hold();
    /// stream.launch(|| ())?;
    /// let done = gpu.when(&stream, ());
    /// assert!(!done.fence().is_done()?);
    ///
    /// hold.release();
    /// done.await?;
    /// # Ok(()) }
    /// ```
    pub fn hold(&self) -> Hold {
        Hold::new(&self.0.device, Some(self.raw()), false)
    }

    /// Enqueues `work`, which stands in for a kernel and runs on the simulator's thread.
    ///
    /// If `work` panics, the device faults.
    ///
    /// # Errors
    ///
    /// Fails with [`Faulted`](crate::ErrorKind::Faulted) if the device has faulted.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let stream = simulator.stream(&gpu)?;
    /// let (sender, receiver) = tokio::sync::oneshot::channel();
    /// stream.launch(move || sender.send(7).unwrap())?;
    /// assert_eq!(receiver.await, Ok(7));
    /// # Ok(()) }
    /// ```
    pub fn launch(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        // The device stores an `Fn`, as a graph may run a command again. `work` runs only the first
        // time.
        let work = Mutex::new(Some(work));
        let once = move || {
            let work = work.lock().unwrap_or_else(PoisonError::into_inner).take();
            work.into_iter().for_each(|work| work());
        };
        self.call(|driver, raw| driver.submit("cuLaunchKernel", raw, Command::Call(Arc::new(once))))
    }

    /// Creates an event that stands for all the work that is now on this stream.
    ///
    /// # Errors
    ///
    /// Fails with [`Faulted`](crate::ErrorKind::Faulted) if the device has faulted.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let stream = simulator.stream(&gpu)?;
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// stream.launch(move || sender.send(7).unwrap())?;
    ///
    /// gpu.when(stream.record_event()?, ()).await?;
    /// assert_eq!(receiver.try_recv(), Ok(7));
    /// # Ok(()) }
    /// ```
    pub fn record_event(&self) -> Result<Event> {
        let event = Event {
            raw: Some(self.call(|driver, _| driver.create_event(false))?),
            driver: Arc::clone(&self.0.driver),
        };
        event.record(self).map(|()| event)
    }

    /// Starts to capture this stream into a graph, on this thread.
    ///
    /// What is launched meanwhile does not run until
    /// [`end_capture_and_replay`](Self::end_capture_and_replay). Use the pair to check that the
    /// code under test does not break other code's capture.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the stream is already being
    /// captured, and with [`Faulted`](crate::ErrorKind::Faulted) if the device has faulted.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let stream = simulator.stream(&gpu)?;
    /// let (sender, receiver) = tokio::sync::oneshot::channel();
    ///
    /// stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    /// stream.launch(move || sender.send("replayed").unwrap())?;
    /// gpu.run(|s| s.alloc_zeroed::<u8>(4)).await?; // This leaves the capture intact.
    /// stream.end_capture_and_replay()?;
    /// assert_eq!(receiver.await, Ok("replayed"));
    /// # Ok(()) }
    /// ```
    pub fn begin_capture(&self, mode: CUstreamCaptureMode) -> Result<()> {
        self.call(|driver, raw| driver.begin_capture_in(raw, CaptureMode(mode as u32)))
    }

    /// Ends this stream's capture, and launches the graph once.
    ///
    /// See [`begin_capture`](Self::begin_capture) for an example.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if no capture was begun on the
    /// stream, or some call broke it, and with [`Faulted`](crate::ErrorKind::Faulted) if the device
    /// has faulted.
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

    /// Records this event again, so that it stands for the work that is now on `stream`.
    ///
    /// # Errors
    ///
    /// Fails with [`Driver`](crate::ErrorKind::Driver) if the stream is of another `Gpu` than the
    /// event, which the simulator also counts as a violation. Fails with
    /// [`Faulted`](crate::ErrorKind::Faulted) if the device has faulted.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let stream = simulator.stream(&gpu)?;
    /// let event = stream.record_event()?;
    ///
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// stream.launch(move || sender.send(7).unwrap())?;
    /// event.record(&stream)?;
    /// gpu.when(&event, ()).await?;
    /// assert_eq!(receiver.try_recv(), Ok(7));
    /// # Ok(()) }
    /// ```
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
