//! A submission while it is being enqueued: what it touches, and the event that ends it.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;

use super::marks::Conflicts;
use super::record::{Draft, Interest};
use super::{Access, Engine, Lane, Origin, Point, Resource, Turn};
use crate::driver::{Driver, Event, Graph, Saved, Stream};
use crate::{Error, Result};

/// The most commands in one closure. With a queue's room, it stays under what the driver holds.
const MAX_COMMANDS: usize = 256;

/// Keeps its thread bound to the context. Its owner ends it with `commit`, `discard` or
/// `end_capture`, also when a closure has panicked.
pub(crate) struct Work {
    lane: Arc<Lane>,
    /// Work on a lane that no queue shares takes neither a turn nor room.
    turn: Option<Turn>,
    saved: Saved,
    may_block: bool,
    draft: RefCell<Draft>,
    /// The lane has detours.
    detoured: Cell<bool>,
    /// Why something that the work does not cover may be using what it holds.
    uncovered: OnceCell<Error>,
    /// Present while commands go into a graph instead of running.
    captured: Option<RefCell<Captured>>,
}

/// What each replay of a graph uses.
#[derive(Default)]
pub(crate) struct Captured(Vec<(Arc<dyn Resource>, Access)>);

impl Captured {
    pub(crate) fn uses(&self) -> &[(Arc<dyn Resource>, Access)] {
        &self.0
    }

    fn add(&mut self, resource: Arc<dyn Resource>, access: Access) {
        match self
            .0
            .iter_mut()
            .find(|(other, _)| Arc::ptr_eq(other, &resource))
        {
            Some(known) if access == Access::Write => known.1 = access,
            Some(_) => {}
            None => {
                resource.marks().inspect(|marks| marks.count_graphs(1));
                self.0.push((resource, access));
            }
        }
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        let marks = self.0.iter().filter_map(|(resource, _)| resource.marks());
        marks.for_each(|marks| marks.count_graphs(-1));
    }
}

impl Work {
    /// Opens work on a queue. With `may_block`, this is a thread of ours and there is no cap.
    pub(crate) fn open(turn: Turn, may_block: bool) -> Result<Self> {
        let mut work = Self::open_unshared(Arc::clone(turn.lane()))?;
        (work.turn, work.may_block) = (Some(turn), may_block);
        // Only now is the work counted, so only now is a shutdown sure to see it.
        match work.engine().admitting() {
            Ok(()) => Ok(work),
            Err(error) => {
                work.discard();
                Err(error)
            }
        }
    }

    /// Opens work on a lane that the caller has to itself.
    pub(crate) fn open_unshared(lane: Arc<Lane>) -> Result<Self> {
        let engine = lane.engine();
        let saved = Saved::bind(engine.driver()).map_err(|error| engine.observe(error))?;
        let draft = lane
            .refuse_captured()
            .and_then(|()| lane.draft())
            .map_err(|error| {
                saved.restore(engine.driver());
                engine.observe(error)
            })?;
        Ok(Self {
            lane,
            turn: None,
            saved,
            may_block: false,
            draft: RefCell::new(draft),
            detoured: Cell::new(false),
            uncovered: OnceCell::new(),
            captured: None,
        })
    }

    pub(crate) fn lane(&self) -> &Arc<Lane> {
        &self.lane
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        self.lane.engine()
    }

    /// Where this work will end.
    pub(crate) fn point(&self) -> Point {
        Point::new(Arc::clone(&self.lane), self.draft.borrow().position)
    }

