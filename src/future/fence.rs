//! `Fence`: a point in a queue's work that tasks, queues and foreign streams can wait for.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::driver::{Bound, Handle};
use crate::timeline::Completion;
use crate::{Error, ForeignStream, Result};

/// A point in a queue's work, which is reached when everything before it is done.
///
/// [`GpuFuture::into_fence`](crate::GpuFuture::into_fence),
/// [`GpuFuture::fence`](crate::GpuFuture::fence) and [`Queue::fence`](crate::Queue::fence) make
/// one. A fence has no payload and is cheap to clone, so any number of waiters can share it:
///
/// - A task can await it, or check [`is_done`](Self::is_done).
/// - Work on any queue or `Gpu` can wait for it on the device, with
///   [`Submission::after`](crate::Submission::after).
/// - Another library's stream can wait for it on the device, with
///   [`order_before`](Self::order_before).
///
/// # Errors
///
/// Awaiting a fence fails with [`Faulted`](crate::ErrorKind::Faulted) or
/// [`Shutdown`](crate::ErrorKind::Shutdown) if the work was given up, and with the error of any
/// failed collective or work on another `Gpu` that it depends on. Work that was asked to stop
/// reaches its fence with no error.
///
/// # Cancel safety
///
/// Dropping a fence has no effect on the work.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let first = gpu.queue().await?;
/// let second = gpu.queue().await?;
/// let fence = first.submit(|s| s.alloc_zeroed::<f32>(1024)).await?.into_fence();
/// second.run(|s| s.after(&fence)).await?;
/// fence.await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a fence does nothing until it is awaited or waited for"]
pub struct Fence(Result<Completion>);

impl Fence {
    pub(crate) fn new(completion: Result<Completion>) -> Self {
        Self(completion)
    }

    pub(crate) fn completion(&self) -> Result<&Completion> {
        self.0.as_ref().map_err(Error::clone)
    }

    /// Returns whether the work is known to be done, without waiting.
    ///
    /// It makes no driver call, so it may return `false` for a short time after the device has
    /// finished.
    ///
    /// # Errors
    ///
    /// Returns the error that awaiting the fence would give, if the work is known to have failed.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// # let hold = simulator.hold(&queue);
    /// let fence = queue.submit(|s| s.alloc_zeroed::<u8>(4)).await?.into_fence();
    /// assert!(!fence.is_done()?); // The device has not got that far.
    /// # hold.release();
    /// fence.clone().await?;
    /// assert!(fence.is_done()?);
    /// # Ok(()) }
    /// ```
    pub fn is_done(&self) -> Result<bool> {
        self.completion()?.is_done()
    }

    /// Makes all work that is enqueued on `stream` from now on wait for this fence, on the device.
    ///
    /// Use it to hand a result to another library without waiting on the host.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the stream is being captured
    /// into a graph, or is the default stream of another context. Fails with the error of the
    /// fence's work, if that is known to have failed.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// let stream = simulator.stream(&gpu)?; // On a GPU, one of cudarc's streams.
    /// let mut x = queue.alloc_zeroed::<u8>(4).await?;
    /// let filled = queue.submit(|s| s.fill(&mut x, 1)).await?.into_fence();
    ///
    /// filled.order_before(&stream)?;
    /// stream.launch(|| println!("this runs after the fill"))?;
    /// gpu.when(&stream, ()).await?;
    /// # Ok(()) }
    /// ```
    pub fn order_before(&self, stream: &impl ForeignStream) -> Result<()> {
        self.is_done()?;
        let point = self.completion()?.own();
        let engine = point.timeline.engine();
        let mut foreign = stream.describe();
        if matches!(foreign.handle, Handle::Stream(stream) if !stream.is_default()) {
            // Only a default stream's handle depends on the current context. Any other stream can
            // be made to wait from ours, whichever context it belongs to.
            foreign.context = None;
        }
        let driver = &**engine.driver();
        let stream = foreign.stream_in(driver)?;
        let _bound = Bound::new(driver)?;
        let free = driver.refuse_capturing(stream);
        free.map_err(|error| engine.observe(error))?;
        point.order_before(stream, engine).map(drop)
    }
}

impl Future for Fence {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(self.0.as_mut().map_err(|error| error.clone())?).poll(cx)
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fence")
            .field("done", &self.is_done())
            .finish()
    }
}
