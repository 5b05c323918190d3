//! The stop token: a kernel argument that says when nobody wants the result any more.
//!
//! The host raises a word in pinned memory. The kernel finds that word through a state in device
//! memory, which a fill sets up just before it. A graph has a state of its own, which each replay
//! fills anew, so that each has its own submission's word.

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

/// A kernel argument that says when to stop, from [`Submission::stop_token`].
///
/// The kernel takes a `cuda_await::StopToken`, from `<cuda_await.cuh>`.
#[derive(Clone, Copy)]
pub struct StopToken<'a> {
    encoder: &'a Encoder,
    state: &'a Arc<Region>,
}

/// What an open submission has made for its tokens.
#[derive(Default)]
pub(super) struct Stopping {
    host_words: OnceCell<Address>,
    pub(super) state: OnceCell<Arc<Region>>,
    pub(super) stops: RefCell<Stops>,
    pub(super) offload: OnceCell<Arc<EarlyStop>>,
}

impl Stopping {
    /// Has these flags of earlier work raised with this submission's.
    pub(super) fn take_over(&self, earlier: &mut Stops) {
        if let Some(offload) = self.offload.get() {
            earlier.share(offload);
        }
        self.stops.borrow_mut().take_over(earlier);
    }
}

impl Submission {
    /// Returns a kernel argument that says when this work should stop.
    ///
    /// The token is raised when the work's future is dropped, by
    /// [`GpuFuture::stop`](crate::GpuFuture::stop), if this closure fails, and at a
    /// [shutdown's](crate::Gpu::shutdown) deadline. A kernel that checks it every 100 µs loses a
    /// few percent of its speed. All tokens of one closure are the same, and the first takes two
    /// commands.
    ///
    /// In a graph, it is the token of the submission that replays the graph.
    ///
    /// # Errors
    ///
    /// Fails while `CUDA_LAUNCH_BLOCKING` is set, as the kernel could then never be stopped.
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
            None if encoder.is_capturing() => {
                let state =
                    pool.allocate(encoder, size_of::<StopState>(), None, IfShort::MakeDo)?;
                self.stopping.state.get_or_init(|| state)
            }
            None => {
                let initial = self.initial_stop_state()?;
                let state =
                    pool.allocate(encoder, size_of::<StopState>(), None, IfShort::MakeDo)?;
                encoder.fill(Operand::whole(&state, 1), bytemuck::bytes_of(&initial))?;
                self.stopping.state.get_or_init(|| state)
            }
        };
        Ok(StopToken { encoder, state })
    }

    /// What a state must be set to, to follow this submission's flag.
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
                if let Some(offload) = self.stopping.offload.get() {
                    offload.add(&flag);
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
