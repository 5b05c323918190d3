//! The test's controls of a simulated device.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Launch;
use crate::driver::StreamRef;
use crate::driver::sim::{Device, Simulated, Twin, paused_runtime};
use crate::{Gpu, GpuBuilder, LaunchConfig, Queue, Result, WaitPolicy};

/// A simulated device, and the controls that a test has over it.
///
/// Open it with [`Gpu::simulated`], and pass that `Gpu` to the code under test. The simulator runs
/// no device code, so give each kernel a *host twin* with [`kernel`](Self::kernel). The [module's
/// documentation](crate::sim) is a guide to testing with it.
///
/// Cloning gives another handle to the same device. Two simulators share nothing.
///
/// # Panics
///
/// Dropping the last handle panics if the simulator saw a use after free, a race, a call that would
/// block a worker, or a broken graph capture.
///
/// # Examples
///
/// ```
/// use cuda_await::{Gpu, sim::Simulator};
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// let simulator = Simulator::new();
/// let queue = Gpu::simulated(&simulator).await?.queue().await?;
///
/// let numbers = queue.upload(&[1, 2, 3]).await?;
/// assert_eq!(queue.download(&numbers).await?, [1, 2, 3]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Simulator(Arc<Strict>);

/// Fails the test, when the last `Simulator` handle is dropped, if the device recorded a violation.
/// The call that broke the rule failed too, but the test may have ignored that error.
struct Strict(Arc<Device>);

impl Drop for Strict {
    fn drop(&mut self) {
        let violations = self.0.take_violations();
        if !violations.is_empty() && !std::thread::panicking() {
            panic!("the simulator found {}", violations.join("\nand "));
        }
    }
}

/// A launch that reached the device, from [`Simulator::launches`].
///
/// # Examples
///
/// ```
/// # use cuda_await::LaunchConfig;
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # simulator.kernel("tick", |_| Ok(()));
/// # let tick = gpu.compile("__global__ void tick();").await?.kernel("tick")?;
/// // SAFETY: the kernel takes no arguments.
/// gpu.run(|s| unsafe { s.launch(&tick, LaunchConfig::for_elements(1000), ()) }).await?;
///
/// let launched = &simulator.launches()[0];
/// assert_eq!(launched.kernel, "tick");
/// assert_eq!(launched.config.grid.x, 4);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launched {
    /// The kernel's name.
    pub kernel: String,
    /// The launch's shape.
    pub config: LaunchConfig,
}

impl Simulator {
    /// Makes a device with 4 GiB of memory and no kernels.
    ///
    /// # Examples
    ///
    /// ```
    /// let simulator = cuda_await::sim::Simulator::new();
    /// assert!(simulator.launches().is_empty());
    /// ```
    pub fn new() -> Self {
        Self(Arc::new(Strict(Device::new())))
    }

    pub(super) fn device(&self) -> &Arc<Device> {
        &self.0.0
    }

