//! A point in a queue that anyone may wait for.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::driver::{Bound, Handle};
use crate::timeline::Completion;
use crate::{Error, ForeignStream, Result};

/// A point in a queue, from [`GpuFuture::into_fence`](crate::GpuFuture::into_fence) or
/// [`Queue::fence`](crate::Queue::fence).
///
/// Await it, ask it, or have other work wait for it on the device with
/// [`Submission::after`](crate::Submission::after), also on another `Gpu`. Cloning is cheap.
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

    /// Returns whether the work is known to be done, or the error that awaiting would give.
    ///
    /// It makes no driver call.
    pub fn is_done(&self) -> Result<bool> {
        self.completion()?.is_done()
    }

    /// Makes all that is enqueued on `stream` from now on wait for this point, on the device.
    ///
    /// # Errors
    ///
    /// Fails if the stream is being captured, or is the default stream of another context.
    pub fn order_before(&self, stream: &impl ForeignStream) -> Result<()> {
        self.is_done()?;
        let point = self.completion()?.own();
        let engine = point.timeline.engine();
        let mut foreign = stream.describe();
        if matches!(foreign.handle, Handle::Stream(stream) if !stream.is_default()) {
            // Any other stream is the same in whichever context is current.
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
