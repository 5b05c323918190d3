//! Sharing queries among many tasks that each have short work in flight.
//!
//! With such a load the host is the bottleneck, and a query that says "done" costs a third as much
//! as a launch. So a new watcher first yields, and lets its worker's other tasks submit. One query
//! then settles what all of them have submitted, and no thread has to be woken. Each time that the
//! query finds nothing done, more watchers skip the yield.
//!
//! Closures that keep their workers for long are treated differently. A query is cheap beside them,
//! and yielding is unfair: a task that yields stays on its worker, so tasks on the fullest worker
//! wait several times as long as the rest. Such tasks sleep instead. The poller's wakes put them in
//! the runtime's shared queue, from which all workers take.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::runtime::Handle;

use super::state::Timeline;
use super::watch::Look;
use crate::WaitPolicy;
use crate::sync::{MICROSECOND, Nanos};

/// The least time from a submission to its end. Newer work is not worth a query.
const QUICKEST_WORK: Nanos = 10 * MICROSECOND;

/// A closure that takes its worker this long is slow.
const SLOW_CLOSURE: Nanos = 50 * MICROSECOND;

/// How a new watcher begins to wait.
#[derive(PartialEq)]
pub(super) enum Start {
    /// The watcher may query for itself, if its submission is the oldest.
    Look,
    /// The watcher yields, and calls `check_ahead` in its next poll.
    Yield,
    /// The watcher stores its waker, and leaves the queries to the poller.
    Sleep,
}

impl Timeline {
    /// Notes that a closure has kept its worker for `time`.
    pub(crate) fn note_closure(&self, time: Nanos) {
        self.backoff.is_slow.store(time >= SLOW_CLOSURE, Relaxed);
    }

    /// Chooses how a new watcher begins to wait.
    ///
    /// It yields only if there are at least two submissions in flight for each worker. With fewer,
    /// its worker has no other task to run, and the yield would only wake an idle worker.
    pub(super) fn start(&self) -> Start {
        let in_flight = self.engine.health.in_flight();
        let workers = || Handle::try_current().map_or(1, |runtime| runtime.metrics().num_workers());
        let skip = |left: u8| left.checked_sub(1);
        if in_flight <= 2 || self.engine.config.policy == WaitPolicy::Sleep {
            Start::Look
        } else if self.backoff.is_slow.load(Relaxed) {
            Start::Sleep
        } else if (self.backoff.to_skip.fetch_update(Relaxed, Relaxed, skip)).is_err()
            && in_flight >= 2 * workers()
        {
            Start::Yield
        } else {
            Start::Look
        }
    }

    /// Settles as much as one or two queries can prove, after a watcher of `position` has yielded.
    ///
    /// It first queries the newest submission that is old enough to be done. If that is still
    /// running, it queries the submission at `position`.
    pub(super) fn check_ahead(&self, position: u64) {
        let now = self.engine.now();
        let mut state = self.state.lock();
        let first = state.first();
        let old_enough = (state.in_flight)
            .partition_point(|submission| submission.submitted + QUICKEST_WORK <= now);
        let ahead = Some(first + old_enough as u64 - 1).filter(|&ahead| ahead > position);
        let candidates = [ahead, Some(position)].map(|position| {
            let submission = state.at(position?).filter(|it| it.recorded)?;
            Some((position?, Arc::clone(&submission.event)))
        });
        drop(state);
        let done = candidates
            .into_iter()
            .flatten()
            .find(|(_, event)| self.query(event));
        let last_done = done.map(|(position, _)| position);
        let skipped = match last_done {
            None if position >= first => (self.backoff.last_skipped.load(Relaxed) << 1) | 1,
            _ => 0,
        };
        self.backoff.last_skipped.store(skipped, Relaxed);
        self.backoff.to_skip.store(skipped, Relaxed);
        let look = Look {
            watcher: 0,
            at: now,
            running: 0,
        };
        for position in first..=last_done.unwrap_or(0) {
            self.settle(position, Some(look));
        }
    }
}
