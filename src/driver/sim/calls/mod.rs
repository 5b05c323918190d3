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

use super::context::Simulated;
use crate::driver::Driver;

impl Driver for Simulated {}
