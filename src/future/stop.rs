//! Asking work to stop, and knowing whether it was asked.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use crate::driver::Address;
use crate::driver::format::HostWords;
use crate::encode::Encoder;
use crate::runtime::Engine;
use crate::timeline::{Access, Point, Resource};
use crate::{Error, ErrorKind, Result, Slot};

/// The host's side of one submission's stop token.
pub(crate) struct StopFlag {
    words: Slot<[u64; 2]>,
    end: Point,
    /// Fixed once the work is seen to have ended, so that asking later changes nothing.
    outcome: OnceLock<Result<()>>,
}

impl StopFlag {
    pub(crate) fn new(words: Slot<[u64; 2]>, encoder: &Encoder) -> Arc<Self> {
        let (end, outcome) = (encoder.end(), OnceLock::new());
        let flag = Arc::new(Self {
            words,
            end,
            outcome,
        });
        encoder.hold(&flag);
        flag
    }

    pub(crate) fn address(&self) -> Address {
        self.words.region().address()
    }

    fn words(&self) -> &HostWords {
        // SAFETY: the slot is ours, was zeroed, and has their size.
        unsafe { HostWords::at(self.address()) }
    }

    fn raise(&self) {
        // The child of a `fork` may not have the memory.
        if self.end.outcome().is_none() && self.words().word.swap(1, Relaxed) == 0 {
            self.end.expect_stop();
        }
    }

    /// The work has ended.
    fn outcome(&self) -> Result<()> {
        let read = || match self.words().word.load(Relaxed) {
            0 => self.words().check(0),
            _ => Err(Error::new(
                ErrorKind::Stopped,
                "the work was asked to stop before it ended",
            )),
        };
        self.outcome.get_or_init(read).clone()
    }
}

impl Resource for StopFlag {
    fn release(self: Arc<Self>) {
        _ = self.outcome();
    }

    /// Nobody will have the work's result, as after a shutdown's deadline.
    fn leak(&self, engine: &Engine, cause: &Error, access: Access) {
        self.words.region().leak(engine, cause, access);
        self.words().word.store(1, Relaxed);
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
    pub(super) fn take_over(&mut self, earlier: &mut Self) {
        let matters = |flag: &Arc<StopFlag>| !matches!(flag.outcome.get(), Some(Ok(())));
        self.0.0.extend(earlier.0.0.drain(..).filter(matters));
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
