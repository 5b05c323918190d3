//! Splitting a device's multiprocessors between tenants, with CUDA's green contexts.

use std::fmt;
use std::sync::Arc;

use super::Gpu;
use crate::encode::Scope;
use crate::runtime::Role;
use crate::timeline::SharedGreen;
use crate::{Error, Kernel, LaunchConfig, Queue, QueueBuilder, Result};

/// A share of a device's multiprocessors, from [`Gpu::partition`].
///
/// A partition's queues run their kernels only on its multiprocessors, and otherwise work like any
/// queue. Priority cannot interrupt a block that is running, but work in one partition does not wait
/// for the other's blocks to free a multiprocessor. Queues that are in no partition, including those
/// behind [`Gpu::run`], still use the whole device.
///
/// It is no hard boundary: CUDA does not promise that kernels in two partitions run at the same
/// time. [The guide](crate::manual::guide#give-a-tenant-its-own-multiprocessors) has its limits.
///
/// Cloning is cheap. The partition's queues and their graphs keep it alive.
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
    /// The green context that owns the multiprocessors.
    green: Arc<SharedGreen>,
    /// Says which other queues' kernels compete with this partition's for multiprocessors.
    scope: Scope,
}

impl Gpu {
    /// Splits the device into a [`Partition`] with at least this many `multiprocessors`, and
    /// another with the rest.
    ///
    /// The device rounds the number up, an H100 to a multiple of eight. Each call splits the whole
    /// device anew, so for more than two parts, [split the rest](Partition::partition). NVIDIA
    /// advises against that, so measure it. Splitting waits for an idle device, as a [load](Self::load) does.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `multiprocessors` is zero or
    /// would leave no rest. Fails with [`Unavailable`](crate::ErrorKind::Unavailable) before CUDA
    /// 12.5, or if the device cannot be split. Fails with [`Shutdown`](crate::ErrorKind::Shutdown)
    /// or [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, all queues resume, and no partition remains.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let (small, rest) = gpu.partition(5).await?;
    /// assert_eq!((small.multiprocessors(), rest.multiprocessors()), (8, 124));
    /// # Ok(()) }
    /// ```
    pub async fn partition(&self, multiprocessors: u32) -> Result<(Partition, Partition)> {
        self.split(None, multiprocessors).await
    }

    /// Splits at least `wanted` multiprocessors off `whole`, or off the device if that is `None`.
    async fn split(
        &self,
        whole: Option<&Partition>,
        wanted: u32,
    ) -> Result<(Partition, Partition)> {
        let engine = Arc::clone(self.engine());
        engine.health.admitting()?;
        let green = whole.map(|partition| Arc::clone(&partition.green));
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
                let destroy =
                    move |green| loader.unload(|engine| engine.driver().destroy_green(green));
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
    /// Returns the number of multiprocessors in this partition.
    pub fn multiprocessors(&self) -> u32 {
        self.green.get().multiprocessors
    }

    /// Returns how many blocks of `config`'s shape can run in this partition at once.
    ///
    /// This is the largest grid for a cooperative launch on the partition's queues.
    /// [`Kernel::resident_blocks`] gives the number for the whole device.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the kernel could not be
    /// launched with this shape.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::LaunchConfig;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let kernel = gpu.compile(r#"extern "C" __global__ void step() {}"#).await?.kernel("step")?;
    /// let (small, _rest) = gpu.partition(8).await?;
    /// let shape = LaunchConfig::new(1, 256);
    /// assert_eq!(small.resident_blocks(&kernel, shape)?, 8 * kernel.occupancy(shape)?);
    /// # Ok(()) }
    /// ```
    pub fn resident_blocks(&self, kernel: &Kernel, config: impl Into<LaunchConfig>) -> Result<u32> {
        Ok(kernel.occupancy(config)? * self.multiprocessors())
    }

    /// Creates a queue whose kernels run only in this partition, with the default settings.
    ///
    /// See [`Partition`] for an example.
    ///
    /// # Errors
    ///
    /// Fails with [`Shutdown`](crate::ErrorKind::Shutdown) or
    /// [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` no longer takes work.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the queue is destroyed.
    pub async fn queue(&self) -> Result<Queue> {
        self.queue_builder().create().await
    }

    /// Returns a builder for a queue whose kernels run only in this partition.
    ///
    /// See [`Partition`] for an example.
    pub fn queue_builder(&self) -> QueueBuilder {
        self.gpu.queue_builder().within(&self.green, &self.scope)
    }

    /// Splits this partition into one with at least this many `multiprocessors`, and another with
    /// the rest.
    ///
    /// It rounds and waits as [`Gpu::partition`] does. This partition's own queues go on using all
    /// of its multiprocessors.
    ///
    /// # Errors
    ///
    /// Fails in the same cases as [`Gpu::partition`].
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, all queues resume, and no new partition remains.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let (first, rest) = gpu.partition(16).await?;
    /// let (second, third) = rest.partition(16).await?;
    /// assert_eq!(second.multiprocessors() + third.multiprocessors(), rest.multiprocessors());
    /// # Ok(()) }
    /// ```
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
