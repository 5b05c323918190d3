//! Finding out whether a future is still being polled, by waking it and seeing whether it comes.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Waker;

use crate::sync::{MILLISECOND, Mutex, Nanos, wake};

/// How long a future has to come, at first.
pub(super) const PERIOD: Nanos = 5 * MILLISECOND;
/// One that came too late gets four times as long, up to this.
const MOST_PATIENCE: Nanos = 1280 * MILLISECOND;

/// What a transfer's future is doing, and how long it has to come.
pub(crate) struct Liveness(Mutex<(Activity, Nanos)>);

enum Activity {
    InPoll,
    Waiting(Waker),
    /// It was woken at this time, and has not come.
    Woken(Nanos),
    Unresponsive,
}

impl Liveness {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new((Activity::InPoll, PERIOD))))
    }

    /// Awaits a transfer, and notes each poll.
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
        drop((state, earlier));
    }

    /// Wakes the future, unless that has been done. Returns whether it was done too long ago.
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
