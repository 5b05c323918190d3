//! Accepting the crate's commands, one by one or as a chain.

use super::command::Command;
use super::state::State;
use crate::driver::{self, Chain, Operation, Route};
use crate::{Error, Result};

/// How many patched nodes take one place in the launch queue. A real driver blocks at about 7,100
/// pending patches on a stream, which has 1,021 places.
const PATCHES_PER_PLACE: usize = 7;

/// Returns the name under which a command is counted: that of the call that would issue it by
/// itself.
pub(super) fn call_name(operation: &Operation) -> &'static str {
    match operation {
        Operation::Launch { .. } => "cuLaunchKernel",
        Operation::Fill { .. } => "cuMemsetAsync",
        _ => "cuMemcpyAsync",
    }
}

pub(super) struct ChainState {
    pub(super) nodes: Vec<NodeState>,
    /// The green context that the chain was made for. Only streams of that context may launch it.
    pub(super) green: Option<usize>,
    /// The places of the commands that were patched in since its last launch.
    pub(super) patched: usize,
}

#[derive(Clone)]
pub(super) struct NodeState {
    /// The operation as it was given, and what the device runs for it. `None` does nothing.
    pub(super) command: Option<(Operation, Command)>,
    pub(super) is_enabled: bool,
}

impl State {
    /// Checks a command as the driver would, and gives what the device runs for it.
    pub(super) fn accept(
        &mut self,
        command: driver::Command<'_>,
        is_in_chain: bool,
    ) -> Result<Command> {
        Ok(match command.operation {
            Operation::Launch {
                function,
                stack_bytes,
                config,
                ..
            } => {
                let name = self.code.name(function);
                let name =
                    name.ok_or_else(|| self.rules.violation("use after free of a module"))?;
                if !self.twins.contains_key(&*name) {
                    return Err(Error::invalid(format!(
                        "the simulator has no host twin of {name:?}; add one with `Simulator::kernel`"
                    )));
                }
                if stack_bytes > self.code.stack_size() {
                    self.rules.blocks("a launch that grows the stack")?;
                }
                Command::Launch(name, config, command.arguments.into())
            }
            Operation::Copy { to, from, route } if is_in_chain || route == Route::Kernel => {
                Command::CopyByKernel(to, from)
            }
            Operation::Copy { to, from, .. } => {
                if self.memory.is_pinned(to.start) && self.memory.is_pinned(from.start) {
                    self.rules.blocks("a copy from host to host")?;
                }
                Command::Copy(to, from)
            }
            Operation::CopyRows {
                to,
                from,
                width,
                rows,
                ..
            } => Command::CopyRows {
                to,
                from,
                width,
                rows,
            },
            Operation::CopySpans {
                to, from, table, ..
            } => Command::CopySpans { to, from, table },
            Operation::Fill { to } => Command::Fill(to, command.arguments.all_bytes().into()),
        })
    }

    pub(super) fn chain(&mut self, chain: &Chain) -> Result<&mut ChainState> {
        let state = self.code.chains.get_mut(&chain.graph.raw);
        state.ok_or_else(|| self.rules.violation("use after free of a chain"))
    }

    pub(super) fn patch(
        &mut self,
        chain: &Chain,
        node: usize,
        command: Option<driver::Command<'_>>,
    ) -> Result<()> {
        if command.is_some_and(|it| !it.fits_in_node()) {
            return Err(self
                .rules
                .violation("a command that no node of a chain can hold"));
        }
        let accept = |given: driver::Command<'_>| {
            Ok::<_, Error>((given.operation, self.accept(given, true)?))
        };
        let command = command.map(accept).transpose()?;
        let chain = self.chain(chain)?;
        chain.patched += command.as_ref().map_or(1, |(_, command)| command.places());
        chain.nodes[node].command = command;
        Ok(())
    }

    /// Enqueues a chain's enabled nodes on the stream with this index.
    ///
    /// Each command is counted as the call that would issue it by itself, and the whole chain is
    /// refused if one of those calls is planned to fail. So a test sees the same calls and failures
    /// whether or not its work went as a chain.
    pub(super) fn launch_chain(&mut self, chain: &Chain, stream: usize) -> Result<()> {
        let state = self.chain(chain)?;
        let places = 1 + std::mem::take(&mut state.patched) / PATCHES_PER_PLACE;
        let (green, nodes) = (state.green, std::mem::take(&mut state.nodes));
        let launched = if green == self.streams.all[stream].green {
            self.enqueue_nodes(&nodes, places, stream)
        } else {
            Err(self.rules.violation("a chain of another green context"))
        };
        self.chain(chain)?.nodes = nodes;
        launched
    }

    fn enqueue_nodes(&mut self, nodes: &[NodeState], places: usize, stream: usize) -> Result<()> {
        let is_unloaded = |(operation, _): &(Operation, Command)| match *operation {
            Operation::Launch { function, .. } => self.code.name(function).is_none(),
            _ => false,
        };
        if nodes
            .iter()
            .filter_map(|node| node.command.as_ref())
            .any(is_unloaded)
        {
            return Err(self.rules.violation("use after free of a module"));
        }
        let enabled = nodes.iter().filter(|node| node.is_enabled);
        let commands = enabled.filter_map(|node| node.command.as_ref());
        self.rules
            .count_all(commands.clone().map(|(operation, _)| call_name(operation)))?;
        for (index, (_, command)) in commands.enumerate() {
            self.enqueue(stream, command.clone(), if index == 0 { places } else { 0 })?;
            let added = self.streams.all[stream].pending.back_mut();
            added
                .into_iter()
                .for_each(|pending| pending.continues_chain = index > 0);
        }
        Ok(())
    }
}
