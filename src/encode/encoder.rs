//! An encoder's life: opening a submission, and putting it in flight.
//!
//! An encoder stays on one thread, which is bound to the context for as long as it lives. It ends
//! in one of three ways:
//!
//! - [`Encoder::commit`] puts the submission in flight, and returns a future for its end.
//! - Dropping it also puts the submission in flight, as *rejected*, with no future. The closure has
//!   failed or panicked, but what it enqueued still runs, and its resources must stay alive.
//! - `discard` ends a submission that has nothing on the device, such as a capture.
//!
//! A submission *covers* the work that is sure to end before its event does. If some work may use
//! its resources and cannot be covered, [`Encoder::fail_and_leak`] leaks those resources.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use smallvec::SmallVec;

use super::captured::Captured;
use super::cost::Cost;
use super::traffic::Traffic;
use crate::admission::{Charge, Turn};
use crate::driver::{Address, Event, SavedBinding, StreamRef};
use crate::runtime::{Coop, Engine};
use crate::sync::{MILLISECOND, Nanos, contain};
use crate::timeline::{
    Access, Completion, Held, InFlight, Interest, Point, Resource, Timeline, Trace,
};
use crate::track::User;
use crate::{Error, Result};

/// A closure that keeps its worker for this long is counted and logged. A closure with as many
/// launches as are allowed takes about a tenth of this.
const STALL: Nanos = 10 * MILLISECOND;

/// An open submission. Its closure has only a shared reference, so most fields are cells.
pub(crate) struct Encoder {
    pub(super) timeline: Arc<Timeline>,
    /// The position that the submission has on its timeline.
    position: u64,
    /// Unique in the process, and never zero. Marks use it to recognise a repeated use.
    pub(super) id: u64,
    /// The addresses of the last few modules that were marked, so that further launches can skip
    /// the marking.
    pub(super) modules: RefCell<SmallVec<[usize; 4]>>,
    /// The event that will mark the submission's end. `None` once the submission is no longer open.
    event: Option<Arc<Event>>,
    /// Whether `event` has been recorded, or needs no recording.
    recorded: Cell<bool>,
    pub(super) mode: Mode,
    /// What the commands would cost if each went to the driver by itself. The closure's limit
    /// applies to this, so that whether a closure fits does not depend on whether a chain was
    /// found.
    pub(super) cost: Cell<Cost>,
    /// The launch-queue places that the commands have really taken. The queue is charged these.
    pub(super) places: Cell<usize>,
    /// The pinned memory that the closure has taken for plain slices and tables of ranges.
    pub(super) inline_bytes: Cell<usize>,
    /// Whether commands have been added to the timeline's record since this encoder last flushed
    /// it.
    pub(super) has_recorded: Cell<bool>,
    /// The address of a buffer that was allocated since the last recorded command, or zero. A
    /// command that writes it is its initialisation.
    pub(super) new_buffer: Cell<Address>,
    /// Whether the submission has a kernel that may occupy every multiprocessor.
    pub(super) fills_device: Cell<bool>,
    /// Among the kernels that do fill the device, the fewest waves of blocks, with the counts that
    /// this will be added to. It is kept only while the `Gpu` has a `High` queue.
    pub(super) fewest_waves: Cell<Option<(Arc<Traffic>, u64)>>,
    /// The bytes of copies that were counted while the queue had no long blocks. If the closure
    /// turns out to have some, these are counted as `BytesAmongBlocks` too.
    pub(super) engine_bytes: Cell<usize>,
    /// The resources to keep alive until the submission is settled.
    pub(super) held: RefCell<Held>,
    /// The latest point of each other timeline that the stream already waits for, sorted by the
    /// timeline's address. It saves repeated waits.
    pub(super) waited: RefCell<SmallVec<[Point; 4]>>,
    /// The unfinished collectives, and work on other `Gpu`s, that the submission waits for. If one
    /// of them fails, so does the submission.
    pub(super) sources: RefCell<Vec<Point>>,
    /// Whether other code runs a part of the submission on streams of its own.
    pub(super) has_side_streams: Cell<bool>,
    /// Whether this submission enqueues a collective. That is always the oldest promise, so any
    /// promise in the marks is its own or a later one, and must not be waited for.
    #[cfg(feature = "nccl")]
    pub(crate) keeps_promise: bool,
    /// The first error that fails the submission even if its closure returns `Ok`.
    pub(super) failure: OnceCell<Error>,
    /// Whether work that the submission does not cover may be using its resources.
    uncovered: Cell<bool>,
    /// Whether other code's call is under way, and has been counted as one command already.
    pub(super) in_foreign_call: Cell<bool>,
    pub(super) trace: Trace,
    /// When the submission was opened.
    opened: Nanos,
    /// The thread's earlier context and capture mode, which are restored on drop.
    saved: SavedBinding,
}

