//! The end of a channel that kernels are given.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::shared::Channel;
use crate::driver::Extent;
use crate::kernel::{ArgList, Rest};
use crate::runtime::Engine;
use crate::timeline::{Access, Point, Resource};
use crate::track::{Marks, Tracked, Use};
use crate::{Arg, Error, Result};

/// The sending end of a [channel](crate::Gpu::channel), which is passed to kernels as an argument.
///
/// Pass it by value or by reference. The kernel takes a `cuda_await::Sender<T>` from
/// `<cuda_await.cuh>`, and any of its threads may call `try_send`. Kernels on several queues may
/// send at once. Cloning is cheap.
///
/// The [`Receiver`](crate::Receiver)'s stream ends once nothing could send any more: all clones
/// have been dropped, all work that was given one has ended, and all graphs that captured one are
/// gone.
///
/// # Examples
///
/// ```
/// use cuda_await::LaunchConfig;
/// use futures::TryStreamExt;
///
/// const SOURCE: &str = r#"
///     #include <cuda_await.cuh>
///     extern "C" __global__ void report(cuda_await::Sender<int> out, int value) {
///         out.try_send(value);
///     }"#;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # simulator.kernel("report", |launch| launch.try_send(0, launch.value::<i32>(1)?).map(drop));
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// let report = gpu.compile(SOURCE).await?.kernel("report")?;
/// let (sender, receiver) = gpu.channel::<i32>(16).await?;
/// for value in [10, 20] {
///     // SAFETY: the kernel takes a sender of `int`s and an `int`.
///     queue.run(|s| unsafe { s.launch(&report, LaunchConfig::new(1, 1), (&sender, value)) }).await?;
/// }
///
/// // The stream would stay open for as long as this sender exists.
/// drop(sender);
/// assert_eq!(receiver.try_collect::<Vec<_>>().await?, [10, 20]);
/// # Ok(()) }
/// ```
pub struct Sender<T>(Arc<Sending>, PhantomData<fn(T)>);

/// The right to send, shared by all `Sender`s and by the submissions and graphs that were given
/// one. Dropping the last share ends the stream.
struct Sending(Arc<Channel>);

impl<T> Sender<T> {
    pub(super) fn new(channel: Arc<Channel>) -> Self {
        Self(Arc::new(Sending(channel)), PhantomData)
    }
}

impl<T: Pod> Arg for &Sender<T> {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        let channel = &self.0.0;
        let ring = &self.0.0.ring;
        to.encoder.require_own(channel.engine(), "sender")?;
        to.encoder.track(Arc::clone(&self.0) as _, Use::Read)?;
        // Tracking the state orders the kernel after its zeroing. Kernels update it with atomics,
        // so they count as readers and do not wait for each other.
        to.encoder.track(Arc::clone(&ring.state) as _, Use::Read)?;
        // The ring's own protocol orders accesses to the cells, so they are declared as unordered.
        let cells = Extent {
            unordered: true,
            ..Extent::new(ring.pinned.address(), ring.pinned.bytes(), true)
        };
        to.params.push_pointing(&ring.layout, cells);
        rest(to)
    }
}

impl<T: Pod> Arg for Sender<T> {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        (&self).lend(to, rest)
    }
}

impl Resource for Sending {
    /// Passes a failure of the sending work's inputs on to the stream.
    fn depend_on(&self, sources: &[Point], _: Access) {
        self.0.marks.add_sources(sources);
    }

    /// Leaks the ring too, because a kernel that was given up may still write to it.
    fn leak(&self, engine: &Engine, cause: &Error, access: Access) {
        self.0.marks.set_leaked(cause, access);
        self.0.ring.pinned.leak(engine, cause, access);
    }
}

impl Tracked for Sending {
    fn marks(&self) -> &Marks {
        &self.0.marks
    }

    fn held_by(&self, _: &Arc<Engine>) {
        self.0.work_began();
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.0.senders_gone();
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0), PhantomData)
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}
