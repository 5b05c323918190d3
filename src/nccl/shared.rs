//! The state that a communicator's handle, its thread and the poller share: its verdicts and its
//! failure.
//!
//! Each step of a communicator has a position: joining is 1, each call has the next, and closing
//! has the last. A step's *verdict* says whether it passed. Verdicts are a timeline that the host
//! advances, so the usual watchers and marks can wait for them.
//!
//! - `next_position` gives a position out, on the thread that starts the step.
//! - `judge` passes positions in order: on the thread that settles a call's submission, or on the
//!   communicator's thread for joining and closing.
//! - `fail` fails every position that has not passed, for good. Any thread may call it.
//!
//! While some position has no verdict, the poller runs `look` to check the deadline and ask NCCL
//! for errors. Otherwise the timer stops, so an idle communicator causes no wake-ups.
//!
//! An abort lets kernels end with wrong data, and their submissions then look successful. So `fail`
//! sets `has_failed` and fails the verdicts before it begins the abort, and `judge` passes nothing
//! once `has_failed` is set.

use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;

use super::abort::Abort;
use super::receipts::Receipt;
use crate::driver::nccl::Rank;
use crate::runtime::{Begun, Engine, Phase, Pool};
use crate::sync::{MILLISECOND, Mutex, Nanos, nanos};
use crate::timeline::{Kind, Resource, Timeline};
use crate::{Error, ErrorKind, Queue, Result};

/// Long enough to wait for a rank that is saving a checkpoint.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(600);
/// How often the poller checks a communicator that has a step without a verdict.
const LOOK_PERIOD: Nanos = 10 * MILLISECOND;
/// A position beyond every call. Reaching it releases all promises, and watching it waits for a
/// failure.
pub(super) const LAST: u64 = u64::MAX >> 1;

/// The shared part of one rank's communicator.
pub(super) struct Shared {
    pub(super) queue: Queue,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    /// Reaches a call's position once the call is on the stream.
    pub(super) promises: Arc<Timeline>,
    /// Reaches a step's position once the step has passed, and fails when the communicator does.
    pub(super) verdicts: Arc<Timeline>,
    /// NCCL's communicator: `None` before the join, and after the abort or destruction. NCCL allows
    /// one thread at a time. A holder may block for long, so the poller only ever tries this lock.
    handle: std::sync::Mutex<Option<Box<dyn Rank>>>,
    /// Tells the communicator's thread that the poller has seen NCCL become ready.
    pub(super) ready: Notify,
    /// The abort thread. It is separate because the communicator's own thread may be blocked in the
    /// driver, behind the kernel that is to be aborted.
    pub(super) aborter: Pool,
    pub(super) abort: Abort,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    /// The last position that was given out.
    called: u64,
    /// The last position that has passed.
    passed: u64,
    has_failed: bool,
    /// The calls that have been issued but not judged, in order, each with its position and its
    /// receipt if it has one.
    pub(super) receipts: VecDeque<(u64, Option<Receipt>)>,
    pub(super) deadline: Duration,
    /// When the oldest position without a verdict became the oldest. The deadline runs from here.
    oldest_since: Nanos,
    /// Whether the poller's timer for `look` is running.
    is_watched: bool,
    /// Whether the communicator's thread is waiting for `Shared::ready`.
    pub(super) awaits_ready: bool,
    /// Held from when the handle is dropped until the thread ends, so that a shutdown waits for the
    /// close.
    closing: Option<Begun<Arc<Engine>>>,
    /// Whether the communicator's thread has finished.
    has_ended: bool,
}

impl Shared {
    pub(super) fn new(queue: &Queue, rank: usize, ranks: usize) -> Arc<Self> {
        let timeline = |kind| Timeline::without_stream(queue.engine(), queue.name(), kind);
        Arc::new(Self {
            queue: queue.clone(),
            rank,
            ranks,
            promises: timeline(Kind::Promises),
            verdicts: timeline(Kind::Verdicts),
            handle: None.into(),
            ready: Notify::new(),
            aborter: Pool::new("nccl-abort", 1, queue.engine().driver()),
            abort: Abort::default(),
            state: Mutex::new(State {
                called: 0,
                passed: 0,
                has_failed: false,
                receipts: VecDeque::new(),
                deadline: DEFAULT_DEADLINE,
                oldest_since: 0,
                is_watched: false,
                awaits_ready: false,
                closing: None,
                has_ended: false,
            }),
        })
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        self.queue.engine()
    }

    pub(super) fn handle(&self) -> MutexGuard<'_, Option<Box<dyn Rank>>> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the cause if the communicator has failed.
    pub(super) fn check(&self) -> Result<()> {
        self.verdicts
            .progress()
            .failure()
            .cloned()
            .map_or(Ok(()), Err)
    }

