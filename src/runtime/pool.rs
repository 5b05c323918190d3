//! Threads that run what may block, with the context bound.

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

/// Jobs start in the order in which they are sent. Those that are left still run after a drop.
pub(crate) struct Pool {
    name: &'static str,
    most_threads: usize,
    /// Only the threads keep it, so that one of them releases the context.
    driver: Weak<dyn Driver>,
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    more: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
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

    /// Fails only if there is no thread at all, and none can be had.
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
    /// Gives none if the thread should end.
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