    /// Sets the host twin of the kernel `name`: a function that does a whole launch's work.
    ///
    /// The name may also be that of a template's instance, such as `scale<float, 64>`, or of a
    /// [`Submission::call`](crate::Submission::call). A later twin of the same name replaces this
    /// one.
    ///
    /// The twin runs on the simulator's thread, when the launch's turn comes. If it fails or
    /// panics, the device faults. Launching a kernel that has no twin is an error.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// # let double = gpu.compile("__global__ void double();").await?.kernel("double")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.kernel("double", |launch| {
    ///     launch.slice_mut::<i32>(0)?.iter_mut().for_each(|x| *x *= 2);
    ///     Ok(())
    /// });
    ///
    /// let mut x = queue.upload(&[1, 2]).await?;
    /// // SAFETY: the kernel keeps to `x`.
    /// queue.run(|s| unsafe { s.launch(&double, config, (&mut x,)) }).await?;
    /// assert_eq!(queue.download(&x).await?, [2, 4]);
    /// # Ok(()) }
    /// ```
    pub fn kernel<F>(&self, name: &str, twin: F) -> &Self
    where
        F: Fn(&Launch<'_>) -> Result<()> + Send + Sync + 'static,
    {
        self.device().set_twin(name, self.of_launch(twin));
        self
    }

    /// Adapts a test's function to the form that the device stores. It refers to the device weakly,
    /// as the device will own it.
    fn of_launch<T>(
        &self,
        function: impl Fn(&Launch<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> Twin<T> {
        let device = Arc::downgrade(self.device());
        Arc::new(move |config, params, step| function(&Launch::new(config, params, step, &device)))
    }

    /// Makes each launch of the kernel `name` take `duration` on Tokio's clock.
    ///
    /// By default a launch takes no time. If its twin asks for [more steps](Launch::another_step),
    /// each step takes this long. With the clock paused, the wait takes no real time.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let slow = gpu.compile("__global__ void slow();").await?.kernel("slow")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.kernel("slow", |_| Ok(())).set_duration("slow", Duration::from_secs(10));
    ///
    /// // SAFETY: the kernel takes no arguments.
    /// let work = gpu.run(|s| unsafe { s.launch(&slow, config, ()) });
    /// assert!(tokio::time::timeout(Duration::from_secs(5), work).await.is_err());
    /// # Ok(()) }
    /// ```
    pub fn set_duration(&self, name: &str, duration: Duration) -> &Self {
        self.set_duration_with(name, move |_| Ok(duration))
    }

    /// Makes each launch of the kernel `name` take a time that depends on its shape or arguments.
    ///
    /// `duration` runs on the simulator's thread as each launch starts, before its twin. If it
    /// fails or panics, the device faults. For a fixed time, use
    /// [`set_duration`](Self::set_duration).
    ///
    /// # Examples
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # simulator.kernel("decode", |_| Ok(()));
    /// # let decode = gpu.compile("__global__ void decode();").await?.kernel("decode")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.set_duration_with("decode", |launch| {
    ///     let tokens = launch.value::<u32>(0)?;
    ///     Ok(Duration::from_millis(20) * tokens)
    /// });
    ///
    /// let start = tokio::time::Instant::now();
    /// // SAFETY: the kernel takes one `unsigned`.
    /// gpu.run(|s| unsafe { s.launch(&decode, config, (50_u32,)) }).await?;
    /// assert!(start.elapsed() >= Duration::from_secs(1));
    /// # Ok(()) }
    /// ```
    pub fn set_duration_with<F>(&self, name: &str, duration: F) -> &Self
    where
        F: Fn(&Launch<'_>) -> Result<Duration> + Send + Sync + 'static,
    {
        self.device().set_duration(name, self.of_launch(duration));
        self
    }

    /// Declares a `__device__` or `__constant__` variable, with its initial contents.
    ///
    /// Every module then has the variable, and all share the one copy. The host reaches it through
    /// [`Module::variable`](crate::Module::variable), and a twin through [`Launch::variable`].
    ///
    /// # Panics
    ///
    /// Panics if a variable of this name exists already, or the device has no memory for it.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// simulator.variable("weights", &[0.25_f32, 0.75]);
    ///
    /// let module = gpu.compile("__constant__ float weights[2] = {0.25, 0.75};").await?;
    /// let weights = module.variable::<f32>("weights").await?;
    /// assert_eq!(queue.download(&weights).await?, [0.25, 0.75]);
    /// # Ok(()) }
    /// ```
    pub fn variable<T: bytemuck::Pod>(&self, name: &str, initial: &[T]) -> &Self {
        let added = self
            .device()
            .add_variable(name, bytemuck::cast_slice(initial));
        assert!(
            added,
            "the variable {name:?} exists already, or does not fit"
        );
        self
    }

    /// Sets the device's compute capability, which decides what launches it accepts.
    ///
    /// The default is 9.0.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// simulator.set_compute_capability(8, 0);
    /// let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # simulator.kernel("tick", |_| Ok(()));
    /// # let tick = gpu.compile("__global__ void tick();").await?.kernel("tick")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    ///
    /// // Clusters need 9.0.
    /// // SAFETY: the kernel takes no arguments.
    /// let launch = gpu.run(|s| unsafe { s.launch(&tick, config.with_cluster(1), ()) });
    /// assert!(launch.await.is_err());
    /// # Ok(()) }
    /// ```
    pub fn set_compute_capability(&self, major: u8, minor: u8) -> &Self {
        self.device()
            .set_capability(u32::from(major) * 10 + u32::from(minor));
        self
    }

    /// Sets the size of device memory, in bytes.
    ///
    /// The default is 4 GiB. Allocations beyond it fail with
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// simulator.set_memory(1 << 20);
    /// let too_much = gpu.run(|s| s.alloc_zeroed::<u8>(2 << 20)).await;
    /// assert_eq!(too_much.unwrap_err().kind(), cuda_await::ErrorKind::OutOfMemory);
    /// # Ok(()) }
    /// ```
    pub fn set_memory(&self, bytes: usize) -> &Self {
        self.device().set_capacity(bytes);
        self
    }

    /// Stops a queue until the returned [`Hold`] is released or dropped.
    ///
    /// Work can still be submitted, but none of it runs. So a test can look at the code under test
    /// while its work is in flight.
    ///
    /// # Panics
    ///
    /// Panics if the queue is not of this simulator.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// let hold = simulator.hold(&queue);
    /// let work = queue.submit(|s| s.alloc_zeroed::<u8>(4)).await?;
    /// simulator.settled().await;
    /// assert!(!work.fence().is_done()?);
    ///
    /// hold.release();
    /// assert_eq!(work.await?.len(), 4);
    /// # Ok(()) }
    /// ```
    pub fn hold(&self, queue: &Queue) -> Hold {
        self.require_own(queue.timeline().engine().driver().family());
        Hold::new(self.device(), Some(queue.timeline().stream()), false)
    }

    /// Stops a queue in the middle of its next copy between the host and the device.
    ///
    /// The stopped copy keeps the copy engine of its direction busy. So other queues' later copies
    /// in that direction wait too, whatever their priority. Kernels do not wait.
    ///
    /// # Panics
    ///
    /// Panics if the queue is not of this simulator.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let (bulk, other) = (gpu.queue().await?, gpu.queue().await?);
    /// let hold = simulator.hold_copy(&bulk);
    /// let upload = bulk.submit(|s| s.upload(&[0_u8; 1 << 16])).await?;
    ///
    /// // A fill needs no copy engine.
    /// other.run(|s| s.alloc_zeroed::<u8>(4)).await?;
    /// assert!(!upload.fence().is_done()?);
    ///
    /// hold.release();
    /// upload.await?;
    /// # Ok(()) }
    /// ```
    pub fn hold_copy(&self, queue: &Queue) -> Hold {
        self.require_own(queue.timeline().engine().driver().family());
        Hold::new(self.device(), Some(queue.timeline().stream()), true)
    }

    /// Stops every queue and stream of the device, including those that are made later.
    ///
    /// Use it when the code under test keeps its queues to itself.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let hold = simulator.hold_all();
    /// let work = gpu.submit(|s| s.alloc_zeroed::<u8>(4)).await?;
    /// simulator.settled().await;
    /// assert!(!work.fence().is_done()?);
    ///
    /// hold.release();
    /// work.await?;
    /// # Ok(()) }
    /// ```
    pub fn hold_all(&self) -> Hold {
        Hold::new(self.device(), None, false)
    }

    /// Panics unless `family` is that of this simulator's device.
    pub(super) fn require_own(&self, family: usize) {
        assert!(
            family == self.device().family(),
            "it is not of this simulator"
        );
    }

    /// Kills the device, as a kernel that uses an illegal address would.
    ///
    /// Nothing more runs, and all later driver calls fail, in every `Gpu` of this simulator. As on
    /// a real GPU, there is no way back.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// simulator.fault();
    /// let error = gpu.check_health().await.unwrap_err();
    /// assert_eq!(error.kind(), cuda_await::ErrorKind::Faulted);
    /// # Ok(()) }
    /// ```
    pub fn fault(&self) {
        self.device().fault();
    }

    /// Makes one future driver call fail with the `CUresult` `code`.
    ///
    /// `skip` more calls of this `name` pass first. The names are those in [`calls`](Self::calls),
    /// such as `cuLaunchKernel`. Which calls the crate makes is not part of its stable interface.
    ///
    /// # Panics
    ///
    /// Panics if `code` is 0, which means success.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # simulator.kernel("tick", |_| Ok(()));
    /// # let tick = gpu.compile("__global__ void tick();").await?.kernel("tick")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// // SAFETY: the kernel takes no arguments.
    /// let launch = || gpu.run(|s| unsafe { s.launch(&tick, config, ()) });
    ///
    /// // 701 is CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES.
    /// simulator.fail_call("cuLaunchKernel", 1, 701);
    /// launch().await?;
    /// assert_eq!(launch().await.unwrap_err().driver_code(), Some(701));
    /// # Ok(()) }
    /// ```
    pub fn fail_call(&self, name: &str, skip: u64, code: u32) {
        assert!(
            code != 0,
            "a call cannot fail with code 0, which means success"
        );
        self.device().fail_call(name, skip, code);
    }

    /// Returns how often each driver function has been called, by its name.
    ///
    /// A function that was never called has no entry. Which calls the crate makes is not part of
    /// its stable interface.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// gpu.compile("__global__ void tick() {}").await?;
    /// assert_eq!(simulator.calls()["nvrtcCompileProgram"], 1);
    /// # Ok(()) }
    /// ```
    pub fn calls(&self) -> BTreeMap<&'static str, u64> {
        self.device().calls()
    }

    /// Returns the latest 1,024 launches, oldest first, whether or not they have run.
    ///
    /// A [library call](crate::Submission::call) counts as a launch. A capture counts none, and each
    /// replay counts all of its graph's.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # simulator.kernel("tick", |_| Ok(()));
    /// # let tick = gpu.compile("__global__ void tick();").await?.kernel("tick")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// let _hold = simulator.hold_all();
    /// // SAFETY: the kernel takes no arguments.
    /// let _work = gpu.submit(|s| unsafe { s.launch(&tick, config, ()) }).await?;
    /// assert_eq!(simulator.launches()[0].kernel, "tick");
    /// # Ok(()) }
    /// ```
    pub fn launches(&self) -> Vec<Launched> {
        let launched = |(kernel, config): (Arc<str>, _)| Launched {
            kernel: kernel.to_string(),
            config,
        };
        self.device().log().into_iter().map(launched).collect()
    }

    /// Waits until `count` launches in all have reached the device, whether or not they have run.
    ///
    /// Use it when another task submits the work, as a server's does.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # simulator.kernel("tick", |_| Ok(()));
    /// # let tick = gpu.compile("__global__ void tick();").await?.kernel("tick")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// let hold = simulator.hold_all();
    /// let request = tokio::spawn(async move {
    ///     // SAFETY: the kernel takes no arguments.
    ///     gpu.run(|s| unsafe { s.launch(&tick, config, ()) }).await
    /// });
    ///
    /// simulator.launched(1).await;
    /// assert!(!request.is_finished());
    /// hold.release();
    /// request.await.unwrap()?;
    /// # Ok(()) }
    /// ```
    pub async fn launched(&self, count: u64) {
        self.device().launched(count).await;
    }

    /// Waits until the device has run all that it can, and the crate's threads have acted on it.
    ///
    /// By then futures are woken, payloads are dropped, offloaded closures have returned and errors
    /// are reported. It does not wait for held work, or for a kernel's duration.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let work = gpu.submit(|s| s.alloc_zeroed::<u8>(4)).await?;
    /// simulator.settled().await;
    /// assert!(work.fence().is_done()?);
    /// # Ok(()) }
    /// ```
    pub async fn settled(&self) {
        self.advance(Duration::ZERO).await;
    }

    /// Moves the clock of each `Gpu` of this simulator forward by `time`, without waiting that
    /// long.
    ///
    /// A `Gpu`'s clock times the deadlines of a shutdown and of collectives, the warning about slow
    /// work, and the return of cached memory. It is not Tokio's clock, which kernels'
    /// [durations](Self::set_duration) go by. The simulator [settles](Self::settled) before and
    /// after the move.
    ///
    /// # Cancel safety
    ///
    /// Once polled, it moves the clock even if the future is dropped.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// let _hold = simulator.hold(&queue);
    /// let work = queue.submit(|s| s.alloc_zeroed::<u8>(4)).await?;
    ///
    /// // The work is stuck, so the shutdown waits for its deadline.
    /// let mut shutdown = std::pin::pin!(gpu.shutdown(Duration::from_secs(60)));
    /// assert!(futures::FutureExt::now_or_never(&mut shutdown).is_none());
    /// simulator.advance(Duration::from_secs(61)).await;
    /// shutdown.await;
    /// assert!(work.await.is_err());
    /// # Ok(()) }
    /// ```
    pub async fn advance(&self, time: Duration) {
        let device = Arc::clone(self.device());
        match tokio::runtime::Handle::try_current() {
            // It fails only if the runtime is going away, and this task with it.
            Ok(runtime) => _ = runtime.spawn_blocking(move || device.settle(time)).await,
            Err(_) => device.settle(time),
        }
    }

    /// Returns how many streams, events, allocations, modules, graphs and partitions exist.
    ///
    /// The count includes the crate's own objects, and those that it has cached. So to look for a
    /// leak, compare two counts.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// let before = simulator.live_objects();
    /// let stream = simulator.stream(&gpu)?;
    /// assert!(simulator.live_objects() > before);
    /// # Ok(()) }
    /// ```
    pub fn live_objects(&self) -> usize {
        self.device().live_objects()
    }
}

impl Default for Simulator {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Simulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulator").finish_non_exhaustive()
    }
}

/// Keeps work on a simulated device from running, until it is released or dropped.
///
/// It comes from [`Simulator::hold`], [`Simulator::hold_copy`], [`Simulator::hold_all`] or
/// [`Stream::hold`](super::Stream::hold).
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// let hold = simulator.hold(&queue);
/// let work = queue.submit(|s| s.alloc_zeroed::<u8>(4)).await?;
/// assert!(!work.fence().is_done()?);
///
/// hold.release();
/// work.await?;
/// # Ok(()) }
/// ```
#[must_use = "dropping a hold releases it"]
pub struct Hold {
    device: Arc<Device>,
    id: usize,
}

impl Hold {
    pub(super) fn new(device: &Arc<Device>, stream: Option<StreamRef<'_>>, in_copy: bool) -> Self {
        Self {
            id: device.hold(stream, in_copy),
            device: Arc::clone(device),
        }
    }

    /// Lets one submission run: the oldest that is held, or else the next to come.
    ///
    /// This does not wait for the submission. If a twin asks for [another
    /// step](Launch::another_step), that step takes another call.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// let hold = simulator.hold(&queue);
    /// let first = queue.submit(|s| s.alloc_zeroed::<u8>(1)).await?;
    /// let second = queue.submit(|s| s.alloc_zeroed::<u8>(2)).await?;
    ///
    /// hold.step();
    /// first.await?;
    /// assert!(!second.fence().is_done()?);
    /// # Ok(()) }
    /// ```
    pub fn step(&self) {
        self.device.step(self.id);
    }

    /// Ends the hold, as dropping it does. Work that another hold covers stays stopped.
    ///
    /// See [`Hold`] for an example.
    pub fn release(self) {}
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.device.release(self.id);
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").finish_non_exhaustive()
    }
}

impl GpuBuilder {
    /// Opens a new context on a simulated device, with this builder's settings.
    ///
    /// Each call gives a separate `Gpu`, so one simulator can serve several. If Tokio's clock is
    /// paused, [`WaitPolicy::Spin`] is replaced by [`WaitPolicy::Adaptive`], as a task that never
    /// sleeps would keep the clock from moving.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting is out of range.
    /// - [`Faulted`](crate::ErrorKind::Faulted) if the simulator has [faulted](Simulator::fault).
    /// - [`Other`](crate::ErrorKind::Other) if a thread cannot be started.
    ///
    /// A failure that was planned with [`Simulator::fail_call`] has the kind of its code.
    ///
    /// # Cancel safety
    ///
    /// The future finishes in its first poll.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::{Gpu, sim::Simulator};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let gpu = Gpu::builder().chains(false).simulated(&Simulator::new()).await?;
    /// assert_eq!(gpu.run(|s| s.alloc_zeroed::<u8>(4)).await?.len(), 4);
    /// # Ok(()) }
    /// ```
    pub async fn simulated(mut self, simulator: &Simulator) -> Result<Gpu> {
        if self.config.policy == WaitPolicy::Spin && paused_runtime().is_some() {
            self = self.wait_policy(WaitPolicy::Adaptive);
        }
        let gpu = self.start(Simulated::open(simulator.device())?)?;
        // The device will own this closure, and the engine owns the device, so both references are
        // weak.
        let engine = Arc::downgrade(gpu.engine());
        let device = Arc::downgrade(simulator.device());
        let catch_up = move |time| {
            if let (Some(engine), Some(device)) = (engine.upgrade(), device.upgrade()) {
                engine.catch_up(time, || device.blocks_a_call(engine.driver().context()));
            }
        };
        simulator.device().add_catch_up(catch_up);
        Ok(gpu)
    }
}

impl Gpu {
    /// Opens a new context on a simulated device, with the default settings.
    ///
    /// For other settings, use [`GpuBuilder::simulated`].
    ///
    /// # Errors
    ///
    /// Fails with [`Faulted`](crate::ErrorKind::Faulted) if the simulator has
    /// [faulted](Simulator::fault), and with [`Other`](crate::ErrorKind::Other) if a thread cannot
    /// be started. A failure that was planned with [`Simulator::fail_call`] has the kind of its
    /// code.
    ///
    /// # Cancel safety
    ///
    /// The future finishes in its first poll.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::{Gpu, sim::Simulator};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let simulator = Simulator::new();
    /// let gpu = Gpu::simulated(&simulator).await?;
    /// assert!(gpu.check_health().await.is_ok());
    /// # Ok(()) }
    /// ```
    pub async fn simulated(simulator: &Simulator) -> Result<Self> {
        Self::builder().simulated(simulator).await
    }
}
