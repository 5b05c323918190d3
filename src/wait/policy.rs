//! The user's choice of who waits.

/// How a [`Gpu`](crate::Gpu) trades CPU time against delay while it waits.
///
/// Every policy works on any executor, and none blocks a worker: a task checks its own work for at
/// most 40 µs in one poll. While workers are too busy to poll it again soon, the crate's own thread
/// checks for it.
///
/// The default is `Reactor`, or `Adaptive` in a program that is built with `panic = "abort"`.
///
/// # Examples
///
/// ```
/// use cuda_await::{Gpu, WaitPolicy};
///
/// let builder = Gpu::builder().wait_policy(WaitPolicy::Spin);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitPolicy {
    /// Like `Reactor`, but the crate's own thread does the sleeping, and wakes the task just before
    /// the end. It never touches the runtime's I/O driver.
    #[cfg_attr(not(panic = "unwind"), default)]
    Adaptive,
    /// Checks without pause. The lowest delay, for a core while work is in flight.
    Spin,
    /// Sleeps between all checks, and wakes a task only when its work is done.
    Sleep,
    /// Learns how long work takes, and has the task nap through most of that on a timer in its own
    /// Tokio runtime, so that no other thread has to wake it.
    ///
    /// Outside a runtime, in one that has no I/O driver, and on other systems than Linux, it is the
    /// same as `Adaptive`.
    ///
    /// Tokio shows that a runtime has no I/O driver only by panicking. That panic is caught, but
    /// runs the panic hook, once for the process: runtimes that are first met after it get
    /// `Adaptive`. Where panics abort, it aborts.
    #[cfg_attr(panic = "unwind", default)]
    Reactor,
}
