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

/// The items that kernels send through a [channel](crate::Gpu::channel), as a `Stream`.
///
/// Each thread's items come in the order in which it sent them. The stream ends after the last item
/// of the last work that has a [`Sender`](crate::Sender). That says nothing of whether the work was
/// [stopped](crate::GpuFuture::stop): its future does.
///
/// After a fault or a shutdown, or if a kernel's items have another size, it gives the items that
/// have arrived, then one error, and then ends. It is `Unpin`, and works on any executor.
///
/// Kernels can tell when it has been dropped.
///
/// # Cancel safety
///
/// Dropping the future of `next` loses no item.
#[must_use = "kernels can send nothing once it is dropped"]
pub struct Receiver<T> {
    channel: Arc<Channel>,
    coop: Coop,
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

    /// Waits for an item, and appends up to `limit` of those that have arrived to `items`.
    ///
    /// Returns how many, or 0 at the end of the stream. It is many times as fast as `next`.
    ///
    /// # Errors
    ///
    /// Gives the stream's error, and refuses a `limit` of 0.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no item.
    pub async fn recv_many(&mut self, items: &mut Vec<T>, limit: usize) -> Result<usize> {
        Error::require_at_most("the limit", limit, usize::MAX)?;
        let limit = limit.min(PIECE_BYTES / size_of::<T>());
        poll_fn(|cx| self.poll_receive(cx, limit, |some| items.extend_from_slice(some))).await
    }

    fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
        mut take: impl FnMut(&[T]),
    ) -> Poll<Result<usize>> {
        ready!(self.coop.poll(cx));
        while !self.ended {
            // The child of a `fork` may not have the ring.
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
