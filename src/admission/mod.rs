//! Waiting, as a future, for what is scarce: the right to open a closure, or memory.
//!
//! Waiters for one thing stand in a [`Line`], which wakes them in a fair order. Each queue has a line
//! for its [`Turn`], and the first waiter in it asks the context's [`Gate`] whether it may go. Memory
//! has lines of its own, such as a [`Budget`]'s.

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
