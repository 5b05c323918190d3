//! The driver trait, call for call.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cudarc::driver::sys;

use super::exit::{self, Call};
use super::pool::Pools;
use super::{Cuda, call, chain, context, graph, launch, module, nvrtc};
use crate::driver::handles::EventOwner;
#[cfg(feature = "nccl")]
use crate::driver::nccl::{IdBytes, Rank};
use crate::driver::{
    Address, Capabilities, Capture, CaptureMode, Chain, Command, Compiled, Context,
    DEFAULT_HARDWARE_QUEUES, Driver, Event, EventRef, Extent, Function, Graph, GreenContext, Image,
    Library, Module, Node, OccupancyCache, PoolSize, Program, Stalling, Stream, StreamRef,
    UnreadyKernels, query_outcome,
};
use crate::error::code::{INVALID_HANDLE, NOT_SUPPORTED};
use crate::{Error, Result};

/// A call whose only pointers are live handles and references. The types in `handles` keep the
/// former live.
macro_rules! safe_call {
    ($($call:tt)*) => {
        // SAFETY: every handle is owned or borrowed, and every other pointer is to a local.
        unsafe { call!($($call)*) }
    };
}

const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;

/// The driver clamps this to the device's range, in which lower is more urgent.
fn stream_priority(is_high: bool) -> i32 {
    if is_high { -100 } else { 0 }
}

impl Driver for Cuda {
    fn name(&self) -> &str {
        &self.name
    }

    fn hardware_queues(&self) -> usize {
        let setting = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or_default();
        let number = setting.trim().parse().unwrap_or(DEFAULT_HARDWARE_QUEUES);
        number.clamp(1, 32)
    }

    #[cfg(feature = "metrics")]
    fn ordinal(&self) -> Option<usize> {
        Some(self.cudarc().ordinal())
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn context(&self) -> Context {
        Context(self.cudarc().cu_ctx() as usize)
    }

    fn family(&self) -> usize {
        0
    }

    fn swap_context(&self, context: Context) -> Result<Context> {
        let mut current = ptr::null_mut();
        safe_call!(cuCtxGetCurrent(&mut current))?;
        if current as usize != context.0 {
            // SAFETY: the context is ours, none, or the one that was current on this thread.
            unsafe { call!(cuCtxSetCurrent(context.0 as _)) }?;
        }
        Ok(Context(current as usize))
    }

    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        context::swap_capture_mode(mode)
    }

    fn background(&self, calls: &mut dyn FnMut()) {
        exit::during(Call::Plain, calls);
    }

    fn abandon(&self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }

    fn probe(&self) -> Result<()> {
        self.query(&self.own().probe).map(drop)
    }

    fn create_stream(&self, high_priority: bool) -> Result<Stream> {
        let mut raw = ptr::null_mut();
        let priority = stream_priority(high_priority);
        safe_call!(cuStreamCreateWithPriority(&mut raw, NON_BLOCKING, priority))?;
        Ok(self.own_stream(raw, None))
    }

    fn create_green_stream(&self, green: &GreenContext, high_priority: bool) -> Result<Stream> {
        let priority = stream_priority(high_priority);
        let raw = self.green()?.create_stream(green, NON_BLOCKING, priority)?;
        Ok(self.own_stream(raw, Some(green.raw)))
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.reap_streams(Some(stream))
    }

    fn stream_id(&self, stream: StreamRef<'_>) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the stream is borrowed.
        unsafe { super::bindings::stream_id(stream.0 as _, &mut id) }.map(|()| id)
    }

    fn priority(&self, stream: StreamRef<'_>) -> Result<i32> {
        let mut priority = 0;
        safe_call!(cuStreamGetPriority(stream.0 as _, &mut priority)).map(|()| priority)
    }

    fn is_capturing(&self, stream: StreamRef<'_>) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        safe_call!(cuStreamIsCapturing(stream.0 as _, &mut status)).map(|()| status != none)
    }

    fn query_stream(&self, stream: StreamRef<'_>) -> Result<bool> {
        // SAFETY: the stream is borrowed.
        query_outcome(unsafe { sys::cuStreamQuery(stream.0 as _) } as u32)
    }

    fn synchronize(&self, stream: StreamRef<'_>) -> Result<()> {
        safe_call!(cuStreamSynchronize(stream.0 as _))
    }

    fn split_sizes(&self, whole: Option<&GreenContext>) -> Result<Vec<u32>> {
        self.green()?.split_sizes(whole)
    }

    fn split(&self, whole: Option<&GreenContext>, size: u32) -> Result<[GreenContext; 2]> {
        self.green()?.split(whole, size)
    }

    fn destroy_green(&self, green: GreenContext) -> Result<()> {
        self.reap_streams(None)?;
        // Other code may use its stream at any time, so the context is then leaked.
        match self.has_lent_stream(&green) {
            true => Ok(()),
            false => self.green()?.destroy(green),
        }
    }

