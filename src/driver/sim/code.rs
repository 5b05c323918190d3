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

/// Returns how many blocks fit on a multiprocessor, by an H100's limits on threads and shared
/// memory. Registers are not modelled.
fn blocks_that_fit(threads: u32, shared_memory: u32) -> u32 {
    let by_threads = 2048 / threads.next_multiple_of(32);
    by_threads.min((228 << 10) / (shared_memory + 1024)).min(32)
}

#[derive(Default)]
pub(super) struct Code {
    pub(super) modules: HashMap<usize, Contents>,
    /// The module and the name of each function, by its handle.
    functions: Vec<(usize, Arc<str>)>,
    /// Both captures and instantiated graphs, by handle.
    pub(super) graphs: HashMap<usize, GraphState>,
    pub(super) chains: HashMap<usize, ChainState>,
    pub(super) reserved_stack: usize,
    /// The variables that the test declared. All modules share them.
    pub(super) variables: HashMap<String, Extent>,
    /// The compute capability that the test set, if it set one.
    pub(super) capability: Option<u32>,
    /// The kernels that stand in for calls into libraries, by name.
    library_calls: HashMap<String, Function>,
    occupancies: OccupancyCache,
    /// The contexts in which NCCL has loaded its kernels.
    #[cfg(feature = "nccl")]
    pub(super) has_nccl: HashSet<usize>,
    /// The contexts in which NCCL has launched a kernel.
    #[cfg(feature = "nccl")]
    pub(super) has_run_nccl: HashSet<usize>,
}

/// What is known of a module's kernels.
pub(super) enum Contents {
    /// The kernels of PTX, which lists them.
    Listed(Vec<(String, Function)>),
    /// The text of compiled CUDA C, which is searched for each name that is asked for.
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
    /// The end of the graph's last launch, and all that came before it. The next launch waits for
    /// that.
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

    /// Makes a function of a kernel of `module`, and returns it with its name.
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

    /// Returns the kernel that stands in for the library call `name`, and makes it on first use.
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
