//! An encoder's life: opening it, and putting it in flight.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use smallvec::SmallVec;

use super::captured::Captured;
use super::cost::Cost;
use super::traffic::Traffic;
use crate::admission::{Charge, Turn};
use crate::driver::{Address, Event, Saved, StreamRef};
use crate::runtime::{Coop, Engine};
use crate::sync::{MILLISECOND, Nanos, contain};
use crate::timeline::{
    Access, Completion, Held, InFlight, Interest, Point, Resource, Timeline, Trace,
};
use crate::track::User;
use crate::{Error, Result};

/// A closure that holds its worker this long is counted and logged. A full closure of launches
/// takes a tenth of it.
const STALL: Nanos = 10 * MILLISECOND;

/// Keeps its thread bound to the context.
pub(crate) struct Encoder {
    pub(super) timeline: Arc<Timeline>,
    position: u64,
    /// No other submission in the process has it.
    pub(super) id: u64,
    /// The addresses of the last few modules that it has marked.
    pub(super) modules: RefCell<SmallVec<[usize; 4]>>,
    /// Gone once the submission is no longer open.
    event: Option<Arc<Event>>,
    recorded: Cell<bool>,
    pub(super) mode: Mode,
    /// That of its commands one by one, which is what limits it.
    pub(super) cost: Cell<Cost>,
    /// The places that it has really taken in the driver, which is what it is charged.
    pub(super) places: Cell<usize>,
    pub(super) inline_bytes: Cell<usize>,
    /// The timeline's record may have commands.
    pub(super) has_recorded: Cell<bool>,
    /// The buffer that was allocated since the last command, or zero.
    pub(super) new_buffer: Cell<Address>,
    /// It has a kernel that may fill the device.
    pub(super) fills_device: Cell<bool>,
    /// The fewest waves of blocks that such a kernel has, if `High` queues need to know.
    pub(super) fewest_waves: Cell<Option<(Arc<Traffic>, u64)>>,
    /// The bytes that it has counted as traffic of a queue that only copies, in case it launches long blocks after all.
    pub(super) engine_bytes: Cell<usize>,
    pub(super) held: RefCell<Held>,
    /// For each other timeline, in order of address, the latest point that the stream waits for.
    pub(super) waited: RefCell<SmallVec<[Point; 4]>>,
    /// The unfinished collectives, and work on other `Gpu`s, that it waits for. If one fails, so has the submission.
    pub(super) sources: RefCell<Vec<Point>>,
    pub(super) has_side_streams: Cell<bool>,
    /// It keeps the oldest promise, so any that it meets is its own or a later one.
    #[cfg(feature = "nccl")]
    pub(crate) keeps_promise: bool,
    /// Why the submission fails, even if its closure does not.
    pub(super) failure: OnceCell<Error>,
    /// Work that the submission does not cover may be using what it holds.
    uncovered: Cell<bool>,
    pub(super) in_foreign_call: Cell<bool>,
    pub(super) trace: Trace,
    opened: Nanos,
    saved: Saved,
}

pub(super) enum Mode {
    Live(Turn),
    /// Boxed, as every submission's encoder is moved several times before its first command.
    Capture(Turn, Box<RefCell<Captured>>),
    Foreign,
    /// The turn has been taken out.
    Closed,
}

/// Each thread takes a long run of ids at a time, so that threads share no counter for each submission.
fn new_id() -> u64 {
    const RUN: u64 = 1 << 20;
    static TAKEN: AtomicU64 = AtomicU64::new(RUN);
    thread_local!(static NEXT: Cell<u64> = const { Cell::new(0) });
    let id = match NEXT.get() {
        next if next.is_multiple_of(RUN) => TAKEN.fetch_add(RUN, Relaxed),
        next => next,
    };
    NEXT.set(id + 1);
    id
}

impl Encoder {
    pub(crate) fn live(timeline: &Arc<Timeline>, turn: Turn, trace: Trace) -> Result<Self> {
        let refused_from = turn.refused_from;
        let mut encoder = Self::open(timeline, Mode::Live(turn), trace)?;
        timeline
            .progress()
            .open
            .set_offloaded(encoder.is_offloaded());
        // Only now is the submission counted, so only now is a shutdown sure to see it.
        let admitted = timeline.engine().health.require_before(refused_from);
        let free = admitted.and_then(|()| encoder.refuse_captured());
        free.inspect_err(|_| encoder.discard("rejected"))?;
        encoder.trace.enter();
        Ok(encoder)
    }

