//! What commands cost: their share of the driver's launch queue, and a hash that predicts their
//! duration.
//!
//! The driver keeps a stream's pending commands in a launch queue, and a launch blocks its thread
//! when that is full. Measured with driver 580, the queue holds 1,021 entries or 4 MiB, whichever
//! is reached first. Waits and untimed events take nothing.
//!
//! Both limits are counted here in one unit, the *place*: one entry of up to 4 KiB. A command that
//! takes more bytes counts as several places. Keeping a queue below [`MOST_PLACES`] then keeps its
//! launches from blocking.

use crate::admission::MOST_PLACES;
use crate::driver::{FILL_BYTES, Function, Graph, LaunchConfig, Params};
use crate::timeline::mix;
use crate::{Error, Result};

/// The bytes of the launch queue that one place stands for.
const PLACE_BYTES: usize = 4096;
/// The bytes that a launch takes in the queue, beside its arguments.
const LAUNCH_BYTES: usize = 2304;

/// How much *inline* memory counts as one place.
///
/// That is pinned memory which a closure takes on the spot, for a plain slice or a table of ranges.
/// A closure cannot wait for memory, so charging it as places is what bounds it.
const INLINE_BYTES_PER_PLACE: usize = 256 << 10;

/// Copies and fills of up to this size take about as long as the smallest do.
const SMALL_BYTES: u64 = 256 << 10;
/// Grids of up to this many blocks take about as long as the smallest do.
const SMALL_GRID: u64 = 256;

/// Rounds a size so that similar sizes become equal, and requests of ragged lengths share a
/// forecast. Sizes up to `small` form one class. Larger ones keep their top four bits, which makes
/// steps of about a tenth.
fn size_class(size: u64, small: u64) -> u64 {
    let size = size.max(small);
    let ignored_bits = size.ilog2() - 3;
    size >> ignored_bits << ignored_bits
}

/// The cost of one command, or the sum for a submission.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    /// The places that it takes in the launch queue.
    pub(super) places: usize,
    /// The part of `places` that does not count against the closure's limit. It depends on what
    /// other closures did, so the closure's author could not have avoided it.
    exempt: usize,
    /// A hash that is equal for work that should take equally long. Forecasts are kept by it.
    pub(super) kind: u64,
}

impl Cost {
    /// The cost of a command that takes one place: a copy, an allocation, a timed event or a call
    /// by other code.
    pub(crate) fn plain(kind: u64) -> Self {
        Self::new(1, kind)
    }

    /// The cost of a command that copies so many `bytes`.
    pub(crate) fn moving(bytes: usize) -> Self {
        Self::plain(size_class(bytes as u64, SMALL_BYTES))
    }

    /// The cost of a kernel launch. Large arguments take more places. The kind depends on the
    /// kernel and the size of its grid, but not on its arguments.
    pub(super) fn launch(function: &Function, config: &LaunchConfig, params: &Params) -> Self {
        let kind = function.raw as u64 ^ size_class(config.blocks(), SMALL_GRID).rotate_left(48);
        Self::new((params.size() + LAUNCH_BYTES).div_ceil(PLACE_BYTES), kind)
    }

    /// The cost of bringing a closure's inline memory from `before` to `after` bytes. It is worked
    /// out from the totals, so that many small amounts add up.
    pub(super) fn inline_memory(before: usize, after: usize) -> Self {
        Self::new(
            after / INLINE_BYTES_PER_PLACE - before / INLINE_BYTES_PER_PLACE,
            0,
        )
    }

    /// Adds places that stand for no command, and so leave the kind unchanged.
    pub(super) fn plus_places(mut self, more: Self) -> Self {
        self.places += more.places;
        self
    }

    /// The cost of filling so many `bytes` with copies of `element`. An element of over
    /// `FILL_BYTES` needs several commands. The kind is inverted, to differ from that of a copy of
    /// the same size.
    pub(super) fn fill(element: &[u8], bytes: usize) -> Self {
        let kind = !Self::moving(bytes).kind;
        let parts = element.len().div_ceil(FILL_BYTES);
        Self::new(parts + usize::from(parts > 1), kind)
    }

    /// The cost of launching a graph. `own_copies` is how many of its nodes are our copies within
    /// the device.
    ///
    /// Kernels and such copies take one place for about 4,000 nodes, and are charged about twice
    /// that. Any other node, such as a library's memset, may take two places.
    pub(super) fn replay(graph: &Graph, own_copies: usize, kind: u64) -> Self {
        let others = (graph.nodes - graph.kernels).saturating_sub(own_copies);
        Self::new(1 + graph.nodes / 2048 + 2 * others, kind)
    }

    /// Adds the cost of uploading a graph of so many `nodes`. The driver uploads a graph again when
    /// it is launched at another priority than last time.
    pub(super) fn with_upload(mut self, nodes: usize) -> Self {
        self.exempt = nodes / 12;
        self.places += self.exempt;
        self
    }

    /// Keeps only the kind, for a command whose places have been counted already.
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

    /// Adds the next command to a submission's cost. The kind depends on the order of the commands.
    pub(super) fn plus(self, command: Self) -> Self {
        Self {
            places: self.places + command.places,
            exempt: self.exempt + command.exempt,
            kind: mix(self.kind, command.kind),
        }
    }

    /// Fails if a closure of this cost could fill the launch queue, and so block its thread.
    ///
    /// A closure is admitted while its queue uses fewer than `room` places, so it can count on the
    /// rest of [`MOST_PLACES`]. If it `asked` for more places beforehand, the gate has waited until
    /// those were free.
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