    /// Gives out the next position, and makes sure that the poller watches its deadline.
    pub(super) fn next_position(self: &Arc<Self>, state: &mut State) -> u64 {
        if state.passed == state.called {
            state.oldest_since = self.engine().now();
        }
        state.called += 1;
        if !std::mem::replace(&mut state.is_watched, true) {
            let shared = Arc::clone(self);
            self.engine().watch(LOOK_PERIOD, move || shared.look());
        }
        state.called
    }

    /// Makes a shutdown wait for the communicator's thread, unless that has ended already.
    pub(super) fn begin_closing(&self) {
        let begun = Begun::new(Arc::clone(self.engine())).ok();
        let mut state = self.state.lock();
        if !state.has_ended {
            state.closing = begun;
        }
    }

    /// Notes that the communicator's thread is done, which lets a shutdown go on.
    pub(super) fn finish_closing(&self) {
        let mut state = self.state.lock();
        state.has_ended = true;
        let closing = state.closing.take();
        drop((state, closing));
    }

    /// Checks the `Gpu`'s health, NCCL's state and the deadline, on the poller. Returns the delay
    /// until the next look, or `None` if there is nothing left to watch.
    fn look(self: &Arc<Self>) -> Option<Nanos> {
        let mut state = self.state.lock();
        if state.passed == state.called || state.has_failed {
            state.is_watched = false;
            return None;
        }
        let deadline = state.deadline;
        let is_late = self.engine().now().saturating_sub(state.oldest_since) > nanos(deadline);
        // A shutdown gives work on the stream until its deadline. Joining and closing are not on
        // the stream, and are given up as soon as the `Gpu` is closed.
        let is_off_stream =
            state.passed == 0 || (state.closing.is_some() && state.receipts.is_empty());
        drop(state);
        let last_phase = if is_off_stream {
            Phase::Closed
        } else {
            Phase::Failed
        };
        if let Err(cause) = self.engine().health.require_before(last_phase) {
            self.fail(cause);
            return None;
        }

        let mut status = Ok(false);
        if let Ok(mut handle) = self.handle.try_lock()
            && let Some(rank) = &mut *handle
        {
            self.engine()
                .driver()
                .background(&mut || status = rank.is_ready());
        }
        match status {
            Err(error) => self.fail(error),
            Ok(true) if std::mem::take(&mut self.state.lock().awaits_ready) => {
                self.ready.notify_one()
            }
            Ok(_) if is_late => self.fail(Error::other(format!(
                "its deadline of {deadline:?} has passed; a rank is missing, stuck or out of step, \
                 or earlier work held it up"
            ))),
            Ok(_) => {}
        }
        Some(LOOK_PERIOD)
    }

    /// Gives verdicts for all steps up to `position`, which have ended. Steps before the first
    /// wrong receipt pass, and a wrong receipt fails the communicator.
    pub(super) fn judge(self: &Arc<Self>, position: u64) {
        let mut state = self.state.lock();
        if state.has_failed {
            return;
        }
        let ended = state
            .receipts
            .partition_point(|(call, _)| *call <= position);
        let ended: Vec<_> = state.receipts.drain(..ended).collect();
        let wrong = ended
            .iter()
            .find(|(_, receipt)| receipt.as_ref().is_some_and(|receipt| !receipt.is_right()));
        state.has_failed = wrong.is_some();
        state.passed = state
            .passed
            .max(wrong.map_or(position, |(call, _)| call - 1));
        state.oldest_since = self.engine().now();
        let passed = state.passed;
        drop(state);
        self.verdicts.reach(passed);
        if wrong.is_some() {
            self.fail(Error::other(
                "a peer has aborted, or has called something else",
            ));
        }
    }

    /// Fails every step that has no verdict, and all later ones, and begins the abort. Only the
    /// first cause is kept.
    pub(super) fn fail(self: &Arc<Self>, cause: Error) {
        self.state.lock().has_failed = true;
        let kind = match cause.kind() {
            kind @ (ErrorKind::Faulted | ErrorKind::Shutdown | ErrorKind::Unavailable) => kind,
            _ => ErrorKind::Aborted,
        };
        let cause = cause.during(format_args!(
            "rank {} of {} has failed",
            self.rank, self.ranks
        ));
        self.verdicts.fail(cause.with_kind(kind));
        self.begin_abort();
    }
}

/// A resource that a call's submission holds, with the call's position. Settling the submission
/// releases it, which judges the call.
pub(super) struct Judge(pub(super) Arc<Shared>, pub(super) u64);

impl Resource for Judge {
    fn release(self: Arc<Self>) {
        self.0.judge(self.1);
    }
}
