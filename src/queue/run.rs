//! The futures of `submit` and `run`.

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

/// The future of [`Queue::submit`](crate::Queue::submit). It is `Unpin`, and borrows no queue.
///
/// # Cancel safety
///
/// The closure runs in the poll that resolves this future. If it is dropped before then, nothing
/// was enqueued, and its place in line passes on.
#[must_use = "nothing is submitted until this is awaited"]
#[pin_project]
pub struct Submit<F, D> {
    admission: Admission,
    work: Option<F>,
    /// Calls `work`. A bound on `F` in the `Future` impl would keep a task that borrows through
    /// the closure from being `Send`.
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

    /// Names the work in traces, profiles and warnings, with a literal or a `String`.
    ///
    /// # Panics
    ///
    /// Panics if the future has been polled, as its span has been made by then.
    #[track_caller]
    pub fn label(mut self, label: impl Into<Cow<'static, str>>) -> Self {
        assert!(!self.admission.was_polled(), "{LATE_LABEL}");
        self.admission.label = label.into();
        self
    }

    /// Lets the closure enqueue up to this many commands, if that is more than it otherwise may. The
    /// most is 1,000, which is what the driver safely holds for a stream.
    ///
    /// The submission waits until the queue has that many places free, and like any other until
    /// the queue is not full. So two in flight may have 500 each, on a queue whose
    /// [room](crate::QueueBuilder::room) is over 500. Each command takes the worker a few
    /// microseconds.
    ///
    /// # Panics
    ///
    /// Panics if the closure has already run.
    #[track_caller]
    pub fn room(mut self, commands: usize) -> Self {
        assert!(!self.admission.is_over(), "{LATE_ROOM}");
        self.admission.asked = commands;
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

/// The future of [`Queue::run`](crate::Queue::run). It is `Unpin`, and borrows no queue.
///
/// # Cancel safety
///
/// Polling by reference, as in `select!`, loses nothing. If it is dropped while it waits for room,
/// the closure never runs. After that, dropping it is like dropping a [`GpuFuture`]: its stop token
/// is raised, and all that the work uses is kept until it is done.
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

    /// Names the work in traces, profiles and warnings, with a literal or a `String`.
    ///
    /// # Panics
    ///
    /// Panics if the future has been polled, as its span has been made by then.
    #[track_caller]
    pub fn label(self, label: impl Into<Cow<'static, str>>) -> Self {
        match self.0 {
            Stage::Waiting(submit) => Self::new(submit.label(label)),
            Stage::InFlight(_) => panic!("{LATE_LABEL}"),
        }
    }

    /// Lets the closure enqueue up to this many commands, if that is more than it otherwise may. The
    /// most is 1,000, which is what the driver safely holds for a stream.
    ///
    /// The submission waits until the queue has that many places free, and like any other until
    /// the queue is not full. So two in flight may have 500 each, on a queue whose
    /// [room](crate::QueueBuilder::room) is over 500. Each command takes the worker a few
    /// microseconds.
    ///
    /// # Panics
    ///
    /// Panics if the closure has already run.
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
