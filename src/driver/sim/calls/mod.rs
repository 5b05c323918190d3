//! The [`Driver`] trait on the simulated device, with one file for each group of calls.
//!
//! Most methods go through [`Simulated::call`] or [`Simulated::on_stream`], under the name of the
//! CUDA function that they stand for. Tests count calls and inject failures by those names. A bare
//! number in an error is the `CUresult` that a real driver would give.

mod chains;
mod code;
mod collectives;
mod context;
mod events;
mod graphs;
mod memory;
mod partitions;
mod streams;

use super::context::Simulated;
use crate::driver::Driver;

impl Driver for Simulated {}