/// What becomes of an encoder's commands. The documentation of the parent module describes each
/// mode.
pub(super) enum Mode {
    Live(Turn),
    /// The capture's state is boxed to keep the encoder small, as every encoder is moved several
    /// times before its first command.
    Capture(Turn, Box<RefCell<Captured>>),
    Foreign,
    /// The turn has been moved out, to be released or to change the mode.
    Closed,
}

/// Returns an id that is unique in the process, and not zero. Each thread reserves a long run of
/// ids at a time, so that threads do not contend for one counter.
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
    /// Opens a submission for a closure that has got the queue's `turn`. Fails if the `Gpu` no
    /// longer takes the work, or if other code is capturing the stream.
    pub(crate) fn live(timeline: &Arc<Timeline>, turn: Turn, trace: Trace) -> Result<Self> {
        let refused_from = turn.refused_from;
        let mut encoder = Self::open(timeline, Mode::Live(turn), trace)?;
        timeline
            .progress()
            .open
            .set_offloaded(encoder.is_offloaded());
        // The phase is checked again now that the submission is counted. Either this check fails,
        // or a shutdown is sure to wait for the submission.
        let admitted = timeline.engine().health.require_before(refused_from);
        let free = admitted.and_then(|()| encoder.refuse_captured());
        free.inspect_err(|_| encoder.discard("rejected"))?;
        encoder.trace.enter();
        Ok(encoder)
    }

    /// Opens a submission for work that is enqueued by other means. The caller must have the
    /// timeline to itself. If the encoder is dropped before one of the `end_` methods is called,
    /// nothing goes in flight.
    pub(crate) fn foreign(timeline: &Arc<Timeline>, trace: Trace) -> Result<Self> {
        Self::open(timeline, Mode::Foreign, trace)
    }

    fn open(timeline: &Arc<Timeline>, mode: Mode, mut trace: Trace) -> Result<Self> {
        let engine = timeline.engine();
        let driver = &**timeline.engine().driver();
        let opened = engine.now();
        let bound = SavedBinding::bind(driver).and_then(|saved| {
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

    /// Whether the closure runs on one of our own threads, where it may block.
    pub(super) fn is_offloaded(&self) -> bool {
        matches!(&self.mode, Mode::Live(turn) if turn.is_offloaded())
    }

    /// What the capture has collected so far, or `None` if the encoder is not capturing.
    pub(super) fn captured(&self) -> Option<&RefCell<Captured>> {
        match &self.mode {
            Mode::Capture(_, captured) => Some(captured),
            _ => None,
        }
    }

    /// Fails if `owner` is another `Gpu` than the queue's. `what` names the thing that `owner`
    /// made, for the message.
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

    /// Identifies the command that is being made, for marking the resources that it uses.
    pub(super) fn user(&self) -> User<'_> {
        let progress = self.timeline.progress();
        User {
            progress,
            position: self.position,
            command: progress.open.command(),
        }
    }

    /// Fails the submission, and leaks every resource that it holds now or takes later.
    ///
    /// It is called when work may be using those resources, and the submission's event cannot be
    /// ordered after that work. Nothing would then show when they are safe to free.
    pub(crate) fn fail_and_leak(&self, cause: Error) {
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

    /// Records the submission's event on `stream`. Nothing more may be enqueued for the submission.
    pub(crate) fn end_on(&self, stream: StreamRef<'_>) -> Result<()> {
        let event = self.event.as_ref().expect("the submission is open");
        self.call(|driver, _| driver.record(event, stream))?;
        self.recorded.set(true);
        Ok(())
    }

    /// Ends a submission whose work is known to be done, without recording its event. The event is
    /// either new or has already happened, and reads as complete in both cases.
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

    /// Flushes the last commands, records the event, and hands all that the submission holds to the
    /// timeline.
    ///
    /// The submission goes in flight even if this returns an error, because some of its commands
    /// may be running. If the event could not be recorded, the poller tries again.
    fn close(&mut self, interest: Interest) -> Result<()> {
        // If the driver refuses a command, the error is kept in `self.failure`.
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

        // The turn is in `mode`, which is dropped only after the commit. So the next closure cannot
        // open before this submission has its position in the queue.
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

    /// Ends a submission that has nothing on the device, and has marked no resource. `outcome` goes
    /// in its span.
    pub(super) fn discard(&mut self, outcome: &'static str) {
        self.report_stall(self.engine().now());
        self.trace.finish(outcome, 0);
        self.event
            .take()
            .into_iter()
            .for_each(|event| self.timeline.discard(event));
    }

    /// Counts and logs a closure that kept its worker for too long. We cannot stop a closure from
    /// blocking, or other code from making the driver wait, but we can say where it happened.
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
