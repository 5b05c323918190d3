//! The user's choice of who waits.

/// How a [`Gpu`](crate::Gpu) trades CPU time against delay while it waits for the device.
///
/// The crate learns that work has ended by asking the driver. Asking often finds the end sooner,
/// and costs more CPU time. The default suits most services. Choose another policy with
/// [`GpuBuilder::wait_policy`](crate::GpuBuilder::wait_policy).
///
/// Every policy works on any executor, and none blocks the executor's threads: a task asks about
/// its own work for at most 40 µs in one poll. While the executor is too busy to poll the task
/// again soon, the crate's own thread asks for it.
///
/// The default is `Reactor`, or `Adaptive` in a program that is built with `panic = "abort"`.
///
/// # Examples
///
/// ```
/// use cuda_await::{Gpu, WaitPolicy};
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// // A batch job can afford a little delay, and leaves its cores to other work.
/// let gpu = Gpu::builder()
///     .wait_policy(WaitPolicy::Sleep)
///     .simulated(&simulator) // Or `.open(0)`, for a real GPU.
///     .await?;
///
/// let queue = gpu.queue().await?;
/// let zeros = queue.run(|s| s.alloc_zeroed::<f32>(1000)).await?;
/// assert_eq!(zeros.len(), 1000);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitPolicy {
    /// Learns how long work takes, has the crate's own thread sleep through most of that time, and
    /// wakes the task just before the expected end.
    ///
    /// Unlike `Reactor`, it never uses the runtime's I/O driver.
    #[cfg_attr(not(panic = "unwind"), default)]
    Adaptive,
    /// Asks the driver without a pause, and yields to other tasks in between.
    ///
    /// This has the lowest delay, and keeps a core busy while work is in flight.
    Spin,
    /// Has the crate's own thread sleep between all its queries, and wakes a task only when its
    /// work is done.
    ///
    /// No task spins, and each result comes a little later than with the other policies.
    Sleep,
    /// Learns how long work takes, and has the task sleep through most of that time on a timer in
    /// its own Tokio runtime, so that no other thread has to wake it.
    ///
    /// It behaves as `Adaptive` does outside a Tokio runtime, in a runtime that has no I/O driver,
    /// and on systems other than Linux.
    ///
    /// Tokio shows that a runtime has no I/O driver only by panicking. The crate catches that
    /// panic, but the panic hook still runs, once for the process. Runtimes that the crate first
    /// meets after that get `Adaptive`. In a program whose panics abort, the panic ends the process.
    #[cfg_attr(panic = "unwind", default)]
    Reactor,
}
