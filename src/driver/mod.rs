//! The boundary between the crate and the device.
//!
//! The rest of the crate reaches the device through a `dyn` [`Driver`], which stands for one CUDA
//! context. The trait is thin: most of its methods are one driver call each. Scheduling, ordering
//! and checking all sit above it, so a test on the simulator runs the same code as a program on a
//! GPU.
//!
//! | Module | What it has |
//! |---|---|
//! | [`calls`] | The trait, in groups of calls, and the rules for making them. Start here. |
//! | [`cuda`] | The implementation on NVIDIA's driver. |
//! | [`sim`] | The implementation on a simulated device. |
//! | [`binding`] | Guards that make the context current on a thread. |
//! | [`handles`], [`foreign`] | Streams, events and other objects: the crate's own, and other code's. |
//! | [`command`], [`launch`] | What goes on a stream: launches with their arguments, copies and fills. |
//! | [`image`], [`variables`], [`occupancy`] | What is known of code before and after it is loaded. |
//! | [`mod@format`] | The memory layout that the host shares with running kernels. |
//! | `nccl` | One rank of a communicator, which both implementations also provide. |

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

pub(crate) use binding::{Bound, CaptureMode, RelaxedCapture, SavedBinding};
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
