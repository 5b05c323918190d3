//! The work in flight on one stream, in order, and the futures that wait for it.
//!
//! A *submission* is the commands that one closure of the user's enqueues. The *poller* is the
//! `Gpu`'s background thread, which queries events when no task does.
//!
//! A [`Timeline`] numbers its submissions from 1, and a submission's number is its *position*. Each
//! submission passes through these states:
//!
//! 1. **Open.** An encoder is enqueueing its commands. Its position is known, but no event is
//!    recorded yet. A timeline has at most one open submission.
//! 2. **In flight.** Its event is recorded, and an [`InFlight`] holds its *room*, the slots that it
//!    takes in the driver's launch queue, and its resources.
//! 3. **Settled**, by the poller or by a task, whichever first sees the event done. Settling
//!    returns the room, releases the resources, and only then publishes the position as done. After
//!    a fault or a shutdown's deadline the submission is **given up** instead: its resources are
//!    leaked, and its position is never done.
//!
//! A stream runs in order. So one number says which positions are done, and while the oldest
//! submission is running, no later one needs a query. While a timeline has work in flight, the
//! poller keeps it in its list of timers, and so alive even if every future and queue is dropped.
//!
//! # The parts
//!
//! - `state.rs` has the timeline, and opens and commits submissions. `open.rs` shows the open
//!   submission to other threads, and `chains/` sends its commands to the driver as one graph.
//! - A [`Point`] names a position, and a [`Watcher`] is the future for it. `watch.rs` is the
//!   timeline's side of each poll, and `crowd.rs` lets many tasks share their queries.
//! - `settle.rs` is the poller's side, and ends submissions.
//! - `stream.rs`, `spare.rs` and `green.rs` own the driver's objects, and `order.rs` makes other
//!   streams wait for a position.
//! - `registry.rs` lists the timelines of a `Gpu`. `promises.rs` and `stuck.rs` serve NCCL.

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
