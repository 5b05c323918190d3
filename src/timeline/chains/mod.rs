//! Issuing a closure's commands as one graph.
//!
//! A launch takes the host about 3 µs, under a lock that all threads share. A *chain* is a graph of
//! kernels in a straight line. Launching one takes half that, however long it is, and so does
//! *patching* one of its nodes, which takes no shared lock.
//!
//! So an open submission's commands go into a [`Record`](record::Record), until the closure ends or
//! something needs them on the stream. The timeline's [`Recorder`] then picks one of the chains that
//! it keeps, patches the nodes that differ, and launches it. If it has none that would pay, it issues
//! the commands one by one, and may ask the [`Store`] for a chain for the next time.

mod cache;
mod kept;
mod record;
mod recorder;
mod store;

pub(crate) use record::{Note, mix};
pub(super) use recorder::Recorder;
pub(crate) use recorder::Refusal;
pub(crate) use store::{GraphReservation, Store};
