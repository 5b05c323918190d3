//! What commands take of the driver's launch queue.
//!
//! Measured with driver 580: the queue has 1,021 places and 4 MiB, and a launch blocks when either
//! is used up. Waits and untimed events take nothing.

use crate::admission::MOST_PLACES;
use crate::driver::{FILL_BYTES, Function, Graph, LaunchConfig, Params};
use crate::timeline::mix;
use crate::{Error, Result};

const PLACE_BYTES: usize = 4096;
/// What a launch takes beside its arguments.
const LAUNCH_BYTES: usize = 2304;

/// A plain slice or a table of ranges takes pinned memory that no closure can wait for. So this much
/// of it counts as a place, and room bounds both.
const INLINE_BYTES_PER_PLACE: usize = 256 << 10;

/// Copies and fills of up to this size, and grids of up to this many blocks, take about as long as the
/// smallest do.
const SMALL_BYTES: u64 = 256 << 10;
const SMALL_GRID: u64 = 256;

/// The same for sizes that are `small`, and for others that are within about a tenth of each other.
/// Requests of ragged lengths then share a forecast.
fn size_class(size: u64, small: u64) -> u64 {
    let size = size.max(small);
    let ignored_bits = size.ilog2() - 3;
    size >> ignored_bits << ignored_bits
}

/// The cost of one command, or of all in a submission.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub(super) places: usize,
    /// Those of the places that depend on what other closures did, and so never fail this one.
    exempt: usize,
    /// Equal for work that should take equally long.
    pub(super) kind: u64,
}

impl Cost {
    /// A copy, an allocation, a timed event or a foreign call.
    pub(crate) fn plain(kind: u64) -> Self {
        Self::new(1, kind)
    }

    /// A command that copies or fills so many bytes.
    pub(crate) fn moving(bytes: usize) -> Self {
        Self::plain(size_class(bytes as u64, SMALL_BYTES))
    }

    pub(super) fn launch(function: &Function, config: &LaunchConfig, params: &Params) -> Self {
        let kind = function.raw as u64 ^ size_class(config.blocks(), SMALL_GRID).rotate_left(48);
        Self::new((params.size() + LAUNCH_BYTES).div_ceil(PLACE_BYTES), kind)
    }

    /// Inline memory that brings a closure's total from `before` to `after` bytes.
    pub(super) fn inline_memory(before: usize, after: usize) -> Self {
        Self::new(
            after / INLINE_BYTES_PER_PLACE - before / INLINE_BYTES_PER_PLACE,
            0,
        )
    }

    /// Like `plus`, for places that stand for no command.
    pub(super) fn plus_places(mut self, more: Self) -> Self {
        self.places += more.places;
        self
    }

    pub(super) fn fill(element: &[u8], bytes: usize) -> Self {
        let kind = !Self::moving(bytes).kind;
        let parts = element.len().div_ceil(FILL_BYTES);
        Self::new(parts + usize::from(parts > 1), kind)
    }

    /// Kernels, and copies on the device, take one place for about 4,000 nodes. Any other node,
    /// such as a library's memset, may take two.
    pub(super) fn replay(graph: &Graph, own_copies: usize, kind: u64) -> Self {
        let others = (graph.nodes - graph.kernels).saturating_sub(own_copies);
        Self::new(1 + graph.nodes / 2048 + 2 * others, kind)
    }

    /// The driver uploads a graph again if its priority has changed.
    pub(super) fn with_upload(mut self, nodes: usize) -> Self {
        self.exempt = nodes / 12;
        self.places += self.exempt;
        self
    }

    pub(super) fn only_kind(self) -> Self {
        Self {
            kind: self.kind,
            ..Self::default()
        }
    }

    fn new(places: usize, kind: u64) -> Self {
        Self {
            places,
            kind,
            ..Self::default()
        }
    }

    pub(super) fn plus(self, command: Self) -> Self {
        Self {
            places: self.places + command.places,
            exempt: self.exempt + command.exempt,
            kind: mix(self.kind, command.kind),
        }
    }

    /// Fails if a closure of this cost could block its thread, on a queue with this `room`. It may
    /// have `asked` for more places beforehand.
    pub(super) fn require_fit(self, room: usize, asked: usize) -> Result<()> {
        let most = asked.max(MOST_PLACES - room);
        if self.places - self.exempt > most {
            return Err(Error::invalid(format!(
                "a closure on a queue with room for {room} may enqueue at most {most} commands, \
                 where large arguments, graphs and lists of ranges count as several; split it, ask \
                 for up to {MOST_PLACES} with `Run::room`, or use `Queue::offload`"
            )));
        }
        Ok(())
    }
}
