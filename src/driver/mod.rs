//! The boundary to the device: one thin trait, on CUDA and on a simulated device.
//!
//! All policy and checking sits above it, so tests on the simulator run the code that ships.

mod binding;
mod calls;
mod command;
pub(crate) mod cuda;
mod foreign;
pub(crate) mod format;
mod handles;
mod image;
mod launch;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
mod occupancy;
pub(crate) mod sim;
mod variables;

pub(crate) use binding::{Bound, CaptureMode, RelaxedCapture, Saved};
use calls::query_outcome;
pub(crate) use calls::{
    ChainCalls, CodeCalls, CollectiveCalls, ContextCalls, DEFAULT_HARDWARE_QUEUES, Driver,
    EventCalls, GraphCalls, MemoryCalls, PartitionCalls, PoolSize, Stalling, StreamCalls,
    UnreadyKernels,
};
pub(crate) use command::{Command, FILL_BYTES, Operation, Route};
pub(crate) use foreign::{EventKeeper, Foreign, Handle};
pub use foreign::{ForeignStream, Signal};
pub(crate) use handles::{
    Address, Capture, Chain, Context, Event, EventRef, Graph, GreenContext, Library, Module, Node,
    Stream, StreamRef,
};
pub(crate) use image::{Compiled, Image, Program, canonical_name, mangled_prefix, source_text};
pub(crate) use launch::{
    Arguments, Capabilities, Extent, Function, Param, Params, Pitched, Span, TypeTag,
};
pub use launch::{Dim, LaunchConfig};
use occupancy::{Occupancy, OccupancyCache};
pub(crate) use variables::DeclaredVariables;
