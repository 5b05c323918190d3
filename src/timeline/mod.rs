//! The work in flight on one stream, in order, and those who wait for it.
//!
//! Submissions are numbered from 1, and a submission's number is its *position*. Each passes
//! through these states:
//!
//! 1. **Open.** An encoder is enqueueing it. Its position is known, but no event is recorded yet.
//! 2. **In flight.** Its event is recorded, and an [`InFlight`] holds its room and its resources.
//! 3. **Settled**, by the poller or by its own task, whichever first sees the event done. That
//!    returns the room, releases the resources, and only then publishes the position as done. Or
//!    else it is **given up**, after a fault or a shutdown's deadline: its resources are leaked, and
//!    its position is never done.
//!
//! A stream runs in order, so one number says which positions are done, and while the oldest is
//! pending no other needs asking about. A timeline with work in flight is one of the poller's
//! timers, which keeps it alive.

mod backoff;
mod chains;
mod completion;
mod crowd;
mod green;
mod in_flight;
mod open;
mod order;
mod point;
#[cfg(feature = "nccl")]
mod promises;
mod registry;
mod settle;
mod spare;
mod state;
mod stats;
mod stream;
mod stuck;
mod trace;
mod usage;
mod watch;

pub(crate) use chains::{GraphReservation, Note, Refusal, mix};
pub(crate) use completion::Completion;
pub(crate) use green::SharedGreen;
pub(crate) use in_flight::{Access, Held, InFlight, Interest, Resource};
pub(crate) use point::{Point, Watcher};
#[cfg(feature = "nccl")]
pub(crate) use promises::{Promises, unissued};
pub(crate) use registry::Timelines;
pub(crate) use spare::destroy_streams_soon;
#[cfg(feature = "nccl")]
pub(crate) use state::Kind;
pub(crate) use state::{Progress, Timeline};
pub use stats::QueueStats;
pub(crate) use stream::{SharedStream, SideStream};
pub(crate) use trace::{Label, Trace};

#[cfg(feature = "nccl")]
pub(crate) use stuck::Stuck;
