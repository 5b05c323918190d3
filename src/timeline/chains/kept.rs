//! A chain that a queue keeps, and what each of its nodes holds.

use std::ops::Range;

use smallvec::SmallVec;

use super::record::{Record, mix};
use crate::Result;
use crate::driver::{Chain, Command, Driver, Operation, StreamRef};
use crate::sync::Nanos;

/// Room is counted in *units*, each that of one placeholder.
pub(super) const UNIT_NODES: usize = 16;

pub(super) fn units(nodes: usize) -> usize {
    nodes.div_ceil(UNIT_NODES)
}

pub(super) struct KeptChain {
    pub(super) chain: Chain,
    /// The shape of the commands that it was made for. Others may borrow it.
    shape: u64,
    /// When it was last launched or made, and for the submission at which position.
    pub(super) used: Nanos,
    pub(super) position: u64,
    nodes: Vec<Option<NodeCommand>>,
    /// The nodes from here on are disabled. They hold nothing, so that none names an unloaded kernel.
    enabled: usize,
}

/// A command, as it is compared. It keeps nothing alive, and is never run again unless a later
/// submission, which holds all that it names, has the same.
struct NodeCommand {
    operation: Operation,
    bytes: SmallVec<[u8; 64]>,
    types: u64,
}

/// A hash of the arguments' types and of the memory behind them, which the simulator gives to host twins.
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

    /// About how long it would take to launch a `part` of the record, in patches. It is no longer than
    /// the chain.
    pub(super) fn cost(&self, record: &Record, part: Range<usize>) -> usize {
        /// So many disabled nodes take the device as long as a patch takes the host.
        const DISABLED_PER_PATCH: usize = 5;
        let len = part.len();
        let differs = |&(node, index): &(usize, usize)| !self.holds(node, record.command(index));
        let patches = part.enumerate().filter(differs).count();
        let switches = len.saturating_sub(self.enabled) + 2 * self.enabled.saturating_sub(len);
        patches + switches + (self.len() - len) / DISABLED_PER_PATCH
    }

    /// Launches a `part` of the record, and returns the places of the commands that were patched in.
    /// If it fails, nothing was launched.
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
            driver.enable_node(&mut self.chain, last, false)?;
            self.enabled = last;
            patched += 1;
        }
        while self.enabled < part.len() {
            driver.enable_node(&mut self.chain, self.enabled, true)?;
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
