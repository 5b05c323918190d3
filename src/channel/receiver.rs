//! The end of a channel that a task reads.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use futures::stream::{FusedStream, Stream};

use super::shared::Channel;
use crate::runtime::{Coop, PIECE_BYTES};
use crate::{Error, Result};

/// The receiving end of a [channel](crate::Gpu::channel): a `Stream` of the items that kernels
/// send.
///
/// Each device thread's items arrive in the order in which it sent them. The stream ends after the
/// last item, once no [`Sender`](crate::Sender) is left and all work that was given one has ended.
/// The end of the stream does not tell whether that work was [stopped](crate::GpuFuture::stop)
/// early; await the work's own future for that.
///
/// The receiver is `Unpin`, and works on any executor. Kernels can see that it has been dropped, by
/// calling `receiver_is_gone`.
///
/// # Errors
///
/// After a failure, the stream yields the items that have already arrived, then one error, and then
/// ends. The error is:
///
/// - [`Faulted`](crate::ErrorKind::Faulted) or [`Shutdown`](crate::ErrorKind::Shutdown) if the
///   `Gpu` faults or shuts down.
/// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a kernel was built for items of another
///   size, or with another version of `<cuda_await.cuh>`.
/// - [`Aborted`](crate::ErrorKind::Aborted) if a sending kernel read the output of a failed
///   collective.
///
/// # Cancel safety
///
/// Dropping the future of `next` loses no item, so it is safe to use in `select!`.
///
/// # Examples
///
/// ```
/// use futures::TryStreamExt;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # simulator.kernel("count", |launch| (1..=3_u32).try_for_each(|i| launch.try_send(0, i).map(drop)));
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// # let count = gpu.compile("__global__ void count(cuda_await::Sender<unsigned> out) {}").await?.kernel("count")?;
/// # let config = cuda_await::LaunchConfig::new(1, 1);
/// let (sender, mut receiver) = gpu.channel::<u32>(16).await?;
/// // SAFETY: the kernel takes a sender of `u32`s. It sends 1, 2 and 3.
/// let work = queue.submit(|s| unsafe { s.launch(&count, config, (sender,)) }).await?;
///
/// let mut sum = 0;
/// while let Some(item) = receiver.try_next().await? {
///     sum += item;
/// }
/// work.await?;
/// assert_eq!(sum, 6);
/// # Ok(()) }
/// ```
#[must_use = "once it is dropped, nothing that kernels send is received"]
pub struct Receiver<T> {
    channel: Arc<Channel>,
    /// Makes the task yield now and then, even if the ring is never empty.
    coop: Coop,
    /// The stream has given its error or its end, and the ring has been closed.
    ended: bool,
    item: PhantomData<fn() -> T>,
}

impl<T: Pod> Receiver<T> {
    pub(super) fn new(channel: Arc<Channel>) -> Self {
        Self {
            channel,
            coop: Coop::default(),
            ended: false,
            item: PhantomData,
        }
    }

    /// Waits for at least one item, and appends up to `limit` items to `items`.
    ///
    /// Returns the number of items appended, or 0 at the end of the stream. One call takes at most
    /// 1 MiB, and may leave items that have already arrived for the next call. For a busy channel
    /// this is many times as fast as calling `next` for each item.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `limit` is 0, which does not
    /// end the stream. Otherwise it returns [the stream's error](Self#errors) once, and 0 from then
    /// on.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no item: items are appended only in the poll that completes it.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # simulator.kernel("count", |launch| (1..=3_u32).try_for_each(|i| launch.try_send(0, i).map(drop)));
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// # let count = gpu.compile("__global__ void count(cuda_await::Sender<unsigned> out) {}").await?.kernel("count")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// let (sender, mut receiver) = gpu.channel::<u32>(16).await?;
    /// // SAFETY: the kernel takes a sender of `u32`s. It sends 1, 2 and 3.
    /// let work = queue.submit(|s| unsafe { s.launch(&count, config, (sender,)) }).await?;
    ///
    /// let mut items = Vec::new();
    /// while receiver.recv_many(&mut items, 1024).await? > 0 {}
    /// work.await?;
    /// assert_eq!(items, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    pub async fn recv_many(&mut self, items: &mut Vec<T>, limit: usize) -> Result<usize> {
        Error::require_at_most("the limit", limit, usize::MAX)?;
        let limit = limit.min(PIECE_BYTES / size_of::<T>());
        poll_fn(|cx| self.poll_receive(cx, limit, |some| items.extend_from_slice(some))).await
    }

    /// Polls for up to `limit` items, passes them to `take`, and returns their number, or 0 at the
    /// end of the stream.
    fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
        mut take: impl FnMut(&[T]),
    ) -> Poll<Result<usize>> {
        ready!(self.coop.poll(cx));
        while !self.ended {
            // In the child of a `fork`, the ring's memory may not be mapped, so it must not be
            // read.
            let health = &self.channel.engine().health;
            let more = if health.is_forked() {
                health.admitting().map(|()| false)
            } else {
                // SAFETY: the ring was made for `T`s, and this is its only receiver.
                match unsafe { self.channel.ring.receive(limit, &mut take) } {
                    0 => ready!(self.channel.poll_item(cx)),
                    count => {
                        Coop::charge(count * size_of::<T>());
                        return Poll::Ready(Ok(count));
                    }
                }
            };
            if !matches!(more, Ok(true)) {
                self.end();
            }
            more?;
        }
        Poll::Ready(Ok(0))
    }
}

impl<T> Receiver<T> {
    /// Ends the stream, and tells kernels and the poller that nothing more will be received. Only
    /// the first call has an effect.
    fn end(&mut self) {
        if !std::mem::replace(&mut self.ended, true) && !self.channel.engine().health.is_forked() {
            self.channel.ring.close();
            self.channel.receiver_gone();
        }
    }
}

impl<T: Pod> Stream for Receiver<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let mut item = None;
        ready!(self.poll_receive(cx, 1, |one| item = Some(one[0])))?;
        Poll::Ready(item.map(Ok))
    }
}

impl<T: Pod> FusedStream for Receiver<T> {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        self.end();
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}
