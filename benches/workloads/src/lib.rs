//! The workloads and the code that measures them, the same for every way.
//!
//! The `cuda-async` package uses this one too, so it must not depend on `cuda-await` or `cudarc`.

pub mod bridge;
pub mod child;
pub mod durations;
pub mod launches;
pub mod meter;
pub mod neighbours;
pub mod requests;
pub mod row;
pub mod runtime;
pub mod way;
pub mod workload;
