//! The future of a collective.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::channel::oneshot;
use futures::future::{FusedFuture, FutureExt, poll_fn};

use super::shared::Shared;
use crate::timeline::Watcher;
use crate::{Error, GpuFuture, Result};

/// A collective that has been called. `Ok` means that it has completed, and that its output is right.
///
/// It has its place in the order from the call on, whether or not it is polled. Work that is submitted
/// to its queue later comes after it.
///
/// # Cancel safety
///
/// Dropping it cancels nothing, as the other ranks count on it. If it has not been issued by then,
/// other queues are refused its buffers with [`Busy`](crate::ErrorKind::Busy) until it is. If the call
/// was refused, and the error is dropped unseen, the communicator fails.
#[must_use = "the collective is issued all the same, but only this tells how it ended"]
pub struct Collective<'a> {
    stage: Stage,
    buffers: PhantomData<&'a mut ()>,
}

enum Stage {
    Refused(Error, Arc<Shared>),
    /// The second is for its verdict, which can only fail meanwhile.
    Called(oneshot::Receiver<GpuFuture<()>>, Watcher),
    Issued(GpuFuture<()>),
    Over,
}

impl Collective<'_> {
    pub(super) fn refused(error: Error, shared: &Arc<Shared>) -> Self {
        Self {
            stage: Stage::Refused(error, Arc::clone(shared)),
            buffers: PhantomData,
        }
    }

    pub(super) fn called(issued: oneshot::Receiver<GpuFuture<()>>, verdict: Watcher) -> Self {
        Self {
            stage: Stage::Called(issued, verdict),
            buffers: PhantomData,
        }
    }

    /// Waits only until NCCL has enqueued it, and then gives its buffers back.
    ///
    /// Work that uses them waits for it on the device, and fails if it does.
    ///
    /// # Cancel safety
    ///
    /// As for the collective itself.
    pub async fn submit(mut self) -> Result<GpuFuture<()>> {
        poll_fn(|cx| self.poll_issued(cx)).await
    }

    fn poll_issued(&mut self, cx: &mut Context<'_>) -> Poll<Result<GpuFuture<()>>> {
        if let Stage::Called(issued, verdict) = &mut self.stage {
            let issued = match issued.poll_unpin(cx) {
                Poll::Ready(Ok(future)) => Ok(future),
                _ => match ready!(verdict.poll_unpin(cx)) {
                    Err(cause) => Err(cause),
                    // It has ended already, and the answer is on its way.
                    Ok(()) => return Poll::Pending,
                },
            };
            self.stage = Stage::Over;
            return Poll::Ready(issued);
        }
        Poll::Ready(match std::mem::replace(&mut self.stage, Stage::Over) {
            Stage::Refused(error, _) => Err(error),
            Stage::Issued(future) => Ok(future),
            _ => panic!("`Collective` polled after completion"),
        })
    }
}

impl Future for Collective<'_> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut future = ready!(self.poll_issued(cx))?;
        let polled = future.poll_unpin(cx);
        if polled.is_pending() {
            self.stage = Stage::Issued(future);
        }
        polled
    }
}

impl FusedFuture for Collective<'_> {
    fn is_terminated(&self) -> bool {
        matches!(self.stage, Stage::Over)
    }
}

impl Drop for Collective<'_> {
    fn drop(&mut self) {
        if let Stage::Refused(error, shared) = &self.stage {
            shared.fail(
                error
                    .clone()
                    .during("a collective that nobody awaited was refused"),
            );
        }
    }
}

impl fmt::Debug for Collective<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collective").finish_non_exhaustive()
    }
}