    /// The caller has the timeline to itself. Unless it calls `end_on`, nothing goes in flight.
    pub(crate) fn foreign(timeline: &Arc<Timeline>, trace: Trace) -> Result<Self> {
        Self::open(timeline, Mode::Foreign, trace)
    }

    fn open(timeline: &Arc<Timeline>, mode: Mode, mut trace: Trace) -> Result<Self> {
        let engine = timeline.engine();
        let driver = &**timeline.engine().driver();
        let opened = engine.now();
        let bound = Saved::bind(driver).and_then(|saved| {
            let next = timeline.open().inspect_err(|_| saved.restore(driver))?;
            Ok((saved, next))
        });
        let bound = bound.inspect_err(|_| trace.finish("rejected", 0));
        let (saved, (position, event)) = bound.map_err(|error| engine.observe(error))?;
        Ok(Self {
            timeline: Arc::clone(timeline),
            position,
            id: new_id(),
            modules: RefCell::default(),
            event: Some(event),
            recorded: Cell::new(false),
            mode,
            cost: Cell::default(),
            places: Cell::new(0),
            inline_bytes: Cell::new(0),
            has_recorded: Cell::new(false),
            new_buffer: Cell::new(0),
            fills_device: Cell::new(false),
            fewest_waves: Cell::new(None),
            engine_bytes: Cell::new(0),
            held: RefCell::default(),
            waited: RefCell::default(),
            sources: RefCell::default(),
            has_side_streams: Cell::new(false),
            #[cfg(feature = "nccl")]
            keeps_promise: false,
            failure: OnceCell::new(),
            uncovered: Cell::new(false),
            in_foreign_call: Cell::new(false),
            trace,
            opened,
            saved,
        })
    }

    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        self.timeline.engine()
    }

    /// Whether this is one of our own threads, which may block.
    pub(super) fn is_offloaded(&self) -> bool {
        matches!(&self.mode, Mode::Live(turn) if turn.is_offloaded())
    }

    pub(super) fn captured(&self) -> Option<&RefCell<Captured>> {
        match &self.mode {
            Mode::Capture(_, captured) => Some(captured),
            _ => None,
        }
    }

    /// Fails if `what`, which `owner` made, is of another `Gpu`.
    pub(crate) fn require_own(&self, owner: &Arc<Engine>, what: &str) -> Result<()> {
        if Arc::ptr_eq(owner, self.engine()) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the {what} belongs to another Gpu ({:?}) than queue {:?}",
            owner.name(),
            self.timeline.name()
        )))
    }

    /// Fails inside a capture, saying that `what` cannot be part of a graph.
    pub(crate) fn refuse_in_graph(&self, what: &str) -> Result<()> {
        if self.captured().is_some() {
            return Err(Error::invalid(format!(
                "a graph cannot capture {what}; do that before the capture, or around `replay`"
            )));
        }
        Ok(())
    }

    /// The command that is being made.
    pub(super) fn user(&self) -> User<'_> {
        let progress = self.timeline.progress();
        User {
            progress,
            position: self.position,
            command: progress.open.command(),
        }
    }

    /// Fails the submission, and leaks all that it holds or comes to hold: work that it cannot
    /// cover may be using that.
    pub(crate) fn uncover(&self, cause: Error) {
        self.failure.get_or_init(|| cause);
        self.uncovered.set(true);
        self.leak_if_uncovered();
    }

    pub(super) fn leak_if_uncovered(&self) {
        if let (true, Some(cause)) = (self.uncovered.get(), self.failure.get()) {
            let leak = |held: &dyn Resource, access| held.leak(self.engine(), cause, access);
            self.held
                .borrow()
                .iter()
                .for_each(|(resource, access)| leak(&**resource, *access));
            if let Some(captured) = self.captured() {
                captured
                    .borrow()
                    .held()
                    .for_each(|resource| leak(&**resource, Access::Read));
                captured
                    .borrow()
                    .uses()
                    .for_each(|(resource, how)| leak(&**resource, how.access()));
            }
        }
    }

    /// Ends the submission where `stream` is now. Nothing else is enqueued for it.
    pub(crate) fn end_on(&self, stream: StreamRef<'_>) -> Result<()> {
        let event = self.event.as_ref().expect("the submission is open");
        self.call(|driver, _| driver.record(event, stream))?;
        self.recorded.set(true);
        Ok(())
    }

    /// Ends a submission for work that is known to be done. Its event is new or has happened, and
    /// either reads as complete.
    pub(crate) fn end_at_once(&self) {
        self.recorded.set(true);
    }

    /// Ends the submission with an event that other code records.
    pub(crate) fn end_with(&mut self, event: Event) {
        if let Some(unused) = self.event.replace(Arc::new(event)) {
            self.timeline.recycle_event(unused);
        }
        self.recorded.set(true);
    }

    /// Puts the submission in flight, for a future to await.
    pub(crate) fn commit(mut self) -> Result<Completion> {
        self.close(Interest::Awaited)?;
        Ok(Completion::new(self.end(), &self.sources.borrow()))
    }

    /// Where the submission will end.
    pub(crate) fn end(&self) -> Point {
        self.timeline.point(self.position)
    }

    fn close(&mut self, interest: Interest) -> Result<()> {
        // A refusal is kept as the submission's failure.
        _ = self.flush_last();
        self.count_long_blocks();
        self.end_side_streams();
        let recorded = match self.mode {
            Mode::Foreign => Ok(()),
            _ => (self.require_running()).and_then(|()| self.end_on(self.timeline.stream())),
        };
        self.leak_if_uncovered();
        let outcome = self.failure.get().cloned().map_or(recorded, Err);
        let sources: Box<[Point]> = self.sources.borrow()[..].into();
        if !sources.is_empty() {
            for (resource, access) in &*self.held.borrow() {
                resource.depend_on(&sources, *access);
            }
        }
        self.trace.exit();
        let now = self.engine().now();
        self.report_stall(now);
        if !self.is_offloaded() {
            self.timeline.note_closure(now - self.opened);
        }
        if self.engine().health.in_flight() > 1 {
            Coop::charge_time(now - self.opened);
        }

        let mut mode = std::mem::replace(&mut self.mode, Mode::Closed);
        self.timeline.commit(InFlight {
            event: self.event.take().expect("the submission is open"),
            recorded: self.recorded.get(),
            held: self.held.take(),
            sources,
            charge: match &mut mode {
                Mode::Live(turn) => turn.charge(self.places.get()),
                _ => Charge::default(),
            },
            kind: self.cost.get().kind,
            submitted: now,
            trace: std::mem::take(&mut self.trace),
            interest: outcome.as_ref().map_or(Interest::Rejected, |()| interest),
            watcher: 0,
            waker: None,
        });
        outcome
    }

    /// Ends a submission that has nothing on the device, and that no mark names.
    pub(super) fn discard(&mut self, outcome: &'static str) {
        self.report_stall(self.engine().now());
        self.trace.finish(outcome, 0);
        self.event
            .take()
            .into_iter()
            .for_each(|event| self.timeline.discard(event));
    }

    /// We cannot stop other code from making the driver wait, but we can say where it happened.
    fn report_stall(&self, now: Nanos) {
        let held = now - self.opened;
        if held >= STALL && !self.is_offloaded() {
            self.engine().counters.stalls.fetch_add(1, Relaxed);
            let gpu = self.engine().name();
            let queue = self.timeline.name();
            let label = &*self.trace.label;
            let held = Duration::from_nanos(held);
            contain(|| {
                tracing::warn!(
                    target: "cuda_await", gpu, queue, label, ?held,
                    "a closure held its worker; it blocked, or other code made the driver wait",
                );
            });
        }
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        if self.captured().is_some() {
            self.abandon_capture();
        }
        match self.mode {
            _ if self.event.is_none() => {}
            Mode::Foreign if !self.recorded.get() => self.discard("rejected"),
            _ => _ = self.close(Interest::Rejected),
        }
        self.saved.restore(&**self.engine().driver());
    }
}