    fn create_event(&self, timed: bool) -> Result<Event> {
        let mut raw = ptr::null_mut();
        let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        safe_call!(cuEventCreate(&mut raw, if timed { 0 } else { untimed }))?;
        Ok(Event(raw as usize, EventOwner::Ours))
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        match event.1 {
            EventOwner::Ours => safe_call!(cuEventDestroy_v2(event.0 as _)),
            _ => Ok(()),
        }
    }

    fn record(&self, event: &Event, stream: StreamRef<'_>) -> Result<()> {
        safe_call!(cuEventRecord(event.0 as _, stream.0 as _))
    }

    fn wait(&self, stream: StreamRef<'_>, event: EventRef<'_>) -> Result<()> {
        safe_call!(cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    fn query(&self, event: &Event) -> Result<bool> {
        // A query says "done" of an event that was never recorded, but timing it is an error.
        let is_unrecorded = |error: Error| error.driver_code() == Some(INVALID_HANDLE);
        let awaits_record = matches!(event.1, EventOwner::Recorder { .. });
        if awaits_record && self.elapsed(event, event).is_err_and(is_unrecorded) {
            return Ok(false);
        }
        // SAFETY: the event is borrowed.
        query_outcome(unsafe { sys::cuEventQuery(event.0 as _) } as u32)
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        let mut millis = 0.0;
        let code = self.optional.elapsed.map_or(NOT_SUPPORTED, |elapsed| {
            // SAFETY: the events are borrowed.
            unsafe { elapsed(&mut millis, start.0 as _, end.0 as _) }
        });
        // A query may expect this to fail, so the driver's log is not read.
        if code != 0 {
            return Err(Error::driver("cuEventElapsedTime", code));
        }
        Ok(Duration::try_from_secs_f32(millis / 1000.0).unwrap_or_default())
    }

    fn create_pool(&self) -> Result<()> {
        let opened = Pools::open(self.cudarc().cu_device(), self.own().stream.borrow());
        opened.map(|pools| _ = self.pools.set(pools))
    }

    fn available_memory(&self) -> Result<usize> {
        let mut free = 0;
        let mut total = 0;
        safe_call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok(free + self.pools.get().map_or(Ok(0), Pools::cached)?)
    }

    fn pool_size(&self) -> Result<PoolSize> {
        self.pools
            .get()
            .map_or(Ok(PoolSize::default()), Pools::size)
    }

    fn admit_peer(&self, peer: &dyn Driver) -> Result<()> {
        super::peers::admit(self, peer.real()?)
    }

    fn allocate(&self, bytes: usize, stream: StreamRef<'_>) -> Result<Address> {
        if let Some(pools) = self.pools.get() {
            return pools.allocate(bytes, stream);
        }
        let mut start = 0;
        safe_call!(cuMemAlloc_v2(&mut start, bytes)).map(|()| start)
    }

    unsafe fn free(&self, address: Address, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe {
            match self.pools.get() {
                Some(_) => call!(cuMemFreeAsync(address, stream.0 as _)),
                None => call!(cuMemFree_v2(address)),
            }
        }
    }

    fn trim(&self, bytes: usize) -> Result<()> {
        self.pools.get().map_or(Ok(()), |pools| pools.trim(bytes))
    }

    fn is_device_memory(&self, address: Address) -> Result<bool> {
        Ok(super::memory_type(address)? == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
    }

    fn is_pinned_memory(&self, range: std::ops::Range<Address>) -> Result<bool> {
        super::pinned::is_pinned(range)
    }

    fn allocate_pinned(&self, bytes: usize, stalling: Stalling<'_>) -> Result<Address> {
        self.pinning.allocate(bytes, stalling)
    }

    unsafe fn free_pinned(
        &self,
        start: Address,
        bytes: usize,
        stalling: Stalling<'_>,
    ) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { self.pinning.free(start, bytes, stalling) }
    }

    unsafe fn issue(&self, command: Command<'_>, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { launch::issue(self, command, stream) }
    }

    unsafe fn copy_peer(
        &self,
        to: (Extent, Context),
        from: (Extent, Context),
        on: StreamRef<'_>,
    ) -> Result<()> {
        let (to, target) = to;
        let (from, source) = from;
        let on = on.0 as _;
        let target = target.0 as _;
        let source = source.0 as _;
        // SAFETY: the trait's contract.
        unsafe {
            call!(cuMemcpyPeerAsync(
                to.start, target, from.start, source, to.bytes, on
            ))
        }
    }

    fn compile(&self, program: &Program) -> Result<Compiled> {
        nvrtc::compile(program, self.capabilities.version, self.version)
    }

    fn assemble(&self, image: Image) -> Result<Library> {
        module::assemble(&self.optional, image)
    }

    fn discard(&self, library: Library) -> Result<()> {
        module::unload(&self.optional, library)
    }

    fn load(&self, library: Library) -> Result<Module> {
        module::load(&self.optional, library)
    }

    fn unload(&self, module: Module) -> Result<()> {
        module::unload(&self.optional, module.library)
    }

    fn list_kernels(&self, module: &Module) -> Result<Option<UnreadyKernels>> {
        module::list(&self.optional, module)
    }

    fn ready_next(
        &self,
        _: &Module,
        kernels: &mut UnreadyKernels,
    ) -> Result<Option<(String, Function)>> {
        // SAFETY: the kernels are of the module, which is borrowed.
        unsafe { module::ready_next(&self.optional, kernels) }
    }

    fn function(&self, module: &Module, name: &CStr) -> Result<Function> {
        let function = module::find(module, name)?;
        // SAFETY: the function is of a module that is borrowed.
        unsafe { module::prepare(&self.optional, function, &mut OccupancyCache::default()) }
    }

    fn variable(&self, module: &Module, name: &CStr) -> Result<Extent> {
        let mut start = 0;
        let mut bytes = 0;
        let module = module.raw as _;
        safe_call!(cuModuleGetGlobal_v2(
            &mut start,
            &mut bytes,
            module,
            name.as_ptr()
        ))?;
        Ok(Extent::new(start, bytes, true))
    }

    fn stack_size(&self) -> Result<usize> {
        let mut bytes = 0;
        safe_call!(cuCtxGetLimit(&mut bytes, sys::CUlimit::CU_LIMIT_STACK_SIZE)).map(|()| bytes)
    }

    fn set_stack_size(&self, bytes: usize) -> Result<()> {
        safe_call!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, bytes))
    }

