//! A `Gpu`'s settings, and opening a device with them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;

use super::Gpu;
use crate::admission::{Gate, GpuGate, Section};
use crate::driver::cuda::{ContextSource, Cuda, PendingCall};
use crate::driver::{Context, Driver};
use crate::memory::Limits;
use crate::runtime::{Config, Engine, cores, exclusive_context, refuse_exclusive, spawn};
use crate::{Error, Result, WaitPolicy};

/// The most copy threads that a `Gpu` has by default. This many already keep the bus full.
const DEFAULT_COPY_THREADS: usize = 16;
/// The largest value that [`GpuBuilder::room`] takes. Each queue's last closure may go over the
/// limit, so it is well below the roughly 8,000 pending commands at which the driver blocks a
/// launch.
const MOST_ROOM: usize = 4096;

/// Settings for a [`Gpu`], from [`Gpu::builder`].
///
/// Finish with [`open`](Self::open) for a real device, or with [`simulated`](Self::simulated) in a
/// test. The settings are checked then.
///
/// # Examples
///
/// ```
/// use cuda_await::{Gpu, sim::Simulator};
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// let builder = Gpu::builder().name("search").room(1024).pinned_limit(256 << 20);
/// let gpu = builder.simulated(&Simulator::new()).await?; // Or `builder.open(0)`.
/// assert_eq!(gpu.name(), "search");
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a builder does nothing until it opens a `Gpu`"]
pub struct GpuBuilder {
    pub(crate) config: Config,
    room: usize,
    limits: Limits,
}

impl Default for GpuBuilder {
    fn default() -> Self {
        let log = |error: Error| {
            let error = error.to_string();
            tracing::error!(target: "cuda_await", error, "GPU work that nobody awaits failed");
        };
        Self {
            config: Config {
                name: None,
                policy: WaitPolicy::default(),
                chains: true,
                copy_threads: (cores() / 2).clamp(1, DEFAULT_COPY_THREADS),
                warn_after: Duration::from_secs(30),
                handler: Arc::new(log),
            },
            room: 2048,
            limits: Limits {
                device_cache: 1 << 30,
                pinned: 1 << 30,
                pinned_reserve: 0,
            },
        }
    }
}

