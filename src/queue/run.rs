//! The futures of `submit` and `run`, which call their closure on the task that polls them.

use std::borrow::Cow;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::future::FusedFuture;
use pin_project::pin_project;

use super::Submission;
use super::admission::{Admission, LATE_LABEL};
use crate::{Deliver, GpuFuture, Result};

const LATE_ROOM: &str = "`room` was called after the closure had run";

/// A future that waits for room on a queue, runs a closure, and gives the [`GpuFuture`] of its
/// work.
///
/// [`Queue::submit`](crate::Queue::submit) and [`Gpu::submit`](crate::Gpu::submit) return it. It is
/// `Unpin`, and does not borrow the queue.
///
/// # Cancel safety
///
/// The closure runs in the same poll that resolves this future. So if the future is dropped before
/// it resolves, nothing was enqueued, and the next waiter moves up.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// let submit = queue.submit(|s| s.alloc_zeroed::<f32>(8)).label("scratch");
/// let in_flight = submit.await?; // The closure has run.
/// let zeros = in_flight.await?; // The device is done.
/// assert_eq!(zeros.len(), 8);
/// # Ok(()) }
/// ```
#[must_use = "nothing is submitted until this is awaited"]
#[pin_project]
pub struct Submit<F, D> {
    admission: Admission,
    /// The closure, until it has run.
    work: Option<F>,
    /// Calls `work`. With this pointer the `Future` impl needs no `FnOnce` bound on `F`. Such a
    /// bound would stop a task whose closure borrows from being `Send`.
    call: fn(F, &Submission) -> Result<D>,
}

impl<F, D> Submit<F, D> {
    pub(super) fn new(admission: Admission, work: F) -> Self
    where
        F: FnOnce(&Submission) -> Result<D>,
    {
        Self {
            admission,
            work: Some(work),
            call: |work, submission| work(submission),
        }
    }

    /// Names the work in traces, profiles and warnings. The name may be a literal or a `String`.
    ///
    /// See [`Submit`] for an example.
    ///
    /// # Panics
    ///
    /// Panics if the future has already been polled, as its tracing span is made at the first poll.
    #[track_caller]
    pub fn label(mut self, label: impl Into<Cow<'static, str>>) -> Self {
        assert!(!self.admission.was_polled(), "{LATE_LABEL}");
        self.admission.label = label.into();
        self
    }

    /// Raises the number of commands that the closure may enqueue to `commands`.
    ///
    /// See [`Run::room`] for the limits, and for an example.
    ///
    /// # Panics
    ///
    /// Panics if the closure has already run.
    #[track_caller]
    pub fn room(mut self, commands: usize) -> Self {
        assert!(!self.admission.is_over(), "{LATE_ROOM}");
        self.admission.requested_room = commands;
        self
    }
}

impl<F, D: Deliver> Future for Submit<F, D> {
    type Output = Result<GpuFuture<D>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let admitted = ready!(this.admission.poll(cx));
        let work = this.work.take().expect("admission resolves once");
        Poll::Ready(admitted?.run(|submission| (this.call)(work, submission)))
    }
}

impl<F, D: Deliver> FusedFuture for Submit<F, D> {
    fn is_terminated(&self) -> bool {
        self.admission.is_over()
    }
}

/// A future that waits for room on a queue, runs a closure, and waits for the closure's work.
///
/// [`Queue::run`](crate::Queue::run) and [`Gpu::run`](crate::Gpu::run) return it. It is `Unpin`,
/// and does not borrow the queue.
///
/// # Cancel safety
///
/// Polling it by reference, as in `select!`, loses nothing. If it is dropped while it waits for
/// room, the closure never runs. Dropping it later is like dropping a [`GpuFuture`]: the work's
/// stop token is raised, and everything that the work uses is kept until the device is done.
///
/// # Examples
///
/// ```
/// use std::time::Duration;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// let mut host = gpu.host_buffer::<u32>(4).await?;
/// let work = queue.run(|s| s.fill(&mut host, 7));
/// match tokio::time::timeout(Duration::from_secs(10), work).await {
///     Ok(outcome) => outcome?,
///     Err(_) => println!("gave up, which is safe even while the fill runs"),
/// }
/// assert_eq!(host.read().await?, [7; 4]);
/// # Ok(()) }
/// ```
#[must_use = "nothing is submitted until this is awaited"]
#[pin_project]
pub struct Run<F, D>(Stage<F, D>);

enum Stage<F, D> {
    Waiting(Submit<F, D>),
    InFlight(GpuFuture<D>),
}

impl<F, D> Run<F, D> {
    pub(super) fn new(submit: Submit<F, D>) -> Self {
        Self(Stage::Waiting(submit))
    }

    /// Names the work in traces, profiles and warnings. The name may be a literal or a `String`.
    ///
    /// # Panics
    ///
    /// Panics if the future has already been polled, as its tracing span is made at the first poll.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// # let request = 7;
    /// let work = queue.run(|s| s.alloc_zeroed::<f32>(8));
    /// assert_eq!(work.label(format!("request {request}")).await?.len(), 8);
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn label(self, label: impl Into<Cow<'static, str>>) -> Self {
        match self.0 {
            Stage::Waiting(submit) => Self::new(submit.label(label)),
            Stage::InFlight(_) => panic!("{LATE_LABEL}"),
        }
    }

    /// Raises the number of commands that the closure may enqueue to `commands`.
    ///
    /// Without this, a closure may enqueue 1,000 commands less its queue's
    /// [room](crate::QueueBuilder::room), and asking for fewer does not lower that. The most is
    /// 1,000, which is what the driver holds for a stream without blocking. With more, the future
    /// fails with [`InvalidInput`](crate::ErrorKind::InvalidInput).
    ///
    /// The future waits until that many commands fit beside those in flight, as well as for the
    /// queue to have room. For example, two closures of 500 commands can be in flight together if
    /// the queue's room is over 500. Each command takes the calling thread a few microseconds.
    ///
    /// # Panics
    ///
    /// Panics if the closure has already run.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut x = queue.alloc_zeroed::<u32>(1).await?;
    /// let work = queue.run(|s| (1..=950).try_for_each(|step| s.fill(&mut x, step)));
    /// work.room(950).await?;
    /// assert_eq!(queue.download(&x).await?, [950]);
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn room(self, commands: usize) -> Self {
        match self.0 {
            Stage::Waiting(submit) => Self::new(submit.room(commands)),
            Stage::InFlight(_) => panic!("{LATE_ROOM}"),
        }
    }
}

impl<F, D: Deliver> Future for Run<F, D> {
    type Output = Result<D::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let stage = self.project().0;
        loop {
            match stage {
                Stage::Waiting(submit) => {
                    *stage = Stage::InFlight(ready!(Pin::new(submit).poll(cx))?)
                }
                Stage::InFlight(future) => return Pin::new(future).poll(cx),
            }
        }
    }
}

impl<F, D: Deliver> FusedFuture for Run<F, D> {
    fn is_terminated(&self) -> bool {
        match &self.0 {
            Stage::Waiting(submit) => submit.is_terminated(),
            Stage::InFlight(future) => future.is_terminated(),
        }
    }
}

impl<F, D> fmt::Debug for Submit<F, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submit").finish_non_exhaustive()
    }
}

impl<F, D> fmt::Debug for Run<F, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").finish_non_exhaustive()
    }
}