    fn create_chain(&self, nodes: usize, green: Option<&GreenContext>) -> Result<Chain> {
        chain::create(self, nodes, green)
    }

    fn patch(&self, chain: &mut Chain, node: usize, command: Option<Command<'_>>) -> Result<()> {
        chain::patch(self, chain, node, command)
    }

    fn enable_node(&self, chain: &mut Chain, node: usize, is_enabled: bool) -> Result<()> {
        // SAFETY: the chain keeps its capture.
        unsafe { self.enable(&mut chain.graph, chain.nodes[node], is_enabled) }
    }

    unsafe fn launch_chain(&self, chain: &mut Chain, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { self.launch_graph(&mut chain.graph, stream) }
    }

    fn destroy_chain(&self, chain: Chain) -> Result<()> {
        let destroyed = self.destroy_graph(chain.graph);
        destroyed.and(self.destroy_capture(chain.capture))
    }

    fn begin_capture(&self, stream: StreamRef<'_>) -> Result<()> {
        let relaxed = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        safe_call!(cuStreamBeginCapture_v2(stream.0 as _, relaxed))
    }

    fn last_captured(&self, stream: StreamRef<'_>) -> Result<Node> {
        graph::last_captured(stream)
    }

    fn end_capture(&self, stream: StreamRef<'_>) -> Result<Capture> {
        let mut raw = ptr::null_mut();
        safe_call!(cuStreamEndCapture(stream.0 as _, &mut raw)).map(|()| Capture(raw as usize))
    }

    fn captured_host_memory(&self, capture: &Capture) -> Result<Vec<Extent>> {
        graph::host_memory(capture)
    }

    fn without_stored_errors(&self, drop_value: &mut dyn FnMut()) {
        let context = self.cudarc();
        let earlier = context.check_err();
        drop_value();
        _ = context.check_err();
        context.record_err(earlier);
    }

    fn count_nodes(&self, capture: &Capture) -> Result<Option<usize>> {
        graph::count_nodes(capture)
    }

    fn destroy_capture(&self, capture: Capture) -> Result<()> {
        safe_call!(cuGraphDestroy(capture.0 as _))
    }

    fn instantiate(&self, capture: &Capture) -> Result<Graph> {
        graph::instantiate(capture, self.own().stream.borrow())
    }

    unsafe fn launch_graph(&self, graph: &mut Graph, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { call!(cuGraphLaunch(graph.raw as _, stream.0 as _)) }
    }

    unsafe fn enable(&self, graph: &mut Graph, node: Node, is_enabled: bool) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe {
            call!(cuGraphNodeSetEnabled(
                graph.raw as _,
                node.0 as _,
                is_enabled.into()
            ))
        }
    }

    fn destroy_graph(&self, graph: Graph) -> Result<()> {
        safe_call!(cuGraphExecDestroy(graph.raw as _))
    }

    #[cfg(feature = "nccl")]
    fn communicator_id(&self) -> Result<IdBytes> {
        super::nccl::new_id()
    }

    #[cfg(feature = "nccl")]
    fn open_nccl(&self) -> Result<()> {
        super::nccl::open()
    }

    #[cfg(feature = "nccl")]
    fn load_nccl(&self) -> Result<()> {
        super::nccl::load_kernels()
    }

    #[cfg(feature = "nccl")]
    fn join(&self, id: &IdBytes, rank: usize, ranks: usize) -> Result<Box<dyn Rank>> {
        super::nccl::join(id, rank, ranks)
    }
}
