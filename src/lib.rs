//! Await CUDA work from async Rust.
//!
//! Tasks wait for the GPU and workers do not, and any future may be dropped at any time. Here is a
//! whole request, from a slice to a `Vec`:
//!
//! ```
//! use cuda_await::{Gpu, LaunchConfig, sim::Simulator};
//!
//! const SOURCE: &str = r#"extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }"#;
//!
//! #[tokio::main]
//! async fn main() -> cuda_await::Result<()> {
//!     // With a GPU, this is just `Gpu::open(0).await?`.
//!     let simulator = Simulator::new();
//!     simulator.kernel("twice", |launch| {
//!         launch.slice_mut::<f32>(0)?.iter_mut().for_each(|x| *x *= 2.0);
//!         Ok(())
//!     });
//!     let gpu = Gpu::simulated(&simulator).await?;
//!
//!     let twice = gpu.compile(SOURCE).await?.kernel("twice")?;
//!     let queue = gpu.queue().await?;
//!     let doubled = queue.run(|s| {
//!         let mut x = s.upload(&[1.0_f32, 2.0, 3.0])?;
//!         // SAFETY: the kernel takes one `float *`, and there is one thread for each value.
//!         unsafe { s.launch(&twice, LaunchConfig::new(1, 3), (&mut x,)) }?;
//!         s.download_vec(&x)
//!     });
//!     assert_eq!(doubled.await?, [2.0, 4.0, 6.0]);
//!     Ok(())
//! }
//! ```
//!
//! # Five ideas
//!
//! **1. A closure enqueues, and `.await` waits.** A [`Gpu`] is a CUDA context, and a [`Queue`] is a
//! stream. [`Queue::run`] gives your closure a [`Submission`], whose calls only enqueue and take
//! microseconds. The closure runs on your task, so it may borrow, and must not block. Put a whole
//! request in one closure: once a queue has seen a few like it, it issues them as one CUDA graph.
//!
//! **2. What the closure returns is a payload.** `.await` turns it into the result once the device is
//! done: [`download_vec`](Submission::download_vec) into a `Vec`, a [`Slot`] into its value, and a
//! tuple into a tuple. So nothing can be read too early. [`Deliver`] lists all payloads.
//!
//! **3. Buffers order their own use.** A command gets a buffer as `&x` to read it, or as `&mut x` to
//! write it. From that the crate makes one queue wait for another on the device, with no events of
//! yours. A [`DeviceBuffer`] is on the device, and a [`HostBuffer`] is pinned memory on the host.
//!
//! **4. The work holds what it uses, and the future does not.** So a timeout, a `select!` or an aborted
//! task frees nothing early. Work that was enqueued runs to its end, unless its kernel checks a
//! [stop token](Submission::stop_token).
//!
//! **5. Where CUDA would block a thread, your task waits instead.** Each queue has *room* for so many
//! commands, and `run` waits for it, while [`Queue::try_submit`] fails at once. Compiling, growing
//! memory and making a [library's handle](Library) are futures too. Other code that blocks goes in
//! [`Queue::offload`].
//!
//! # Where to go next
//!
//! The [guide](manual::guide) goes from this request to a service that shares its GPU. It is part of
//! the [manual].
//!
//! | To | See |
//! |---|---|
//! | launch a kernel | [`Gpu::load`], [`Gpu::compile`], [`Submission::launch`] |
//! | call cuBLAS, cuFFT, cuRAND or cuDNN | [`Queue::library`], [`Submission::call`], [libraries](manual::libraries) |
//! | await what cudarc or candle launched | [`Gpu::adopt`], [`Gpu::when`], [interop](manual::interop) |
//! | hear from a running kernel, or stop it | [`Gpu::channel`], [`Submission::stop_token`] |
//! | order work on the device | [`Submission::chain`], [`Fence`], [`Graph`] |
//! | share the device | [`Priority`], [`Gpu::memory_budget`], [`Gpu::partition`] |
//! | run a service | [`Gpu::check_health`], [`Gpu::stats`], [`Gpu::shutdown`] |
//! | test without a GPU | [`sim`] |
//!
//! # Features
//!
//! None is on by default. The crate builds with no CUDA toolkit, and loads the driver at run time.
//!
//! | Feature | Adds |
//! |---|---|
//! | `bytes` | `HostBuffer::into_bytes` |
//! | `half` | `f16` and `bf16` as arguments and elements |
//! | `metrics` | `Gpu::publish_metrics` |
//! | `nccl` | the module `nccl`, with collectives |

mod admission;
mod channel;
mod driver;
mod encode;
mod error;
mod future;
mod gpu;
mod interop;
mod kernel;
#[cfg(any(doc, doctest))]
pub mod manual;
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
