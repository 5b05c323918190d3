//! Asking work to stop, and knowing whether it was asked.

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
    address: Address,
    end: Point,
    state: Mutex<State>,
}

enum State {
    Running(Slot<[u64; 2]>),
    /// The slot is given back, as handles may be kept for long, and asking later changes nothing.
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

    fn raise(&self) {
        // The child of a `fork` may not have the memory.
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

    /// The work has ended.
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

    /// Nobody will have the work's result, as after a shutdown's deadline.
    fn leak(&self, engine: &Engine, cause: &Error, access: Access) {
        if let State::Running(slot) = &*self.state.lock() {
            slot.region().leak(engine, cause, access);
            words(slot).word.store(1, Relaxed);
        }
    }
}

/// Lets a future stop work whose closure is still running, on another thread.
pub(crate) struct EarlyStop(Mutex<Option<StopHandle>>);

impl EarlyStop {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(StopHandle::default()))))
    }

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

/// Asks work to stop, from anywhere. It comes from
/// [`GpuFuture::stop_handle`](crate::GpuFuture::stop_handle).
///
/// Cloning is cheap, and dropping it does nothing.
#[derive(Clone, Default)]
pub struct StopHandle(Vec<Arc<StopFlag>>);

impl StopHandle {
    /// Does what [`GpuFuture::stop`](crate::GpuFuture::stop) does.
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

    /// Leaves out those of work that is complete, so that a long chain does not collect them.
    pub(crate) fn take_over(&mut self, earlier: &mut Self) {
        let matters = |flag: &Arc<StopFlag>| !matches!(*flag.state.lock(), State::Ended(Ok(())));
        self.0.0.extend(earlier.0.0.drain(..).filter(matters));
    }

    /// Lets go of the flags without raising them.
    pub(super) fn disarm(&mut self) {
        self.0.0.clear();
    }

    /// Has `early` stop this work too.
    pub(crate) fn share(&self, early: &EarlyStop) {
        self.0.0.iter().for_each(|flag| early.add(flag));
    }

    /// All the work has ended.
    pub(super) fn outcome(&self) -> Result<()> {
        self.0.0.iter().try_for_each(|flag| flag.outcome())
    }
}

impl Drop for Stops {
    fn drop(&mut self) {
        self.0.stop();
    }
}
