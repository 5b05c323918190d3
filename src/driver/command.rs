//! The commands that the crate puts on a stream. Each has this one form, whether it then goes
//! alone, in a chain or into a capture.

use super::launch::{Arguments, Extent, Function, LaunchConfig, Pitched};

/// The most bytes of an element that one fill command carries.
pub(crate) const FILL_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub(crate) struct Command<'a> {
    pub(crate) operation: Operation,
    /// Those of a launch. A fill has its element as the bytes.
    pub(crate) arguments: Arguments<'a>,
}

/// All of a command that has a fixed size.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operation {
    /// *Stalls* if the kernel needs more stack than is reserved.
    Launch {
        /// The driver gives an unloaded kernel's handle to a new one, so commands are compared by
        /// this as well.
        id: u64,
        function: usize,
        stack_bytes: usize,
        config: LaunchConfig,
    },
    /// By the copy engine it *blocks* if both sides are on the host.
    Copy {
        to: Extent,
        from: Extent,
        route: Route,
    },
    /// `on_host` says that a side is, so that the bus sets the pace.
    CopyRows {
        to: Pitched,
        from: Pitched,
        width: usize,
        rows: usize,
        on_host: bool,
    },
    /// Copies each `Span` of a `table` in pinned memory.
    CopySpans {
        to: Extent,
        from: Extent,
        table: Extent,
        on_host: bool,
    },
    /// Repeats an element over `to`. That takes a place for each `FILL_BYTES` of the element, and one
    /// more if those are several.
    Fill { to: Extent },
}

/// What makes a copy.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Engine,
    Kernel,
    /// A kernel in a chain, and the engine by itself.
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

    /// Whether it can be one kernel with no attributes, which is all that a chain's node holds.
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
