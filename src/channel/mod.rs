//! A channel from the threads of running kernels to one task.
//!
//! Items travel through a ring in pinned memory, so neither side makes a driver call to pass one.
//!
//! - `ring` lays out that memory and reads it. It explains the protocol with the device, whose side
//!   is in `include/cuda_await.cuh`.
//! - `shared` decides when the receiver looks at the ring, because the device cannot wake a task,
//!   and when the stream has ended.
//! - `sender` is the kernel argument, and tracks who could still send.
//! - `receiver` is the `Stream`.

#[cfg(all(test, loom_models))]
mod models;
mod receiver;
mod ring;
mod sender;
mod shared;

use std::sync::Arc;

use bytemuck::Pod;

pub use receiver::Receiver;
pub use sender::Sender;

use crate::memory::Pools;
use crate::{Priority, Queue, Result};

impl Queue {
    /// Makes a channel from running kernels to one task, with room for `capacity` items.
    ///
    /// This works like [`Gpu::channel`](crate::Gpu::channel), but waits for its pinned memory with
    /// this queue's [priority](Self::host_buffer). Kernels on any queue may use the channel. It is
    /// set up on this queue, so they run only after the work that this queue has now.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `capacity` is zero or above
    ///   `u32::MAX`, if `T` is empty, larger than 4 KiB or aligned to more than 256 bytes, or if
    ///   the ring is larger than the [pinned limit](crate::GpuBuilder::pinned_limit).
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the channel's pinned or device memory
    ///   cannot be allocated.
    /// - [`Faulted`](crate::ErrorKind::Faulted) or [`Shutdown`](crate::ErrorKind::Shutdown) if the
    ///   `Gpu` faults or shuts down.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, any memory that it has taken is returned.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::Priority;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let urgent = gpu.queue_builder().priority(Priority::High).create().await?;
    /// let (sender, mut tokens) = urgent.channel::<u32>(256).await?;
    ///
    /// // With no sender left, the stream ends.
    /// drop(sender);
    /// assert_eq!(tokens.recv_many(&mut Vec::new(), 256).await?, 0);
    /// # Ok(()) }
    /// ```
    pub async fn channel<T: Pod>(&self, capacity: usize) -> Result<(Sender<T>, Receiver<T>)> {
        open(&self.0.pools, self, self.priority(), capacity).await
    }
}

/// Creates a channel. Its pinned memory is taken with `priority`, and its state on the device is
/// zeroed on the queue `service`.
pub(crate) async fn open<T: Pod>(
    pools: &Pools,
    service: &Queue,
    priority: Priority,
    capacity: usize,
) -> Result<(Sender<T>, Receiver<T>)> {
    let channel =
        shared::Channel::new(ring::Ring::new::<T>(pools, service, priority, capacity).await?);
    Ok((Sender::new(Arc::clone(&channel)), Receiver::new(channel)))
}