    /// Fails if `what`, which `owner` made, is of another `Gpu`.
    pub(crate) fn refuse_foreign(&self, owner: &Arc<Engine>, what: &str) -> Result<()> {
        if Arc::ptr_eq(owner, self.engine()) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the {what} belongs to another Gpu ({:?}) than queue {:?}",
            owner.name(),
            self.lane.name()
        )))
    }

    /// Notes that something that the work does not cover may be using what it holds.
    pub(crate) fn uncover(&self, cause: Error) {
        self.leak_held(self.uncovered.get_or_init(|| cause));
    }

    /// Fails after `uncover`, and leaks what the work has come to hold since.
    pub(crate) fn check_covered(&self) -> Result<()> {
        self.uncovered.get().map_or(Ok(()), |cause| {
            self.leak_held(cause);
            Err(cause.clone())
        })
    }

    fn leak_held(&self, cause: &Error) {
        let leak = |resource: &Arc<dyn Resource>| resource.leak(self.engine(), cause);
        self.draft.borrow().held.iter().for_each(leak);
        if let Some(captured) = &self.captured {
            captured.borrow().0.iter().for_each(|used| leak(&used.0));
        }
    }

    /// Fails inside a capture, saying that `what` cannot be part of a graph.
    pub(crate) fn refuse_in_graph(&self, what: &str) -> Result<()> {
        match self.captured {
            Some(_) => Err(Error::invalid(format!(
                "a graph cannot capture {what}; do that before the capture, or around `replay`"
            ))),
            None => Ok(()),
        }
    }

    /// Counts one command. `kind` tells it from commands that take another time to run.
    pub(crate) fn count(&self, kind: u64) -> Result<()> {
        let mut draft = self.draft.borrow_mut();
        if draft.commands >= MAX_COMMANDS && !self.may_block && self.captured.is_none() {
            return Err(Error::invalid(format!(
                "a closure may enqueue at most {MAX_COMMANDS} commands, as more could block its \
                 thread; split it, use `Queue::offload`, or capture a graph"
            )));
        }
        draft.commands += 1;
        draft.signature =
            (draft.signature.rotate_left(5) ^ kind).wrapping_mul(0x517c_c1b7_2722_0a95);
        Ok(())
    }

    /// Counts and enqueues one command.
    pub(crate) fn enqueue<T>(
        &self,
        kind: u64,
        call: impl FnOnce(&dyn Driver, Stream) -> Result<T>,
    ) -> Result<T> {
        self.count(kind)?;
        self.rejoin()?;
        self.call(call)
    }

    /// Makes a driver call about this work's stream, which is live, in its bound context.
    pub(crate) fn call<T>(&self, call: impl FnOnce(&dyn Driver, Stream) -> Result<T>) -> Result<T> {
        let engine = self.engine();
        call(engine.driver(), self.lane.stream()).map_err(|error| engine.observe(error))
    }

    /// Keeps `resource` alive until the work is done, and marks it busy, without waiting for its
    /// other users.
    pub(crate) fn hold(&self, resource: Arc<dyn Resource>) {
        _ = self.claim(resource, Access::Write);
    }

    /// Holds `resource`, and orders what is enqueued next after the work that `access` conflicts
    /// with on other queues.
    pub(crate) fn touch(&self, resource: Arc<dyn Resource>, access: Access) -> Result<()> {
        self.claim(resource, access)?
            .iter()
            .try_for_each(|point| self.after(point))
    }

    fn claim(&self, resource: Arc<dyn Resource>, access: Access) -> Conflicts {
        resource.held_by(self.engine());
        if let Some(captured) = &self.captured {
            captured.borrow_mut().add(resource, access);
            return Ok(Default::default());
        }
        let mut draft = self.draft.borrow_mut();
        let claim = resource
            .marks()
            .map(|marks| marks.claim(&self.lane, draft.position, access));
        if claim.as_ref().is_none_or(|claim| claim.first) {
            draft.held.push(resource);
        }
        claim.map_or_else(|| Ok(Default::default()), |claim| claim.conflicts)
    }

    /// Orders what is enqueued next after `point`.
    pub(crate) fn after(&self, point: &Point) -> Result<()> {
        self.refuse_in_graph("a wait for other work")?;
        if Arc::ptr_eq(point.lane(), &self.lane) {
            return Ok(());
        }
        // SAFETY: the stream is live and its context is bound. An error may be another `Gpu`'s,
        // so it is not latched here.
        if unsafe { point.order_before(self.lane.stream(), self.engine()) }? {
            self.count(0)?;
        }
        Ok(())
    }

    /// Orders what is enqueued next after all that is now on `other`. Returns whether that took a
    /// command, which the caller counts.
    ///
    /// # Safety
    ///
    /// `other` is a live stream of this context.
    pub(crate) unsafe fn join(&self, other: Stream) -> Result<bool> {
        if other == self.lane.stream() {
            return Ok(false);
        }
        self.refuse_in_graph("work on another stream")?;
        // SAFETY: the caller's promise.
        self.call(|driver, stream| unsafe {
            driver.refuse_capturing(other)?;
            driver.order(other, stream).map(|()| true)
        })
    }

    /// Orders what is enqueued next on `other` after this work so far.
    ///
    /// # Safety
    ///
    /// `other` is a live stream of this context.
    pub(crate) unsafe fn fork(&self, other: Stream) -> Result<()> {
        self.rejoin()?;
        if other == self.lane.stream() {
            return Ok(());
        }
        self.refuse_in_graph("work on another stream")?;
        // SAFETY: the caller's promise.
        self.call(|driver, stream| unsafe {
            driver.refuse_capturing(other)?;
            driver.order(stream, other)
        })
    }

    /// Notes that part of this work runs on another stream, and ends wherever `end` is recorded.
    ///
    /// # Safety
    ///
    /// The event is live until `end_detours`.
    pub(crate) unsafe fn add_detour(&self, end: Event) {
        self.detoured.set(true);
        self.lane.edit_detours(|detours| detours.push(end));
    }

    /// Orders what is enqueued next after this work's detours so far.
    pub(crate) fn rejoin(&self) -> Result<()> {
        match self.detoured.get() {
            true => self.call(|_, _| self.lane.rejoin()),
            false => Ok(()),
        }
    }

    pub(crate) fn end_detours(&self) -> Result<()> {
        let rejoined = self.rejoin();
        if self.detoured.take() {
            self.lane.edit_detours(Vec::clear);
        }
        rejoined
    }

    /// Ends this work where `stream` is now, instead of on the lane's own stream.
    ///
    /// # Safety
    ///
    /// `stream` is live, and nothing else is enqueued for this work.
    pub(crate) unsafe fn end_on(&self, stream: Stream) -> Result<()> {
        let mut draft = self.draft.borrow_mut();
        // SAFETY: the caller's promise; the event is the lane's.
        self.call(|driver, _| unsafe { driver.record(*draft.event, stream) })?;
        draft.recorded = true;
        Ok(())
    }

    /// Records the event and puts the work in flight. A closure that failed may have enqueued
    /// something first, so this happens whether or not the work is `wanted`.
    pub(crate) fn commit(self, origin: Origin, wanted: bool) -> Result<Point> {
        let already = self.draft.borrow().recorded;
        let recorded = if already {
            Ok(())
        } else {
            // SAFETY: the stream is the lane's own.
            self.lane
                .refuse_captured()
                .and_then(|()| unsafe { self.end_on(self.lane.stream()) })
        };
        let Self {
            lane,
            turn,
            saved,
            draft,
            ..
        } = self;
        let mut draft = draft.into_inner();
        saved.restore(lane.engine().driver());
        draft.commands = if turn.is_some() {
            draft.commands.max(1)
        } else {
            0
        };
        let point = Point::new(
            turn.map_or_else(|| Arc::clone(&lane), Turn::into_lane),
            draft.position,
        );
        let interest = if wanted && recorded.is_ok() {
            Interest::Awaited
        } else {
            Interest::Rejected
        };
        // If the record failed, the poller tries again, and only then is anything released.
        lane.commit(draft, origin, interest);
        recorded.map(|()| point)
    }

    /// Ends work that enqueued nothing and touched nothing.
    pub(crate) fn discard(self) {
        self.saved.restore(self.lane.engine().driver());
        self.lane.discard(self.draft.into_inner());
    }

    /// Sends what follows into a graph.
    pub(crate) fn begin_capture(&mut self) -> Result<()> {
        // SAFETY: the stream is live.
        self.call(|driver, stream| unsafe { driver.begin_capture(stream) })?;
        self.captured = Some(RefCell::default());
        Ok(())
    }

    pub(crate) fn end_capture(mut self) -> Result<(Graph, Captured)> {
        // SAFETY: the stream is live.
        let graph = self.call(|driver, stream| unsafe { driver.end_capture(stream) });
        let captured = self.captured.take().unwrap_or_default().into_inner();
        self.discard();
        Ok((graph?, captured))
    }
}
