//! Locks, atomics, the clock and fork detection, all imported from this one place.
//!
//! Under `--cfg loom_models` the locks and atomics here are loom's, and the clock stands still. So
//! the models in `src/models` explore the code that ships, and not a copy of it. An atomic that is
//! imported straight from `std` is invisible to the models.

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

/// A mutex that ignores poisoning. Users' code never runs unguarded under one of the crate's locks,
/// so no panic of theirs can leave the data half changed.
pub(crate) struct Mutex<T>(imp::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(std::sync::TryLockError::WouldBlock) => None,
        }
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A condition variable that ignores poisoning, and takes its timeout in [`Nanos`].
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
/// The deadline or timeout that never comes.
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

/// Runs a user's code, such as a waker or a destructor, and swallows its panic. The panic hook has
/// already shown the panic, and the calling thread has other tasks to serve.
pub(crate) fn contain(code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(code)) {
        // The payload's own destructor may panic too.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}

/// Wakes a task, and survives a waker that panics. The caller must hold no lock.
pub(crate) fn wake(waker: Waker) {
    contain(|| waker.wake());
}

/// Asks for the task to be polled again soon. The caller then returns `Pending`.
///
/// On Tokio, a task that wakes itself also rouses a second worker. Tokio's own yield instead lets
/// the same worker run its other tasks and its I/O first. On other executors this is a plain wake.
pub(crate) fn yield_once(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

static FORKS: atomic::AtomicUsize = atomic::AtomicUsize::new(0);

/// Returns a number that changes in the child of a `fork`. The child has none of our threads, so a
/// `Gpu` compares this with the number that it saw when it opened.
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
