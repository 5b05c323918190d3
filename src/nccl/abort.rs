//! Aborts a communicator that has failed, while other queues go on.
//!
//! `ncclCommAbort` ends the rank's kernels, and then waits for the whole device while it blocks
//! every thread's launches. So it must run in an exclusive section. An ordinary drain would never
//! finish, because only the abort can end a kernel that waits for a lost peer. So the
//! communicator's queue is marked as *stuck*, and this drain leaves stuck queues out.
//!
//! # Protocol
//!
//! [`Stage`] only moves forward:
//!
//! 1. `NotBegun` to `Draining`: the first thread to fail the communicator begins the drain. The
//!    verdicts have failed by then, so nobody can mistake an aborted kernel's output for a result.
//! 2. `Draining` to `Drained`: the poller advances the drain, and at its end wakes both the
//!    communicator's thread and the abort thread.
//! 3. Both of those threads call `finish_abort`. The first to lock NCCL's handle takes it and
//!    aborts, and then ends the section. The other waits for the lock, and finds nothing left to
//!    do.
//!
//! Two threads try because either may be unavailable. The system may refuse to start the abort
//! thread, and the communicator's thread may be blocked in the driver, behind the very kernel that
//! is to be ended.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

use super::receipts::Receipt;
use super::shared::Shared;
use crate::admission::{LONGEST_PERIOD, Section};
use crate::sync::Nanos;
use crate::timeline::Stuck;

/// The progress of a communicator's abort.
#[derive(Default)]
pub(super) struct Abort {
    stage: Mutex<Stage>,
    /// Signals the end of the drain to threads that block in `finish_abort`.
    drained: Condvar,
    /// Signals the end of the drain to the communicator's task, which awaits it in `aborted`.
    drained_notify: Notify,
}

#[derive(Default)]
enum Stage {
    #[default]
    NotBegun,
    /// The device is draining. Holds `None` while the poller is advancing the section.
    Draining(Option<Exclusion>),
    /// The abort may go ahead. Holds `None` once a thread has taken the section to do so.
    Drained(Option<Exclusion>),
}

/// The exclusive section, and the guard that marks the communicator's queue as stuck.
type Exclusion = (Section, Stuck);

impl Abort {
    fn stage(&self) -> MutexGuard<'_, Stage> {
        self.stage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shared {
    /// Begins to drain the device for the abort, unless that has begun already. The caller must
    /// have failed the verdicts.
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

    /// Advances the drain on the poller. Returns the delay until the next look, or `None` once it
    /// has drained.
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

    /// Awaits the end of the drain, and then calls `finish_abort`. Only the communicator's own task
    /// calls this.
    pub(super) async fn aborted(&self) {
        self.abort.drained_notify.notified().await;
        self.finish_abort();
    }

    /// Blocks until the rank has been aborted, by this thread or another. After that, NCCL enqueues
    /// nothing more.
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
        // Spoil the receipts before the abort, so that peers cannot accept what the aborted kernels
        // send.
        let receipts = std::mem::take(&mut self.state.lock().receipts);
        receipts
            .iter()
            .flat_map(|(_, receipt)| receipt)
            .for_each(Receipt::clear);
        // The section normally holds the queues already. The pause covers a rank that joined only
        // after the section had ended, and a `Gpu` that has failed and so was not drained.
        let gate = self.queue.timeline().room().gate();
        if let Err(error) = gate.paused(|| rank.abort()) {
            self.engine().report(error);
        }
    }
}
