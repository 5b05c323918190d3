//! x

mod chains;
mod code;
mod collectives;
mod context;
mod events;
mod graphs;
mod memory;
mod partitions;
mod streams;

use super::context::Cuda;
use crate::driver::Driver;

impl Driver for Cuda {}

/// A call whose only pointers are live handles and references. The types in `handles` keep the
/// former live.
macro_rules! safe_call {
    ($($call:tt)*) => {
        // SAFETY: every handle is owned or borrowed, and every other pointer is to a local.
        unsafe { $crate::driver::cuda::status::call!($($call)*) }
    };
}
use safe_call;
