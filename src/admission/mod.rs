//! Waiting, as a future, for what is scarce: a queue's turn, room for commands, or memory.

mod budget;
mod device;
mod hardware;
mod line;
mod room;

pub(crate) use budget::{Account, Budget, Payment};
pub(crate) use device::{DeviceRoom, PAUSE_PATIENCE, Pause};
pub(crate) use line::{Line, Supply, Waiter};
pub(crate) use room::{Charge, Closed, MOST_PLACES, Room, Turn, Turns};
