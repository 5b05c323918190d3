//! Opening a channel from kernels to a task. The channel itself is in `crate::channel`.

use bytemuck::Pod;

use super::Gpu;
use crate::{Priority, Receiver, Result, Sender};

impl Gpu {
    /// Makes a channel from running kernels to one task, with room for `capacity` items.
    ///
    /// Any thread of a kernel calls `try_send`, which never waits: it returns false if the ring is
    /// full. The ring is pinned memory, so this waits as [`host_buffer`](Self::host_buffer) does.
    /// A channel may serve any queue, so while there is a `High` one, it waits as
    /// [that would](Queue::host_buffer).
    ///
    /// A kernel that tries again until there is room waits for your task. That task must then wait
    /// for nothing that waits for the device, such as loading a module.
    ///
    /// # Errors
    ///
    /// Refuses a capacity of zero, a ring above the [limit](GpuBuilder::pinned_limit), and items of
    /// no size or of over 4 KiB.
    ///
    /// # Cancel safety
    ///
    /// As for `host_buffer`.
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
