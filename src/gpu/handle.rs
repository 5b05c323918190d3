//! The handle, and what it makes.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;

use super::GpuBuilder;
use super::foreign::ForeignWaits;
use crate::admission::GpuGate;
use crate::encode::Scope;
use crate::kernel::Loader;
use crate::memory::{Limits, Pools};
use crate::queue::{MOST_QUEUE_ROOM, SharedQueues};
use crate::runtime::Engine;
use crate::timeline::Timelines;
use crate::{
    Deliver, DeviceBuffer, ForeignStream, HostBuffer, Lengths, Module, Priority, Queue,
    QueueBuilder, Receiver, Refused, Result, Run, Sender, Submission, Submit,
};

/// One CUDA context, with the threads and pools that serve it.
///
/// Cloning is cheap. Queues, buffers, kernels and futures keep it alive. When the last of them is
/// dropped, work in flight still finishes, and then all is freed in the background.
///
/// # Examples
///
/// ```no_run
/// # async fn open() -> cuda_await::Result<()> {
/// let gpu = cuda_await::Gpu::open(0).await?;
/// let queue = gpu.queue().await?;
/// let numbers = queue.upload(&[1.0_f32, 2.0]).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Gpu(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) timelines: Arc<Timelines>,
    pub(crate) pools: Arc<Pools>,
    pub(super) queues: Arc<SharedQueues>,
    /// It zeroes channels' state. Work of any priority may need that, so it has the highest.
    service: Queue,
    pub(crate) foreign: ForeignWaits,
    pub(crate) loader: Arc<Loader>,
    queues_made: AtomicUsize,
    #[cfg(feature = "metrics")]
    pub(super) published: std::sync::Mutex<super::metrics::Published>,
}

impl Gpu {
    /// Blocks.
    pub(super) fn new(gate: Arc<GpuGate>, limits: Limits) -> Result<Self> {
        let timelines = Timelines::new(gate);
        let pools = Arc::new(Pools::open(&timelines, limits)?);
        let service = timelines.create("service".into(), Priority::High, MOST_QUEUE_ROOM, None)?;
        service.room().make_service();
        let loader = Loader::new(&timelines);
        timelines.spare_streams.refill()?;
        Ok(Self(Arc::new(Inner {
            queues: SharedQueues::open(&loader, &pools)?,
            service: Queue::new(
                "service".into(),
                service,
                None,
                Arc::clone(&pools),
                Arc::clone(&loader),
                Scope::default(),
                None,
            ),
            foreign: ForeignWaits::open(&timelines)?,
            loader,
            queues_made: 0.into(),
            #[cfg(feature = "metrics")]
            published: Default::default(),
            timelines,
            pools,
        })))
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        self.0.timelines.engine()
    }

    /// Returns the default settings, to change before opening.
    pub fn builder() -> GpuBuilder {
        GpuBuilder::default()
    }

    /// [Opens a device](GpuBuilder::open) with the default settings.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the device is closed again.
    pub async fn open(ordinal: usize) -> Result<Self> {
        Self::builder().open(ordinal).await
    }

    /// Returns the name from the builder, or else the device's.
    pub fn name(&self) -> &str {
        self.engine().name()
    }

    /// [Creates a queue](QueueBuilder::create) with the default settings.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the queue is destroyed.
    pub async fn queue(&self) -> Result<Queue> {
        self.queue_builder().create().await
    }

    /// [Adopts a stream](QueueBuilder::adopt) with the default settings.
    pub fn adopt_stream(
        &self,
        stream: impl ForeignStream + Send + Sync + 'static,
    ) -> Result<Queue> {
        self.queue_builder().adopt(stream)
    }

    /// Returns the default settings for a queue, to change before making it.
    pub fn queue_builder(&self) -> QueueBuilder {
        let name = format!("queue-{}", self.0.queues_made.fetch_add(1, Relaxed));
        QueueBuilder::new(&self.0.loader, &self.0.pools, name)
    }

