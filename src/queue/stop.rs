//! The stop token: a kernel argument that says when nobody wants the result any more.
//!
//! The host asks for a stop by setting a word in pinned memory, which a [`StopFlag`] owns. A
//! kernel's token points to a `StopState` in device memory, which holds the address of that word. A
//! fill sets the state up before the first kernel that uses it.
//!
//! The indirection is what lets a graph take a token. A graph's arguments are fixed, so it keeps
//! one state, and each replay fills that with the address of the replaying submission's word.

use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::sync::Arc;

use super::Submission;
use crate::driver::Address;
use crate::driver::format::{FORMAT, StopArg, StopState};
use crate::encode::{Encoder, Operand};
use crate::future::{EarlyStop, StopFlag, Stops};
use crate::kernel::{ArgList, Rest};
use crate::memory::IfShort;
use crate::track::{Region, Use};
use crate::{Arg, Error, Result};

/// A kernel argument that tells the kernel when to stop early.
///
/// The kernel takes it as a `cuda_await::StopToken`, from `<cuda_await.cuh>`, and calls
/// `should_stop()` now and then. See [`Submission::stop_token`], which makes it, for an example.
#[derive(Clone, Copy)]
pub struct StopToken<'a> {
    /// The submission that made the token. No other submission may use it.
    encoder: &'a Encoder,
    state: &'a Arc<Region>,
}

/// The parts of an open submission's stop token. Each is made when it is first needed.
#[derive(Default)]
pub(super) struct Stopping {
    /// The address of this submission's stop flag in pinned memory.
    host_words: OnceCell<Address>,
    /// The `StopState` in device memory that this submission's tokens point to.
    pub(super) state: OnceCell<Arc<Region>>,
    /// The flags that the submission's future will raise: its own, and those of chained work.
    pub(super) stops: RefCell<Stops>,
    /// Set in an offloaded closure, whose future may be dropped while the closure still runs.
    pub(super) early_stop: OnceCell<Arc<EarlyStop>>,
}

impl Stopping {
    /// Takes the stop flags of `earlier` work, so that stopping this submission stops that work
    /// too.
    pub(super) fn take_over(&self, earlier: &mut Stops) {
        if let Some(early_stop) = self.early_stop.get() {
            earlier.share(early_stop);
        }
        self.stops.borrow_mut().take_over(earlier);
    }
}

impl Submission {
    /// Returns a kernel argument that tells the kernel when this work should stop.
    ///
    /// CUDA cannot interrupt a kernel, so a long one has to check the token and return by itself.
    /// The token is raised when:
    ///
    /// - the work's future is dropped;
    /// - [`GpuFuture::stop`](crate::GpuFuture::stop) or
    ///   [`StopHandle::stop`](crate::StopHandle::stop) is called;
    /// - this closure fails; or
    /// - a [shutdown](crate::Gpu::shutdown) reaches its deadline.
    ///
    /// A kernel that checks every 100 µs loses a few percent of its speed. All tokens of one
    /// closure are the same, and the first costs two commands. In a [`Graph`](crate::Graph), the
    /// token follows the submission that replays the graph.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) while `CUDA_LAUNCH_BLOCKING` is
    /// set, as the launch would then wait for a kernel that nothing could stop. A token takes a
    /// [slot](Self::slot) and a few bytes of device memory, so this can also fail with
    /// [`Full`](crate::ErrorKind::Full) or [`OutOfMemory`](crate::ErrorKind::OutOfMemory). The
    /// [errors of any command](Self#errors) also apply.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::{ErrorKind, Gpu, LaunchConfig, sim::Simulator};
    ///
    /// const SOURCE: &str = r#"
    ///     #include <cuda_await.cuh>
    ///     extern "C" __global__ void count(unsigned* n, cuda_await::StopToken token) {
    ///         while (!token.should_stop()) ++*n;
    ///     }"#;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # simulator.kernel("count", |launch| Ok(if !launch.should_stop(1)? { launch.another_step() }));
    /// # let gpu = Gpu::simulated(&simulator).await?;
    /// let count = gpu.compile(SOURCE).await?.kernel("count")?;
    /// let work = gpu.submit(|s| {
    ///     let args = (&mut s.alloc_zeroed::<u32>(1)?, s.stop_token()?);
    ///     // SAFETY: the kernel takes these, and writes one number.
    ///     unsafe { s.launch(&count, LaunchConfig::new(1, 1), args) }
    /// });
    /// let work = work.await?;
    /// work.stop();
    /// assert_eq!(work.await.unwrap_err().kind(), ErrorKind::Stopped);
    /// # Ok(()) }
    /// ```
    pub fn stop_token(&self) -> Result<StopToken<'_>> {
        let encoder = &self.encoder;
        let pool = &self.queue.0.pools.device;
        let state = match self.stopping.state.get() {
            Some(state) => state,
            // A graph's state is filled by each replay, and so not here.
            None if encoder.is_capturing() => {
                let state =
                    pool.allocate(encoder, size_of::<StopState>(), None, IfShort::AcceptLarger)?;
                self.stopping.state.get_or_init(|| state)
            }
            None => {
                let initial = self.initial_stop_state()?;
                let state =
                    pool.allocate(encoder, size_of::<StopState>(), None, IfShort::AcceptLarger)?;
                encoder.fill(Operand::whole(&state, 1), bytemuck::bytes_of(&initial))?;
                self.stopping.state.get_or_init(|| state)
            }
        };
        Ok(StopToken { encoder, state })
    }

    /// Returns the contents of a `StopState` that points to this submission's stop flag. The first
    /// call makes the flag.
    pub(super) fn initial_stop_state(&self) -> Result<StopState> {
        if self.encoder.engine().driver().launches_block() {
            return Err(Error::invalid(
                "CUDA_LAUNCH_BLOCKING is set, so a launch would wait for its kernel, and nothing \
                 could raise the stop token meanwhile; unset it",
            ));
        }
        let host_words = match self.stopping.host_words.get() {
            Some(&address) => address,
            None => {
                let flag = StopFlag::new(self.slot()?, &self.encoder);
                let address = *self.stopping.host_words.get_or_init(|| flag.address());
                if let Some(early_stop) = self.stopping.early_stop.get() {
                    early_stop.add(&flag);
                }
                self.stopping.stops.borrow_mut().add(flag);
                address
            }
        };
        Ok([host_words, 0, 0, 0])
    }
}

impl Arg for StopToken<'_> {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        if !std::ptr::eq(self.encoder, to.encoder) {
            return Err(Error::invalid("the stop token is of another submission"));
        }
        let extent = to
            .encoder
            .claim(Operand::whole(self.state, 1), Use::Update)?;
        let state = extent.start;
        let format = FORMAT;
        let checked = 0;
        to.params.push_pointing(
            &StopArg {
                state,
                format,
                checked,
            },
            extent,
        );
        rest(to)
    }
}

impl fmt::Debug for StopToken<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StopToken").finish_non_exhaustive()
    }
}
