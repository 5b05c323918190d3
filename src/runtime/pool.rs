//! Threads that run long jobs side by side, and exist only while there are such jobs.

use std::collections::VecDeque;
use std::sync::Arc;

use super::threads::{Job, spawn};
use crate::Result;
use crate::forecast::tuning::THREAD_LINGER;
use crate::sync::{Clock, Condvar, Mutex, contain};

pub(crate) struct ThreadPool {
    role: &'static str,
    limit: usize,
    state: Mutex<State>,
    more: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
}

impl ThreadPool {
    pub(crate) fn new(role: &'static str, limit: usize) -> Arc<Self> {
        Arc::new(Self {
            role,
            limit,
            state: Mutex::new(State::default()),
            more: Condvar::new(),
        })
    }

    /// Jobs start in the order in which they are sent. Fails only if there is no thread at all, and
    /// none can be had.
    pub(super) fn send(self: &Arc<Self>, job: Job) -> Result<()> {
        let mut state = self.state.lock();
        if state.jobs.len() >= state.idle && state.threads < self.limit {
            let pool = Arc::clone(self);
            match spawn(self.role, move || pool.serve()) {
                Ok(()) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        state.jobs.push_back(job);
        self.more.notify_one();
        Ok(())
    }

    fn serve(&self) {
        let (mut state, mut idle_for) = (self.state.lock(), Clock::start());
        loop {
            if let Some(job) = state.jobs.pop_front() {
                drop(state);
                contain(job);
                (state, idle_for) = (self.state.lock(), Clock::start());
            } else if idle_for.now() < THREAD_LINGER {
                state.idle += 1;
                state = self.more.wait(state, THREAD_LINGER);
                state.idle -= 1;
            } else {
                state.threads -= 1;
                return;
            }
        }
    }
}
