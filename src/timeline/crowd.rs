//! Many tasks with short work, which share their queries.
//!
//! The host is then the bottleneck, and a query that says "done" costs a third as much as a launch.
//! So a task first lets its worker's other tasks run. One query then settles what all of them have
//! submitted, and no thread has to be woken. Where that does not pay, it is tried ever more rarely.
//!
//! Where closures keep their workers for long, a query is cheap beside them. But tasks that yield stay on
//! their workers, in unequal numbers, and those on the fullest wait several times as long as the rest.
//! So such tasks leave the looking to the poller, whose wakes put them in one line for all workers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::runtime::Handle;

use super::state::Timeline;
use super::watch::Look;
use crate::WaitPolicy;
use crate::sync::{MICROSECOND, Nanos};

/// No work is done sooner than this after it was submitted.
const QUICKEST_WORK: Nanos = 10 * MICROSECOND;

/// A closure that takes its worker this long is slow.
const SLOW_CLOSURE: Nanos = 50 * MICROSECOND;

/// How a new watcher begins to wait.
#[derive(PartialEq)]
pub(super) enum Start {
    Look,
    /// It then calls `check_ahead`.
    Yield,
    Sleep,
}

impl Timeline {
    /// A closure has kept its worker for this long.
    pub(crate) fn note_closure(&self, time: Nanos) {
        self.backoff.is_slow.store(time >= SLOW_CLOSURE, Relaxed);
    }

    /// Unless each worker has another task to go on with, a yield would only wake a worker that is idle.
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

    /// Asks about the newest submission that could be done by now, and failing that, about the one
    /// at `position`.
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
