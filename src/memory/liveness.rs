//! Finds out whether a transfer's future is still being polled, by waking it and waiting for the
//! poll.
//!
//! A future can be forgotten, or left unpolled in a combinator, and nothing tells us so. If it
//! holds staging memory that others need, the staging pool must take that memory back.
//!
//! The future's task and the poller move an [`Activity`] under one lock:
//!
//! ```text
//! InPoll --pending--> Waiting --probe wakes it--> Woken --probe, too late--> Unresponsive
//! ```
//!
//! A poll leads back to `InPoll` from any state. A future that was only slow may be judged
//! unresponsive, which costs it a repeated copy but is otherwise harmless. It then gets longer to
//! respond the next time, so it finishes in the end.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Waker;

use crate::sync::{MILLISECOND, Mutex, Nanos, wake};

/// How long a woken future has to respond at first, and the interval between probes.
pub(super) const PERIOD: Nanos = 5 * MILLISECOND;
/// A future that responded too late gets four times as long the next time, up to this limit.
const MOST_PATIENCE: Nanos = 1280 * MILLISECOND;

/// What a transfer's future is doing, and how long it may take to respond to a wake-up.
pub(crate) struct Liveness(Mutex<(Activity, Nanos)>);

enum Activity {
    /// The future is being polled, or has not yet returned `Pending`.
    InPoll,
    /// The future returned `Pending`, and has not been probed since.
    Waiting(Waker),
    /// A probe woke the future at this time, and it has not been polled since.
    Woken(Nanos),
    /// The future did not respond in time, so its staging may be reclaimed.
    Unresponsive,
}

impl Liveness {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new((Activity::InPoll, PERIOD))))
    }

    /// Awaits `transfer`, recording the start and the end of each poll.
    pub(crate) async fn watch<T>(&self, transfer: impl Future<Output = T>) -> T {
        let mut transfer = pin!(transfer);
        poll_fn(|cx| {
            self.set(Activity::InPoll);
            let polled = transfer.as_mut().poll(cx);
            if polled.is_pending() {
                self.set(Activity::Waiting(cx.waker().clone()));
            }
            polled
        })
        .await
    }

    fn set(&self, new: Activity) {
        let mut state = self.0.lock();
        let (activity, patience) = &mut *state;
        let earlier = std::mem::replace(activity, new);
        if let Activity::Unresponsive = earlier {
            *patience = MOST_PATIENCE.min(4 * *patience);
        }
        // Unlocks first, because `earlier` may hold a waker.
        drop((state, earlier));
    }

    /// Wakes the future if it is waiting, and returns whether an earlier wake-up has gone
    /// unanswered for too long.
    pub(super) fn probe(&self, now: Nanos) -> bool {
        let mut state = self.0.lock();
        let (activity, patience) = &mut *state;
        match *activity {
            Activity::Waiting(_) => {
                let waiting = std::mem::replace(activity, Activity::Woken(now));
                drop(state);
                if let Activity::Waiting(waker) = waiting {
                    wake(waker);
                }
                return false;
            }
            Activity::Woken(at) if now >= at + *patience => *activity = Activity::Unresponsive,
            _ => {}
        }
        matches!(activity, Activity::Unresponsive)
    }
}
