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
use crate::{Queue, Result};

pub(crate) async fn open<T: Pod>(
    pools: &Pools,
    service: &Queue,
    capacity: usize,
) -> Result<(Sender<T>, Receiver<T>)> {
    let channel = shared::Channel::new(ring::Ring::new::<T>(pools, service, capacity).await?);
    Ok((Sender::new(Arc::clone(&channel)), Receiver::new(channel)))
}
