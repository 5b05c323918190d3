//! The modules and graphs that the simulated device has.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::command::Command;
use super::issue::ChainState;
use super::source::{self, Declaration};
use super::streams::{Before, Position};
use crate::Result;
use crate::driver::{Extent, Function, OccupancyCache};

/// The stack that a real driver gives each thread at first.
const FIRST_STACK_BYTES: usize = 1024;
const MAX_THREADS: u32 = 1024;
const MAX_SHARED_MEMORY: u32 = 227 << 10;

/// Only threads and shared memory limit them, as on an H100.
fn blocks_that_fit(threads: u32, shared_memory: u32) -> u32 {
    let by_threads = 2048 / threads.next_multiple_of(32);
    by_threads.min((228 << 10) / (shared_memory + 1024)).min(32)
}

#[derive(Default)]
pub(super) struct Code {
    pub(super) modules: HashMap<usize, Contents>,
    /// The module and the name of each function, by its handle.
    functions: Vec<(usize, Arc<str>)>,
    pub(super) graphs: HashMap<usize, GraphState>,
    pub(super) chains: HashMap<usize, ChainState>,
    pub(super) reserved_stack: usize,
    /// Every module has each of them.
    pub(super) variables: HashMap<String, Extent>,
    pub(super) capability: Option<u32>,
    library_calls: HashMap<String, Function>,
    occupancies: OccupancyCache,
    /// The contexts in which NCCL has loaded its kernels, and those in which it has launched one.
    #[cfg(feature = "nccl")]
    pub(super) has_nccl: HashSet<usize>,
    #[cfg(feature = "nccl")]
    pub(super) has_run_nccl: HashSet<usize>,
}

/// What is known of a module's kernels.
pub(super) enum Contents {
    /// PTX lists them.
    Listed(Vec<(String, Function)>),
    /// The text of compiled CUDA C, which is asked about each name.
    Text(String),
    /// A binary image is taken to have every kernel.
    Unknown,
}

/// The module of the functions that stand in for libraries. No handle is zero.
const NO_MODULE: usize = 0;

pub(super) struct GraphState {
    pub(super) commands: Arc<[Command]>,
    /// The indices of the commands that a launch leaves out.
    pub(super) disabled: HashSet<usize>,
    /// The end of its last launch, which the next waits for.
    pub(super) last: Option<(Position, Before)>,
}

impl GraphState {
    pub(super) fn new(commands: Arc<[Command]>) -> Self {
        Self {
            commands,
            disabled: HashSet::new(),
            last: None,
        }
    }
}

impl Code {
    pub(super) fn load(&mut self, module: usize, image: &[u8]) -> Result<()> {
        let contents = if let Some(text) = source::compiled_text(image) {
            Contents::Text(text.into())
        } else if let Some(kernels) = source::declarations(image)? {
            let declare = |kernel| self.declare(module, kernel);
            Contents::Listed(kernels.into_iter().map(declare).collect())
        } else {
            Contents::Unknown
        };
        self.modules.insert(module, contents);
        Ok(())
    }

    pub(super) fn declare(&mut self, module: usize, kernel: Declaration) -> (String, Function) {
        self.functions
            .push((module, source::twin_name(&kernel.name).into()));
        let function = Function {
            raw: self.functions.len() - 1,
            id: Function::new_id(),
            has_cluster: false,
            stack_bytes: kernel.stack_bytes,
            param_sizes: kernel.param_sizes,
            registers: 32,
            max_threads: MAX_THREADS,
            max_shared_memory: MAX_SHARED_MEMORY,
            occupancy: self
                .occupancies
                .get(32, MAX_THREADS, MAX_SHARED_MEMORY, blocks_that_fit),
        };
        (kernel.name, function)
    }

    pub(super) fn library_call(&mut self, name: &str) -> Function {
        if !self.library_calls.contains_key(name) {
            let call = Declaration {
                name: name.into(),
                param_sizes: None,
                stack_bytes: 0,
            };
            let (name, function) = self.declare(NO_MODULE, call);
            self.library_calls.insert(name, function);
        }
        self.library_calls[name].clone()
    }

    /// The name of a function, unless its module was unloaded.
    pub(super) fn name(&self, function: usize) -> Option<Arc<str>> {
        let (module, name) = self.functions.get(function)?;
        (*module == NO_MODULE || self.modules.contains_key(module)).then(|| Arc::clone(name))
    }

    pub(super) fn stack_size(&self) -> usize {
        self.reserved_stack.max(FIRST_STACK_BYTES)
    }
}
