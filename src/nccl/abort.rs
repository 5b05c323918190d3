//! Aborting a communicator that has failed, while other queues go on.
//!
//! `ncclCommAbort` ends the rank's kernels, and then waits for the whole device while it stops every
//! thread's launches. So it is made in an exclusive section. The usual drain would never end, because
//! only the abort ends those kernels. So the communicator's queue is marked as *stuck*, and this drain
//! leaves out stuck queues.
//!
//! The poller drives the drain. Then the abort thread and the communicator's own both try to abort, and
//! the first one does. Either could be missing: the system may refuse a new thread, and the
//! communicator's own may be blocked in the driver, behind the kernel that is to be ended.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

use super::receipts::Receipt;
use super::shared::Shared;
use crate::admission::{LONGEST_PERIOD, Section};
use crate::sync::Nanos;
use crate::timeline::Stuck;

#[derive(Default)]
pub(super) struct Abort {
    stage: Mutex<Stage>,
    /// Both tell of the drain's end: one to threads, and one to the communicator's task.
    drained: Condvar,
    drained_notify: Notify,
}

#[derive(Default)]
enum Stage {
    #[default]
    NotBegun,
    /// The section is absent while the poller is advancing it.
    Draining(Option<Exclusion>),
    /// The thread that aborts takes the section.
    Drained(Option<Exclusion>),
}

type Exclusion = (Section, Stuck);

impl Abort {
    fn stage(&self) -> MutexGuard<'_, Stage> {
        self.stage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shared {
    /// Begins to drain the device for the abort, unless that has begun. The verdicts have failed.
    pub(super) fn begin_abort(self: &Arc<Self>) {
        let mut stage = self.abort.stage();
        if matches!(*stage, Stage::NotBegun) {
            let timeline = self.queue.timeline();
            let section = timeline
                .room()
                .gate()
                .shared()
                .drain()
                .leaving_out_stuck_queues();
            *stage = Stage::Draining(Some((section, timeline.mark_stuck())));
            drop(stage);
            let shared = Arc::clone(self);
            self.engine().watch(0, move || shared.advance_drain());
        }
    }

    /// The poller's look at the drain. Returns when to look again.
    fn advance_drain(self: &Arc<Self>) -> Option<Nanos> {
        let engine = self.engine();
        // Advancing wakes tasks, so the section is taken out of the lock for it.
        let taken = match &mut *self.abort.stage() {
            Stage::Draining(exclusion) => exclusion.take(),
            _ => return None,
        };
        let Some(mut exclusion) = taken else {
            return Some(LONGEST_PERIOD);
        };
        // A `Gpu` that has failed has given up its work, so there is nothing to wait for.
        if engine.health.failure().is_none()
            && let Some(period) = exclusion.0.advance(engine.name())
        {
            *self.abort.stage() = Stage::Draining(Some(exclusion));
            return Some(period);
        }

        *self.abort.stage() = Stage::Drained(Some(exclusion));
        self.abort.drained.notify_all();
        self.abort.drained_notify.notify_one();
        let shared = Arc::clone(self);
        _ = engine.send(&self.aborter, move |_| shared.finish_abort());
        None
    }

    /// Like `finish_abort`, for the communicator's own task.
    pub(super) async fn aborted(&self) {
        self.abort.drained_notify.notified().await;
        self.finish_abort();
    }

    /// Blocks until the rank has been aborted, on this thread or another, so that NCCL enqueues no more.
    pub(super) fn finish_abort(&self) {
        let is_early = |stage: &mut Stage| !matches!(stage, Stage::Drained(_));
        drop(self.abort.drained.wait_while(self.abort.stage(), is_early));

        let mut handle = self.handle();
        let _exclusion = match &mut *self.abort.stage() {
            Stage::Drained(exclusion) => exclusion.take(),
            _ => None,
        };
        let Some(rank) = handle.take() else {
            return;
        };
        let receipts = std::mem::take(&mut self.state.lock().receipts);
        receipts
            .iter()
            .flat_map(|(_, receipt)| receipt)
            .for_each(Receipt::clear);
        // The pause is for a rank that joined after the section had ended, or whose `Gpu` has failed.
        let gate = self.queue.timeline().room().gate();
        if let Err(error) = gate.paused(|| rank.abort()) {
            self.engine().report(error);
        }
    }
}
