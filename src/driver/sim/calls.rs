//! The driver trait, on the simulated device.

use std::ffi::CStr;
use std::sync::Arc;
use std::time::Duration;

use super::Simulated;
use super::device::State;
use super::rules::{BACKGROUND, CONTEXT, MODE};
use super::source;
use super::streams::{Command, EventState, Position};
use crate::driver::{
    Address, CaptureMode, Context, Driver, Event, Extent, Fill, Function, FunctionInfo, Graph,
    LaunchConfig, Module, Params, SharedStream, Stream, query_outcome,
};
use crate::{Error, Result};

impl State {
    fn event(&mut self, event: Event) -> Result<&mut EventState> {
        let state = self.streams.events.get_mut(&event.0);
        state.ok_or_else(|| self.rules.violation("use after free of an event"))
    }

    fn function(&mut self, function: Function) -> Result<(Arc<str>, &Option<Vec<usize>>)> {
        match self.functions.get(function.0) {
            Some((module, name, sizes)) if self.modules.contains_key(module) => {
                Ok((Arc::clone(name), sizes))
            }
            _ => Err(self.rules.violation("use after free of a module")),
        }
    }
}

impl Driver for Simulated {
    fn name(&self) -> &str {
        "simulator"
    }

    fn context(&self) -> Context {
        Context(self.id())
    }

    fn family(&self) -> usize {
        self.0.family()
    }

