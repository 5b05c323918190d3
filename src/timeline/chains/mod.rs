//! Issuing a closure's commands as one graph.
//!
//! A launch takes the host about 3 µs, under a driver lock that all threads share. A *chain* is a
//! CUDA graph of kernels in a straight line. Launching a chain takes half that time, however long
//! the chain is. *Patching* one of its nodes, which means changing its kernel or arguments, also
//! takes half a launch's time, and no shared lock.
//!
//! An open submission's commands therefore go into a [`Record`](record::Record), until the closure
//! ends or something needs them on the stream. The timeline's [`Recorder`] then *flushes* them: it
//! picks a chain from its [`ChainCache`](cache::ChainCache), patches the nodes that differ, and
//! launches it. If no cached chain would pay, it issues the commands one by one, and may ask the
//! `Gpu`'s [`Store`] to make a chain for the next time.

mod cache;
mod kept;
mod record;
mod recorder;
mod store;

pub(crate) use record::{Note, mix};
pub(super) use recorder::Recorder;
pub(crate) use recorder::Refusal;
pub(crate) use store::{GraphReservation, Store};
