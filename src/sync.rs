//! Synchronisation, time and forks, from one place, so that the loom models run the code that
//! ships.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, atomic};
use std::task::{Context, Waker};
use std::time::Duration;

#[cfg(all(test, loom_models))]
use loom::sync as imp;
#[cfg(not(all(test, loom_models)))]
use std::sync as imp;

pub(crate) use imp::MutexGuard;
pub(crate) use imp::atomic::{AtomicU64, AtomicUsize};

/// A mutex that ignores poisoning: no user's code can unwind through one of ours.
pub(crate) struct Mutex<T>(imp::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Condvar(imp::Condvar);

impl Condvar {
    pub(crate) fn new() -> Self {
        Self(imp::Condvar::new())
    }

    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }

    /// Waits for a notification or for `timeout` nanoseconds. `NEVER` means no timeout.
    pub(crate) fn wait<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        timeout: Nanos,
    ) -> MutexGuard<'a, T> {
        if timeout == NEVER {
            return self.0.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
        let woken = self.0.wait_timeout(guard, Duration::from_nanos(timeout));
        woken.unwrap_or_else(PoisonError::into_inner).0
    }
}

/// A reading of a [`Clock`], or the span between two.
pub(crate) type Nanos = u64;

pub(crate) const MICROSECOND: Nanos = 1_000;
pub(crate) const MILLISECOND: Nanos = 1_000_000;
pub(crate) const NEVER: Nanos = Nanos::MAX;

/// Converts to nanoseconds, short enough of `NEVER` that a clock reading can be added.
pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().min(u128::from(NEVER / 2)) as Nanos
}

/// Real time since a `Gpu` was opened. It stands still under loom, which must replay each run.
pub(crate) struct Clock(std::time::Instant);

impl Clock {
    pub(crate) fn start() -> Self {
        Self(std::time::Instant::now())
    }

    pub(crate) fn now(&self) -> Nanos {
        if cfg!(all(test, loom_models)) {
            0
        } else {
            nanos(self.0.elapsed())
        }
    }
}

/// Runs users' code and outlives its panic, which the panic hook has already shown.
pub(crate) fn contain(code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(code)) {
        // The payload's own destructor may panic too.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}

pub(crate) fn wake(waker: Waker) {
    contain(|| waker.wake());
}

/// Asks to be polled again soon. On Tokio, waking oneself also rouses a second worker, while this
/// lets the same one run other tasks and I/O first. Elsewhere it is a plain wake.
pub(crate) fn yield_once(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

static FORKS: atomic::AtomicUsize = atomic::AtomicUsize::new(0);

/// A number that differs in the child of a `fork`, where none of our threads exist.
pub(crate) fn forks() -> usize {
    #[cfg(unix)]
    {
        extern "C" fn count() {
            FORKS.fetch_add(1, Relaxed);
        }
        static COUNTING: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only adds to an atomic, which is allowed between `fork` and `exec`.
        COUNTING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
    }
    FORKS.load(Relaxed)
}

/// Lets another thread run, in a loop that waits for it.
pub(crate) fn yield_now() {
    #[cfg(all(test, loom_models))]
    loom::thread::yield_now();
    #[cfg(not(all(test, loom_models)))]
    std::thread::yield_now();
}

/// Sleeps in a loop that waits for another thread.
pub(crate) fn sleep(_duration: Duration) {
    #[cfg(all(test, loom_models))]
    loom::thread::yield_now();
    #[cfg(not(all(test, loom_models)))]
    std::thread::sleep(_duration);
}
