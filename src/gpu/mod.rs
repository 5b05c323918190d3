//! The handle to one context, and all that is done with it as a whole.

mod builder;
mod exclusive;
mod foreign;
mod handle;
mod health;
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
