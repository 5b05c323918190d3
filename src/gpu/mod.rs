//! The handle to one context, and all that is done with it as a whole.

// Declared first, so that the reference lists the basic methods of `Gpu` before the others.
mod handle;

mod adopt;
mod builder;
mod channel;
mod exclusive;
mod foreign;
mod health;
mod host;
mod load;
mod memory;
#[cfg(feature = "metrics")]
mod metrics;
mod partition;
mod stats;
mod when;

pub use builder::GpuBuilder;
pub use handle::Gpu;
pub use health::ShutdownReport;
pub use memory::DeviceMemory;
pub use partition::Partition;
pub use stats::Stats;
