//! The modules and graphs that the simulated device has.

use std::collections::HashMap;
use std::sync::Arc;

use super::command::Command;
use super::source::Declaration;
use super::streams::{Before, Position};
use crate::driver::Function;

/// The stack that a real driver gives each thread at first.
const FIRST_STACK_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct Code {
    /// Whether the kernels of each module are known. Those of a binary image are not.
    pub(super) modules: HashMap<usize, Option<Vec<(String, Function)>>>,
    /// The module and the name of each function, by its handle.
    functions: Vec<(usize, Arc<str>)>,
    pub(super) graphs: HashMap<usize, GraphState>,
    pub(super) reserved_stack: usize,
}

pub(super) struct GraphState {
    pub(super) commands: Arc<[Command]>,
    /// The end of its last launch, which the next waits for.
    pub(super) last: Option<(Position, Before)>,
}

impl Code {
    pub(super) fn declare(&mut self, module: usize, kernel: Declaration) -> (String, Function) {
        self.functions.push((module, kernel.name.as_str().into()));
        let function = Function {
            raw: self.functions.len() - 1,
            stack_bytes: kernel.stack_bytes,
            param_sizes: kernel.param_sizes,
            max_threads: 1024,
            max_shared_memory: 227 << 10,
        };
        (kernel.name, function)
    }

    /// The name of a function, unless its module was unloaded.
    pub(super) fn name(&self, function: &Function) -> Option<Arc<str>> {
        let (module, name) = self.functions.get(function.raw)?;
        self.modules.contains_key(module).then(|| Arc::clone(name))
    }

    pub(super) fn has_stack_for(&self, function: &Function) -> bool {
        function.stack_bytes <= self.reserved_stack.max(FIRST_STACK_BYTES)
    }
}
