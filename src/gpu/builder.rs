//! Settings, and opening a device.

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

/// More threads than this cannot copy faster than the bus.
const DEFAULT_COPY_THREADS: usize = 16;
/// With the queues' last closures on top, this stays under what the driver holds.
const MOST_ROOM: usize = 4096;

/// Settings for a [`Gpu`], from [`Gpu::builder`].
///
/// # Examples
///
/// ```no_run
/// use cuda_await::Gpu;
///
/// # async fn open() -> cuda_await::Result<()> {
/// let gpu = Gpu::builder()
///     .pinned_limit(256 << 20)
///     .on_error(|error| eprintln!("GPU work failed: {error}"))
///     .open(0)
///     .await?;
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
                kept_device: 1 << 30,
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

    /// Sets how CPU time is traded against delay.
    pub fn wait_policy(mut self, policy: WaitPolicy) -> Self {
        self.config.policy = policy;
        self
    }

    /// Sets whether a closure's launches, fills and small copies may go to the driver as one graph,
    /// called a *chain*. By default they do, which is up to several times as fast.
    ///
    /// Without chains, each command is issued by its own call, as a profiler or a debugger may want.
    /// `CUDA_LAUNCH_BLOCKING=1` turns them off too.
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

    /// Sets how many driver commands may be in flight on all queues together before submitters
    /// wait: 1 to 4,096, and by default 2,048. [`High`](crate::Priority::High) queues have an eighth
    /// of that each, on top. A queue with nothing in flight need not wait for this room.
    pub fn room(mut self, commands: usize) -> Self {
        self.room = commands;
        self
    }

    /// Sets how many bytes [`HostBuffer`](crate::HostBuffer)s may take at once before requests
    /// wait. The default is 1 GiB. Each buffer, and the limit, is rounded up to 256 bytes.
    ///
    /// Pinning is slow, so a busy pool keeps idle blocks up to twice the
    /// limit. Slots and staging have 24 MiB or more of their own. Leaked buffers do not count once
    /// they are dropped.
    pub fn pinned_limit(mut self, bytes: usize) -> Self {
        self.limits.pinned = bytes;
        self
    }

    /// Pins this many bytes for host buffers when the `Gpu` opens, and keeps them until it shuts
    /// down, so that no request waits for the pool to grow that far. The default is none, and the
    /// most is the [limit](Self::pinned_limit).
    pub fn pinned_reserve(mut self, bytes: usize) -> Self {
        self.limits.pinned_reserve = bytes;
        self
    }

    /// Sets how many bytes of dropped device buffers stay cached for later ones. The default is
    /// 1 GiB, and `usize::MAX` keeps everything.
    ///
    /// The rest returns to the system within 2 seconds, unless it is needed again meanwhile.
    ///
    /// With 0, each buffer is an allocation of the driver's of exactly its size, so that
    /// `compute-sanitizer` sees any overrun.
    pub fn device_cache(mut self, bytes: usize) -> Self {
        self.limits.kept_device = bytes;
        self
    }

    /// Sets how many threads copy for [`Queue::upload_owned`](crate::Queue::upload_owned),
    /// [`Queue::read_file`](crate::Queue::read_file) and the like: 1 to 64. The default is half of
    /// the cores, and at most 16.
    ///
    /// They exist only while they are needed. The staging that they use grows to 4 MiB for each.
    pub fn copy_threads(mut self, threads: usize) -> Self {
        self.config.copy_threads = threads;
        self
    }

    /// Sets how long work may be pending before a `tracing` warning names its queue and label. The
    /// default is 30 seconds.
    pub fn warn_after(mut self, pending: Duration) -> Self {
        self.config.warn_after = pending;
        self
    }

    /// Sets what is called with an error that nobody awaits. The default logs it with `tracing`.
    ///
    /// It runs on a thread of this crate's, and hears of a fault only once.
    pub fn on_error(mut self, handler: impl Fn(Error) + Send + Sync + 'static) -> Self {
        self.config.handler = Arc::new(handler);
        self
    }

    /// Opens the primary context of a device, counted from 0.
    ///
    /// # Errors
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) if there is no driver or no such
    /// device.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the device is closed again.
    pub async fn open(self, ordinal: usize) -> Result<Gpu> {
        self.open_real(ContextSource::Ordinal(ordinal)).await
    }

    /// Starting the driver takes about a second, and binds the thread: it gets one of its own.
    pub(crate) async fn open_real(self, source: ContextSource) -> Result<Gpu> {
        let (sender, opened) = oneshot::channel();
        let pending = PendingCall::new();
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

    /// Blocks.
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

/// Opening stalls the driver. So if the context has another `Gpu`, this blocks until an exclusive section
/// has begun there, for as long as the result `is_wanted`.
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
