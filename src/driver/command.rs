//! The commands that the crate puts on a stream.
//!
//! A command has the same form whether it is issued by itself, patched into a chain, or captured
//! into a graph. So the code that makes commands need not know which will happen.

use super::launch::{Arguments, Extent, Function, LaunchConfig, Pitched};

/// The most bytes of an element that one fill kernel takes as its argument.
pub(crate) const FILL_BYTES: usize = 1024;

/// One launch, copy or fill, with its borrowed arguments.
#[derive(Clone, Copy)]
pub(crate) struct Command<'a> {
    pub(crate) operation: Operation,
    /// The kernel's arguments for a launch, or the bytes of the element for a fill. Copies have
    /// none.
    pub(crate) arguments: Arguments<'a>,
}

/// The part of a command that has a fixed size, and so can be stored and compared cheaply.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operation {
    /// Runs a kernel. Issuing it *stalls* if the kernel needs more stack than the context has
    /// reserved.
    Launch {
        /// The kernel's [`Function::id`]. The driver reuses the handle of an unloaded kernel, so
        /// `function` alone could make two different launches compare equal.
        id: u64,
        function: usize,
        stack_bytes: usize,
        config: LaunchConfig,
    },
    /// Copies contiguous bytes. On a copy engine, issuing it *blocks* if both sides are on the
    /// host.
    Copy {
        to: Extent,
        from: Extent,
        route: Route,
    },
    /// Copies `rows` rows of `width` bytes. `on_host` says that one side is host memory, so that
    /// the bus limits the speed and a few blocks are enough.
    CopyRows {
        to: Pitched,
        from: Pitched,
        width: usize,
        rows: usize,
        on_host: bool,
    },
    /// Copies each `Span` of a `table` in pinned memory. `on_host` is as for `CopyRows`.
    CopySpans {
        to: Extent,
        from: Extent,
        table: Extent,
        on_host: bool,
    },
    /// Repeats an element over `to`. An element of up to [`FILL_BYTES`] takes one kernel. A larger
    /// element takes one kernel for each such part, and one more to repeat it.
    Fill { to: Extent },
}

/// Which hardware makes a copy.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    /// A copy engine, which needs no multiprocessor but ignores stream priority.
    Engine,
    /// One of the crate's kernels.
    Kernel,
    /// A kernel if the copy is part of a chain, and a copy engine if it is issued by itself.
    Either,
}

impl<'a> Command<'a> {
    pub(crate) fn launch(
        function: &Function,
        config: &LaunchConfig,
        arguments: Arguments<'a>,
    ) -> Self {
        let operation = Operation::Launch {
            id: function.id,
            function: function.raw,
            stack_bytes: function.stack_bytes,
            config: *config,
        };
        Self {
            operation,
            arguments,
        }
    }

    pub(crate) fn copy(to: Extent, from: Extent, route: Route) -> Self {
        Operation::Copy { to, from, route }.into()
    }

    pub(crate) fn fill(to: Extent, element: &'a [u8]) -> Self {
        Self {
            operation: Operation::Fill { to },
            arguments: Arguments::new(element, &[]),
        }
    }

    /// Returns whether the command can be a chain's node, which holds one kernel with no launch
    /// attributes.
    pub(crate) fn fits_in_node(&self) -> bool {
        match self.operation {
            Operation::Launch { config, .. } => !config.has_attributes(),
            Operation::Copy { route, .. } => route != Route::Engine,
            Operation::CopyRows { .. } | Operation::CopySpans { .. } => true,
            Operation::Fill { .. } => self.arguments.all_bytes().len() <= FILL_BYTES,
        }
    }
}

impl From<Operation> for Command<'_> {
    fn from(operation: Operation) -> Self {
        Self {
            operation,
            arguments: Arguments::new(&[], &[]),
        }
    }
}
