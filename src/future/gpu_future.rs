//! `GpuFuture`: the future of work in flight, which delivers the work's payload.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::future::FusedFuture;
use pin_project::{pin_project, pinned_drop};

use super::deliver::{Deliver, Done, Visit};
use super::stop::{StopHandle, Stops};
use crate::encode::Encoder;
use crate::runtime::Engine;
use crate::timeline::{Completion, Watcher};
use crate::{Error, Fence, Result};

/// A future for work that has been submitted to the device.
///
/// [`Queue::submit`](crate::Queue::submit) and [`Gpu::when`](crate::Gpu::when) give one. The work
/// runs whether or not the future is polled. Awaiting it waits for the work to end, and gives what
/// the payload `D` [delivers](Deliver).
///
/// It works on any executor. It is `Unpin`, and is `Send` and `'static` when `D` is.
///
/// # Errors
///
/// Awaiting it fails with:
///
/// - [`Faulted`](crate::ErrorKind::Faulted) if the context died, or
///   [`Shutdown`](crate::ErrorKind::Shutdown) if a shutdown gave the work up.
/// - [`Stopped`](crate::ErrorKind::Stopped) if the work was [asked to stop](Self::stop).
/// - The error of a failed collective, or of failed work on another `Gpu`, that the work depends
///   on.
/// - The reason for which [`Gpu::when`](crate::Gpu::when) refused the wait.
///
/// # Cancel safety
///
/// Polling it by reference, as in `select!`, loses nothing. Dropping it raises the work's [stop
/// token](crate::Submission::stop_token), and work that has no token runs to its end. If the future
/// is dropped or forgotten, everything that the work uses is still kept until the device is done
/// with it. An error of dropped work goes to the [error handler](crate::GpuBuilder::on_error).
///
/// # Panics
///
/// Panics if it is polled after it has resolved.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let queue = gpu.queue().await?;
/// let first = queue.submit(|s| s.alloc_zeroed::<f32>(16)).await?;
/// let second = queue.submit(|s| s.alloc_zeroed::<f32>(32)).await?;
/// let (first, second) = futures::try_join!(first, second)?;
/// assert_eq!(first.len() + second.len(), 48);
/// # Ok(()) }
/// ```
#[must_use = "dropping it discards the result, and stops only kernels that take a stop token"]
#[pin_project(PinnedDrop)]
pub struct GpuFuture<D> {
    state: State,
    /// `None` once the future has resolved or the payload was taken, and for refused work.
    payload: Option<D>,
    /// The stop flags of this work and of all that it is chained to. Dropping them raises them.
    stops: Stops,
}

enum State {
    InFlight {
        /// The end of this future's own submission.
        own: Completion,
        /// Other work that still uses the payload, which must also end before delivery.
        other: Option<Watcher>,
    },
    /// The work was never tracked. The engine is taken out when the error is returned. If it is
    /// still there on drop, nobody has seen the error, so it goes to the engine's handler.
    Refused(Error, Option<Arc<Engine>>),
}

impl<D> GpuFuture<D> {
    /// Makes the future of a submission. The payload must already be attached to that submission.
    pub(crate) fn new(own: Completion, payload: D) -> Self {
        Self {
            state: State::InFlight { own, other: None },
            payload: Some(payload),
            stops: Stops::default(),
        }
    }

    pub(crate) fn with_stops(mut self, stops: Stops) -> Self {
        self.stops = stops;
        self
    }

    /// Makes a future that fails with `error` at its first poll.
    pub(crate) fn refused(error: Error, engine: &Arc<Engine>) -> Self {
        Self {
            state: State::Refused(error, Some(Arc::clone(engine))),
            payload: None,
            stops: Stops::default(),
        }
    }

    /// Asks the work to stop, by raising its [stop token](crate::Submission::stop_token).
    ///
    /// The tokens of work that this work is [chained](crate::Submission::chain) to are raised too.
    /// The call returns at once, and makes no driver call.
    ///
    /// The future still resolves only when the work has ended. It then fails with
    /// [`Stopped`](crate::ErrorKind::Stopped), even if the kernel finished without noticing the
    /// token. Work that has no token, or is known to have ended, is not affected.
    ///
    /// See [`Submission::stop_token`](crate::Submission::stop_token) for an example.
    pub fn stop(&self) {
        self.stops.0.stop();
    }

    /// Returns a handle with which other tasks and threads can [`stop`](Self::stop) this work.
    ///
    /// See [`StopHandle`] for an example.
    pub fn stop_handle(&self) -> StopHandle {
        self.stops.0.clone()
    }

