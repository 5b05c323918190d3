//! The boundary to the device: one thin trait, on CUDA and on a simulated device.
//!
//! All policy and checking sits above it, so tests on the simulator run the code that ships.

mod binding;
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

use std::any::Any;
use std::ffi::CStr;
use std::sync::LazyLock;
use std::time::Duration;

pub(crate) use binding::{Bound, CaptureMode, RelaxedCapture, Saved};
pub(crate) use command::{Command, Operation, Route};
pub(crate) use foreign::{EventKeeper, Foreign, Handle};
pub use foreign::{ForeignStream, Signal};
pub(crate) use handles::{
    Capture, Chain, Context, Event, EventRef, Graph, GreenContext, Library, Module, Node, Stream,
    StreamRef,
};
pub(crate) use image::{Compiled, Image, Program, canonical_name, mangled_prefix, source_text};
pub(crate) use launch::{
    Arguments, Capabilities, Extent, Function, Param, Params, Pitched, Span, TypeTag,
};
pub use launch::{Dim, LaunchConfig};
use occupancy::{Occupancy, OccupancyCache};
pub(crate) use variables::DeclaredVariables;

use crate::error::code::NOT_READY;
use crate::{Error, Result};

/// An address in the space that the host and the device share.
pub(crate) type Address = u64;

/// The most bytes of an element that one fill command carries.
pub(crate) const FILL_BYTES: usize = 1024;

/// The bytes that a pool has from the system, and those of them that are not allocated.
#[derive(Clone, Copy, Default)]
pub(crate) struct PoolSize {
    pub(crate) reserved: usize,
    pub(crate) cached: usize,
}

/// The kernels of a module whose code is not yet on the device.
#[derive(Default)]
pub(crate) struct UnreadyKernels {
    handles: Vec<usize>,
    /// Kernels of one module mostly share their answers about occupancy.
    occupancies: OccupancyCache,
}

impl UnreadyKernels {
    pub(crate) fn is_empty(&self) -> bool {
        self.handles.is_empty()
    }
}

/// The driver has this many, unless `CUDA_DEVICE_MAX_CONNECTIONS` is set.
pub(crate) const DEFAULT_HARDWARE_QUEUES: usize = 8;

/// Makes the part of a call that *stalls*, if it has one.
pub(crate) type Stalling<'a> = &'a mut dyn FnMut(&mut dyn FnMut());

/// One context of a device.
///
/// Calls are made under [`Bound`], except `query` and `probe`, for which [`RelaxedCapture`] is
/// enough. Those that are `unsafe` have one contract: all memory and code that they name stays
/// valid until the device has finished with it.
///
/// A call marked *blocks* may wait for the device, and is made only on our own threads, inside
/// [`Driver::background`]. One marked *stalls* also holds the driver's lock meanwhile, which stops
/// every thread that launches, so it is made in an exclusive section.
pub(crate) trait Driver: Any + Send + Sync {
    fn name(&self) -> &str;
    /// The device's number, if it is a real one.
    #[cfg(feature = "metrics")]
    fn ordinal(&self) -> Option<usize>;
    fn capabilities(&self) -> Capabilities;
    fn context(&self) -> Context;
    /// Drivers of one family can wait for each other's events.
    fn family(&self) -> usize;

    /// How many streams can have a backlog before all others wait behind them.
    fn hardware_queues(&self) -> usize {
        DEFAULT_HARDWARE_QUEUES
    }

    /// Whether each launch waits for its kernel, as it does for debugging.
    fn launches_block(&self) -> bool {
        static BLOCK: LazyLock<bool> = LazyLock::new(|| {
            let setting = std::env::var("CUDA_LAUNCH_BLOCKING").unwrap_or_default();
            setting.trim().parse().is_ok_and(|number: i64| number != 0)
        });
        *BLOCK
    }

