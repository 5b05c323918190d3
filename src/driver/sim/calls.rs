//! The driver trait, on the simulated device.

use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::code::{Contents, GraphState};
use super::command::Command;
use super::context::Simulated;
use super::issue::{ChainState, NodeState, call_name};
use super::partitions::MULTIPROCESSORS;
use super::rules::{BACKGROUND, CONTEXT, MODE};
use super::source::{self, Declaration};
use super::streams::{EventState, Position};
use crate::driver::handles::EventOwner;
#[cfg(feature = "nccl")]
use crate::driver::nccl::{IdBytes, Rank};
use crate::driver::{
    self, Address, Capabilities, Capture, CaptureMode, Chain, Compiled, Context, DeclaredVariables,
    Driver, Event, EventRef, Extent, Function, Graph, GreenContext, Image, Library, Module, Node,
    PoolSize, Program, Stalling, Stream, StreamRef, UnreadyKernels, query_outcome,
};
use crate::{Error, Result};

impl Driver for Simulated {
    fn name(&self) -> &str {
        "simulator"
    }

    #[cfg(feature = "metrics")]
    fn ordinal(&self) -> Option<usize> {
        None
    }

    fn capabilities(&self) -> Capabilities {
        let state = self.device.0.lock();
        Capabilities {
            version: state.code.capability.unwrap_or(90),
            multiprocessors: MULTIPROCESSORS,
            cooperative: true,
            memory: state.memory.capacity,
            shares_memory: false,
        }
    }

    fn context(&self) -> Context {
        Context(self.id())
    }

    fn family(&self) -> usize {
        self.device.family()
    }