    /// [`Queue::run`] on the least loaded of four shared queues.
    ///
    /// Two calls are ordered only by the buffers and fences that they share.
    ///
    /// # Cancel safety
    ///
    /// See [`Run`].
    pub fn run<F, D>(&self, work: F) -> Run<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        self.0.queues.run(work)
    }

    /// [`Queue::submit`] on the least loaded of four shared queues.
    ///
    /// # Cancel safety
    ///
    /// See [`Submit`].
    pub fn submit<F, D>(&self, work: F) -> Submit<F, D>
    where
        F: FnOnce(&Submission) -> Result<D>,
        D: Deliver,
    {
        self.0.queues.submit(work)
    }

    /// Loads PTX, a cubin or a fatbin, and readies all its kernels.
    ///
    /// The driver loads only on an idle device, so this waits for all work that is in flight. Each
    /// queue is then held for about as long as its own work takes. Beside a kernel that never ends
    /// it waits for ever, and holds nobody.
    ///
    /// # Errors
    ///
    /// Fails with [`Compile`](crate::ErrorKind::Compile), and the driver's log, for a bad image.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, all queues go on, and the module is not loaded or is unloaded again.
    pub async fn load(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        Module::load(&self.0.loader, image.as_ref().to_vec(), Default::default()).await
    }

    /// Compiles CUDA C for this device with NVRTC, and [loads](Self::load) it.
    ///
    /// CUDA's headers are found beside NVRTC, or in the toolkit that `CUDA_HOME` names.
    /// `<cuda_await.cuh>` is built in, and so is what device code uses of the standard headers,
    /// such as `<stdint.h>` and `<cmath>`. The compiler's warnings are logged with `tracing`.
    /// Several compiles run side by side, each on a thread of its own.
    ///
    /// # Errors
    ///
    /// Fails with [`Compile`](crate::ErrorKind::Compile), and the compiler's log, for bad source,
    /// and with [`Unavailable`](crate::ErrorKind::Unavailable) if there is no NVRTC.
    ///
    /// # Cancel safety
    ///
    /// As for [`load`](Self::load).
    pub async fn compile(&self, source: impl AsRef<[u8]>) -> Result<Module> {
        self.compile_with(source, &[]).await
    }

    /// Like [`compile`](Self::compile), with NVRTC options such as `-DTILE=32`. The source is one whole
    /// program, so `-dlto` changes nothing.
    ///
    /// # Cancel safety
    ///
    /// As for [`load`](Self::load).
    pub async fn compile_with(&self, source: impl AsRef<[u8]>, options: &[&str]) -> Result<Module> {
        self.compile_kernels(source, &[], options).await
    }

    /// Like [`compile_with`](Self::compile_with), and makes these `kernels` available to
    /// [`Module::kernel`] under their C++ names. Templates are instantiated, and no `extern "C"` is
    /// needed. A variable may be named too, for [`Module::variable`].
    ///
    /// # Cancel safety
    ///
    /// As for [`load`](Self::load).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let source = "template <class T, int N> __global__ void scale(T *x) { x[threadIdx.x] *= N; }";
    /// let module = gpu.compile_kernels(source, &["scale<float, 64>"], &[]).await?;
    /// let scale = module.kernel("scale<float, 64>")?;
    /// # Ok(()) }
    /// ```
    pub async fn compile_kernels(
        &self,
        source: impl AsRef<[u8]>,
        kernels: &[&str],
        options: &[&str],
    ) -> Result<Module> {
        Module::compile(&self.0.loader, source.as_ref().to_vec(), kernels, options).await
    }

    /// Takes `len` zeroed elements from the pinned pool, waiting while it is at its
    /// [limit](GpuBuilder::pinned_limit).
    ///
    /// A task that needs several should take them [at once](Self::host_buffers). Growing the pool
    /// takes about half a millisecond a MiB, which [`GpuBuilder::pinned_reserve`] spends at
    /// start-up. Urgent work should use [`Queue::host_buffer`], which has its queue's priority.
    ///
    /// # Errors
    ///
    /// A request above the limit fails at once.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, its place in line passes on.
    pub async fn host_buffer<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        self.0.pools.host(Priority::Normal).buffer(len).await
    }

    /// Takes two to four buffers at once, so that tasks cannot each hold one and wait for another.
    ///
    /// # Cancel safety
    ///
    /// As for [`host_buffer`](Self::host_buffer).
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::HostBuffer;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let (pixels, scores): (HostBuffer<u8>, HostBuffer<f32>) = gpu.host_buffers((4096, 10)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn host_buffers<B>(&self, lengths: impl Lengths<B>) -> Result<B> {
        self.0.pools.host(Priority::Normal).buffers(lengths).await
    }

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

    /// Makes a buffer of `len` elements of device memory that something else owns, such as a
    /// PyTorch tensor, a DLPack capsule or an IPC mapping.
    ///
    /// `owner` is dropped once, off the workers and with the context bound, after the buffer and
    /// all work that uses it. [`DeviceBuffer::address`] goes the other way.
    ///
    /// # Safety
    ///
    /// The memory must be usable in this context, and stay valid until `owner` is dropped. Its
    /// other users are not ordered with ours: wait for them with [`when`](Self::when) or
    /// [`Submission::join`], and have them wait for a [`Fence`](crate::Fence).
    ///
    /// # Errors
    ///
    /// Gives the owner back if the address is misaligned, or does not begin and end in device
    /// memory.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let tensor = queue.upload(&[1.0_f32, 2.0]).await?;
    /// // SAFETY: the tensor owns two floats, and nothing else uses them.
    /// let buffer = unsafe { gpu.adopt_raw_memory::<f32, _>(tensor.address(), 2, tensor) }?;
    /// assert_eq!(queue.download(&buffer).await?, [1.0, 2.0]);
    /// # Ok(()) }
    /// ```
    pub unsafe fn adopt_raw_memory<T: Pod, O: Send + 'static>(
        &self,
        address: u64,
        len: usize,
        owner: O,
    ) -> Result<DeviceBuffer<T>, Refused<O>> {
        // SAFETY: the caller's promise.
        unsafe { DeviceBuffer::adopt(self.engine(), address, len, owner) }
    }

    /// Makes a host buffer of `len` elements of pinned memory that something else owns, such as an engine's
    /// staging area or a pinned PyTorch tensor.
    ///
    /// It is a source and a target like any other host buffer, keeps its contents, and does not count against
    /// the [limit](GpuBuilder::pinned_limit). `owner` is dropped once, off the workers and with the context
    /// bound, after the buffer and all work that uses it.
    ///
    /// Unpinning memory stalls the driver. If dropping the owner would do that while you serve, pass an `Arc` of
    /// it, and drop the last one in [`exclusive`](Self::exclusive).
    ///
    /// # Safety
    ///
    /// The memory must be initialised, and stay pinned and writable until `owner` is dropped. Until then, other
    /// code may use it only as a borrow from [`read`](HostBuffer::read) or [`write`](HostBuffer::write) would allow.
    ///
    /// # Errors
    ///
    /// Gives the owner back if the pointer is misaligned, or the elements are not in one allocation of pinned memory.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let mut staging = gpu.host_buffer::<u32>(4).await?;
    /// # let start = staging.try_write()?.as_mut_ptr();
    /// // SAFETY: `staging` owns four pinned elements at `start`, and nothing else uses them.
    /// let mut host = unsafe { gpu.adopt_raw_host_memory(start, 4, staging) }?;
    /// gpu.run(|s| s.fill(&mut host, 7)).await?;
    /// assert_eq!(host.read().await?, [7; 4]);
    /// # Ok(()) }
    /// ```
    pub unsafe fn adopt_raw_host_memory<T: Pod, O: Send + 'static>(
        &self,
        start: *mut T,
        len: usize,
        owner: O,
    ) -> Result<HostBuffer<T>, Refused<O>> {
        // SAFETY: the caller's promise.
        unsafe { HostBuffer::adopt(self.engine(), start, len, owner) }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.name()).finish()
    }
}
