//! Ends the hold when a call does not return, so that the test fails instead of hanging.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::rig::{Hold, on_gpu};

pub struct Watchdog {
    state: Arc<Mutex<State>>,
    /// Dropping it ends the thread.
    _alive: Sender<()>,
}

struct State {
    holds: Vec<Hold>,
    /// When the call that is under way began.
    began: Option<Instant>,
    fired: bool,
}

impl Watchdog {
    pub fn start(holds: Vec<Hold>) -> Self {
        // The kernel that holds a GPU gives up by itself after 20 seconds.
        let patience = Duration::from_secs(if on_gpu() { 3 } else { 30 });
        let state = Arc::new(Mutex::new(State {
            holds,
            began: None,
            fired: false,
        }));
        let watched = Arc::clone(&state);
        let (alive, ended) = mpsc::channel();
        std::thread::spawn(move || {
            while ended.recv_timeout(patience / 10) == Err(RecvTimeoutError::Timeout) {
                let mut state = watched.lock().unwrap();
                if state.began.is_some_and(|began| began.elapsed() > patience) {
                    state.fired = true;
                    return state.holds.clear();
                }
            }
        });
        Self {
            state,
            _alive: alive,
        }
    }

    pub fn watch<T>(&self, call: impl FnOnce() -> T) -> T {
        self.state.lock().unwrap().began = Some(Instant::now());
        let returned = call();
        self.state.lock().unwrap().began = None;
        returned
    }

    /// Whether a call returned only because the watchdog ended the hold.
    pub fn has_fired(&self) -> bool {
        self.state.lock().unwrap().fired
    }

    pub fn release(&self) {
        self.state.lock().unwrap().holds.clear();
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.release();
    }
}
