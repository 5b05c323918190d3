//! Making the crate's futures yield, so that a worker's other tasks get to run.
//!
//! Tokio's own ways to yield hand the waker to the scheduler, which wakes it only after the task's
//! poll has returned. If the task is inside `futures::executor::block_on`, that poll never returns,
//! and the yield would hang. So [`Coop`] wakes the task directly, and [`Engine::pace`] has the
//! poller wake it if Tokio does not.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tokio::task::coop;

use super::engine::Engine;
use crate::sync::{MICROSECOND, MILLISECOND, Nanos, wake, yield_once};

/// The most that one poll copies or zeroes, which takes a fraction of a millisecond.
pub(crate) const PIECE_BYTES: usize = 1 << 20;
/// The units of cooperative budget that Tokio gives a task for each poll. Copying one piece uses
/// all of them.
const BUDGET: usize = 128;
const BYTES_PER_BUDGET: usize = PIECE_BYTES / BUDGET;
const TIME_PER_BUDGET: Nanos = MICROSECOND;

/// The poller wakes a task that yielded and has not been polled for this long.
const YIELD_BACKSTOP: Nanos = MILLISECOND;

/// Makes a future yield when its task has used up Tokio's budget.
#[derive(Default)]
pub(crate) struct Coop {
    /// Whether the last poll yielded.
    yielded: bool,
}

impl Coop {
    /// Spends one unit of budget, or yields if none is left.
    ///
    /// It never yields twice in a row, because inside a `block_on` the budget is never refilled. It
    /// wakes the task directly, which also makes a `FuturesUnordered` yield instead of polling all
    /// its other futures in vain.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.yielded = !spend() && !self.yielded;
        if self.yielded {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    /// Spends budget for `bytes` that were just copied, so that the task yields sooner.
    pub(crate) fn charge(bytes: usize) {
        (0..bytes / BYTES_PER_BUDGET).all(|_| spend());
    }

    /// Spends budget for a closure that kept its worker for `time`. A task whose work is always
    /// ready then yields after a few requests, and not after 128.
    pub(crate) fn charge_time(time: Nanos) {
        // Outside Tokio the budget never runs out, so the loop needs a bound of its own.
        (0..time / TIME_PER_BUDGET).take(BUDGET).all(|_| spend());
    }

    /// Spends one unit of budget, or yields once if none is left.
    pub(crate) async fn proceed() {
        let mut coop = Self::default();
        poll_fn(|cx| coop.poll(cx)).await;
    }
}

/// Spends one unit of the task's budget, if there is one left.
fn spend() -> bool {
    let left = coop::has_budget_remaining();
    if left && let Poll::Ready(unit) = coop::poll_proceed(&mut Context::from_waker(Waker::noop())) {
        unit.made_progress();
    }
    left
}

impl Engine {
    /// Accounts for `bytes` that were just copied or zeroed. After a whole piece it yields, in the
    /// way that also lets Tokio serve its timers and sockets.
    pub(crate) async fn pace(self: &Arc<Self>, bytes: usize) {
        if bytes < PIECE_BYTES {
            return Coop::charge(bytes);
        }
        let mut waker = None;
        poll_fn(|cx| {
            if waker.is_some() {
                return Poll::Ready(());
            }
            yield_once(cx);
            self.wake_if_forgotten(waker.insert(Arc::new(cx.waker().clone())));
            Poll::Pending
        })
        .await;
    }

    /// Has the poller wake a task that has yielded, unless the task drops `waker` first by going
    /// on. One timer serves all tasks that yield before it fires.
    fn wake_if_forgotten(self: &Arc<Self>, waker: &Arc<Waker>) {
        let mut yielded = self.yielded.lock();
        yielded.push(Arc::downgrade(waker));
        if yielded.len() == 1 {
            let engine = Arc::clone(self);
            self.repeat(YIELD_BACKSTOP, move || {
                let yielded = std::mem::take(&mut *engine.yielded.lock());
                let waiting = yielded.iter().filter_map(|waker| waker.upgrade());
                waiting.for_each(|waker| wake(Waker::clone(&waker)));
                None
            });
        }
    }
}
