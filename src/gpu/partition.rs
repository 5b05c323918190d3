//! Multiprocessors of a tenant's own.

use std::fmt;
use std::sync::Arc;

use super::Gpu;
use crate::encode::Scope;
use crate::runtime::Role;
use crate::timeline::SharedGreen;
use crate::{Error, Kernel, LaunchConfig, Queue, QueueBuilder, Result};

/// Some of a device's multiprocessors, from [`Gpu::partition`].
///
/// Its queues run their kernels only there, and are like any others in all else. So work in one
/// partition never waits for blocks that are running in the other. Queues that are in neither,
/// those of [`Gpu::run`] among them, still use the whole device.
///
/// Cloning is cheap. Its queues and their graphs keep it alive.
///
/// # Examples
///
/// ```
/// use cuda_await::Priority;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let (small, rest) = gpu.partition(8).await?;
/// let urgent = small.queue_builder().priority(Priority::High).create().await?;
/// let batch = rest.queue().await?;
/// assert_eq!((small.multiprocessors(), rest.multiprocessors()), (8, 124));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Partition {
    gpu: Gpu,
    green: Arc<SharedGreen>,
    scope: Scope,
}

impl Gpu {
    /// Splits the device into a [`Partition`] of at least so many `multiprocessors`, and the rest.
    ///
    /// The device rounds the number up: an H100 to a multiple of eight. Each call splits the whole
    /// device, so for more than two parts, [split the rest](Partition::partition). It waits for an idle
    /// device, as a [load](Self::load) does.
    ///
    /// # Errors
    ///
    /// Refuses zero, and a number that would leave no rest. Fails with
    /// [`Unavailable`](crate::ErrorKind::Unavailable) before CUDA 12.5, or if the device cannot split.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, all queues go on, and no partition is left.
    pub async fn partition(&self, multiprocessors: u32) -> Result<(Partition, Partition)> {
        self.split(None, multiprocessors).await
    }

    async fn split(
        &self,
        whole: Option<&Partition>,
        wanted: u32,
    ) -> Result<(Partition, Partition)> {
        let engine = Arc::clone(self.engine());
        engine.health.admitting()?;
        let green = whole.map(|it| Arc::clone(&it.green));
        let asked = green.clone();
        let sizes = engine.call(Role::Loader, move |engine| {
            engine
                .driver()
                .split_sizes(asked.as_deref().map(SharedGreen::get))
        });
        let sizes = sizes.await?;
        let Some(&size) = sizes.iter().find(|&&size| (1..=size).contains(&wanted)) else {
            return Err(Error::invalid(format!(
                "{wanted} multiprocessors cannot be split off; the numbers that can are {sizes:?}"
            )));
        };

        let loader = Arc::clone(&self.0.loader);
        let split = self.0.loader.exclusive(move || {
            let parts = engine
                .driver()
                .split(green.as_deref().map(SharedGreen::get), size)?;
            Ok(parts.map(|green| {
                let loader = Arc::clone(&loader);
                let destroy = move |green| loader.unload(|it| it.driver().destroy_green(green));
                Arc::new(SharedGreen::new(green, destroy))
            }))
        });
        let [first, rest] = split.await?;
        let [first_scope, rest_scope] = whole.map_or(&Scope::default(), |it| &it.scope).split();
        let partition = |green, scope| Partition {
            gpu: self.clone(),
            green,
            scope,
        };
        Ok((partition(first, first_scope), partition(rest, rest_scope)))
    }
}

impl Partition {
    /// Returns how many it has.
    pub fn multiprocessors(&self) -> u32 {
        self.green.get().multiprocessors
    }

    /// Like [`Kernel::resident_blocks`], for this partition. It is the largest cooperative grid here.
    pub fn resident_blocks(&self, kernel: &Kernel, config: impl Into<LaunchConfig>) -> Result<u32> {
        Ok(kernel.occupancy(config)? * self.multiprocessors())
    }

    /// Like [`Gpu::queue`], in this partition.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the queue is destroyed.
    pub async fn queue(&self) -> Result<Queue> {
        self.queue_builder().create().await
    }

    /// Like [`Gpu::queue_builder`], in this partition.
    pub fn queue_builder(&self) -> QueueBuilder {
        self.gpu.queue_builder().within(&self.green, &self.scope)
    }

    /// Like [`Gpu::partition`], with this partition's multiprocessors. Its own queues keep them all.
    ///
    /// # Cancel safety
    ///
    /// As for `Gpu::partition`.
    pub async fn partition(&self, multiprocessors: u32) -> Result<(Self, Self)> {
        self.gpu.split(Some(self), multiprocessors).await
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Partition")
            .field("multiprocessors", &self.multiprocessors())
            .finish_non_exhaustive()
    }
}
