#![doc = include_str!(concat!(env!("OUT_DIR"), "/testing.md"))]

mod foreign;
#[cfg(feature = "nccl")]
mod ranks;
mod running;
mod simulator;
mod twin;

pub use foreign::{Event, Stream};
pub use simulator::{Hold, Launched, Simulator};
pub use twin::Launch;
