//! Work in flight, with its payload.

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

/// Work that is already on the device. Awaiting it gives what its payload `D` [delivers](Deliver).
///
/// It is `Unpin`, and `Send` and `'static` when `D` is. It works on any executor.
///
/// # Cancel safety
///
/// Polling by reference, as in `select!`, loses nothing. Dropping it raises the work's
/// [stop token](crate::Submission::stop_token), and otherwise the work goes on. Dropped or
/// forgotten, all that the work uses is kept until the device is done with it, and an error then
/// goes to the [handler](crate::GpuBuilder::on_error).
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
    /// Gone once it has resolved.
    payload: Option<D>,
    stops: Stops,
}

enum State {
    InFlight {
        own: Completion,
        /// Other work that the payload was given to.
        other: Option<Watcher>,
    },
    /// The engine is there until someone has seen the error.
    Refused(Error, Option<Arc<Engine>>),
}

impl<D> GpuFuture<D> {
    /// The work holds the payload.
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

    pub(crate) fn refused(error: Error, engine: &Arc<Engine>) -> Self {
        Self {
            state: State::Refused(error, Some(Arc::clone(engine))),
            payload: None,
            stops: Stops::default(),
        }
    }

    /// Raises the work's [stop token](crate::Submission::stop_token), and those of the work that it
    /// is [chained](crate::Submission::chain) to. It makes no driver call.
    ///
    /// The future then resolves when the work has ended, with
    /// [`Stopped`](crate::ErrorKind::Stopped), even if the kernel finished without noticing. Work
    /// that has no token, or is known to have ended, is not affected.
    pub fn stop(&self) {
        self.stops.0.stop();
    }

    /// Returns a handle with which other tasks and threads can [`stop`](Self::stop) this work.
    pub fn stop_handle(&self) -> StopHandle {
        self.stops.0.clone()
    }

    /// Lets the work run to its end with no future, and returns a fence for that end.
    ///
    /// Unlike dropping the future, this raises no [stop token](crate::Submission::stop_token). The payload
    /// is dropped, and all that the work uses is kept until it is done.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let queue = cuda_await::Gpu::simulated(&Default::default()).await?.queue().await?;
    /// let mut x = queue.alloc_zeroed::<u8>(4).await?;
    /// let filled = queue.submit(|s| s.fill(&mut x, 1)).await?.into_fence();
    /// filled.await?;
    /// # Ok(()) }
    /// ```
    pub fn into_fence(mut self) -> Fence {
        self.stops.disarm();
        self.fence()
    }

    /// Returns a fence for the end of this work, whether or not it is stopped.
    ///
    /// Keep the future too, as dropping it raises the work's stop token. To keep only the fence, call
    /// [`into_fence`](Self::into_fence).
    pub fn fence(&self) -> Fence {
        Fence::new(match &self.state {
            State::InFlight { own, .. } => Ok(own.clone()),
            State::Refused(error, _) => Err(error.clone()),
        })
    }

    /// Takes the payload of a submission at once. It still carries its marks.
    pub(crate) fn into_payload(mut self) -> D {
        self.payload.take().expect("it has not resolved")
    }

    /// Orders the open submission after this, and takes the payload and the stop flags.
    pub(crate) fn chain(
        mut self,
        encoder: &Encoder,
        take_over: impl FnOnce(&mut Stops),
    ) -> Result<D> {
        match &mut self.state {
            State::InFlight { own, .. } => own.points().try_for_each(|it| encoder.after(it))?,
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
