//! [`Gpu`], the handle to one CUDA context, and everything that is done with the context as a
//! whole.
//!
//! `builder` opens a device and starts the engine, which is the driver, health state and background
//! threads that all parts of a `Gpu` share. `handle` defines the `Gpu` that owns those parts. Each
//! other file adds the methods for one job, and most only pass the call on to a lower layer.
//!
//! | File | Job |
//! |---|---|
//! | `load` | Compiling and loading modules. |
//! | `host`, `adopt`, `memory` | Pinned buffers, memory that other code owns, budgets and trimming. |
//! | `channel` | Opening channels from kernels. |
//! | `when`, `foreign` | Awaiting other code's streams and events, and the machinery for it. |
//! | `exclusive` | Running other code's blocking driver calls while the device is idle. |
//! | `partition` | Splitting the device's multiprocessors. |
//! | `health` | Finding faults, and shutting down. |
//! | `stats`, `metrics` | Counters, and publishing them. |

// Declared first, so that the reference lists the basic methods of `Gpu` before the others.
mod handle;
mod host;
mod load;

mod adopt;
mod builder;
mod channel;
mod exclusive;
mod foreign;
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
