//! Timers in Tokio's reactor, on which a waiting task's own worker naps.
//!
//! Tokio's timers count milliseconds, and waiting for a kernel needs tens of microseconds. So on
//! Linux these are `timerfd`s. Other systems have none, and there the poller does all the waiting.

use std::io;
use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Context;

use tokio::runtime::{Handle, Id};

use crate::sync::{Mutex, Nanos};

/// How many tasks of one `Gpu` may nap at once. Beyond a few, the poller serves them with fewer
/// wake-ups in all.
const NAP_TIMERS: usize = 4;

/// The few timers of one `Gpu`. A timer is free while this list has the only reference to it.
pub(crate) struct NapTimers(Mutex<Vec<Arc<NapTimer>>>);

/// A timer that is registered with the I/O driver of one Tokio runtime.
pub(crate) struct NapTimer {
    runtime: Id,
    timer: imp::Timer,
}

impl NapTimers {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Returns a free timer in the calling thread's runtime, and makes one if need be. Returns
    /// `None` outside a runtime, if all timers are in use, or if the runtime cannot have one.
    pub(crate) fn take(&self) -> Option<Arc<NapTimer>> {
        let runtime = Handle::try_current().ok()?.id();
        let is_free = |timer: &Arc<NapTimer>| Arc::strong_count(timer) == 1;
        let mut all = self.0.lock();
        if let Some(free) = all
            .iter()
            .find(|timer| is_free(timer) && timer.runtime == runtime)
        {
            return Some(Arc::clone(free));
        }
        let has_place = |all: &[_]| all.len() < NAP_TIMERS || all.iter().any(is_free);
        if !has_place(&all) {
            return None;
        }
        let has_driver = all.iter().any(|timer| timer.runtime == runtime);
        // Unlock, because making a timer may run the panic hook, and dropping one may run a waker's
        // destructor.
        drop(all);
        let new = Arc::new(NapTimer::new(runtime, has_driver)?);
        all = self.0.lock();
        let replaced = match all.iter().position(is_free) {
            _ if all.len() < NAP_TIMERS => None,
            free => Some(all.swap_remove(free?)),
        };
        all.push(Arc::clone(&new));
        drop((all, replaced));
        Some(new)
    }
}

impl NapTimer {
    /// Makes a timer in the current runtime. `has_driver` says that the runtime is known to have an
    /// I/O driver.
    ///
    /// Tokio cannot be asked about that, and panics if there is none. To run the panic hook at most
    /// once, the process tries only one unknown runtime at a time, and none after the first panic.
    fn new(runtime: Id, has_driver: bool) -> Option<Self> {
        static TRYING_OR_FAILED: AtomicBool = AtomicBool::new(false);
        let timer = if has_driver {
            imp::new()
        } else if std::thread::panicking() || TRYING_OR_FAILED.swap(true, Acquire) {
            return None;
        } else {
            let timer = catch_unwind(imp::new).ok()?;
            TRYING_OR_FAILED.store(false, Release);
            timer
        };
        timer.ok().map(|timer| Self { runtime, timer })
    }

    /// Has the reactor wake this task after `length`. Fails if its runtime is shutting down.
    pub(super) fn nap(&self, length: Nanos, cx: &mut Context<'_>) -> io::Result<()> {
        imp::nap(&self.timer, length, cx)
    }
}

#[cfg(target_os = "linux")]
mod imp {
    use std::io;
    use std::os::fd::OwnedFd;
    use std::task::{Context, Poll};

    use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, Timespec};
    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    pub(super) type Timer = AsyncFd<OwnedFd>;

    pub(super) fn new() -> io::Result<Timer> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        #[allow(
            deprecated,
            reason = "it is sound for an owned descriptor, and older Tokios have it"
        )]
        AsyncFd::with_interest(timer, Interest::READABLE)
    }

    /// Sets the timer, and registers the task for its expiry. Setting a `timerfd` clears its last
    /// expiry, so the descriptor never has to be read.
    pub(super) fn nap(timer: &Timer, nanos: u64, cx: &mut Context<'_>) -> io::Result<()> {
        while let Poll::Ready(expired) = timer.poll_read_ready(cx) {
            expired?.clear_ready();
        }
        // Zero would switch the timer off.
        let length = std::time::Duration::from_nanos(nanos.max(1));
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: length.try_into().map_err(io::Error::other)?,
        };
        time::timerfd_settime(timer, time::TimerfdTimerFlags::empty(), &setting)?;
        Ok(())
    }
}

#[cfg(not(target_os = "linux"))]
mod imp {
    use std::io;

    pub(super) enum Timer {}

    pub(super) fn new() -> io::Result<Timer> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn nap(timer: &Timer, _: u64, _: &mut std::task::Context<'_>) -> io::Result<()> {
        match *timer {}
    }
}
