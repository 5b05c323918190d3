//! A chain that a queue keeps, and what each of its nodes holds.

use std::ops::Range;

use smallvec::SmallVec;

use super::record::{Record, mix};
use crate::Result;
use crate::driver::{Chain, Command, Driver, Operation, StreamRef};
use crate::sync::Nanos;

/// The driver's memory for graphs is counted in *units*. One unit holds a chain of this many nodes.
pub(super) const UNIT_NODES: usize = 16;

/// The units that a chain of so many `nodes` takes.
pub(super) fn units(nodes: usize) -> usize {
    nodes.div_ceil(UNIT_NODES)
}

/// A chain, with a copy of each node's command, so that only nodes that differ are patched.
pub(super) struct KeptChain {
    pub(super) chain: Chain,
    /// The shape of the commands that the chain was made for. Commands of other shapes may borrow
    /// it.
    shape: u64,
    /// When the chain was last launched, or else made.
    pub(super) used: Nanos,
    /// The position of the last submission that launched the chain.
    pub(super) position: u64,
    /// What each node is set to. `None` if the node must be patched before its next launch.
    nodes: Vec<Option<NodeCommand>>,
    /// How many nodes, from the start, are enabled. The others are cleared, so that none names a
    /// kernel that has been unloaded.
    enabled: usize,
}

/// A copy of a node's command, for comparison only.
///
/// It keeps no memory or module alive. That is safe because the node runs again only if a later
/// submission has an equal command, and that submission holds all that the command names.
struct NodeCommand {
    operation: Operation,
    bytes: SmallVec<[u8; 64]>,
    types: u64,
}

/// A hash of the arguments' types, and of the memory behind them. The simulator gives both to host
/// twins, so a node must be patched when they change, even if the bytes are equal.
fn types(command: Command<'_>) -> u64 {
    command.arguments.list().iter().fold(0, |hash, param| {
        let memory = param.memory.map_or(0, |memory| {
            (memory.bytes as u64) << 2 | u64::from(memory.write) << 1 | u64::from(memory.unordered)
        });
        mix(mix(hash, param.tag.name.as_ptr().addr() as u64), memory)
    })
}

impl KeptChain {
    pub(super) fn new(chain: Chain, len: usize, shape: u64, now: Nanos) -> Self {
        Self {
            chain,
            shape,
            used: now,
            position: 0,
            nodes: std::iter::repeat_with(|| None).take(len).collect(),
            enabled: len,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn is_for(&self, shape: u64, len: usize) -> bool {
        (self.shape, self.len()) == (shape, len)
    }

    fn holds(&self, node: usize, command: Command<'_>) -> bool {
        self.nodes[node].as_ref().is_some_and(|held| {
            held.operation == command.operation
                && *held.bytes == *command.arguments.all_bytes()
                && held.types == types(command)
        })
    }

    /// Estimates the time to launch a `part` of the record with this chain, in patches. The part
    /// must be no longer than the chain.
    pub(super) fn cost(&self, record: &Record, part: Range<usize>) -> usize {
        /// So many disabled nodes take the device as long as a patch takes the host.
        const DISABLED_PER_PATCH: usize = 5;
        let len = part.len();
        let differs = |&(node, index): &(usize, usize)| !self.holds(node, record.command(index));
        let patches = part.enumerate().filter(differs).count();
        let switches = len.saturating_sub(self.enabled) + 2 * self.enabled.saturating_sub(len);
        patches + switches + (self.len() - len) / DISABLED_PER_PATCH
    }

    /// Launches a `part` of the record, and returns how much was patched: the launch-queue places
    /// of the commands that were patched in, plus one for each node that was disabled. If it fails,
    /// nothing was launched.
    ///
    /// # Safety
    ///
    /// As for `Driver::issue`, for each of those commands.
    pub(super) unsafe fn launch(
        &mut self,
        driver: &dyn Driver,
        record: &Record,
        part: Range<usize>,
        stream: StreamRef<'_>,
    ) -> Result<usize> {
        let mut patched = 0;
        while self.enabled > part.len() {
            let last = self.enabled - 1;
            self.nodes[last] = None;
            driver.patch(&mut self.chain, last, None)?;
            driver.enable_chain_node(&mut self.chain, last, false)?;
            self.enabled = last;
            patched += 1;
        }
        while self.enabled < part.len() {
            driver.enable_chain_node(&mut self.chain, self.enabled, true)?;
            self.enabled += 1;
        }
        for (node, index) in part.enumerate() {
            let command = record.command(index);
            if !self.holds(node, command) {
                self.nodes[node] = None;
                driver.patch(&mut self.chain, node, Some(command))?;
                self.nodes[node] = Some(NodeCommand {
                    operation: command.operation,
                    bytes: SmallVec::from_slice(command.arguments.all_bytes()),
                    types: types(command),
                });
                patched += record.note(index).places;
            }
        }
        // SAFETY: the enabled nodes hold exactly those commands.
        unsafe { driver.launch_chain(&mut self.chain, stream) }.map(|()| patched)
    }
}
