//! The [`Driver`] trait, and the rules for calling it.
//!
//! The calls are grouped by job, with one trait and one file for each group. `cuda/calls/` and
//! `sim/calls/` implement them in files of the same names. All groups are supertraits of `Driver`,
//! so a `dyn Driver` has every method with no further import. Only code that holds a concrete
//! driver must import the group that it calls.
//!
//! # Binding
//!
//! A thread makes its calls under a [`Bound`] guard, which makes the context current. `query` and
//! `probe` need no current context, so a [`RelaxedCapture`](super::RelaxedCapture) is enough for
//! them.
//!
//! # Calls that block or stall
//!
//! An executor's worker must never wait for the device, so each call that may wait is marked:
//!
//! - A call marked *blocks* may wait for the device, or take milliseconds. It is made only on the
//!   crate's own threads, inside [`ContextCalls::background`].
//! - A call marked *stalls* also holds the driver's lock while it waits, which stops every thread
//!   that launches. It is made in an exclusive section: a time in which the crate admits no new
//!   work, so that tasks wait as futures and not inside the driver.
//!
//! The simulator reports a violation if a caller's thread makes a call that it knows to block.
//!
//! # Safety
//!
//! The `unsafe` calls share one contract: all memory and code that a call names must stay valid
//! until the device has finished with it.

mod chains;
mod code;
mod collectives;
mod context;
mod events;
mod graphs;
mod memory;
mod partitions;
mod streams;

use std::any::Any;

pub(crate) use chains::ChainCalls;
pub(crate) use code::{CodeCalls, UnreadyKernels};
pub(crate) use collectives::CollectiveCalls;
pub(crate) use context::{ContextCalls, DEFAULT_HARDWARE_QUEUES};
pub(crate) use events::EventCalls;
pub(super) use events::query_outcome;
pub(crate) use graphs::GraphCalls;
pub(crate) use memory::{MemoryCalls, PoolSize, Stalling};
pub(crate) use partitions::PartitionCalls;
pub(crate) use streams::StreamCalls;

use super::{Bound, StreamRef};
use crate::{Error, Result};

/// One context of a real or a simulated device.
///
/// The methods are those of the supertraits. The [module's documentation](self) has the rules for
/// calling them.
pub(crate) trait Driver:
    ContextCalls
    + StreamCalls
    + PartitionCalls
    + EventCalls
    + MemoryCalls
    + CodeCalls
    + ChainCalls
    + GraphCalls
    + CollectiveCalls
    + Any
    + Send
    + Sync
{
}

impl dyn Driver {
    /// Returns the concrete driver, if it is a `D`.
    pub(crate) fn downcast<D: Driver>(&self) -> Option<&D> {
        (self as &dyn Any).downcast_ref()
    }

    /// Runs `calls` on one of our own threads, with the context bound. If binding fails, the
    /// calls still run and report their own errors.
    pub(crate) fn in_background<T>(&self, calls: impl FnOnce() -> T) -> T {
        let mut calls = Some(calls);
        let mut result = None;
        self.background(&mut || {
            let _bound = Bound::new(self);
            result = calls.take().map(|calls| calls());
        });
        result.expect("the driver runs the calls")
    }

    /// Makes `waiter` wait for all that is now enqueued on `stream`, which is of this context.
    pub(crate) fn order(&self, stream: StreamRef<'_>, waiter: StreamRef<'_>) -> Result<()> {
        let event = self.create_event(false)?;
        let recorded = self.record(&event, stream);
        let ordered = recorded.and_then(|()| self.wait(waiter, event.borrow()));
        // The driver keeps what the wait needs of the event.
        ordered.and(self.destroy_event(event))
    }

    /// Fails if `stream` is being captured, as anything recorded on it would join the graph.
    pub(crate) fn refuse_capturing(&self, stream: StreamRef<'_>) -> Result<()> {
        if self.is_capturing(stream)? {
            return Err(Error::invalid(
                "the work is being captured into a graph, so it is not running; \
                 end the capture first",
            ));
        }
        Ok(())
    }

    /// Fails unless this driver can wait for the events of `family`.
    pub(crate) fn require_family(&self, family: usize) -> Result<()> {
        if family == self.family() {
            return Ok(());
        }
        let message = "work cannot be ordered between a simulator and anything outside it";
        Err(Error::invalid(message))
    }
}
