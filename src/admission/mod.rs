//! Waiting, as a future, for something scarce: the right to run a closure, or memory.
//!
//! The driver answers overload by blocking the calling thread. This folder makes tasks wait before
//! they get that far.
//!
//! A *closure* is the user's code that enqueues one submission's commands, and is *open* while it
//! runs. It runs on a *worker*, a thread of the user's executor, unless it is *offloaded* to its
//! queue's own thread. Each command takes *places*, which are slots in the driver's launch queue,
//! and *room* is the number of places that a queue or a context may use. The *poller* is the
//! `Gpu`'s background thread, which runs timers and looks for finished work.
//!
//! - A [`Line`] is a fair queue of waiters for one [`Supply`], like an async semaphore's. Unlike a
//!   semaphore, it is not held up by a future that is no longer polled.
//! - Each queue has a [`Room`], with a line for the queue's [`Turn`]: the right to enqueue, which
//!   one closure has at a time.
//! - Before it gets the turn, a waiter asks the [`Gate`], which all queues of a CUDA context share.
//!   The gate knows how full the driver's launch queues are, and holds queues back for an exclusive
//!   [`Section`]: a time in which no closure opens, for a driver call that needs an idle device.
//! - Memory has lines of its own, such as a [`Budget`]'s.
//!
//! A line's lock is taken before the gate's. So the gate never calls into a line while it is
//! locked.

mod budget;
mod gate;
mod line;
mod room;

pub(crate) use budget::{Account, Budget, Payment};
pub(crate) use gate::{
    BETWEEN_SECTIONS, Gate, GpuGate, LONGEST_PERIOD, MOST_PLACES, Section, Survey, Tenant,
};
pub(crate) use line::{Line, Supply, Waiter};
pub(crate) use room::{Charge, Room, Turn, Turns};