    /// Gives up the result but lets the work run to its end, and returns a [`Fence`] for that end.
    ///
    /// Unlike dropping the future, this does not raise the [stop
    /// token](crate::Submission::stop_token). The payload is dropped, and everything that the work
    /// uses is kept until it is done.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let queue = cuda_await::Gpu::simulated(&Default::default()).await?.queue().await?;
    /// let mut x = queue.alloc_zeroed::<u8>(4).await?;
    /// let filled = queue.submit(|s| s.fill(&mut x, 1)).await?.into_fence();
    /// filled.await?;
    /// assert_eq!(queue.download(&x).await?, [1; 4]);
    /// # Ok(()) }
    /// ```
    pub fn into_fence(mut self) -> Fence {
        self.stops.disarm();
        self.fence()
    }

    /// Returns a [`Fence`] for the end of this work, and keeps the future.
    ///
    /// The fence is reached when the work ends, whether or not it was stopped. Dropping the future
    /// still raises the work's stop token, so to keep only the fence, call
    /// [`into_fence`](Self::into_fence).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let work = queue.submit(|s| s.alloc_zeroed::<f32>(16)).await?;
    /// let fence = work.fence();
    /// assert_eq!(work.await?.len(), 16);
    /// assert!(fence.is_done()?);
    /// # Ok(()) }
    /// ```
    pub fn fence(&self) -> Fence {
        Fence::new(match &self.state {
            State::InFlight { own, .. } => Ok(own.clone()),
            State::Refused(error, _) => Err(error.clone()),
        })
    }

    /// Takes the payload without waiting, and without counting the work as cancelled. The payload's
    /// marks still order later uses after this work.
    pub(crate) fn into_payload(mut self) -> D {
        self.payload.take().expect("it has not resolved")
    }

    /// Makes `encoder`'s submission wait for this work, passes the stop flags to `take_over`, and
    /// returns the payload.
    pub(crate) fn chain(
        mut self,
        encoder: &Encoder,
        take_over: impl FnOnce(&mut Stops),
    ) -> Result<D> {
        match &mut self.state {
            State::InFlight { own, .. } => {
                own.points().try_for_each(|point| encoder.after(point))?
            }
            State::Refused(error, unseen) => {
                *unseen = None;
                return Err(error.clone());
            }
        }
        take_over(&mut self.stops);
        let resolved = || Error::invalid("the future has already given its result");
        self.payload.take().ok_or_else(resolved)
    }
}

impl<D: Deliver> Future for GpuFuture<D> {
    type Output = Result<D::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        const RESOLVED: &str = "`GpuFuture` polled after completion";
        let this = self.project();
        let (own, other) = match this.state {
            State::InFlight { own, other } => (own, other),
            State::Refused(error, unseen) => {
                unseen.take().expect(RESOLVED);
                return Poll::Ready(Err(error.clone()));
            }
        };
        let payload = this.payload.as_mut().expect(RESOLVED);
        let mut wait = || -> Poll<Result<()>> {
            ready!(Pin::new(&mut *own).poll(cx))?;
            // The payload may have been given to other submissions too. Wait for them one at a
            // time, until its marks show none.
            loop {
                if let Some(other) = other {
                    ready!(Pin::new(other).poll(cx))?;
                }
                *other = Visit::blocker(payload)?.map(Watcher::new);
                if other.is_none() {
                    return Poll::Ready(Ok(()));
                }
            }
        };
        let outcome = ready!(wait()).and_then(|()| this.stops.outcome());
        let payload = this.payload.take().expect(RESOLVED);
        Poll::Ready(outcome.and_then(|()| payload.deliver(&Done(()))))
    }
}

impl<D: Deliver> FusedFuture for GpuFuture<D> {
    fn is_terminated(&self) -> bool {
        self.payload.is_none() && !matches!(self.state, State::Refused(_, Some(_)))
    }
}

#[pinned_drop]
impl<D> PinnedDrop for GpuFuture<D> {
    fn drop(self: Pin<&mut Self>) {
        match &self.state {
            State::InFlight { own, .. } if self.payload.is_some() => own.own().cancel(),
            State::Refused(error, Some(engine)) => engine.report(error.clone()),
            _ => {}
        }
    }
}

impl<D> fmt::Debug for GpuFuture<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuFuture")
            .field("done", &self.fence().is_done())
            .finish_non_exhaustive()
    }
}
