//! Asking work to stop, and knowing afterwards whether it was asked.
//!
//! A submission that takes a stop token has one [`StopFlag`], which owns a word in pinned memory
//! that its kernels poll. The flag has two states:
//!
//! - `Running`. Any thread may raise the flag, which sets the word to 1.
//! - `Ended`. Once the work is done, the thread that settles the submission, or the future if it
//!   comes first, reads the word and stores the outcome. The word's memory goes back to its pool.
//!
//! The host touches the word only under the flag's lock and while `Running`, so a late request can
//! neither change the outcome nor write to memory that has been reused. If the work is given up
//! instead, the word is set and its memory is leaked, as a kernel may still be reading it.
//!
//! Three types share flags. A future owns a [`Stops`], which raises them when it is dropped. A
//! [`StopHandle`] raises them only when asked. An [`EarlyStop`] stands in for the future while an
//! offloaded closure is still running.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::driver::Address;
use crate::driver::format::HostWords;
use crate::encode::Encoder;
use crate::runtime::Engine;
use crate::sync::Mutex;
use crate::timeline::{Access, Point, Resource};
use crate::{Error, ErrorKind, Result, Slot};

/// The host's side of one submission's stop token.
pub(crate) struct StopFlag {
    /// The address of the pinned words, for the device.
    address: Address,
    /// The end of the flag's submission.
    end: Point,
    state: Mutex<State>,
}

enum State {
    /// The work may be running. The slot holds the pinned words.
    Running(Slot<[u64; 2]>),
    /// The work has ended with this outcome. The slot has been given back, as a `StopHandle` may
    /// keep the flag alive for long.
    Ended(Result<()>),
}

fn words(slot: &Slot<[u64; 2]>) -> &HostWords {
    // SAFETY: the slot was zeroed, and has their size.
    unsafe { HostWords::at(slot.region().address()) }
}

impl StopFlag {
    pub(crate) fn new(slot: Slot<[u64; 2]>, encoder: &Encoder) -> Arc<Self> {
        let flag = Arc::new(Self {
            address: slot.region().address(),
            end: encoder.end(),
            state: Mutex::new(State::Running(slot)),
        });
        encoder.hold(&flag);
        flag
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }

    /// Asks the work to stop, unless it is known to have ended.
    fn raise(&self) {
        // This check also covers the child of a `fork`, where all work counts as failed, and the
        // pinned memory may not be mapped.
        if self.end.outcome().is_some() {
            return;
        }
        let is_news = match &*self.state.lock() {
            State::Running(slot) => words(slot).word.swap(1, Relaxed) == 0,
            State::Ended(_) => false,
        };
        if is_news {
            self.end.expect_stop();
        }
    }

    /// Returns `Stopped` if the flag was raised in time, or any error that the device's side
    /// reported in the words. The first call fixes the answer, so call it only after the work has
    /// ended.
    fn outcome(&self) -> Result<()> {
        let mut state = self.state.lock();
        let outcome = match &*state {
            State::Ended(outcome) => return outcome.clone(),
            State::Running(slot) if words(slot).word.load(Relaxed) == 0 => words(slot).check(0),
            State::Running(_) => Err(Error::new(
                ErrorKind::Stopped,
                "the work was asked to stop before it ended",
            )),
        };
        let running = std::mem::replace(&mut *state, State::Ended(outcome.clone()));
        drop((state, running));
        outcome
    }
}

impl Resource for StopFlag {
    fn release(self: Arc<Self>) {
        _ = self.outcome();
    }

    /// Raises the flag and leaks its memory, as the work was given up and may still be running.
    fn leak(&self, engine: &Engine, cause: &Error, access: Access) {
        if let State::Running(slot) = &*self.state.lock() {
            slot.region().leak(engine, cause, access);
            words(slot).word.store(1, Relaxed);
        }
    }
}

/// Lets a future stop work whose closure is still running on another thread.
///
/// It holds the flags that the closure has made so far, or `None` once the future has asked for a
/// stop.
pub(crate) struct EarlyStop(Mutex<Option<StopHandle>>);

impl EarlyStop {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(StopHandle::default()))))
    }

    /// Remembers `flag`, or raises it at once if a stop has already been asked for.
    pub(crate) fn add(&self, flag: &Arc<StopFlag>) {
        match &mut *self.0.lock() {
            Some(handle) => handle.0.push(Arc::clone(flag)),
            None => flag.raise(),
        }
    }

    /// Raises the flags that were added, and any that are added later.
    pub(crate) fn stop(&self) {
        let handle = self.0.lock().take();
        handle.iter().for_each(StopHandle::stop);
    }
}

/// A handle that asks work to stop, from any task or thread.
///
/// [`GpuFuture::stop_handle`](crate::GpuFuture::stop_handle) makes one. Cloning is cheap, and
/// dropping a handle does nothing. The default handle belongs to no work.
///
/// # Examples
///
/// ```
/// use cuda_await::{ErrorKind, LaunchConfig};
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// # simulator.kernel("search", |launch| Ok(if !launch.should_stop(0)? { launch.another_step() }));
/// # let source = r#"extern "C" __global__ void search(cuda_await::StopToken token) {}"#;
/// # let search = gpu.compile(source).await?.kernel("search")?;
/// let work = queue.submit(|s| {
///     // SAFETY: the kernel takes only a stop token.
///     unsafe { s.launch(&search, LaunchConfig::new(1, 1), (s.stop_token()?,)) }
/// });
/// let work = work.await?;
///
/// let handle = work.stop_handle();
/// tokio::spawn(async move { handle.stop() });
/// assert_eq!(work.await.unwrap_err().kind(), ErrorKind::Stopped);
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct StopHandle(Vec<Arc<StopFlag>>);

impl StopHandle {
    /// Asks the work to stop, by raising its stop token.
    ///
    /// This has the same effect as [`GpuFuture::stop`](crate::GpuFuture::stop). See [`StopHandle`]
    /// for an example.
    pub fn stop(&self) {
        self.0.iter().for_each(|flag| flag.raise());
    }
}

impl fmt::Debug for StopHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StopHandle").finish_non_exhaustive()
    }
}

/// The flags of a submission and of all that it is chained to. Dropping this raises them.
#[derive(Default)]
pub(crate) struct Stops(pub(super) StopHandle);

impl Stops {
    pub(crate) fn add(&mut self, flag: Arc<StopFlag>) {
        self.0.0.push(flag);
    }

    /// Moves the flags of `earlier` here. Flags of work that has ended well are dropped, so that a
    /// long series of chained submissions does not collect them.
    pub(crate) fn take_over(&mut self, earlier: &mut Self) {
        let matters = |flag: &Arc<StopFlag>| !matches!(*flag.state.lock(), State::Ended(Ok(())));
        self.0.0.extend(earlier.0.0.drain(..).filter(matters));
    }

    /// Lets go of the flags without raising them.
    pub(super) fn disarm(&mut self) {
        self.0.0.clear();
    }

    /// Adds all these flags to `early`, so that it stops their work too.
    pub(crate) fn share(&self, early: &EarlyStop) {
        self.0.0.iter().for_each(|flag| early.add(flag));
    }

    /// Returns the first error among the flags' outcomes. All of their work must have ended.
    pub(super) fn outcome(&self) -> Result<()> {
        self.0.0.iter().try_for_each(|flag| flag.outcome())
    }
}

impl Drop for Stops {
    fn drop(&mut self) {
        self.0.stop();
    }
}
