//! Ordering an open submission with other timelines and with foreign streams.
//!
//! A wait takes no place in the launch queue, so none is counted against a closure.

use std::any::Any;
use std::sync::Arc;

use super::encoder::Encoder;
use crate::Result;
use crate::driver::StreamRef;
#[cfg(feature = "nccl")]
use crate::timeline::Kind;
use crate::timeline::{Point, SideStream};

impl Encoder {
    /// Orders what is enqueued next after `point`. If the point is a collective's result or is on
    /// another `Gpu`, it also becomes a source of this submission.
    pub(crate) fn after(&self, point: &Point) -> Result<()> {
        self.refuse_in_graph("a wait for other work")?;
        if Arc::ptr_eq(&point.timeline, &self.timeline) {
            return Ok(());
        }
        #[cfg(feature = "nccl")]
        match point.timeline.kind() {
            Kind::Promises if self.keeps_promise => return Ok(()),
            Kind::Verdicts => {
                if point.outcome().transpose()?.is_none() {
                    self.add_source(point);
                }
                return Ok(());
            }
            _ => {}
        }
        if !Arc::ptr_eq(point.timeline.engine(), self.engine()) && point.outcome().is_none() {
            self.add_source(point);
        }
        let mut waited = self.waited.borrow_mut();
        let index = waited.binary_search_by_key(&Arc::as_ptr(&point.timeline), |earlier| {
            Arc::as_ptr(&earlier.timeline)
        });
        let known = index.is_ok_and(|index| waited[index].position >= point.position);
        // The result is wrapped so that `call` does not inspect its error. That error may be
        // another `Gpu`'s fault, which must not fail this one.
        let order = || self.call(|_, stream| Ok(point.order_own_stream(stream, self.engine())))?;
        if known {
            return Ok(());
        }
        self.timeline.note_dependency(point);
        // A wait for a submission that is still open covers only a part of it, and so is not
        // remembered.
        if order()? {
            match index {
                Ok(index) => waited[index].position = point.position,
                Err(index) => waited.insert(index, point.clone()),
            }
        }
        Ok(())
    }

    /// Makes this submission fail if `point` does. Only the latest point of each timeline is kept.
    fn add_source(&self, point: &Point) {
        let mut sources = self.sources.borrow_mut();
        let same_timeline = |source: &&mut Point| Arc::ptr_eq(&source.timeline, &point.timeline);
        match sources.iter_mut().find(same_timeline) {
            Some(known) => known.position = known.position.max(point.position),
            None => sources.push(point.clone()),
        }
    }

    /// Orders what is enqueued next after all that is now on `other`, a stream of this context.
    pub(crate) fn join(&self, other: StreamRef<'_>) -> Result<()> {
        self.timeline.note_waits_for_other_code();
        self.order(other, other, self.timeline.stream())
    }

    /// Orders what is enqueued next on `other`, a stream of this context, after the submission so
    /// far.
    pub(crate) fn fork(&self, other: StreamRef<'_>) -> Result<()> {
        self.join_side_streams()?;
        self.timeline.note_awaited_by_other_code();
        self.order(other, self.timeline.stream(), other)
    }

    /// Makes the stream `then` wait for all that is now on `first`. `other` is whichever of the two
    /// is not ours.
    fn order(&self, other: StreamRef<'_>, first: StreamRef<'_>, then: StreamRef<'_>) -> Result<()> {
        if first == then {
            return Ok(());
        }
        self.refuse_in_graph("work on another stream")?;
        self.call(|driver, _| {
            driver.refuse_capturing(other)?;
            driver.order(first, then)
        })
    }

    /// Covers a call that other code is about to make on `other`, a stream of this context, with
    /// resources that the submission holds. Returns the side stream for `other`, which `make`
    /// creates the first time, or `None` if `other` is our own stream.
    ///
    /// We cannot prevent that call. During a capture it would run at once, and not join the graph.
    /// So the capture fails, but the call is still ordered and covered.
    pub(crate) fn lend_to<S: SideStream>(
        &self,
        other: StreamRef<'_>,
        make: impl FnOnce() -> Result<S>,
    ) -> Result<Option<Arc<S>>> {
        if other == self.timeline.stream() {
            return self.join_side_streams().map(|()| None);
        }
        match (
            self.captured(),
            self.refuse_in_graph("work on another stream"),
        ) {
            (Some(captured), Err(refusal)) => {
                self.failure.get_or_init(|| refusal);
                self.call(|driver, _| driver.refuse_capturing(other))?;
                for (resource, how) in captured.borrow().uses() {
                    for point in resource.marks().conflicts(how)? {
                        point.order_before(other, self.engine())?;
                    }
                }
            }
            _ => self.fork(other)?,
        }
        let find = |sides: &mut Vec<Arc<dyn SideStream>>| {
            sides.iter().find(|side| side.is(other)).cloned()
        };
        let known = self.timeline.side_streams(find);
        if let Some(Ok(known)) = known.map(|side| (side as Arc<dyn Any + Send + Sync>).downcast()) {
            return Ok(Some(known));
        }
        let side = Arc::new(make()?);
        self.has_side_streams.set(true);
        self.timeline
            .side_streams(|sides| sides.push(Arc::clone(&side) as _));
        Ok(Some(side))
    }

    /// Orders what is enqueued next after all that has been enqueued on side streams.
    pub(crate) fn join_side_streams(&self) -> Result<()> {
        if self.has_side_streams.get() && self.captured().is_none() {
            self.call(|_, _| self.timeline.join_side_streams())
        } else {
            Ok(())
        }
    }

    /// Makes the stream wait for all side streams, at the closure's end. If that fails, their work
    /// is not covered, and the submission's resources are leaked.
    pub(super) fn end_side_streams(&self) {
        if !self.has_side_streams.get() {
            return;
        }
        let sides = self.timeline.side_streams(|sides| sides.clone());
        let finished = self.call(|_, _| Ok(sides.iter().try_for_each(|side| side.finish())));
        let joined = self.join_side_streams();
        self.has_side_streams.set(false);
        self.timeline.side_streams(Vec::clear);
        if let Err(error) = finished.and_then(|it| it).and(joined) {
            self.fail_and_leak(error);
        }
    }
}
