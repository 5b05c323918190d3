//! Starting the poller thread, and the watchdog that replaces it if a user's waker blocks it.
//!
//! `schedule.rs` explains how the two work together.

use std::sync::Arc;

use super::pool::spawn;
use super::schedule::Schedule;
use crate::Result;
use crate::sync::{MILLISECOND, Nanos, contain};

/// A poller that has made no progress for this long is taken to be stuck in a user's waker.
const WATCHDOG_PERIOD: Nanos = 100 * MILLISECOND;

/// Starts both threads. They end when the schedule's `exit` is called.
pub(super) fn start(schedule: &Arc<Schedule>) -> Result<()> {
    start_poller(Arc::clone(schedule))?;
    let schedule = Arc::clone(schedule);
    spawn("watchdog", move || {
        while let Some(stuck) = schedule.poller_is_stuck(WATCHDOG_PERIOD) {
            if stuck {
                // If no thread can be had now, the next round tries again.
                let _ = start_poller(Arc::clone(&schedule));
            }
        }
    })
}

fn start_poller(schedule: Arc<Schedule>) -> Result<()> {
    spawn("poller", move || {
        sharpen_sleeps();
        let mut shift = schedule.begin_shift();
        loop {
            contain(|| schedule.sweep(&mut shift));
            if !schedule.sleep(&shift) {
                return;
            }
        }
    })
}

/// Sets this thread's timer slack to the minimum. By default Linux lets each sleep run 50 µs over,
/// which is longer than a short nap.
fn sharpen_sleeps() {
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1));
}