    fn swap_context(&self, context: Context) -> Result<Context> {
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

    fn expect_wake(&self) {
        let mut state = self.0.0.lock();
        state.clock.notice_runtime();
        self.0.0.pause_time(&mut state);
    }

    fn create_stream(&self, _high_priority: bool) -> Result<SharedStream> {
        let raw = self.call("cuStreamCreate", |state| {
            Ok(state.streams.create(self.id()))
        })?;
        Ok(SharedStream { raw, cudarc: None })
    }

    unsafe fn destroy_stream(&self, stream: SharedStream) -> Result<()> {
        self.on_stream("cuStreamDestroy", stream.raw, |state, index| {
            state.streams.all[index].destroyed = true;
            state.streams.spare += 1;
            Ok(())
        })
    }

    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        self.call("cuStreamIsCapturing", |state| {
            let index = state.stream(stream, None)?;
            Ok(state.streams.all[index].captured_by.is_some())
        })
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
            Ok(Event(handle))
        })
    }

    unsafe fn destroy_event(&self, event: Event) -> Result<()> {
        self.call("cuEventDestroy", |state| {
            state.event(event)?;
            state.streams.events.remove(&event.0);
            Ok(())
        })
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        self.on_stream("cuEventRecord", stream, |state, index| {
            let &mut EventState { context, timed, .. } = state.event(event)?;
            if context != self.id() {
                return Err(state.rules.violation("an event of another context"));
            }
            let (at, captured_by) = (
                state.streams.next(index),
                state.streams.all[index].captured_by,
            );
            if captured_by.is_none() {
                let command = if timed {
                    Command::Stamp(event)
                } else {
                    Command::Mark
                };
                state.enqueue(index, command, false)?;
            }
            let before = state.streams.clock(index);
            let event = state.event(event)?;
            event.recorded = captured_by.is_none().then_some(at);
            (event.before, event.captured_by) = (before, captured_by);
            Ok(())
        })
    }

    unsafe fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        self.call("cuStreamWaitEvent", |state| {
            let (index, event) = (state.stream(stream, None)?, state.event(event)?);
            let (recorded, before) = (event.recorded, event.before.clone());
            if let Some(origin) = event.captured_by {
                state.streams.all[index].captured_by = Some(origin);
            } else if let Some(at) = recorded {
                let (stream, count) = (at.stream, at.count);
                state.streams.merge(index, &before);
                state.enqueue(index, Command::Wait { stream, count }, false)?;
                self.0.0.stir(state);
            }
            Ok(())
        })
    }

    unsafe fn query(&self, event: Event) -> Result<bool> {
        let mut state = self.0.0.lock();
        if let Err(error) = state.enter("cuEventQuery", None) {
            // An injected code is read as the real driver's would be.
            let code = error.driver_code();
            return code.and_then(|code| query_outcome(code).ok()).ok_or(error);
        }
        let event = state.event(event)?;
        let (recorded, before, captured_by) =
            (event.recorded, event.before.clone(), event.captured_by);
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

    unsafe fn elapsed(&self, start: Event, end: Event) -> Result<Duration> {
        self.call("cuEventElapsedTime", |state| {
            let stamps = state.event(start)?.stamp.zip(state.event(end)?.stamp);
            let (start, end) = stamps.ok_or_else(|| Error::driver("cuEventElapsedTime", 600))?;
            Ok(end.saturating_duration_since(start))
        })
    }

    unsafe fn allocate(&self, bytes: usize, stream: Stream) -> Result<Address> {
        const NAME: &str = "cuMemAllocFromPoolAsync";
        self.on_stream(NAME, stream, |state, index| {
            let start = state.memory.allocate(bytes, false);
            let (start, write) = (start.ok_or_else(|| Error::driver(NAME, 2))?, true);
            // The memory exists only from this point of the stream on.
            let extent = Extent {
                start,
                bytes,
                write,
            };
            let checked = state.memory.access(extent, index, &state.streams);
            checked.map_err(|what| state.rules.violation(what))?;
            state
                .enqueue(index, Command::Allocate, false)
                .map(|()| start)
        })
    }

    unsafe fn free(&self, address: Address, stream: Stream) -> Result<()> {
        self.on_stream("cuMemFreeAsync", stream, |state, index| {
            let freed = state.memory.free(address, Some(index), &state.streams);
            freed.map_err(|what| state.rules.violation(what))?;
            state.enqueue(index, Command::Free(address), false)
        })
    }

    unsafe fn trim(&self, _freed_on: Stream) -> Result<()> {
        self.call("cuMemPoolTrimTo", |_| Ok(()))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Address> {
        self.call("cuMemHostAlloc", |state| {
            let start = state.memory.allocate(bytes, true);
            start.ok_or_else(|| Error::driver("cuMemHostAlloc", 2))
        })
    }

    unsafe fn free_pinned(&self, address: Address) -> Result<()> {
        self.call("cuMemFreeHost", |state| {
            let freed = state.memory.free(address, None, &state.streams);
            freed.map_err(|what| state.rules.violation(what))
        })
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: Stream) -> Result<()> {
        self.submit("cuMemcpyAsync", stream, Command::Copy { to, from, bytes })
    }

    unsafe fn fill(&self, fill: Fill<'_>, stream: Stream) -> Result<()> {
        let command = Command::Fill {
            start: fill.start,
            pattern: fill.pattern.into(),
            stride: fill.stride,
            count: fill.count,
        };
        self.submit("cuMemsetAsync", stream, command)
    }

    fn compile(&self, source: &CStr, _options: &[String]) -> Result<Vec<u8>> {
        self.call("nvrtcCompileProgram", |_| {
            source::compile(&source.to_string_lossy())
        })
    }

    unsafe fn load(&self, image: &[u8]) -> Result<Module> {
        self.call("cuModuleLoadDataEx", |state| {
            let handle = state.new_handle();
            state.modules.insert(handle, source::declarations(image)?);
            Ok(Module(handle))
        })
    }

    unsafe fn unload(&self, module: Module) -> Result<()> {
        self.call("cuModuleUnload", |state| {
            let unloaded = state.modules.remove(&module.0).map(drop);
            unloaded.ok_or_else(|| state.rules.violation("use after free of a module"))
        })
    }

    unsafe fn function(&self, module: Module, name: &CStr) -> Result<Function> {
        self.call("cuModuleGetFunction", |state| {
            let name = name.to_string_lossy();
            let known =
                |(its, known, _): &(usize, Arc<str>, _)| *its == module.0 && **known == *name;
            if let Some(index) = state.functions.iter().position(known) {
                return Ok(Function(index));
            }
            let sizes = match state.modules.get(&module.0) {
                Some(Some(kernels)) => kernels
                    .iter()
                    .find(|kernel| kernel.0 == name)
                    .map(|kernel| kernel.1.clone()),
                Some(None) => Some(None),
                None => return Err(state.rules.violation("use after free of a module")),
            };
            let sizes = sizes.ok_or_else(|| Error::driver("cuModuleGetFunction", 500))?;
            state.functions.push((module.0, name.into(), sizes));
            Ok(Function(state.functions.len() - 1))
        })
    }

    unsafe fn describe(&self, function: Function) -> Result<FunctionInfo> {
        self.call("cuFuncGetAttribute", |state| {
            Ok(FunctionInfo {
                param_sizes: state.function(function)?.1.clone(),
                max_threads: 1024,
                max_shared_memory: 227 << 10,
            })
        })
    }

    unsafe fn launch(
        &self,
        function: Function,
        config: &LaunchConfig,
        params: &Params,
        stream: Stream,
    ) -> Result<()> {
        self.on_stream("cuLaunchKernel", stream, |state, index| {
            let name = state.function(function)?.0;
            if !state.twins.contains_key(&*name) {
                return Err(Error::invalid(format!(
                    "the simulator has no host twin of {name:?}; add one with `Simulator::kernel`"
                )));
            }
            state.enqueue(index, Command::Launch(name, *config, params.clone()), true)
        })
    }

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        self.begin_capture_in(stream, CaptureMode::RELAXED)
    }

    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph> {
        const NAME: &str = "cuStreamEndCapture";
        // The capture ends even if the call fails.
        let mut state = self.0.0.lock();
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
        let (capture, handle) = (
            capture.ok_or_else(|| Error::driver(NAME, 901))?,
            state.new_handle(),
        );
        state.graphs.insert(handle, capture.commands);
        Ok(Graph(handle))
    }

    unsafe fn instantiate(&self, captured: Graph) -> Result<Graph> {
        let made = self.call("cuGraphInstantiateWithFlags", |_| Ok(captured));
        made.inspect_err(|_| _ = self.destroy_any_graph("cuGraphDestroy", captured))
    }

    unsafe fn discard_capture(&self, captured: Graph) -> Result<()> {
        self.destroy_any_graph("cuGraphDestroy", captured)
    }

    unsafe fn launch_graph(&self, graph: Graph, stream: Stream) -> Result<()> {
        self.on_stream("cuGraphLaunch", stream, |state, index| {
            let commands = state.graphs.get(&graph.0).cloned();
            let commands =
                commands.ok_or_else(|| state.rules.violation("use after free of a graph"))?;
            let mut numbered = commands.into_iter().enumerate();
            numbered.try_for_each(|(number, command)| state.enqueue(index, command, number == 0))
        })
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        self.destroy_any_graph("cuGraphExecDestroy", graph)
    }
}
