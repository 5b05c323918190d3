//! A call to a communicator, from when the user makes it until it is on the stream.
//!
//! A call is issued later and on another thread, and its future may be dropped meanwhile. So it
//! owns its buffers' regions instead of borrowing them, and marks them at once so that no other
//! work gets in between.

use std::ops::Range;
use std::sync::Arc;

use futures::channel::oneshot;

use crate::driver::Extent;
use crate::driver::nccl::{ElementType, Exchange, Pattern};
use crate::encode::{Encoder, Operand};
use crate::runtime::{Begun, Engine};
use crate::timeline::Point;
use crate::track::{Region, Tracked, Use, User};
use crate::{GpuFuture, Result};

/// The input or the output of an exchange: an owned form of an `Operand`.
#[derive(Clone)]
pub(super) struct Side {
    region: Arc<Region>,
    /// The range within the region.
    bytes: Range<usize>,
    is_unordered: bool,
    how: Use,
}

impl Side {
    pub(super) fn new(region: &Arc<Region>, operand: Operand<'_>, how: Use) -> Self {
        let start = (operand.address() - region.address()) as usize;
        Self {
            region: Arc::clone(region),
            bytes: start..start + operand.bytes,
            is_unordered: operand.unordered,
            how: match how {
                // Writing a whole buffer also clears any failure that its old contents carried.
                Use::Write if operand.as_whole().is_some() => Use::Overwrite,
                how => how,
            },
        }
    }

    /// Has the submission hold this memory and wait for conflicting work, and returns its
    /// addresses.
    fn claim(&self, encoder: &Encoder) -> Result<Extent> {
        let all = Operand::whole(&self.region, self.region.bytes());
        let mut operand = all.slice::<u8>(self.bytes.clone())?;
        operand.unordered = self.is_unordered;
        encoder.claim(operand, self.how)
    }
}

/// An exchange that has been checked, but whose memory no submission has claimed yet.
pub(super) struct Planned {
    pub(super) pattern: Pattern,
    pub(super) element: ElementType,
    /// The number of elements, in one rank's part if the sides differ in size.
    pub(super) count: usize,
    /// The one buffer of an exchange that has only one, or else the source and then the target.
    pub(super) sides: Vec<Side>,
}

/// One collective or group, on its way to the communicator's thread.
pub(super) struct Call {
    pub(super) planned: Vec<Planned>,
    /// The call's position on the communicator's timeline of verdicts.
    pub(super) verdict: Point,
    /// The promises of other communicators' calls, which must be issued before this call.
    pub(super) earlier: Vec<Point>,
    /// Passes the submission's future to the `Collective`, once the call has been issued.
    pub(super) answer: Option<oneshot::Sender<GpuFuture<()>>>,
    /// Makes a shutdown wait until the call has been issued.
    pub(super) _begun: Begun<Arc<Engine>>,
}

impl Call {
    /// Returns the sides that take part in ordering, which are all but the `unordered` views.
    fn ordered_sides(&self) -> impl Iterator<Item = &Side> {
        let all = self.planned.iter().flat_map(|planned| &planned.sides);
        all.filter(|side| !side.is_unordered)
    }

    /// Marks the call's memory as used by `promise`, which keeps conflicting work off it until the
    /// call has been issued.
    pub(super) fn mark(&self, promise: &Point) {
        let user = User {
            progress: promise.timeline.progress(),
            position: promise.position,
            command: 0,
        };
        for side in self.ordered_sides() {
            let _marked = side.region.marks().lock().add(user, side.how);
        }
    }

    /// Returns the unfinished work that the call's inputs come from.
    pub(super) fn writers(&self) -> Result<Vec<Point>> {
        let mut writers = Vec::new();
        for side in self
            .ordered_sides()
            .filter(|side| matches!(side.how, Use::Read | Use::Update))
        {
            writers.extend(side.region.marks().conflicts(Use::Read)?);
        }
        Ok(writers)
    }

    /// Claims all the call's memory for the submission, and returns the exchanges to give to NCCL.
    pub(super) fn claim(&self, encoder: &Encoder) -> Result<Vec<Exchange>> {
        let claim = |planned: &Planned| {
            let from = planned.sides[0].claim(encoder)?;
            Ok(Exchange {
                pattern: planned.pattern,
                element: planned.element,
                count: planned.count,
                from,
                to: planned
                    .sides
                    .get(1)
                    .map_or(Ok(from), |to| to.claim(encoder))?,
            })
        };
        self.planned.iter().map(claim).collect()
    }

    /// Clears earlier failures from the buffers that the call overwrites completely. It is called
    /// once the call is on the stream, while its submission is still open.
    pub(super) fn renew_outputs(&self) {
        let renewed = self
            .ordered_sides()
            .filter(|side| side.how == Use::Overwrite);
        renewed.for_each(|side| side.region.renew());
    }
}

impl Drop for Call {
    /// Makes the outputs depend on the call's verdict, so that reading them fails if the call does,
    /// even if it was never issued.
    fn drop(&mut self) {
        for side in self.ordered_sides().filter(|side| side.how != Use::Read) {
            side.region
                .marks()
                .add_sources(std::slice::from_ref(&self.verdict));
        }
    }
}
