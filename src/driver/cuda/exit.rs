//! Keeps our threads out of the driver while the process exits and the driver tears itself down.
//!
//! This is the crate's only global state.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel, Ordering::Acquire};
use std::thread;
use std::time::{Duration, Instant};

/// `EXITING`, plus the number of our threads that are inside the driver.
static STATE: AtomicUsize = AtomicUsize::new(0);
const EXITING: usize = 1 << (usize::BITS - 1);

/// A thread may be stuck behind a kernel that never ends, and must not hold up the exit.
const PATIENCE: Duration = Duration::from_secs(1);

/// Called after the driver has started, so that our exit handler runs before its own.
pub(super) fn install() {
    static INSTALL: Once = Once::new();
    // SAFETY: the handler is a plain function that does not unwind.
    INSTALL.call_once(|| _ = unsafe { libc::atexit(on_exit) });
}

extern "C" fn on_exit() {
    STATE.fetch_or(EXITING, AcqRel);
    let start = Instant::now();
    while STATE.load(Acquire) != EXITING && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_micros(100));
    }
}

pub(super) fn unless_exiting(calls: &mut dyn FnMut()) {
    struct Inside;
    impl Drop for Inside {
        fn drop(&mut self) {
            STATE.fetch_sub(1, AcqRel);
        }
    }

    let (state, inside) = (STATE.fetch_add(1, AcqRel), Inside);
    if state & EXITING == 0 {
        return calls();
    }
    drop(inside);
    loop {
        thread::park();
    }
}
