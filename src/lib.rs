//! Await CUDA work from async Rust.
//!
//! Open a [`Gpu`], make a [`Queue`], and give it a closure. The closure enqueues work through its
//! [`Submission`] and returns a [payload](Deliver), which `.await` hands over once the device is
//! done. No worker waits for the GPU, and any future may be dropped at any time.
//!
//! ```
//! use cuda_await::{Gpu, sim::Simulator};
//!
//! # #[tokio::main] async fn main() -> cuda_await::Result<()> {
//! let gpu = Gpu::simulated(&Simulator::new()).await?; // Or `Gpu::open(0)`.
//! let queue = gpu.queue().await?;
//!
//! let values = queue.run(|s| {
//!     let mut x = s.upload(&[1, 2, 3])?;
//!     s.fill(&mut x.slice_mut(..1)?, 9)?;
//!     s.download_vec(&x)
//! });
//! assert_eq!(values.await?, [9, 2, 3]);
//! # Ok(()) }
//! ```
//!
//! | To | See |
//! |---|---|
//! | launch a kernel | [`Gpu::load`], [`Gpu::compile`], [`Submission::launch`] |
//! | await what cudarc, cuBLAS or candle launched | [`Gpu::adopt`], [`Gpu::when`], [`Queue::offload`] |
//! | hear from a running kernel, or stop it | [`Gpu::channel`], [`Submission::stop_token`] |
//! | order work on the device | [`Submission::chain`], [`Fence`], [`Graph`] |
//! | share the device | [`Priority`], [`Gpu::memory_budget`], [`Gpu::partition`] |
//! | run a service | [`Gpu::check_health`], [`Gpu::stats`], [`Gpu::shutdown`] |
//! | test without a GPU | [`sim`] |
//!
//! The feature `bytes` adds `HostBuffer::into_bytes`, `half` makes `f16` and `bf16` usable as
//! arguments and elements, `metrics` adds `Gpu::publish_metrics`, and `nccl` adds collectives.

mod admission;
mod channel;
mod driver;
mod encode;
mod error;
mod future;
mod gpu;
mod interop;
mod kernel;
mod memory;
#[cfg(all(test, loom_models))]
mod models;
#[cfg(feature = "nccl")]
pub mod nccl;
mod queue;
mod runtime;
pub mod sim;
mod sync;
mod timeline;
mod track;
mod wait;

pub use {bytemuck, cudarc};

pub use channel::{Receiver, Sender};
pub use driver::{Dim, ForeignStream, LaunchConfig, Signal};
pub use encode::Rows;
pub use error::{Error, ErrorKind, Refused, Result};
pub use future::{
    Deliver, Download, Fence, GpuFuture, Owned, RawBox, RawMut, RawRef, StopHandle, Timing,
};
pub use gpu::{DeviceMemory, Gpu, GpuBuilder, Partition, ShutdownReport, Stats};
pub use interop::{
    CallArg, CallArgs, DeviceMut, DeviceRef, Library, LibraryRef, RawEvent, RawStream,
};
pub use kernel::{Arg, Args, ByValue, DynArgs, Kernel, Module};
pub use memory::{
    BudgetStats, DeviceBuffer, Grant, HostBuffer, Lengths, MemoryBudget, Slot, Source, Target,
    View, ViewMut,
};
pub use queue::{
    DownloadVec, Graph, Offload, Queue, QueueBuilder, Run, StopToken, Submission, Submit, Upload,
};
pub use runtime::Priority;
pub use timeline::QueueStats;
pub use wait::WaitPolicy;

/// Compiles and runs the manual's examples.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/guide.md")]
    mod guide {}
    #[doc = include_str!("../docs/interop.md")]
    mod interop {}
    #[doc = include_str!("../docs/guarantees.md")]
    mod guarantees {}
}