    fn swap_context(&self, context: Context) -> Result<Context> {
        // A submission unbinds its thread last, when it has given the poller something to do.
        if context != self.context() && !BACKGROUND.get() {
            self.handed_off();
        }
        Ok(Context(CONTEXT.replace(context.0)))
    }

    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        MODE.replace(mode)
    }

    fn background(&self, calls: &mut dyn FnMut()) {
        let before = BACKGROUND.replace(true);
        calls();
        BACKGROUND.set(before);
    }

    fn handed_off(&self) {
        let mut state = self.device.0.lock();
        state.clock.notice_runtime();
        self.device.0.pause_time(&mut state);
    }

    fn probe(&self) -> Result<()> {
        self.device.0.lock().enter("cuEventQuery", None)
    }

    fn create_stream(&self, high_priority: bool) -> Result<Stream> {
        self.call("cuStreamCreate", |state| {
            Ok(Stream::created(
                state.streams.create(self.id(), high_priority),
                None,
            ))
        })
    }

    fn create_green_stream(&self, green: &GreenContext, high_priority: bool) -> Result<Stream> {
        let stream = self.create_stream(high_priority)?;
        self.on_stream("cuGreenCtxStreamCreate", stream.borrow(), |state, index| {
            state.streams.all[index].green = Some(green.raw);
            Ok(())
        })?;
        Ok(stream)
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.on_stream("cuStreamDestroy", stream.borrow(), |state, index| {
            state.streams.all[index].destroyed = true;
            Ok(())
        })
    }

    fn stream_id(&self, stream: StreamRef<'_>) -> Result<u64> {
        self.call("cuStreamGetId", |_| Ok(stream.0 as u64))
    }

    fn query_stream(&self, stream: StreamRef<'_>) -> Result<bool> {
        self.call("cuStreamQuery", |state| {
            let index = state.stream(stream, None)?;
            Ok(state.streams.all[index].pending.is_empty())
        })
    }

    /// It does not wait, as no launch by one of our threads ever does here.
    fn synchronize(&self, _stream: StreamRef<'_>) -> Result<()> {
        self.call("cuStreamSynchronize", |_| Ok(()))
    }

    fn priority(&self, stream: StreamRef<'_>) -> Result<i32> {
        self.call("cuStreamGetPriority", |state| {
            let index = state.stream(stream, None)?;
            Ok(-i32::from(state.streams.all[index].high_priority))
        })
    }

    fn is_capturing(&self, stream: StreamRef<'_>) -> Result<bool> {
        self.call("cuStreamIsCapturing", |state| {
            let index = state.stream(stream, None)?;
            Ok(state.streams.all[index].captured_by.is_some())
        })
    }

    fn split_sizes(&self, whole: Option<&GreenContext>) -> Result<Vec<u32>> {
        self.call("cuDevSmResourceSplitByCount", |state| {
            Ok(state.split_sizes(whole))
        })
    }

    fn split(&self, whole: Option<&GreenContext>, size: u32) -> Result<[GreenContext; 2]> {
        self.call("cuGreenCtxCreate", |_| Ok(()))?;
        self.device.0.wait_for_work(self.id());
        Ok(self.device.0.lock().split(whole, size))
    }

    fn destroy_green(&self, green: GreenContext) -> Result<()> {
        self.call("cuGreenCtxDestroy", |state| state.destroy_green(green))
    }

    fn create_event(&self, timed: bool) -> Result<Event> {
        self.call("cuEventCreate", |state| {
            let event = EventState {
                context: self.id(),
                timed,
                ..EventState::default()
            };
            let handle = state.new_handle();
            state.streams.events.insert(handle, event);
            Ok(Event(handle, EventOwner::Ours))
        })
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        self.call("cuEventDestroy", |state| {
            state.event(event.0)?;
            state.streams.events.remove(&event.0);
            Ok(())
        })
    }

    fn record(&self, event: &Event, stream: StreamRef<'_>) -> Result<()> {
        self.on_stream("cuEventRecord", stream, |state, index| {
            let &mut EventState { context, timed, .. } = state.event(event.0)?;
            if context != self.id() {
                return Err(state.rules.violation("an event of another context"));
            }
            let at = state.streams.next(index);
            let captured_by = state.streams.all[index].captured_by;
            if captured_by.is_none() {
                let command = if timed {
                    Command::Stamp(event.0)
                } else {
                    Command::Record
                };
                state.enqueue(index, command, usize::from(timed))?;
            }
            let before = state.streams.clock(index);
            let event = state.event(event.0)?;
            event.recorded = captured_by.is_none().then_some(at);
            (event.before, event.captured_by) = (before, captured_by);
            Ok(())
        })
    }

    fn wait(&self, stream: StreamRef<'_>, event: EventRef<'_>) -> Result<()> {
        self.call("cuStreamWaitEvent", |state| {
            let index = state.stream(stream, None)?;
            let event = state.event(event.0)?;
            let recorded = event.recorded;
            let before = event.before.clone();
            if let Some(origin) = event.captured_by {
                state.streams.all[index].captured_by = Some(origin);
            } else if let Some(at) = recorded {
                state.streams.wait(index, at, &before);
                self.device.0.stir(state);
            }
            Ok(())
        })
    }

    fn query(&self, event: &Event) -> Result<bool> {
        let mut state = self.device.0.lock();
        if let Err(error) = state.enter("cuEventQuery", None) {
            // An injected code is read as the real driver's would be.
            let code = error.driver_code();
            return code.and_then(|code| query_outcome(code).ok()).ok_or(error);
        }
        let event = state.event(event.0)?;
        let recorded = event.recorded;
        let before = event.before.clone();
        let captured_by = event.captured_by;
        if let Some(capture) =
            captured_by.and_then(|origin| state.streams.captures.get_mut(&origin))
        {
            capture.broken = true;
            return Err(state
                .rules
                .violation("a query of a captured event, which breaks the capture"));
        }
        let reached = |at: Position| state.streams.all[at.stream].done >= at.count;
        let done = !state.started || recorded.is_none_or(reached);
        if done && recorded.is_some() {
            state.streams.observe(&before);
        }
        Ok(done)
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        self.call("cuEventElapsedTime", |state| {
            let stamps = state.event(start.0)?.stamp.zip(state.event(end.0)?.stamp);
            let (start, end) = stamps.ok_or_else(|| Error::driver("cuEventElapsedTime", 600))?;
            Ok(end.saturating_duration_since(start))
        })
    }

    fn create_pool(&self) -> Result<()> {
        self.call("cuMemPoolCreate", |_| Ok(()))?;
        self.has_pool.store(true, Relaxed);
        Ok(())
    }

    fn available_memory(&self) -> Result<usize> {
        self.call("cuMemGetInfo", |state| Ok(state.memory.available()))
    }

    fn pool_size(&self) -> Result<PoolSize> {
        self.call("cuMemPoolGetAttribute", |state| {
            Ok(state.memory.pool_size())
        })
    }

    fn admit_peer(&self, _peer: &dyn Driver) -> Result<()> {
        self.call("cuMemPoolSetAccess", |_| Ok(()))
    }

    fn allocate(&self, bytes: usize, stream: StreamRef<'_>) -> Result<Address> {
        let name = match self.has_pool.load(Relaxed) {
            true => "cuMemAllocFromPoolAsync",
            false => "cuMemAlloc",
        };
        self.on_stream(name, stream, |state, index| {
            let start = state.memory.allocate(bytes, false);
            let start = start.ok_or_else(|| Error::driver(name, 2))?;
            if self.has_pool.load(Relaxed) {
                // The memory exists only from this point of the stream on.
                state
                    .memory
                    .note_allocation(start, state.streams.next(index));
                state.enqueue(index, Command::Allocate, 0)?;
            }
            Ok(start)
        })
    }

    unsafe fn free(&self, address: Address, stream: StreamRef<'_>) -> Result<()> {
        if !self.has_pool.load(Relaxed) {
            return self.free_now("cuMemFree", address);
        }
        self.on_stream("cuMemFreeAsync", stream, |state, index| {
            let freed = state.memory.free(address, Some(index), &state.streams);
            freed.map_err(|what| state.rules.violation(what))?;
            state.enqueue(index, Command::Free(address), 0)
        })
    }

    fn trim(&self, bytes: usize) -> Result<()> {
        self.call("cuMemPoolTrimTo", |state| {
            state.memory.trim(bytes);
            Ok(())
        })
    }

    fn is_device_memory(&self, address: Address) -> Result<bool> {
        self.call("cuPointerGetAttributes", |state| {
            Ok(state.memory.is_on_device(address))
        })
    }

    fn is_pinned_memory(&self, range: std::ops::Range<Address>) -> Result<bool> {
        self.call("cuPointerGetAttributes", |state| {
            Ok(state.memory.is_all_pinned(range))
        })
    }

    fn allocate_pinned(&self, bytes: usize, _: Stalling<'_>) -> Result<Address> {
        self.call("cuMemHostAlloc", |state| {
            let start = state.memory.allocate(bytes, true);
            start.ok_or_else(|| Error::driver("cuMemHostAlloc", 2))
        })
    }

    fn allocate_pinned_inline(&self, bytes: usize) -> Result<Address> {
        self.call("cuMemCreate", |state| {
            let start = state.memory.allocate(bytes, true);
            start.ok_or_else(|| Error::driver("cuMemCreate", 2))
        })
    }

    unsafe fn free_pinned(&self, address: Address, _: usize, _: Stalling<'_>) -> Result<()> {
        self.free_now("cuMemFreeHost", address)
    }

    unsafe fn issue(&self, command: driver::Command<'_>, stream: StreamRef<'_>) -> Result<()> {
        self.on_stream(call_name(&command.operation), stream, |state, index| {
            let command = state.accept(command, false)?;
            let places = command.places();
            state.enqueue(index, command, places)
        })
    }

    unsafe fn copy_peer(
        &self,
        to: (Extent, Context),
        from: (Extent, Context),
        on: StreamRef<'_>,
    ) -> Result<()> {
        self.submit("cuMemcpyPeerAsync", on, Command::Copy(to.0, from.0))
    }

    fn compile(&self, program: &Program) -> Result<Compiled> {
        self.call("nvrtcCompileProgram", |state| {
            source::compile(program, |name| {
                state.twins.contains_key(name) || state.code.variables.contains_key(name)
            })
        })
    }

    fn declared_variables(&self, _image: &Image) -> DeclaredVariables {
        DeclaredVariables {
            mutable: self
                .device
                .0
                .lock()
                .code
                .variables
                .keys()
                .cloned()
                .collect(),
            constant: Vec::new(),
        }
    }

    fn assemble(&self, image: Image) -> Result<Library> {
        Ok(Library::new(image))
    }

    fn discard(&self, _library: Library) -> Result<()> {
        Ok(())
    }

    fn load(&self, library: Library) -> Result<Module> {
        self.call("cuModuleLoadDataEx", |_| Ok(()))?;
        self.device.0.wait_for_work(self.id());
        let mut state = self.device.0.lock();
        let handle = state.new_handle();
        state.code.load(handle, &library.image.0)?;
        Ok(Module::new(handle, library))
    }

    fn unload(&self, module: Module) -> Result<()> {
        self.call("cuModuleUnload", |state| {
            state.code.modules.remove(&module.raw);
            Ok(())
        })
    }

    fn list_kernels(&self, module: &Module) -> Result<Option<UnreadyKernels>> {
        self.call("cuModuleEnumerateFunctions", |state| {
            Ok(match &state.code.modules[&module.raw] {
                Contents::Listed(kernels) => Some(UnreadyKernels {
                    handles: (0..kernels.len()).rev().collect(),
                    ..UnreadyKernels::default()
                }),
                Contents::Text(_) | Contents::Unknown => None,
            })
        })
    }

    fn ready_next(
        &self,
        module: &Module,
        kernels: &mut UnreadyKernels,
    ) -> Result<Option<(String, Function)>> {
        self.call("cuFuncLoad", |state| {
            Ok(
                match (&state.code.modules[&module.raw], kernels.handles.pop()) {
                    (Contents::Listed(all), Some(index)) => Some(all[index].clone()),
                    _ => None,
                },
            )
        })
    }

    fn function(&self, module: &Module, name: &CStr) -> Result<Function> {
        let kernel = Declaration {
            name: source::twin_name(&name.to_string_lossy()),
            param_sizes: None,
            stack_bytes: 0,
        };
        self.call("cuModuleGetFunction", |state| {
            let has_twin = state.twins.contains_key(&kernel.name);
            if let Contents::Text(text) = &state.code.modules[&module.raw]
                && !source::has_kernel(text, &kernel.name, has_twin)
            {
                return Err(Error::driver("cuModuleGetFunction", 500));
            }
            Ok(state.code.declare(module.raw, kernel).1)
        })
    }

    fn variable(&self, _module: &Module, name: &CStr) -> Result<Extent> {
        self.call("cuModuleGetGlobal", |state| {
            let extent = state.code.variables.get(&*name.to_string_lossy()).copied();
            let code = if name.is_empty() { 1 } else { 500 };
            extent.ok_or_else(|| Error::driver("cuModuleGetGlobal", code))
        })
    }

    fn stand_in(&self, name: &str) -> Option<Function> {
        Some(self.device.0.lock().code.library_call(name))
    }

    fn stack_size(&self) -> Result<usize> {
        self.call("cuCtxGetLimit", |state| Ok(state.code.stack_size()))
    }

    fn set_stack_size(&self, bytes: usize) -> Result<()> {
        self.call("cuCtxSetLimit", |_| Ok(()))?;
        self.device.0.wait_for_work(self.id());
        self.device.0.lock().code.reserved_stack = bytes;
        Ok(())
    }

    // The calls on chains are counted under names that those on a user's graphs do not have.
    fn create_chain(&self, nodes: usize, green: Option<&GreenContext>) -> Result<Chain> {
        self.call("cuGraphAddKernelNode", |state| {
            let raw = state.new_handle();
            let blank = NodeState {
                command: None,
                is_enabled: true,
            };
            let chain = ChainState {
                nodes: vec![blank; nodes],
                green: green.map(|it| it.raw),
                patched: 0,
            };
            state.code.chains.insert(raw, chain);
            Ok(Chain {
                capture: Capture(raw),
                graph: Graph {
                    raw,
                    nodes,
                    kernels: nodes,
                },
                nodes: Vec::new(),
                context: 0,
            })
        })
    }

    fn patch(
        &self,
        chain: &mut Chain,
        node: usize,
        command: Option<driver::Command<'_>>,
    ) -> Result<()> {
        self.call("cuGraphExecKernelNodeSetParams", |state| {
            state.patch(chain, node, command)
        })
    }

    fn enable_node(&self, chain: &mut Chain, node: usize, is_enabled: bool) -> Result<()> {
        self.call("cuGraphNodeSetEnabled of a chain", |state| {
            state
                .chain(chain)
                .map(|it| it.nodes[node].is_enabled = is_enabled)
        })
    }

    unsafe fn launch_chain(&self, chain: &mut Chain, stream: StreamRef<'_>) -> Result<()> {
        self.on_stream("cuGraphLaunch of a chain", stream, |state, index| {
            state.launch_chain(chain, index)
        })
    }

    fn destroy_chain(&self, chain: Chain) -> Result<()> {
        // It is gone even if the call fails, as nothing tries again.
        let gone = self.device.0.lock().code.chains.remove(&chain.graph.raw);
        self.call("cuGraphExecDestroy of a chain", |state| {
            gone.map(drop)
                .ok_or_else(|| state.rules.violation("use after free of a chain"))
        })
    }

    fn begin_capture(&self, stream: StreamRef<'_>) -> Result<()> {
        self.begin_capture_in(stream, CaptureMode::RELAXED)
    }

    fn last_captured(&self, stream: StreamRef<'_>) -> Result<Node> {
        const NAME: &str = "cuStreamGetCaptureInfo";
        self.on_stream(NAME, stream, |state, index| {
            let capture = state.streams.captures.get(&index);
            let last = capture.and_then(|it| it.commands.len().checked_sub(1));
            last.map(Node).ok_or_else(|| Error::driver(NAME, 901))
        })
    }

    fn end_capture(&self, stream: StreamRef<'_>) -> Result<Capture> {
        const NAME: &str = "cuStreamEndCapture";
        // The capture ends even if the call fails.
        let mut state = self.device.0.lock();
        let index = state.stream(stream, Some(self.id()))?;
        let streams = &mut state.streams;
        let members = streams.all.iter_mut().map(|stream| &mut stream.captured_by);
        let events = streams
            .events
            .values_mut()
            .map(|event| &mut event.captured_by);
        members
            .chain(events)
            .for_each(|origin| _ = origin.take_if(|origin| *origin == index));
        let capture = streams
            .captures
            .remove(&index)
            .filter(|capture| !capture.broken);
        state.enter(NAME, Some(self.id()))?;
        let capture = capture.ok_or_else(|| Error::driver(NAME, 901))?;
        let handle = state.new_handle();
        let graph = GraphState::new(capture.commands.into());
        state.code.graphs.insert(handle, graph);
        Ok(Capture(handle))
    }

    fn captured_host_memory(&self, capture: &Capture) -> Result<Vec<Extent>> {
        self.call("cuGraphMemcpyNodeGetParams", |state| {
            let commands = state.code.graphs[&capture.0].commands.iter();
            let copies = commands.filter(|command| matches!(command, Command::Copy(..)));
            let sides = copies.flat_map(Command::extents);
            Ok(sides
                .filter(|side| state.memory.is_pinned(side.start))
                .collect())
        })
    }

    fn count_nodes(&self, capture: &Capture) -> Result<Option<usize>> {
        self.call("cuGraphGetNodes", |state| {
            Ok(Some(state.code.graphs[&capture.0].commands.len()))
        })
    }

    fn destroy_capture(&self, capture: Capture) -> Result<()> {
        self.destroy_any_graph("cuGraphDestroy", capture.0)
    }

    fn instantiate(&self, capture: &Capture) -> Result<Graph> {
        self.call("cuGraphInstantiateWithFlags", |state| {
            let commands = state.code.graphs[&capture.0].commands.clone();
            let copies = commands.iter().filter(|it| matches!(it, Command::Copy(..)));
            let raw = state.new_handle();
            let nodes = commands.len();
            let kernels = nodes - copies.count();
            state.code.graphs.insert(raw, GraphState::new(commands));
            Ok(Graph {
                raw,
                nodes,
                kernels,
            })
        })
    }

    /// A launch takes one place, and another for every 4,000 nodes, or every 20 if the priority has
    /// changed. It comes after the graph's last
    /// launch, on whatever stream.
    unsafe fn launch_graph(&self, graph: &mut Graph, stream: StreamRef<'_>) -> Result<()> {
        self.on_stream("cuGraphLaunch", stream, |state, index| {
            let GraphState {
                commands,
                disabled,
                last,
            } = &state.code.graphs[&graph.raw];
            let commands = commands.clone();
            let disabled = disabled.clone();
            let all = &state.streams.all;
            let was_high = last
                .as_ref()
                .is_some_and(|last| all[last.0.stream].high_priority);
            let nodes_per_place = if was_high == all[index].high_priority {
                4000
            } else {
                20
            };
            if let Some((at, before)) = last.as_ref().filter(|last| last.0.stream != index) {
                state.streams.wait(index, *at, before);
            }
            let enabled = (0..commands.len()).filter(|node| !disabled.contains(node));
            for (number, node) in enabled.enumerate() {
                state.enqueue(
                    index,
                    commands[node].clone(),
                    usize::from(number % nodes_per_place == 0),
                )?;
            }
            let before = state.streams.clock(index);
            let last = before.last().copied().map(|at| (at, before));
            let graph = state.code.graphs.entry(graph.raw);
            graph.and_modify(|graph| graph.last = last);
            Ok(())
        })
    }

    unsafe fn enable(&self, graph: &mut Graph, node: Node, is_enabled: bool) -> Result<()> {
        self.call("cuGraphNodeSetEnabled", |state| {
            state.code.graphs.entry(graph.raw).and_modify(|graph| {
                match is_enabled {
                    true => graph.disabled.remove(&node.0),
                    false => graph.disabled.insert(node.0),
                };
            });
            Ok(())
        })
    }

    fn destroy_graph(&self, graph: Graph) -> Result<()> {
        self.destroy_any_graph("cuGraphExecDestroy", graph.raw)
    }

    #[cfg(feature = "nccl")]
    fn communicator_id(&self) -> Result<IdBytes> {
        self.call("ncclGetUniqueId", |_| Ok(super::nccl::new_id()))
    }

    #[cfg(feature = "nccl")]
    fn load_nccl(&self) -> Result<()> {
        self.call("ncclCommInitRankConfig", |_| Ok(()))?;
        self.device.0.wait_for_work(self.id());
        self.device.0.lock().code.has_nccl.insert(self.id());
        Ok(())
    }

    #[cfg(feature = "nccl")]
    fn join(&self, id: &IdBytes, rank: usize, ranks: usize) -> Result<Box<dyn Rank>> {
        self.call("ncclCommInitRankConfig", |state| {
            let is_first = state.code.has_nccl.insert(self.id());
            state.refuse_stall(is_first, self.id(), "NCCL's first join")
        })?;
        super::nccl::join(&self.device, self.id(), id, rank, ranks)
    }
}
