//! The poller thread, and the watchdog that looks after it.

use std::sync::Arc;

use super::schedule::Schedule;
use super::spawn;
use crate::Result;
use crate::sync::{MILLISECOND, Nanos, contain};

const WATCH_PERIOD: Nanos = 100 * MILLISECOND;

pub(super) fn start(schedule: &Arc<Schedule>) -> Result<()> {
    start_poller(Arc::clone(schedule))?;
    let schedule = Arc::clone(schedule);
    spawn("watchdog", move || {
        let mut list = Vec::new();
        while let Some(stuck) = schedule.watch(WATCH_PERIOD) {
            if stuck {
                // If no thread can be had now, the next round tries again.
                let _ = start_poller(Arc::clone(&schedule));
            }
            for lane in schedule.lanes(&mut list) {
                contain(|| lane.warn_if_slow());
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

/// By default Linux lets each of a thread's sleeps run 50 µs over.
fn sharpen_sleeps() {
    #[cfg(target_os = "linux")]
    // SAFETY: it takes only numbers, and affects only this thread.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong);
    }
}
