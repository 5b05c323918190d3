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
/// Cloning gives another handle to the same device. Two simulators share nothing.
///
/// # Panics
///
/// Dropping the last handle panics if the simulator saw a use after free, a race, a call that would
/// block a worker, or a broken graph capture.
#[derive(Clone)]
pub struct Simulator(Arc<Strict>);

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
    pub fn new() -> Self {
        Self(Arc::new(Strict(Device::new())))
    }

    pub(super) fn device(&self) -> &Arc<Device> {
        &self.0.0
    }

    /// Sets the host twin of the kernel `name`: a function that does a whole launch's work.
    ///
    /// The name may also be a template's, such as `scale<float, 64>`, or that of a
    /// [`Submission::call`](crate::Submission::call).
    ///
    /// It runs on the simulator's thread. If it fails or panics, the device faults.
    pub fn kernel<F>(&self, name: &str, twin: F) -> &Self
    where
        F: Fn(&Launch<'_>) -> Result<()> + Send + Sync + 'static,
    {
        self.device().set_twin(name, self.of_launch(twin));
        self
    }

    fn of_launch<T>(
        &self,
        function: impl Fn(&Launch<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> Twin<T> {
        let device = Arc::downgrade(self.device());
        Arc::new(move |config, params, step| function(&Launch::new(config, params, step, &device)))
    }

    /// Makes each launch of `name`, or each of its steps, take `duration` on Tokio's clock. By
    /// default it takes none.
    pub fn set_duration(&self, name: &str, duration: Duration) -> &Self {
        self.set_duration_with(name, move |_| Ok(duration))
    }

    /// Like [`set_duration`](Self::set_duration), for a duration that depends on the launch.
    ///
    /// `duration` runs on the simulator's thread as each launch starts, before its twin.
    pub fn set_duration_with<F>(&self, name: &str, duration: F) -> &Self
    where
        F: Fn(&Launch<'_>) -> Result<Duration> + Send + Sync + 'static,
    {
        self.device().set_duration(name, self.of_launch(duration));
        self
    }

    /// Gives every module a variable, for [`Module::variable`](crate::Module::variable) and
    /// [`Launch::variable`].
    ///
    /// # Panics
    ///
    /// Panics if there is one of this name already, or the device has no memory for it.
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

    /// Sets the device's compute capability, which decides what launches it takes. The default is
    /// 9.0.
    pub fn set_compute_capability(&self, major: u8, minor: u8) -> &Self {
        self.device()
            .set_capability(u32::from(major) * 10 + u32::from(minor));
        self
    }

    /// Sets the size of device memory. Allocations beyond it fail with
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    pub fn set_memory(&self, bytes: usize) -> &Self {
        self.device().set_capacity(bytes);
        self
    }

    /// Stops a queue. Work can still be submitted, but none of it runs.
    ///
    /// # Panics
    ///
    /// Panics if the queue is not of this simulator.
    pub fn hold(&self, queue: &Queue) -> Hold {
        self.require_own(queue.timeline().engine().driver().family());
        Hold::new(self.device(), Some(queue.timeline().stream()), false)
    }

    /// Stops a queue in the middle of its next copy between the host and the device.
    ///
    /// That keeps the copy engine of its direction busy, so other queues' later copies the same way
    /// wait too, whatever their priority. Kernels do not.
    ///
    /// # Panics
    ///
    /// Panics if the queue is not of this simulator.
    pub fn hold_copy(&self, queue: &Queue) -> Hold {
        self.require_own(queue.timeline().engine().driver().family());
        Hold::new(self.device(), Some(queue.timeline().stream()), true)
    }

    /// Stops every queue and stream, also those that are made later.
    pub fn hold_all(&self) -> Hold {
        Hold::new(self.device(), None, false)
    }

    pub(super) fn require_own(&self, family: usize) {
        assert!(
            family == self.device().family(),
            "it is not of this simulator"
        );
    }

    /// Kills the device, as a kernel that uses an illegal address does.
    pub fn fault(&self) {
        self.device().fault();
    }

    /// Lets `skip` more driver calls of this name pass, and fails the next with a `CUresult`.
    ///
    /// The names are those in [`calls`](Self::calls), such as `cuLaunchKernel`. Which calls the
    /// crate makes is not part of its stable interface.
    ///
    /// # Panics
    ///
    /// Panics if `code` is 0, which means success.
    pub fn fail_call(&self, name: &str, skip: u64, code: u32) {
        assert!(
            code != 0,
            "a call cannot fail with code 0, which means success"
        );
        self.device().fail_call(name, skip, code);
    }

    /// Returns how often each driver function has been called.
    pub fn calls(&self) -> BTreeMap<&'static str, u64> {
        self.device().calls()
    }

    /// Returns the latest 1,024 launches, oldest first, whether or not they have run.
    pub fn launches(&self) -> Vec<Launched> {
        let launched = |(kernel, config): (Arc<str>, _)| Launched {
            kernel: kernel.to_string(),
            config,
        };
        self.device().log().into_iter().map(launched).collect()
    }

    /// Waits until `count` launches in all have reached the device, whether or not they have run.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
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
    pub async fn settled(&self) {
        self.advance(Duration::ZERO).await;
    }

    /// Moves the clock of each `Gpu` forward, and is [`settled`](Self::settled) before and after.
    ///
    /// That clock has the deadline of a shutdown, the warning about slow work, and the return of
    /// cached memory. Kernels' durations go by Tokio's.
    ///
    /// # Cancel safety
    ///
    /// Once polled, it moves the clock even if the future is dropped.
    pub async fn advance(&self, time: Duration) {
        let device = Arc::clone(self.device());
        match tokio::runtime::Handle::try_current() {
            // It fails only if the runtime is going away, and this task with it.
            Ok(runtime) => _ = runtime.spawn_blocking(move || device.settle(time)).await,
            Err(_) => device.settle(time),
        }
    }

    /// Returns how many streams, events, allocations, modules, graphs and partitions exist.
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

/// Keeps work from running until it is released or dropped.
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
    /// If a twin asks for [another step](Launch::another_step), that takes another call.
    pub fn step(&self) {
        self.device.step(self.id);
    }

    /// Lets all work run.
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
    /// Opens a new context on a simulated device.
    ///
    /// # Cancel safety
    ///
    /// It finishes in its first poll.
    pub async fn simulated(mut self, simulator: &Simulator) -> Result<Gpu> {
        if self.config.policy == WaitPolicy::Spin && paused_runtime().is_some() {
            // A task that never sleeps would keep the clock from ever moving.
            self = self.wait_policy(WaitPolicy::Adaptive);
        }
        let gpu = self.start(Simulated::open(simulator.device())?)?;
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
    /// [Opens a simulated device](GpuBuilder::simulated) with the default settings.
    ///
    /// # Cancel safety
    ///
    /// It finishes in its first poll.
    pub async fn simulated(simulator: &Simulator) -> Result<Self> {
        Self::builder().simulated(simulator).await
    }
}
