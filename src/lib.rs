//! Await CUDA work from async Rust.

mod driver;
mod error;
mod future;
mod gpu;
mod kernel;
mod memory;
mod poller;
mod queue;
pub mod sim;
mod sync;

pub use cudarc;

pub use driver::{Dim, ForeignStream, LaunchConfig, RawEvent, RawStream, Signal};
pub use error::{Error, ErrorKind, Refused, Result};
pub use future::{Deliver, Download, Fence, GpuFuture, Owned, RawBox, RawMut, RawRef, Timing};
pub use gpu::{Builder, Gpu, ShutdownReport, Stats};
pub use kernel::{Arg, Args, ByValue, Kernel, Module};
pub use memory::{DeviceBuffer, HostBuffer, Lengths, Slot, Source, Target, View, ViewMut};
pub use poller::WaitPolicy;
pub use queue::{
    DeviceMut, DeviceRef, Graph, Offload, Priority, Queue, QueueBuilder, Run, Submission, Submit,
};
