//! A group of exchanges, from when it is called until it is issued.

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

/// An operand that outlives its borrow.
#[derive(Clone)]
pub(super) struct Side {
    region: Arc<Region>,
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
                Use::Write if operand.as_whole().is_some() => Use::Overwrite,
                how => how,
            },
        }
    }

    fn claim(&self, encoder: &Encoder) -> Result<Extent> {
        let all = Operand::whole(&self.region, self.region.bytes());
        let mut operand = all.slice::<u8>(self.bytes.clone())?;
        operand.unordered = self.is_unordered;
        encoder.claim(operand, self.how)
    }
}

/// An exchange whose memory has not been claimed.
pub(super) struct Planned {
    pub(super) pattern: Pattern,
    pub(super) element: ElementType,
    pub(super) count: usize,
    /// One side, or the source and the target.
    pub(super) sides: Vec<Side>,
}

pub(super) struct Call {
    pub(super) planned: Vec<Planned>,
    pub(super) verdict: Point,
    /// The promises of other communicators that come first.
    pub(super) earlier: Vec<Point>,
    pub(super) answer: Option<oneshot::Sender<GpuFuture<()>>>,
    pub(super) _begun: Begun<Arc<Engine>>,
}

impl Call {
    fn ordered_sides(&self) -> impl Iterator<Item = &Side> {
        let all = self.planned.iter().flat_map(|planned| &planned.sides);
        all.filter(|side| !side.is_unordered)
    }

    /// Keeps all other work off its memory until the `promise` is kept.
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

    /// The unfinished work that its inputs come from.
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

    /// It is on the stream, and its submission is still open.
    pub(super) fn renew_outputs(&self) {
        let renewed = self
            .ordered_sides()
            .filter(|side| side.how == Use::Overwrite);
        renewed.for_each(|side| side.region.renew());
    }
}

impl Drop for Call {
    /// Its outputs fail with it, even if it was never issued.
    fn drop(&mut self) {
        for side in self.ordered_sides().filter(|side| side.how != Use::Read) {
            side.region
                .marks()
                .add_sources(std::slice::from_ref(&self.verdict));
        }
    }
}
