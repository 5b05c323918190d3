//! Using a timeline's stream from any thread, and ordering other streams after it.
//!
//! While a stream is being captured, a query would break the capture, and a recorded event would
//! become a part of the graph. So a capture of ours begins only under the timeline's lock, and
//! other threads hold that lock from checking for a capture until their call is made.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::green::SharedGreen;
use super::state::{State, Timeline};
use super::stream::{Origin, SharedStream, SideStream};
use crate::driver::{Bound, StreamRef};
use crate::runtime::Engine;
use crate::{Error, Result};

impl Timeline {
    pub(crate) fn stream(&self) -> StreamRef<'_> {
        self.stream.get().borrow()
    }

    pub(crate) fn shared_stream(&self) -> &Arc<SharedStream> {
        &self.stream
    }

    pub(crate) fn green(&self) -> Option<&Arc<SharedGreen>> {
        match &self.stream.origin {
            Origin::Green(green) => Some(green),
            _ => None,
        }
    }

    /// How many multiprocessors this timeline's kernels may run on.
    pub(crate) fn multiprocessors(&self) -> u32 {
        match self.green() {
            Some(green) => green.get().multiprocessors,
            None => self.engine.driver().capabilities().multiprocessors,
        }
    }

    /// Notes that other code has the stream.
    pub(crate) fn expose(&self) {
        self.exposed.store(true, Relaxed);
    }

    pub(crate) fn is_exposed(&self) -> bool {
        self.exposed.load(Relaxed)
    }

    /// Whether the device has finished all that is on the stream. A stream that is being captured
    /// counts as idle, and so does one that gives an error, as it will run nothing more.
    pub(super) fn is_stream_idle(&self) -> bool {
        let driver = self.engine.driver();
        // The lock keeps a capture of ours from starting, which a query would break.
        let _state = self.state.lock();
        let is_idle = || {
            Ok::<_, Error>(
                driver.is_capturing(self.stream())? || driver.query_stream(self.stream())?,
            )
        };
        driver.in_background(is_idle).unwrap_or(true)
    }

    /// Begins to capture the stream. The context must be bound. The lock keeps the poller from
    /// recording an event into the capture.
    pub(crate) fn begin_capture(&self) -> Result<()> {
        let _state = self.state.lock();
        self.engine.driver().begin_capture(self.stream())
    }

    /// Calls `edit` with the open submission's side streams, under the timeline's lock.
    pub(crate) fn side_streams<T>(
        &self,
        edit: impl FnOnce(&mut Vec<Arc<dyn SideStream>>) -> T,
    ) -> T {
        edit(&mut self.state.lock().side_streams)
    }

    /// Makes the stream wait for the open submission's side streams. The context is bound.
    pub(crate) fn join_side_streams(&self) -> Result<()> {
        self.wait_for_side_streams(&self.state.lock())
    }

    fn wait_for_side_streams(&self, state: &State) -> Result<()> {
        let driver = self.engine.driver();
        let mut sides = state.side_streams.iter();
        sides.try_for_each(|side| driver.wait(self.stream(), side.end()))
    }

    /// Makes the stream `waiter`, which belongs to `its_engine`, wait on the device for `position`.
    /// Returns whether the wait covers the whole submission, as `Point::order_before` does.
    pub(super) fn order_before(
        &self,
        position: u64,
        waiter: StreamRef<'_>,
        its_engine: &Arc<Engine>,
    ) -> Result<bool> {
        let driver = self.engine.driver();
        // Commands that an open submission has only recorded must reach the stream first.
        if self.recorder.is_some() && self.progress.open.position() == position {
            let _bound = Bound::new(&**driver).map_err(|error| self.engine.observe(error))?;
            self.flush_for_others();
        }
        let mut state = self.state.lock();
        if position < state.first() {
            // The submission is being settled, or was given up.
            return self.engine.health.failure().cloned().map_or(Ok(true), Err);
        }
        if let Some(submission) = state.at(position).filter(|it| it.recorded) {
            // Our reference keeps the event from being reused for a later submission.
            let event = Arc::clone(&submission.event);
            drop(state);
            let waited = its_engine.driver().wait(waiter, event.borrow());
            return waited
                .map(|()| true)
                .map_err(|error| its_engine.observe(error));
        }
        // The submission's event is not recorded yet, and would read as complete. So wait for a
        // fresh event at the stream's present end. The lock keeps a capture of ours from starting
        // meanwhile.
        let ordered = Bound::new(&**driver).and_then(|_bound| {
            driver.refuse_capturing(self.stream())?;
            self.wait_for_side_streams(&state)?;
            driver.order(self.stream(), waiter)
        });
        ordered
            .map(|()| false)
            .map_err(|error| self.engine.observe(error))
    }
}