impl GpuBuilder {
    /// Names the `Gpu` in logs and metrics. By default it has the device's name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.config.name = Some(name.into());
        self
    }

    /// Sets how much CPU time is spent to notice finished work sooner.
    ///
    /// See [`WaitPolicy`] for the choices and the default.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::{Gpu, WaitPolicy};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let builder = Gpu::builder().wait_policy(WaitPolicy::Spin);
    /// # builder.simulated(&Default::default()).await?;
    /// # Ok(()) }
    /// ```
    pub fn wait_policy(mut self, policy: WaitPolicy) -> Self {
        self.config.policy = policy;
        self
    }

    /// Sets whether a closure's commands may go to the driver as one CUDA graph, called a *chain*.
    ///
    /// Chains are on by default. They cover launches, fills and small copies, and make a closure of
    /// many small commands up to several times as fast. Without them each command is issued by its
    /// own driver call, which a profiler or a debugger may need. Setting `CUDA_LAUNCH_BLOCKING=1`
    /// also turns them off.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let gpu = cuda_await::Gpu::builder().chains(false).simulated(&Default::default()).await?;
    /// assert_eq!(gpu.stats().chain_bytes, 0);
    /// # Ok(()) }
    /// ```
    pub fn chains(mut self, are_on: bool) -> Self {
        self.config.chains = are_on;
        self
    }

    /// Sets how many commands may be in flight on all queues together before new submissions wait.
    ///
    /// The range is 1 to 4,096, and the default is 2,048. Each [`High`](crate::Priority::High)
    /// queue gets an eighth of this number on top. A queue with nothing in flight does not wait for
    /// this limit. Each queue also has [a limit of its own](crate::QueueBuilder::room).
    pub fn room(mut self, commands: usize) -> Self {
        self.room = commands;
        self
    }

    /// Sets how many bytes all [`HostBuffer`](crate::HostBuffer)s may take before requests for more
    /// wait.
    ///
    /// The default is 1 GiB. The limit and each buffer's size are rounded up to a multiple of 256
    /// bytes. A leaked buffer stops counting once it is dropped.
    ///
    /// The `Gpu` may pin more than this. Pinning is slow, so a busy pool keeps idle blocks, up to
    /// twice the limit. Result slots and the staging for transfers have 24 MiB or more of their
    /// own.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::{ErrorKind, Gpu};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let gpu = Gpu::builder().pinned_limit(1 << 20).simulated(&Default::default()).await?;
    /// let too_large = gpu.host_buffer::<u8>(2 << 20).await;
    /// assert_eq!(too_large.unwrap_err().kind(), ErrorKind::InvalidInput);
    /// # Ok(()) }
    /// ```
    pub fn pinned_limit(mut self, bytes: usize) -> Self {
        self.limits.pinned = bytes;
        self
    }

    /// Sets how many bytes are pinned for host buffers when the `Gpu` opens.
    ///
    /// They stay pinned until it shuts down, so no request waits for the pool to grow to this size.
    /// The default is 0, and the most is the [limit](Self::pinned_limit).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let builder = cuda_await::Gpu::builder().pinned_reserve(64 << 20);
    /// let gpu = builder.simulated(&Default::default()).await?;
    /// assert!(gpu.stats().pinned_reserved_bytes >= 64 << 20);
    /// # Ok(()) }
    /// ```
    pub fn pinned_reserve(mut self, bytes: usize) -> Self {
        self.limits.pinned_reserve = bytes;
        self
    }

    /// Sets how many bytes of dropped device buffers stay cached for later allocations.
    ///
    /// The default is 1 GiB, and `usize::MAX` keeps everything. Memory above this amount returns to
    /// the system within 2 seconds, unless it is needed again meanwhile.
    ///
    /// With 0, each buffer is a driver allocation of exactly its size, so that `compute-sanitizer`
    /// sees any overrun.
    pub fn device_cache(mut self, bytes: usize) -> Self {
        self.limits.device_cache = bytes;
        self
    }

    /// Sets how many background threads copy data for large transfers.
    ///
    /// They serve [`Queue::upload_owned`](crate::Queue::upload_owned),
    /// [`Queue::read_file`](crate::Queue::read_file) and the like, and exist only while they are
    /// needed. The range is 1 to 64. The default is half of the cores, and at most 16. The pinned
    /// staging memory grows by up to 4 MiB for each thread.
    pub fn copy_threads(mut self, threads: usize) -> Self {
        self.config.copy_threads = threads;
        self
    }

    /// Sets how long work may stay in flight before a `tracing` warning names its queue and label.
    ///
    /// The default is 30 seconds. The warning does not stop the work.
    pub fn warn_after(mut self, pending: Duration) -> Self {
        self.config.warn_after = pending;
        self
    }

    /// Sets the handler for errors that no future can return, as when work fails after its future
    /// was dropped.
    ///
    /// The default handler logs them with `tracing`. The handler runs on one of the crate's
    /// background threads. It is told of a fault only once, and never of
    /// [`Shutdown`](crate::ErrorKind::Shutdown) errors.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let builder = cuda_await::Gpu::builder().on_error(|error| eprintln!("GPU: {error}"));
    /// # builder.simulated(&Default::default()).await?;
    /// # Ok(()) }
    /// ```
    pub fn on_error(mut self, handler: impl Fn(Error) + Send + Sync + 'static) -> Self {
        self.config.handler = Arc::new(handler);
        self
    }

    /// Opens the primary context of the device with the given ordinal, counted from 0.
    ///
    /// Starting the driver takes about a second, which is spent on a background thread. If the
    /// context already has a `Gpu`, opening another waits for an idle device, as a
    /// [load](Gpu::load) does.
    ///
    /// # Errors
    ///
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if there is no CUDA driver or no such
    ///   device.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting is out of its range.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is too little memory for what a
    ///   `Gpu` sets aside.
    /// - [`Busy`](crate::ErrorKind::Busy) inside an [`exclusive`](Gpu::exclusive) closure of the
    ///   same context.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the device is closed again.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let gpu = cuda_await::Gpu::builder().name("second card").open(1).await?;
    /// # Ok(()) }
    /// ```
    pub async fn open(self, ordinal: usize) -> Result<Gpu> {
        self.open_real(ContextSource::Ordinal(ordinal)).await
    }

    /// Opens a real context on a new thread. Starting the driver takes about a second and changes
    /// the thread's current context, neither of which may happen to a worker.
    pub(crate) async fn open_real(self, source: ContextSource) -> Result<Gpu> {
        let (sender, opened) = oneshot::channel();
        let pending = PendingCall::new();
        // This is thread-local, so it must be read on the caller's thread.
        let exclusive = exclusive_context();
        spawn("open", move || {
            let open = || {
                let found = Cuda::find(source, pending)?;
                refuse_exclusive(exclusive, found.context())?;
                let _section = drain(found.context(), || !sender.is_canceled())?;
                self.start(Arc::new(Cuda::open(found)?))
            };
            let gpu = open();
            let _ = sender.send(gpu);
        })?;
        let panicked = |_| Error::other("opening the device panicked");
        opened.await.map_err(panicked)?
    }

    /// Checks the settings, and builds a `Gpu` on an open driver. This blocks.
    pub(crate) fn start(self, driver: Arc<dyn Driver>) -> Result<Gpu> {
        Error::require_at_most("a device's room", self.room, MOST_ROOM)?;
        Error::require_at_most("the number of copy threads", self.config.copy_threads, 64)?;
        let Limits {
            pinned,
            pinned_reserve,
            ..
        } = self.limits;
        if pinned_reserve > pinned {
            let message = format!(
                "the pinned reserve of {pinned_reserve} bytes is above the limit of {pinned}"
            );
            return Err(Error::invalid(message));
        }
        let engine = Engine::start(driver, self.config)?;
        let open = || Gpu::new(GpuGate::new(&engine, self.room), self.limits);
        engine.driver().in_background(open)
    }
}

/// Blocks until an exclusive section has begun in `context`, and returns the section.
///
/// Opening a `Gpu` stalls the driver, which would block the workers of another `Gpu` in the same
/// context. Returns `None` if the context has no other `Gpu`. Gives up with an error once
/// `is_wanted` returns false.
fn drain(context: Context, is_wanted: impl Fn() -> bool) -> Result<Option<Section>> {
    let Some(gate) = Gate::of(context) else {
        return Ok(None);
    };
    let mut section = gate.drain();
    while is_wanted() {
        match section.advance("") {
            Some(period) => std::thread::sleep(Duration::from_nanos(period)),
            None => return Ok(Some(section)),
        }
    }
    Err(Error::other("opening the device was cancelled"))
}

impl fmt::Debug for GpuBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuBuilder")
            .field("name", &self.config.name)
            .field("wait_policy", &self.config.policy)
            .field("chains", &self.config.chains)
            .field("room", &self.room)
            .field("limits", &self.limits)
            .field("copy_threads", &self.config.copy_threads)
            .field("warn_after", &self.config.warn_after)
            .finish_non_exhaustive()
    }
}
