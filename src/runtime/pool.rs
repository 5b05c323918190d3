//! Small thread pools for jobs that may block. Each job runs with the context bound.
//!
//! The queue of jobs and the counts of threads are under one lock. A sender starts a thread if the
//! idle ones are too few for the queued jobs. A thread ends only when it finds the queue empty, and
//! takes itself off the count under the same lock. So a job is never left with no thread to run it.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use crate::driver::Driver;
use crate::sync::{Clock, Condvar, MILLISECOND, Mutex, NEVER, Nanos, contain};
use crate::{Error, Result};

/// A thread that is not resident ends after this long without a job. Starting one takes 100 µs.
const LINGER: Nanos = 100 * MILLISECOND;

pub(super) type Job = Box<dyn FnOnce() + Send>;

/// Starts a thread that is never joined. Linux shows the first 15 bytes of its name.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let builder = std::thread::Builder::new().name(format!("gpu-{name}"));
    match builder.spawn(body) {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::other(error).during(format_args!("starting the {name} thread"))),
    }
}

/// A queue of jobs, and the threads that run them. Jobs start in the order in which they were sent.
/// Jobs that are still queued when the pool is dropped run all the same.
pub(crate) struct Pool {
    name: &'static str,
    most_threads: usize,
    /// Weak, so that a pool thread has the last reference to the driver, and the slow release of
    /// the context happens on that thread.
    driver: Weak<dyn Driver>,
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    /// Notified when a job is queued, or the pool is dropped.
    more: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    /// How many of the threads are waiting on `more`.
    idle: usize,
    dropped: bool,
}

impl Pool {
    /// A pool whose threads exist only while it has jobs.
    pub(crate) fn new(name: &'static str, most_threads: usize, driver: &Arc<dyn Driver>) -> Self {
        Self {
            name,
            most_threads,
            driver: Arc::downgrade(driver),
            shared: Arc::new(Shared {
                state: Mutex::new(State::default()),
                more: Condvar::new(),
            }),
        }
    }

    /// A pool of one thread, which stays until the pool is dropped.
    pub(crate) fn resident(name: &'static str, driver: &Arc<dyn Driver>) -> Result<Self> {
        let pool = Self::new(name, 1, driver);
        pool.add_thread(&mut pool.shared.state.lock(), NEVER)?;
        Ok(pool)
    }

    /// Queues a job. Fails only if the pool has no thread, and none can be started.
    pub(super) fn send(&self, job: Job) -> Result<()> {
        let mut state = self.shared.state.lock();
        if state.jobs.len() >= state.idle && state.threads < self.most_threads {
            match self.add_thread(&mut state, LINGER) {
                Err(error) if state.threads == 0 => return Err(error),
                _ => {}
            }
        }
        state.jobs.push_back(job);
        let is_waiting = state.idle > 0;
        drop(state);
        if is_waiting {
            self.shared.more.notify_one();
        }
        Ok(())
    }

    fn add_thread(&self, state: &mut State, linger: Nanos) -> Result<()> {
        let driver = self.driver.upgrade().expect("the engine that sends has it");
        let shared = Arc::clone(&self.shared);
        spawn(self.name, move || {
            while let Some(job) = shared.next_job(linger) {
                driver.in_background(|| contain(job));
            }
        })?;
        state.threads += 1;
        Ok(())
    }

    #[cfg(all(test, loom_models))]
    pub(crate) fn discard_jobs(&self) {
        let jobs = std::mem::take(&mut self.shared.state.lock().jobs);
        drop(jobs);
    }
}

impl Shared {
    /// Waits for a job. Returns `None` if the thread should end, because it has been idle for
    /// `linger` or the pool is gone.
    fn next_job(&self, linger: Nanos) -> Option<Job> {
        let idle_for = Clock::start();
        let mut state = self.state.lock();
        while state.jobs.is_empty() && !state.dropped && idle_for.now() < linger {
            state.idle += 1;
            state = self.more.wait(state, linger);
            state.idle -= 1;
        }
        let job = state.jobs.pop_front();
        state.threads -= usize::from(job.is_none());
        job
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.state.lock().dropped = true;
        self.shared.more.notify_all();
    }
}
