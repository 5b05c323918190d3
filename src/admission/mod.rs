//! Waiting, as a future, for what is scarce: a queue's turn, room for commands, or pinned memory.

mod device;
mod line;
mod room;

pub(crate) use device::DeviceRoom;
pub(crate) use line::{Line, Supply, Waiter};
pub(crate) use room::{Charge, MOST_PLACES, Room, Turn, Turns};