    /// Makes `context` current on this thread, and returns the one that was.
    fn swap_context(&self, context: Context) -> Result<Context>;
    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode;
    /// Runs `calls` for one of our own threads. Never returns once the process is exiting.
    fn background(&self, calls: &mut dyn FnMut());
    /// Announces that one of our threads has been given something to do. The simulator keeps a
    /// paused clock still until it is done.
    fn handed_off(&self) {}
    /// Keeps the context for good, because work may still be running in it.
    fn abandon(&self) {}
    /// Fails if the context is dead.
    fn probe(&self) -> Result<()>;

    /// *Stalls.*
    fn create_stream(&self, high_priority: bool) -> Result<Stream>;
    /// *Stalls.*
    fn create_green_stream(&self, green: &GreenContext, high_priority: bool) -> Result<Stream>;
    fn destroy_stream(&self, stream: Stream) -> Result<()>;
    /// A number that no other stream ever has. The stream is not being captured.
    fn stream_id(&self, stream: StreamRef<'_>) -> Result<u64>;
    fn priority(&self, stream: StreamRef<'_>) -> Result<i32>;
    fn is_capturing(&self, stream: StreamRef<'_>) -> Result<bool>;
    /// Whether all of its work has ended. The stream is not being captured.
    fn query_stream(&self, stream: StreamRef<'_>) -> Result<bool>;
    /// *Blocks.*
    fn synchronize(&self, stream: StreamRef<'_>) -> Result<()>;

    /// How many multiprocessors can be split off `whole`, or off the device, in ascending order.
    fn split_sizes(&self, whole: Option<&GreenContext>) -> Result<Vec<u32>>;
    /// Gives one of those sizes, and the rest. *Stalls.*
    fn split(&self, whole: Option<&GreenContext>, size: u32) -> Result<[GreenContext; 2]>;
    /// Its streams and graphs have been destroyed. *Stalls.*
    fn destroy_green(&self, green: GreenContext) -> Result<()>;

    fn create_event(&self, timed: bool) -> Result<Event>;
    fn destroy_event(&self, event: Event) -> Result<()>;
    fn record(&self, event: &Event, stream: StreamRef<'_>) -> Result<()>;
    fn wait(&self, stream: StreamRef<'_>, event: EventRef<'_>) -> Result<()>;
    fn query(&self, event: &Event) -> Result<bool>;
    /// Asks about an event of other code's, which is not part of a capture.
    fn query_foreign(&self, event: EventRef<'_>) -> Result<bool> {
        self.query(&Event(event.0, handles::EventOwner::Ours))
    }
    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration>;

    /// Makes `allocate` and `free` stream-ordered. Not every device can.
    fn create_pool(&self) -> Result<()>;
    /// The most bytes that `allocate` could give: those that are free, or cached in a pool.
    fn available_memory(&self) -> Result<usize>;
    fn pool_size(&self) -> Result<PoolSize>;
    /// Lets the device of `peer` copy the pool's memory directly, if that proves to work. *Blocks.*
    fn admit_peer(&self, peer: &dyn Driver) -> Result<()>;
    fn allocate(&self, bytes: usize, stream: StreamRef<'_>) -> Result<Address>;
    /// *Stalls* if there is no pool.
    unsafe fn free(&self, address: Address, stream: StreamRef<'_>) -> Result<()>;
    /// Returns cached memory to the system until the pool has about `bytes` in all, as far as the
    /// host has synchronized with its frees. *Blocks.*
    fn trim(&self, bytes: usize) -> Result<()>;
    fn is_device_memory(&self, address: Address) -> Result<bool>;
    /// Whether `range` lies in one allocation of pinned memory, which kernels reach at the same addresses.
    fn is_pinned_memory(&self, range: std::ops::Range<Address>) -> Result<bool>;
    /// Gives memory that starts on a page. *Blocks.*
    fn allocate_pinned(&self, bytes: usize, stalling: Stalling<'_>) -> Result<Address>;
    /// The same for a few MiB, on any thread. It waits for no work.
    fn allocate_pinned_inline(&self, bytes: usize) -> Result<Address> {
        self.allocate_pinned(bytes, &mut |call| call())
    }
    /// *Blocks.*
    unsafe fn free_pinned(
        &self,
        start: Address,
        bytes: usize,
        stalling: Stalling<'_>,
    ) -> Result<()>;

    /// Puts one command on a stream by itself.
    unsafe fn issue(&self, command: Command<'_>, stream: StreamRef<'_>) -> Result<()>;
    /// Copies device memory of any contexts.
    unsafe fn copy_peer(
        &self,
        to: (Extent, Context),
        from: (Extent, Context),
        on: StreamRef<'_>,
    ) -> Result<()>;
    /// Compiles CUDA C to an image. *Blocks.*
    fn compile(&self, program: &Program) -> Result<Compiled>;
    fn declared_variables(&self, image: &Image) -> DeclaredVariables {
        DeclaredVariables::of(image)
    }
    /// Compiles any PTX in an image, so that it then loads at once. *Blocks.*
    fn assemble(&self, image: Image) -> Result<Library>;
    /// Frees a library that was never loaded.
    fn discard(&self, library: Library) -> Result<()>;
    /// *Stalls.*
    fn load(&self, library: Library) -> Result<Module>;
    /// *Blocks*, and makes some calls of other threads wait too.
    fn unload(&self, module: Module) -> Result<()>;
    /// Lists a module's kernels, if this driver can tell them.
    fn list_kernels(&self, module: &Module) -> Result<Option<UnreadyKernels>>;
    /// Sends the next kernel's code to the device, and returns it with its name. Later launches of all
    /// streams wait for that copy, which itself waits behind kernels that fill the device. So this counts
    /// as a call that *stalls*.
    fn ready_next(
        &self,
        module: &Module,
        kernels: &mut UnreadyKernels,
    ) -> Result<Option<(String, Function)>>;
    /// Readies one kernel of a module whose kernels cannot be listed.
    fn function(&self, module: &Module, name: &CStr) -> Result<Function>;
    /// *Stalls.*
    fn variable(&self, module: &Module, name: &CStr) -> Result<Extent>;
    /// What to launch in place of the library call `name`, unless the device is real.
    fn stand_in(&self, _name: &str) -> Option<Function> {
        None
    }
    /// The stack that each thread on the device has, in bytes.
    fn stack_size(&self) -> Result<usize>;
    /// *Stalls.*
    fn set_stack_size(&self, bytes: usize) -> Result<()>;
    /// Makes a chain whose nodes do nothing. *Stalls* if the driver's store of graphs has to grow.
    fn create_chain(&self, nodes: usize, green: Option<&GreenContext>) -> Result<Chain>;
    /// Sets what a node does in later launches: a command that `fits_in_node`, or nothing.
    fn patch(&self, chain: &mut Chain, node: usize, command: Option<Command<'_>>) -> Result<()>;
    /// Sets whether later launches run a node.
    fn enable_node(&self, chain: &mut Chain, node: usize, is_enabled: bool) -> Result<()>;
    unsafe fn launch_chain(&self, chain: &mut Chain, stream: StreamRef<'_>) -> Result<()>;
    fn destroy_chain(&self, chain: Chain) -> Result<()>;

    fn begin_capture(&self, stream: StreamRef<'_>) -> Result<()>;
    /// The command that was captured last on `stream`.
    fn last_captured(&self, stream: StreamRef<'_>) -> Result<Node>;
    fn end_capture(&self, stream: StreamRef<'_>) -> Result<Capture>;
    /// The host memory that a capture's copies and memsets use, whoever enqueued them.
    fn captured_host_memory(&self, capture: &Capture) -> Result<Vec<Extent>>;
    /// How many nodes it has, unless instantiating it also allocates memory for them.
    fn count_nodes(&self, capture: &Capture) -> Result<Option<usize>>;
    fn destroy_capture(&self, capture: Capture) -> Result<()>;
    /// Runs `drop_value`, and clears any error that cudarc's destructors store meanwhile for the
    /// program's next call.
    fn without_stored_errors(&self, drop_value: &mut dyn FnMut()) {
        drop_value();
    }
    /// Makes a graph, and sends it to the device so that its first launch need not. *Stalls* if the
    /// driver's store of graphs has to grow.
    fn instantiate(&self, capture: &Capture) -> Result<Graph>;
    /// The driver forbids calls on one graph that overlap, hence `&mut`.
    unsafe fn launch_graph(&self, graph: &mut Graph, stream: StreamRef<'_>) -> Result<()>;
    /// Sets whether later launches run a copy or a kernel. Its capture has not been destroyed.
    unsafe fn enable(&self, graph: &mut Graph, node: Node, is_enabled: bool) -> Result<()>;
    fn destroy_graph(&self, graph: Graph) -> Result<()>;

    /// Makes the id of a new communicator. *Blocks.*
    #[cfg(feature = "nccl")]
    fn communicator_id(&self) -> Result<nccl::IdBytes>;
    /// Opens NCCL's library. *Blocks.*
    #[cfg(feature = "nccl")]
    fn open_nccl(&self) -> Result<()> {
        Ok(())
    }
    /// Has NCCL load its kernels, as its first join otherwise would. *Stalls.*
    #[cfg(feature = "nccl")]
    fn load_nccl(&self) -> Result<()>;
    /// Starts to join a communicator, which has succeeded once the rank is ready. *Blocks.*
    #[cfg(feature = "nccl")]
    fn join(&self, id: &nccl::IdBytes, rank: usize, ranks: usize) -> Result<Box<dyn nccl::Rank>>;
}

impl dyn Driver {
    pub(crate) fn downcast<D: Driver>(&self) -> Option<&D> {
        (self as &dyn Any).downcast_ref()
    }

    /// Runs `calls` on one of our own threads, with the context bound. If binding fails, the
    /// calls still run and report their own errors.
    pub(crate) fn in_background<T>(&self, calls: impl FnOnce() -> T) -> T {
        let mut calls = Some(calls);
        let mut result = None;
        self.background(&mut || {
            let _bound = Bound::new(self);
            result = calls.take().map(|calls| calls());
        });
        result.expect("the driver runs the calls")
    }

    /// Makes `waiter` wait for all that is now enqueued on `stream`, which is of this context.
    pub(crate) fn order(&self, stream: StreamRef<'_>, waiter: StreamRef<'_>) -> Result<()> {
        let event = self.create_event(false)?;
        let recorded = self.record(&event, stream);
        let ordered = recorded.and_then(|()| self.wait(waiter, event.borrow()));
        // The driver keeps what the wait needs of the event.
        ordered.and(self.destroy_event(event))
    }

    /// Fails if `stream` is being captured, as anything recorded on it would join the graph.
    pub(crate) fn refuse_capturing(&self, stream: StreamRef<'_>) -> Result<()> {
        if self.is_capturing(stream)? {
            return Err(Error::invalid(
                "the work is being captured into a graph, so it is not running; \
                 end the capture first",
            ));
        }
        Ok(())
    }

    /// Fails unless this driver can wait for the events of `family`.
    pub(crate) fn require_family(&self, family: usize) -> Result<()> {
        if family == self.family() {
            return Ok(());
        }
        let message = "work cannot be ordered between a simulator and anything outside it";
        Err(Error::invalid(message))
    }
}

/// Reads the answer to an event query. Only "not ready" means pending.
fn query_outcome(code: u32) -> Result<bool> {
    match code {
        0 => Ok(true),
        NOT_READY => Ok(false),
        _ => Err(Error::driver("cuEventQuery", code)),
    }
}
