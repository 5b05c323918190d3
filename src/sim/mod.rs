#![doc = include_str!(concat!(env!("OUT_DIR"), "/testing.md"))]

// The device itself is in `driver/sim`. This folder is its public face: `simulator` has the test's
// controls, `twin` and `running` what a host twin sees of its launch, `foreign` the stand-ins for
// other code's streams and events, and `ranks` the ways to lose an NCCL peer.

mod foreign;
#[cfg(feature = "nccl")]
mod ranks;
mod running;
mod simulator;
mod twin;

pub use foreign::{Event, Stream};
pub use simulator::{Hold, Launched, Simulator};
pub use twin::Launch;
