//! The handle to one context, and all that is done with it as a whole.

mod builder;
mod foreign;
mod handle;
mod health;
mod stats;
mod when;

pub use builder::GpuBuilder;
pub use handle::Gpu;
pub use health::ShutdownReport;
pub use stats::Stats;
