//! The [`Driver`] trait on CUDA, with one file for each group of calls.
//!
//! What each call promises is documented with its trait, in `driver/calls/`.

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

/// Makes a driver call whose only pointers are handles and references to locals. Such a call is
/// safe, because the types in `driver/handles.rs` keep their objects alive.
macro_rules! safe_call {
    ($($call:tt)*) => {
        // SAFETY: every handle is owned or borrowed, and every other pointer is to a local.
        unsafe { $crate::driver::cuda::status::call!($($call)*) }
    };
}
use safe_call;
