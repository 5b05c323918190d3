//! Opening a channel from kernels to a task. The channel itself is in `crate::channel`.

use bytemuck::Pod;

use super::Gpu;
use crate::{Priority, Receiver, Result, Sender};

impl Gpu {
    /// Makes a channel from running kernels to one task, with room for `capacity` items.
    ///
    /// Pass the [`Sender`] to a kernel as an argument, and read the [`Receiver`] as a stream. Any
    /// thread of the kernel may call `try_send`, which never waits: it returns false if the channel
    /// is full.
    ///
    /// The items are kept in a ring of pinned memory, so this call waits for the pool as
    /// [`host_buffer`](Self::host_buffer) does. A channel may serve any queue, so while the `Gpu`
    /// has a [`High`](Priority::High) queue, the request is served with [that
    /// priority](crate::Queue::host_buffer).
    ///
    /// A kernel that repeats `try_send` until it succeeds is waiting for your task. The task must
    /// then not await anything that needs an idle device, such as loading a module, or both wait
    /// for ever.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `capacity` is zero, if the
    /// ring would be larger than the [pinned limit](crate::GpuBuilder::pinned_limit), or if `T` has
    /// no size or takes over 4 KiB. Fails with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if
    /// its memory cannot be allocated. Fails with [`Shutdown`](crate::ErrorKind::Shutdown) or
    /// [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, no channel is made, and the next waiter for pinned memory moves
    /// up.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::{Gpu, LaunchConfig, sim::Simulator};
    /// use futures::TryStreamExt;
    ///
    /// const SOURCE: &str = r#"
    ///     #include <cuda_await.cuh>
    ///     extern "C" __global__ void squares(cuda_await::Sender<unsigned> out) {
    ///         for (unsigned i = 1; i <= 3; i++) out.try_send(i * i);
    ///     }"#;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # simulator.kernel("squares", |launch| (1..=3_u32).try_for_each(|i| launch.try_send(0, i * i).map(drop)));
    /// # let gpu = Gpu::simulated(&simulator).await?;
    /// let squares = gpu.compile(SOURCE).await?.kernel("squares")?;
    /// let (sender, receiver) = gpu.channel::<u32>(16).await?;
    /// // SAFETY: the kernel takes a sender of `u32`s.
    /// let work = gpu.run(|s| unsafe { s.launch(&squares, LaunchConfig::new(1, 1), (sender,)) });
    /// let ((), all): (_, Vec<_>) = futures::try_join!(work, receiver.try_collect())?;
    /// assert_eq!(all, [1, 4, 9]);
    /// # Ok(()) }
    /// ```
    pub async fn channel<T: Pod>(&self, capacity: usize) -> Result<(Sender<T>, Receiver<T>)> {
        crate::channel::open(&self.0.pools, &self.0.service, Priority::Normal, capacity).await
    }
}
