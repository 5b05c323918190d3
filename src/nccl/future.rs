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

/// The future of a collective, or of a group of them, from the methods of
/// [`Communicator`](super::Communicator).
///
/// `Ok` means that the collective has completed on this rank, and that its output is right. A
/// [plain](super::Id::plain) communicator can tell that only as far as NCCL reports errors.
///
/// The collective takes its place in the order when it is called, whether or not the future is
/// polled. Work that is submitted to its queue afterwards runs after it.
///
/// # Errors
///
/// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the call was refused: a buffer is not
///   device memory of the communicator's `Gpu`, a rank does not exist, or the lengths do not match.
///   Nothing is issued, and the communicator stays usable.
/// - [`Aborted`](crate::ErrorKind::Aborted) if the communicator [has
///   failed](super::Communicator#failure), or fails before the collective ends.
/// - [`Faulted`](crate::ErrorKind::Faulted) or [`Shutdown`](crate::ErrorKind::Shutdown) if the
///   `Gpu` faults or shuts down.
///
/// # Cancel safety
///
/// Dropping the future cancels nothing, because the other ranks count on the collective. Until it
/// has been issued, work on other queues that conflicts with its buffers is refused with
/// [`Busy`](crate::ErrorKind::Busy).
///
/// If the call was refused, and the future is dropped without returning that error, the
/// communicator fails. This rank would otherwise be out of step with its peers, and nobody would
/// know.
///
/// # Examples
///
/// ```
/// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = Simulator::new();
/// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
/// # let id = Id::new(&gpus[0]).await?;
/// # let run = async |rank: usize| -> cuda_await::Result<()> {
/// # let queue = gpus[rank].queue().await?;
/// # let world = Communicator::join(&queue, id, rank, 2).await?;
/// let mut sums = queue.upload(&[1]).await?;
/// let mut maxima = queue.upload(&[rank as u32]).await?;
///
/// // The order of the calls counts, and not the order of awaiting.
/// let first = world.all_reduce(&mut sums, Reduce::Sum);
/// let second = world.all_reduce(&mut maxima, Reduce::Max);
/// second.await?;
/// first.await?;
/// assert_eq!(queue.download(&sums).await?, [2]);
/// # world.close().await };
/// # futures::try_join!(run(0), run(1))?;
/// # Ok(()) }
/// ```
#[must_use = "the collective is issued all the same, but only this tells how it ended"]
pub struct Collective<'a> {
    stage: Stage,
    /// Keeps the buffers borrowed until the collective has been awaited or submitted.
    buffers: PhantomData<&'a mut ()>,
}

enum Stage {
    /// The call was refused, and the error has not been returned yet.
    Refused(Error, Arc<Shared>),
    /// The call is with the communicator's thread, which answers with the submission's future. The
    /// watcher is for the call's verdict, which reports a failure if no answer comes.
    Called(oneshot::Receiver<GpuFuture<()>>, Watcher),
    /// The call is on the stream.
    Issued(GpuFuture<()>),
    /// The result has been returned.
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

    /// Waits only until NCCL has enqueued the collective, and returns a future for its end.
    ///
    /// This releases the borrow of the buffers, so that more work on them can be submitted while
    /// the collective runs. That work waits for the collective on the device, and fails if the
    /// collective does.
    ///
    /// # Errors
    ///
    /// Fails with the [errors of the collective](Self#errors) that occur before it is enqueued. The
    /// returned future reports later ones.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels nothing, [as for the collective itself](Self#cancel-safety).
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
    /// # let id = Id::new(&gpus[0]).await?;
    /// # let run = async |rank: usize| -> cuda_await::Result<()> {
    /// # let queue = gpus[rank].queue().await?;
    /// # let world = Communicator::join(&queue, id, rank, 2).await?;
    /// let mut values = queue.upload(&[1, 2]).await?;
    /// let reduced = world.all_reduce(&mut values, Reduce::Sum).submit().await?;
    ///
    /// // The download is queued behind the collective, without waiting for it on the host.
    /// assert_eq!(queue.download(&values).await?, [2, 4]);
    /// reduced.await?;
    /// # world.close().await };
    /// # futures::try_join!(run(0), run(1))?;
    /// # Ok(()) }
    /// ```
    pub async fn submit(mut self) -> Result<GpuFuture<()>> {
        poll_fn(|cx| self.poll_issued(cx)).await
    }

    /// Polls until the call is on the stream, and takes its submission's future, which leaves the
    /// stage as `Over`.
    fn poll_issued(&mut self, cx: &mut Context<'_>) -> Poll<Result<GpuFuture<()>>> {
        if let Stage::Called(issued, verdict) = &mut self.stage {
            let issued = match issued.poll_unpin(cx) {
                Poll::Ready(Ok(future)) => Ok(future),
                _ => match ready!(verdict.poll_unpin(cx)) {
                    Err(cause) => Err(cause),
                    // The call passed before its answer was sent. The answer is on its way, and
                    // will wake the task.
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
