//! Keeps the crate's threads out of NVIDIA's libraries while the process exits.
//!
//! The libraries tear themselves down in exit handlers, and a thread that is inside one of them at
//! that moment can crash the process.
//!
//! # The exit handler
//!
//! A thread makes its calls inside [`during`], which counts itself in `UNDER_WAY` and then reads
//! `EXITING`. The crate's exit handler sets `EXITING` and then waits for the counts to reach zero.
//! Both sides use `SeqCst`, so either the handler sees the call and waits for it, or the thread
//! sees the flag and parks for good. A call may be stuck behind a kernel, so the wait has a limit
//! for each kind of [`Call`].
//!
//! Exit handlers run in reverse order of registration, so the crate's must have been registered
//! after the libraries' own. They register theirs at any time while they start, compile or load. So
//! the crate's is registered again and again while such a call runs, and once more when it ends.
//!
//! # Pending calls
//!
//! Repeated registration leaves short gaps, above all while a library is being loaded. But an exit
//! drops its thread's locals before it runs any handler. So on Linux, the destructor of a local of
//! the main thread waits for every [`PendingCall`]: each compile, and each start of the driver,
//! that has been asked for. The end of any other thread is seldom an exit and must not wait, so
//! there the destructor only registers the handler once more.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::sync::forks;

/// What a thread is doing, which decides how long an exit waits for it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Call {
    /// A call that is quick, unless it is stuck behind a kernel that never ends.
    Plain,
    /// A call that may compile PTX, and may also be stuck behind a kernel.
    Load,
    /// A call that may take long, but waits for no kernel and so is sure to end.
    Finite,
}

/// How long an exit waits for each kind of [`Call`].
const PATIENCE: [Duration; 3] = [
    Duration::from_secs(1),
    Duration::from_secs(5),
    Duration::MAX,
];
/// How many calls of each kind are running.
static UNDER_WAY: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
static EXITING: AtomicBool = AtomicBool::new(false);

/// Bounds the repeats at 2 MiB, as each registration takes 32 bytes for good. By then the libraries
/// have had half a minute of calls in which to register their own handlers.
const MOST_REGISTRATIONS: usize = 1 << 16;
const REGISTRATION_PERIOD: Duration = Duration::from_micros(500);
static REGISTRATIONS: AtomicUsize = AtomicUsize::new(0);

/// The process's count of forks at the last registration.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// Whether this is the child of a fork, which has our counts and handles but none of our threads.
pub(super) fn is_forked() -> bool {
    FORKS.load(SeqCst) != forks()
}

/// Registers the exit handler once more. Returns `false` if that failed, or the limit is reached.
fn register() -> bool {
    FORKS.store(forks(), SeqCst);
    // SAFETY: the handler is a plain function that does not unwind.
    REGISTRATIONS.fetch_add(1, SeqCst) < MOST_REGISTRATIONS && unsafe { libc::atexit(on_exit) } == 0
}

/// Stops new calls, and waits for running ones. Only the first of its many registrations does
/// anything.
extern "C" fn on_exit() {
    if EXITING.swap(true, SeqCst) || is_forked() {
        return;
    }
    // The longer calls are made inside plain ones, so they end first.
    for (count, patience) in UNDER_WAY.iter().zip(PATIENCE).rev() {
        let start = Instant::now();
        while count.load(SeqCst) > 0 && start.elapsed() < patience {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

/// Runs `calls`, or parks this thread for good if the process is exiting.
pub(super) fn during<T>(kind: Call, calls: impl FnOnce() -> T) -> T {
    struct UnderWay(&'static AtomicUsize);
    impl Drop for UnderWay {
        fn drop(&mut self) {
            self.0.fetch_sub(1, SeqCst);
        }
    }

    let under_way = UnderWay(&UNDER_WAY[kind as usize]);
    under_way.0.fetch_add(1, SeqCst);
    if EXITING.load(SeqCst) {
        drop(under_way);
        loop {
            thread::park();
        }
    }
    if kind == Call::Plain {
        return calls();
    }
    register();
    // Dropping `_running` at the end of this function ends the thread that repeats the
    // registration.
    let (_running, ended) = channel::<()>();
    let repeat = move || {
        while ended.recv_timeout(REGISTRATION_PERIOD) == Err(RecvTimeoutError::Timeout) {
            if EXITING.load(SeqCst) || !register() {
                break;
            }
        }
    };
    // Without this thread, only an exit in the middle of the call is at risk.
    let _ = thread::Builder::new().name("gpu-exit".into()).spawn(repeat);
    let result = calls();
    register();
    result
}

/// Marks a [`Call::Finite`] from the moment it is asked for, which may be well before a thread
/// starts it, until this value is dropped.
pub(crate) struct PendingCall(usize);

/// The numbers of the pending calls.
fn pending() -> MutexGuard<'static, BTreeSet<usize>> {
    static PENDING: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A thread-local whose destructor notices that its thread is ending, perhaps because of an exit.
struct ThreadEnd {
    forks: usize,
}

thread_local!(static END: ThreadEnd = ThreadEnd { forks: forks() });

impl Drop for ThreadEnd {
    fn drop(&mut self) {
        let last = (self.forks == forks()).then(|| pending().last().copied());
        let Some(last) = last.flatten() else {
            return;
        };
        register();
        let is_pending = || pending().first().is_some_and(|&first| first <= last);
        while is_main_thread() && is_pending() && !EXITING.load(SeqCst) {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

/// Creates this thread's [`ThreadEnd`], if it has none yet.
fn watch_this_thread() {
    // This fails only on a thread that is already ending.
    let _ = END.try_with(|_| ());
}

#[cfg(target_os = "linux")]
fn is_main_thread() -> bool {
    /// The main thread may never call the crate, so it is given its local before `main`.
    #[used]
    #[unsafe(link_section = ".init_array")]
    static AT_START: extern "C" fn() = {
        extern "C" fn at_start() {
            watch_this_thread();
        }
        at_start
    };
    rustix::thread::gettid().as_raw_nonzero().get() as u32 == std::process::id()
}

#[cfg(not(target_os = "linux"))]
fn is_main_thread() -> bool {
    false
}

impl PendingCall {
    /// Call this on the thread that asks for the call, as that is the thread whose end is watched.
    pub(crate) fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        watch_this_thread();
        let number = NEXT.fetch_add(1, SeqCst);
        pending().insert(number);
        Self(number)
    }
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        pending().remove(&self.0);
    }
}
