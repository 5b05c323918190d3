//! What a communicator's handle, its thread and the poller share: its verdicts, and its failure.
//!
//! Joining has position 1, each call the next, and closing the last. A communicator is *busy* while
//! one of those has no verdict, and only then does the poller look at its deadline and ask NCCL.
//!
//! An abort lets kernels end with wrong data. So the verdicts fail first.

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

/// Long enough for a rank that saves a checkpoint meanwhile.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(600);
const LOOK_PERIOD: Nanos = 10 * MILLISECOND;
/// A position that no call has.
pub(super) const LAST: u64 = u64::MAX >> 1;

pub(super) struct Shared {
    pub(super) queue: Queue,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    pub(super) promises: Arc<Timeline>,
    pub(super) verdicts: Arc<Timeline>,
    /// NCCL takes one thread at a time. The poller only tries this lock.
    handle: std::sync::Mutex<Option<Box<dyn Rank>>>,
    pub(super) ready: Notify,
    /// The communicator's own thread may be blocked in the driver, behind the kernel to be aborted.
    pub(super) aborter: Pool,
    pub(super) abort: Abort,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    /// The last position that was given out, and the last that has passed.
    called: u64,
    passed: u64,
    has_failed: bool,
    /// The position of each call that is on the stream, with its receipt if it has one.
    pub(super) receipts: VecDeque<(u64, Option<Receipt>)>,
    pub(super) deadline: Duration,
    /// When the oldest position without a verdict became the oldest.
    oldest_since: Nanos,
    is_watched: bool,
    /// The communicator's thread waits for `ready`.
    pub(super) awaits_ready: bool,
    /// Has a shutdown wait until a communicator that was dropped has ended.
    closing: Option<Begun<Arc<Engine>>>,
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

    pub(super) fn check(&self) -> Result<()> {
        self.verdicts
            .progress()
            .failure()
            .cloned()
            .map_or(Ok(()), Err)
    }

    /// Gives out the next position, which then has the deadline.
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

    pub(super) fn begin_closing(&self) {
        let begun = Begun::new(Arc::clone(self.engine())).ok();
        let mut state = self.state.lock();
        if !state.has_ended {
            state.closing = begun;
        }
    }

    pub(super) fn finish_closing(&self) {
        let mut state = self.state.lock();
        state.has_ended = true;
        let closing = state.closing.take();
        drop((state, closing));
    }

    /// The poller's look. Returns when to look again.
    fn look(self: &Arc<Self>) -> Option<Nanos> {
        let mut state = self.state.lock();
        if state.passed == state.called || state.has_failed {
            state.is_watched = false;
            return None;
        }
        let deadline = state.deadline;
        let is_late = self.engine().now().saturating_sub(state.oldest_since) > nanos(deadline);
        // A shutdown gives up work on the stream at its deadline, and joining or closing before that.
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

    /// All up to `position` have ended. Each passes, unless its receipt is wrong.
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

    /// Fails all that has no verdict, and all that is called later. The first cause is kept.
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

/// Has a call judged when its submission is settled.
pub(super) struct Judge(pub(super) Arc<Shared>, pub(super) u64);

impl Resource for Judge {
    fn release(self: Arc<Self>) {
        self.0.judge(self.1);
    }
}
