//! [`GraphCalls`] on the simulated device.

use crate::driver::sim::code::GraphState;
use crate::driver::sim::command::Command;
use crate::driver::sim::context::Simulated;
use crate::driver::{Capture, CaptureMode, Extent, Graph, GraphCalls, Node, StreamRef};
use crate::{Error, Result};

impl GraphCalls for Simulated {
    fn begin_capture(&self, stream: StreamRef<'_>) -> Result<()> {
        self.begin_capture_in(stream, CaptureMode::RELAXED)
    }

    fn last_captured(&self, stream: StreamRef<'_>) -> Result<Node> {
        const NAME: &str = "cuStreamGetCaptureInfo";
        self.on_stream(NAME, stream, |state, index| {
            let capture = state.streams.captures.get(&index);
            let last = capture.and_then(|capture| capture.commands.len().checked_sub(1));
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
            let copies = commands
                .iter()
                .filter(|command| matches!(command, Command::Copy(..)));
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

    /// Enqueues the graph's commands, after its last launch on whatever stream.
    ///
    /// A launch takes one place in the launch queue for every 4,000 nodes. If the priority has
    /// changed since the last launch, a real driver uploads the graph again, and it takes one for
    /// every 20.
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
                if is_enabled {
                    graph.disabled.remove(&node.0);
                } else {
                    graph.disabled.insert(node.0);
                }
            });
            Ok(())
        })
    }

    fn destroy_graph(&self, graph: Graph) -> Result<()> {
        self.destroy_any_graph("cuGraphExecDestroy", graph.raw)
    }
}
