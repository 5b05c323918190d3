//! A channel from the threads of running kernels to one task.
//!
//! Items go through a ring in pinned memory. A thread takes a ticket in device memory, writes the
//! item into that ticket's cell, and then the cell's lap number. The receiver reads cells in the
//! order of their tickets, and publishes how many it has read, which is what gives senders room.
//! Neither side makes a driver call.
//!
//! The device cannot wake anyone, so while work holds a sender and the ring is empty, somebody must
//! look: the receiver's own task, or the poller. With no such work nobody does. Senders,
//! submissions and graphs share one `Sending`, and the stream ends when that is dropped.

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
    /// Like [`Gpu::channel`](crate::Gpu::channel), with this queue's [priority](Self::host_buffer). Kernels
    /// of any queue may use it, but they come after the work that this one has now.
    ///
    /// # Errors
    ///
    /// As for `Gpu::channel`.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, its memory is returned.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::Priority;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let urgent = gpu.queue_builder().priority(Priority::High).create().await?;
    /// let (sender, tokens) = urgent.channel::<u32>(256).await?;
    /// # Ok(()) }
    /// ```
    pub async fn channel<T: Pod>(&self, capacity: usize) -> Result<(Sender<T>, Receiver<T>)> {
        open(&self.0.pools, self, self.priority(), capacity).await
    }
}

/// `service` zeroes the ring's state on the device.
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
